"""`fit`: the training loop, with its evaluations, checkpoints and hooks."""

import contextlib
import dataclasses
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

import jaxvars._api as jv
from jaxvars import checkpoint
from jaxvars._core.state.state import layout_of
from jaxvars._distribute.strategy import Strategy, get_strategy
from jaxvars._loop.asynchronous import Asynchronous, AsyncStepper
from jaxvars._loop.dataset import Dataset
from jaxvars._loop.evaluation import Evaluation, check_positive
from jaxvars._loop.fingerprint import KEY, AnotherRun, Fingerprint
from jaxvars._loop.journal import Journal
from jaxvars._loop.pretrained import Pretrained, donated, saved_part
from jaxvars._loop.progress import Hook, Progress, Stamp
from jaxvars._loop.stepper import Step, Stepper
from jaxvars._storage.locks import holding_run
from jaxvars._support import signals
from jaxvars._support.hosts import to_host
from jaxvars._support.reported import ConfigError, Diverged
from jaxvars._support.spelling import did_you_mean
from jaxvars.checkpoint._inner import MANIFEST, RunManager, match, open_source

CHECKPOINTS, BEST = "checkpoints", "best"
#: The fields of `Progress` that a checkpoint's metadata holds.
_SAVED_FIELDS = ("step", "metrics", "best_step", "best_metrics", "stopped")


def fit(
    step: Step,
    data: Dataset | Iterable[Any],
    steps: int,
    *,
    strategy: Strategy | None = None,
    seed: int = 0,
    init: Mapping[str, Any] | Callable[[jv.State], Mapping[str, Any]] | None = None,
    evaluation: Evaluation | None = None,
    hooks: Sequence[Hook] = (),
    log_every: int = 100,
    out: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    max_to_keep: int | None = 3,
) -> Progress:
    """Train until `steps` steps are taken, and return the final `Progress`.

    If `out` holds a checkpoint, training resumes from it. If that is of another model or of other
    rows, this raises `ConfigError`. Ctrl-C and SIGTERM save first, and then raise
    `KeyboardInterrupt` or `SystemExit`. A loss that is not finite raises `Diverged`.

    Args:
        step: `step(rows, mask)` takes one step on one replica's rows, and returns the scalar loss.
            It may return a dict of scalars with a "loss". The mask is false for rows that only pad
            the batch.
        data: The training rows, or any iterable of global batches. That is started again when it
            ends, unless it is an iterator, with which training ends.
        steps: The step to stop at. Steps taken before resuming count towards it.
        strategy: The strategy that runs `step`. By default, the current one.
        seed: The seed of the initial values and of `next_key()`.
        init: Values to start from, by name, as for `init_from`. Or a function that returns them,
            given a state with the default initial values. A run that resumes ignores it.
        evaluation: When and how to evaluate. By default, there is no evaluation.
        hooks: Each is called with the `Progress` whenever a record is added to the history. One
            with an attribute `every` is called every so many steps instead.
        log_every: The number of steps between records in the history.
        out: A folder for the loss curve and the checkpoints. A checkpoint is saved at the end.
        checkpoint_every: The number of steps between checkpoints. It needs `out`.
        max_to_keep: How many checkpoints to keep, or None for all.

    >>> optimizer = jv.optim.SGD(0.25)
    >>> def loss(x, mask):
    ...     return jv.global_mean((jv.variable(0.0, name="centre") - x) ** 2, mask)
    >>> data = jv.train.Dataset(np.array([1.0, 2.0, 6.0]), batch_size=3)
    >>> done = jv.train.fit(lambda x, mask: optimizer.minimize(loss, x, mask), data, steps=30)
    >>> done.step, round(float(done.state["centre"]), 4)
    (30, 3.0)
    """
    check_positive(log_every=log_every, checkpoint_every=checkpoint_every)
    for hook in hooks:
        check_positive(every=getattr(hook, "every", None))
    if checkpoint_every and out is None:
        raise ValueError("checkpoint_every needs `out`, the folder to save in.")
    folder = None if out is None else Path(out)
    with contextlib.ExitStack() as stack:
        if folder is not None and jax.process_index() == 0:
            stack.enter_context(holding_run(folder))
        kind: Any = AsyncStepper if isinstance(strategy, Asynchronous) else Stepper
        stepper = kind(step, data, strategy or get_strategy())
        stack.callback(stepper.close)
        origin = init.origin if isinstance(init, Pretrained) else None
        manager = RunManager(folder, CHECKPOINTS, max_to_keep, origin) if folder else None
        loop = _Loop(stepper, evaluation, hooks, log_every, folder, checkpoint_every, manager)
        stack.callback(loop.journal.close)
        loop.begin(init, seed, steps)
        return loop.run(steps)


@dataclasses.dataclass
class _Loop:
    stepper: Stepper
    evaluation: Evaluation | None
    hooks: Sequence[Hook]
    log_every: int
    folder: Path | None
    checkpoint_every: int | None
    manager: RunManager | None

    def __post_init__(self) -> None:
        self.journal = Journal(self.folder)
        #: The sum and the number of the losses since the last record. It is saved as `window`.
        self.unlogged = (0.0, 0)
        #: The sums of the step's other values over the same steps.
        self.sums: dict[str, float] = {}
        self.saved_step: int | None = None
        self.evaluated_step: int | None = None
        self.resumed = False

    def begin(self, init: Any, seed: int, steps: int) -> None:
        self.resumed = bool(self.manager and any(self.manager.directory.glob(f"*/{MANIFEST}")))
        if not self.resumed:
            state, saved = self.stepper.start(init, seed), dict[str, Any]()
        elif isinstance(init, Pretrained):
            state, saved = self.restore(saved_part(self.stepper.template()))
            state = self.stepper.completed(donated(state), seed)
        else:
            state, saved = self.restore(self.stepper.template())
        fields = {field: saved[field] for field in _SAVED_FIELDS if field in saved}
        self.now = Progress(**{"step": 0, "state": state, "history": [], **fields})
        if self.folder:
            self.fingerprint = Fingerprint(self.stepper, state, steps, seed, saved.get(KEY, {}))
            if self.now.step:
                self.check_continues(self.folder, saved, steps)
        self.journal.open(saved)
        self.now.history = self.journal.records
        # A run's final evaluation follows its final checkpoint, so `best/` may be more recent.
        if self.resumed and (best := self.stored_best()) and best["step"] <= self.now.step:
            self.now.best_step, self.now.best_metrics = best["step"], best["metrics"]

    def restore(self, like: jv.State) -> tuple[jv.State, dict[str, Any]]:
        """The state and the metadata of the last checkpoint."""
        assert self.manager
        try:
            state = self.manager.restore(like)
        except ValueError:
            entries = open_source(self.manager.latest or "").entries
            if skipped := match(entries, layout_of(like).specs.values()).skipped:
                why = "the model's or the optimizer's variables have changed"
                raise AnotherRun(self.manager.directory.parent, why, f"\n{skipped}") from None
            raise
        saved = checkpoint.metadata(self.manager.restored or "")
        if "window" not in saved:
            raise ConfigError(f"{self.manager.restored} is not a run's. Choose another folder.")
        self.saved_step, self.unlogged = saved["step"], tuple(saved["window"])
        self.sums = saved.get("sums", {})
        return state, saved

    def check_continues(self, folder: Path, saved: Mapping[str, Any], steps: int) -> None:
        """Bring the data to where the checkpoint left it, or refuse a run that is not the same."""
        now, feed = self.now, self.stepper.feed
        trains = now.step < steps and not now.stopped
        seen = saved.get(KEY, {}).get("rows", {})
        if trains or seen:
            if not feed.resume(now.step, saved.get("position"), seen, trains=trains):
                raise AnotherRun(folder, "the training rows, or their order, have changed")
            trains = trains and not feed.has_ended()
        if why := self.fingerprint.change(trains=trains):
            raise AnotherRun(folder, why)

    def stored_best(self) -> dict[str, Any] | None:
        """The step and the metrics of the model in `best/`, if there is one."""
        if self.folder and (self.folder / BEST / MANIFEST).exists():
            return checkpoint.metadata(self.folder / BEST)
        return None

    def report_stored_best(self) -> None:
        """Make a resumed run's best evaluation the one whose model is stored.

        A crash can leave `best/` ahead of the last checkpoint. The best model before it is then
        gone, and a run that resumes with fewer steps may never find a better one.
        """
        now, plan = self.now, self.evaluation
        if not (self.resumed and plan and plan.every and plan.keep_best):
            return
        best = self.stored_best() or {"step": None, "metrics": {}}
        if best["step"] == now.best_step:
            return
        now.best_step, now.best_metrics = best["step"], best["metrics"]
        warnings.warn(
            f"The best model in {self.folder} is missing, so the last one is the run's model."
            if now.best_step is None
            else f"The best model is that of step {now.best_step}, from before the run resumed.",
            stacklevel=1,
        )

    def run(self, steps: int) -> Progress:
        now, pace = self.now, 1
        self.stepper.feed.expect(steps - now.step)
        if self.evaluation and self.evaluation.at_start and not (now.step or now.history):
            self.record_start(self.evaluation)
        with signals.deferred() as received:
            while now.step < steps:
                # Each process proposes how many steps to take, or 0 to stop, or minus the number of
                # a signal that it received. All follow the lowest proposal, so they stay in step.
                ahead = min(pace, steps - now.step, *(n - now.step % n for n in self.periods()))
                proposal = -received[0] if received else 0 if now.stopped else ahead
                agreed = self.stepper.min_over_processes(proposal)
                if agreed <= 0:
                    received[:] = [-agreed] if agreed else []
                    now.stopped |= not agreed
                    break
                started = time.monotonic()
                now.state, values = self.stepper.run(now.state, now.step, agreed, received)
                if not values:
                    warnings.warn(
                        f"The data ended after {now.step} of {steps} steps.", stacklevel=1
                    )
                    break
                pace = self.stepper.pace(len(values), time.monotonic() - started)
                self.add_values(values)
                self.do_what_is_due()
            has_ended = now.step and not now.stopped and (now.step >= steps or not received)
            if has_ended and (why := _never_updated(now.state)):
                raise ConfigError(f"After {now.step} steps, {why}")
            # Save before the final record and evaluation, which a longer run would not make here.
            self.save()
        if received and now.step < steps:
            signals.exit_for(received[0])
        evaluates = self.evaluation is not None and self.evaluated_step != now.step
        if self.unlogged[1] or evaluates:
            self.record(evaluate=evaluates, last=True)
        self.report_stored_best()
        return now

    def periods(self) -> list[int]:
        periods = [self.log_every, self.checkpoint_every, self.evaluation and self.evaluation.every]
        return [n for n in (*periods, *(getattr(h, "every", None) for h in self.hooks)) if n]

    def is_due(self, period: int | None) -> bool:
        return bool(period and self.now.step % period == 0)

    def add_values(self, values: list[dict[str, float]]) -> None:
        losses = [own.pop("loss") for own in values]
        self.now.step += len(losses)
        if not math.isfinite(losses[-1]):
            raise Diverged(
                f"The loss is not finite at step {self.now.step}. Try a lower learning rate, or "
                "clip the gradients."
            )
        total, count = self.unlogged
        for loss in losses:  # One by one, so that rounding is the same however steps are grouped.
            total += loss
        self.unlogged = (total, count + len(losses))
        for name, value in (pair for own in values for pair in own.items()):
            self.sums[name] = self.sums.get(name, 0.0) + value

    def do_what_is_due(self) -> None:
        evaluates = self.is_due(self.evaluation.every if self.evaluation else None)
        if evaluates or self.is_due(self.log_every):
            self.record(evaluate=evaluates, last=False)
        for hook in self.hooks:
            if self.is_due(getattr(hook, "every", None)):
                hook(self.now)
        if self.is_due(self.checkpoint_every):
            self.save()

    def record(self, *, evaluate: bool, last: bool) -> None:
        now, (total, count) = self.now, self.unlogged
        if evaluate:
            self.evaluate(last=last)
        if not count:
            return
        record, self.unlogged = {"step": now.step, "loss": total / count}, (0.0, 0)
        record.update({name: own / count for name, own in self.sums.items()})
        self.sums = {}
        if evaluate and self.evaluation and self.evaluation.every:
            record.update({f"eval/{name}": value for name, value in now.metrics.items()})
        self.add_record(record)

    def record_start(self, plan: Evaluation) -> None:
        metrics = plan.evaluate(self.now.state)
        self.add_record({"step": 0, **{f"eval/{name}": float(x) for name, x in metrics.items()}})

    def add_record(self, record: dict[str, Any]) -> None:
        with self.journal.adding(record):
            for hook in self.hooks:
                if getattr(hook, "every", None) is None:
                    hook(self.now)

    def evaluate(self, *, last: bool) -> None:
        now, plan = self.now, self.evaluation
        assert plan is not None
        now.metrics = {name: float(value) for name, value in plan.evaluate(now.state).items()}
        self.evaluated_step = now.step
        if not math.isfinite(now.metrics.get("loss", 0)):
            raise Diverged(
                f"The held-out loss is not finite at step {now.step}. Try a lower learning rate."
            )
        if not plan.every:
            return
        if plan.metric not in now.metrics:
            hint = did_you_mean(plan.metric, now.metrics)
            raise KeyError(f"There is no metric {plan.metric!r} among {list(now.metrics)}.{hint}")
        sign = 1 if plan.mode == "min" else -1
        to_beat = now.best_metrics.get(plan.metric, sign * math.inf)
        if sign * now.metrics[plan.metric] < sign * to_beat:
            now.best_step, now.best_metrics = now.step, now.metrics
            if plan.keep_best and self.manager:
                best = {"step": now.step, "metrics": now.metrics, **self.stamps()}
                self.manager.save_beside(BEST, now.state, best)
        elif plan.patience and not last and not _never_updated(now.state):
            now.stopped |= now.step - (now.best_step or 0) >= plan.patience * plan.every

    def save(self) -> None:
        now = self.now
        if self.manager and self.saved_step != now.step:
            saved = {field: getattr(now, field) for field in _SAVED_FIELDS}
            saved.update(window=self.unlogged, **self.journal.sync(), **self.stamps())
            saved[KEY] = self.fingerprint.of(now.state)
            more = {"sums": self.sums, "position": self.stepper.feed.position()}
            saved.update({key: value for key, value in more.items() if value})
            self.manager.save(now.state, now.step, metadata=saved)
            self.saved_step = now.step

    def stamps(self) -> dict[str, Any]:
        return {x.key: x.of(self.now.state) for x in self.hooks if isinstance(x, Stamp)}


def _never_updated(state: jv.State) -> str | None:
    """If an optimizer was given gradients but has applied none: why, and the fix."""
    specs = layout_of(state).specs.values()
    names = [spec.name for spec in specs if spec.belongs_to("optimizer") and not spec.shape]

    def with_nonzero(field: str) -> set[str]:
        own = (name.rpartition("/") for name in names if name.endswith(f"/{field}"))
        return {parts[0] for parts in own if to_host(state["".join(parts)])}

    # The second pair of counters is that of `optax.MultiSteps`.
    for gathered, applied in (("micro_steps", "iterations"), ("mini_step", "gradient_step")):
        if (owners := with_nonzero(gathered)) and (waiting := owners - with_nonzero(applied)):
            return (
                f"{min(waiting)!r} has not updated the weights: it accumulates the gradients of "
                "more steps than that. Train for more steps, or lower `accumulate`."
            )
    if (scaled := with_nonzero("loss_scale")) and not with_nonzero("iterations"):
        return (
            f"{min(scaled)!r} has not updated the weights: it skipped every step, as the scaled "
            "gradients overflowed. Train for more steps, or start from a lower loss scale."
        )
    return None

"""A whole run, from its config to its result."""

import contextlib
import functools
import importlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import jaxvars._api as jv
from jaxvars._command.config import user_code
from jaxvars._command.config.schema import Config
from jaxvars._command.data.preparing import (
    Batch,
    Prepared,
    Preprocessing,
    default_features,
    prepare_again,
    prepare_for,
)
from jaxvars._command.data.rules import Rules
from jaxvars._command.runs import checks, run_files, run_folder, scores, servers
from jaxvars._command.runs.cluster import devices_for
from jaxvars._command.runs.streams import stream_for
from jaxvars._command.runs.trust import config_to_train
from jaxvars._command.runs.warm_start import Start
from jaxvars._command.tasks import recipe_tasks
from jaxvars._command.tasks.task import OUTPUTS, Task
from jaxvars._distribute.strategy import Strategy
from jaxvars._loop.dataset import Dataset
from jaxvars._loop.evaluation import Evaluation, Evaluator
from jaxvars._loop.fitting import CHECKPOINTS, fit
from jaxvars._loop.progress import Hook, Progress, Stamp
from jaxvars._loop.stepper import FromShapes
from jaxvars._support.console import each_note_once, note, progress, say
from jaxvars._support.reported import ConfigError
from jaxvars._support.spelling import did_you_mean
from jaxvars._tables.encoding.labels import Quantity
from jaxvars.checkpoint import Manager
from jaxvars.checkpoint._inner import open_source

#: For these metrics, more is better.
_MAXIMISED = ("accuracy", "balanced_accuracy", "auc", "r2", "log_likelihood")
#: The key that gives each creator its match, by the name that the creator's errors use.
_KEYS = {
    "LoRA": "lora.match",
    "LoRA(train=)": "lora.train",
    "LoRA(axes=)": "lora.axes",
    "freeze": "init.freeze",
}


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    out: str | os.PathLike[str] | None = None,
    hooks: Sequence[Hook] = (),
    trust: bool = False,
) -> Progress:
    """Train from a config, as `jaxvars train` does, and return the final `Progress`.

    A mistake in the config or the data raises `ConfigError`.

    Args:
        config: A preset's name, the path of a YAML file, or a dict of config keys.
        overrides: Keys to change, as a dict with dotted keys or as `key=value` strings.
        out: The run's folder. By default, a new one in `runs/`.
        hooks: Functions to call as `fit` does, after those that the config names.
        trust: Whether to import the code that a run's `config.resolved.yaml` names, even if you
            did not train that run.
    """
    name = "run" if isinstance(config, Mapping) else Path(config).stem
    settings = config_to_train(config, overrides, trust)
    return train(settings, name, None if out is None else Path(out), hooks)


def train(config: Config, name: str, out: Path | None, hooks: Sequence[Hook] = ()) -> Progress:
    with user_code.importing_from(config.python_path):
        started, start = time.monotonic(), Start(config)
        checks.check_updates(config)
        devices = devices_for(config)
        strategy: Strategy = jv.MirroredStrategy(devices, tensor_parallel=config.tensor_parallel)
        replicas = f"{config.replicas} {devices[0].platform} replica(s)"
        if config.tensor_parallel > 1:
            replicas += f" of {config.tensor_parallel} devices"
        if config.ps.workers:
            strategy, replicas = servers.strategy_for(config.ps), servers.describe(config.ps)
        with each_note_once():
            config, data = _prepare(config, out, start)
        task = make_task(config, data.preprocessing)
        config_hooks = [user_code.checked("hooks", hook, "progress") for hook in config.hooks]
        if probe := task.probe(example_row(data.preprocessing)):
            hooks = [*hooks, Stamp(OUTPUTS, probe)]
        held_out = rows_to_evaluate(config, data)
        evaluation = None if held_out is None else _evaluation(config, task, held_out, strategy)
        batches = _batches(config, data, task)
        with run_folder.opened(out, name, config, data.preprocessing) as (folder, notice):
            say(notice)
            say(f"{_describe(config, data)} with {replicas}, in {folder}")
            checks.note_what_is_odd(config, data)
            with _preloading(), _naming_keys(), progress(config.steps) as show:
                done = fit(
                    task.step,
                    batches,
                    config.steps,
                    strategy=strategy,
                    seed=config.seed,
                    init=_init(start, task, folder),
                    evaluation=evaluation,
                    hooks=[*task.hooks, *config_hooks, *hooks, lambda now: show(now.history[-1])],
                    log_every=config.log_every,
                    out=folder,
                    checkpoint_every=config.checkpoint.every,
                    max_to_keep=config.checkpoint.keep,
                )
            result = _result(config, data, done)
            run_files.write_result(folder, result)
    verb = "Stopped early after" if done.step < config.steps else "Finished"
    kind = "held-out" if data.holdout else "training"
    rows = f"{len((data.holdout or data.train).features)} {kind} rows"
    rows = "the held-out stream" if config.data.stream else rows
    if before := result.get("metrics_at_start"):
        say(f"Before training, on {rows}: {_format_metrics(before)}")
    best = f", at the best step, {result['best_step']}" if "best_step" in result else ""
    found = f" On {rows}{best}: {_format_metrics(result['metrics'])}" if result["metrics"] else ""
    say(f"{verb} {done.step} steps in {time.monotonic() - started:.1f} s.{found}")
    if trivial := result.get("baseline"):
        say(f"Baseline, {scores.describe_baseline(data)}: {_format_metrics(trivial)}")
        note(scores.warning(result["metrics"], trivial))
    say(f"Wrote {folder / run_files.RESULT}")
    return done


def _prepare(config: Config, out: Path | None, start: Start) -> tuple[Config, Prepared]:
    """The resolved config and its encoded rows. A run that resumes keeps all that it began with."""
    earlier, rules = _earlier_features(out)
    default = "plain" if rules and rules.plain_by_default else default_features(config)
    # Saved weights may have brought either kind, and need no longer be there.
    may_have_chosen = earlier == default or config.init.checkpoint
    if rules is None and out and (out / run_files.CONFIG).exists():
        # A damaged run must not be taken for one with other features, and so be replaced.
        config = _with_features(config, earlier)
        return config, prepare_for(config, start.preprocessing())
    as_begun = _with_features(config, earlier) if may_have_chosen else config
    if stored := run_folder.resumable_preprocessing(out, as_begun):
        with contextlib.suppress(ConfigError):  # The rows may no longer fit those features.
            data = prepare_again(as_begun, stored)
            if data.preprocessing == stored:
                return as_begun, data
    data = prepare_for(config, start.preprocessing())
    if run_folder.is_earlier_run_to_continue(out, config):
        return as_begun, data  # So that the refusal names only what the user has changed.
    chosen = {"rich": "rich", "table": "plain"}.get(data.preprocessing.features.kind, "auto")
    return _with_features(config, chosen), data


def _earlier_features(out: Path | None) -> tuple[str, Rules | None]:
    """The `data.features` and the rules of the run in `out`, as far as they can be read."""
    features, rules = "auto", None
    if out is not None:
        with contextlib.suppress(ValueError, OSError):  # It is reported once `out` is locked.
            features = run_files.read_config(out).data.features
            rules = run_files.read_preprocessing(out).rules
    return features, rules


def _with_features(config: Config, features: str) -> Config:
    """`config` with these features, unless it has chosen its own."""
    if config.data.features != "auto":
        return config
    return config.model_copy(update={"data": config.data.model_copy(update={"features": features})})


def _init(start: Start, task: Task, folder: Path) -> Any:
    """The `init` of `fit`. A run that resumes has none, and goes on as its checkpoint says."""
    if latest := Manager(folder / CHECKPOINTS).latest:
        task.resume(lambda: [entry.spec for entry in open_source(latest).entries.values()])
    return FromShapes(functools.partial(start.values, task)) if start.is_needed else None


def make_task(config: Config, preprocessing: Preprocessing) -> Task:
    if config.model.name in recipe_tasks.TASKS:
        return recipe_tasks.TASKS[config.model.name](config, preprocessing)
    from jaxvars._command.tasks.supervised import Supervised

    return Supervised(config, preprocessing)


def example_row(preprocessing: Preprocessing) -> np.ndarray:
    """A batch of one row, in the form that the model's task takes."""
    features = preprocessing.features
    dtype = getattr(features, "dtype", "int32" if features.kind == "entries" else "float32")
    return np.zeros((1, *features.shape), dtype)


def rows_to_evaluate(config: Config, data: Prepared) -> Batch | Iterable[Batch] | None:
    if not config.data.stream:
        return data.holdout or data.train
    stream = stream_for(config, data.preprocessing, "holdout")
    if stream is None and (config.eval.every or config.eval.at_start):
        raise ConfigError(
            f"eval.every and eval.at_start need batches, but {config.data.name} holds none out."
        )
    return stream


def evaluator(config: Config, task: Task, rows: Any, strategy: Strategy) -> Evaluator:
    """`rows` is a `Batch`, or a stream of them."""
    if isinstance(rows, Batch):
        task.will_measure(rows)
        rows = Dataset(rows, min(len(rows.features), config.eval.batch_size))
    elif (first := next(iter(rows), None)) is None:
        raise ConfigError(
            f"{config.data.name} gives no batch for 'holdout'. To hold nothing out, return None "
            "from a function that is not itself a generator."
        )
    else:
        task.will_measure(first)
    return Evaluator(task.measure, rows, task.metrics, strategy)


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {value:.2%}" if name.endswith("accuracy") else f"{name} {value:.4f}"
        for name, value in metrics.items()
    )


@contextlib.contextmanager
def _naming_keys() -> Iterator[None]:
    """Report a creator's match that selects nothing as a mistake in the key that gave it."""
    try:
        yield
    except ValueError as error:
        for creator, key in _KEYS.items():
            if str(error).startswith(start := f"`{creator}` does nothing for"):
                raise ConfigError(f"{key} names{str(error).removeprefix(start)}") from None
        raise


@contextlib.contextmanager
def _preloading() -> Iterator[None]:
    """Import what the end of a run needs, while the first steps compile on another core."""
    # tensorboardX comes first, or two threads could be halfway through protobuf's modules at once.
    modules = "tensorboardX orbax.checkpoint matplotlib.figure matplotlib.backends.backend_agg"
    with ThreadPoolExecutor(1) as pool:
        for module in modules.split():
            pool.submit(importlib.import_module, module)
        yield


def _batches(config: Config, data: Prepared, task: Task) -> Any:
    mixes_rows = functools.cache(lambda: task.mixes_rows(example_row(data.preprocessing)))
    check = functools.partial(checks.check_padding, config, mixes_rows=mixes_rows)
    rows = data.train
    if config.data.stream:
        mixes_rows()  # Now, since a stream is read on another thread.
        check(len(rows.features), len(rows.features))
        return stream_for(config, data.preprocessing, "train", check)
    size = len(rows.features) if config.batch_size == "all" else config.batch_size
    check(size, size)
    if config.model.name in ("kmeans", "gmm") and config.model.k > min(size, len(rows.features)):
        raise ConfigError(f"model.k={config.model.k} is more than the rows in a batch. Lower it.")
    if config.model.name == "kmeans":  # Or rows would repeat, and count twice in the loss.
        size = min(size, len(rows.features))
    return Dataset(rows, size, seed=config.seed, shuffle=config.batch_size != "all")


def _evaluation(config: Config, task: Task, rows: Any, strategy: Strategy) -> Evaluation:
    measure = evaluator(config, task, rows, strategy)
    plan, names = config.eval, [metric.name for metric in task.metrics]
    if plan.metric not in names:
        raise ConfigError(
            f"eval.metric is {plan.metric!r}, but this run measures {', '.join(names)}."
            f"{did_you_mean(plan.metric, names)}"
        )

    def evaluate(state: jv.State) -> Mapping[str, float]:
        if (plan.every or plan.at_start) and not task.can_evaluate():
            key = "eval.every" if plan.every else "eval.at_start"
            raise ConfigError(f"{key} needs a model.step that calls the model it is given.")
        return measure(state) if task.can_evaluate() else {}

    mode = "max" if plan.metric in _MAXIMISED else "min"
    return Evaluation(evaluate, mode=mode, **plan.model_dump(exclude={"batch_size"}))


def _describe(config: Config, data: Prepared) -> str:
    target = data.preprocessing.target
    rows = "a stream" if config.data.stream else f"{len(data.train.features)} rows"
    if target is None or config.model.step:  # A step of the user's own may have any goal.
        return f"Training on {rows}"
    goal = "a regression" if isinstance(target, Quantity) else f"{target.outputs} classes"
    return f"Training for {goal} on {rows}"


def _result(config: Config, data: Prepared, done: Progress) -> dict[str, Any]:
    """The content of `result.json`. Its metrics are those of the model that the run leaves."""
    result: dict[str, Any] = {
        "step": done.step,
        "replicas": config.replicas,
        "metrics": done.metrics,
    }
    if done.history and (first := done.history[0])["step"] == 0:
        result["metrics_at_start"] = {
            name.removeprefix("eval/"): x
            for name, x in first.items()
            if name.startswith("eval/") and x is not None
        }
    if config.eval.keep_best and done.best_step is not None:
        result.update(metrics=done.best_metrics, best_step=done.best_step)
    if result["metrics"] and (trivial := scores.baseline(data)):
        result["baseline"] = {name: x for name, x in trivial.items() if name in result["metrics"]}
    return result

"""A run on rows of features: a table, arrays or a stream."""

import contextlib
import functools
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._command.config.schema import Config, changed
from jaxvars._command.data.preparing import (
    Batch,
    Prepared,
    Preprocessing,
    default_features,
    prepare_again,
    prepare_for,
)
from jaxvars._command.data.rules import Rules
from jaxvars._command.runs import checks, run_files, run_folder, scores
from jaxvars._command.runs.jobs.job import Job
from jaxvars._command.runs.streams import stream_for
from jaxvars._command.runs.warm_start import Start
from jaxvars._command.tasks import recipe_tasks
from jaxvars._command.tasks.task import OUTPUTS, Task
from jaxvars._distribute.strategy import Strategy
from jaxvars._loop.dataset import Dataset
from jaxvars._loop.evaluation import Evaluator
from jaxvars._loop.fingerprint import AnotherRun
from jaxvars._loop.fitting import CHECKPOINTS
from jaxvars._loop.progress import Stamp
from jaxvars._loop.stepper import FromShapes
from jaxvars._support.reported import ConfigError
from jaxvars._tables.encoding.labels import Quantity
from jaxvars.checkpoint import Manager, metadata
from jaxvars.checkpoint._inner import open_source

#: The key of a checkpoint's metadata that has checksums of the held-out rows.
_HELD_OUT = "held_out"


class RowsJob(Job):
    def __init__(self, config: Config, out: Path | None) -> None:
        self._start = Start(config)
        self.config, data = _prepare(config, out, self._start)
        self._data, self.preprocessing = data, data.preprocessing
        self.task = make_task(self.config, data.preprocessing)
        if probe := self.task.probe(example_row(data.preprocessing)):
            self.hooks = [Stamp(OUTPUTS, probe)]
        arrays = () if config.data.stream else jax.tree.leaves(data.holdout)
        self._held_out = [zlib.crc32(np.ascontiguousarray(array).data) for array in arrays]
        #: Whether a first or a best score is kept, which means nothing beside those of other rows.
        self._keeps_score = bool(config.eval.every or config.eval.at_start)
        stamp = Stamp(_HELD_OUT, lambda _: self._held_out if self._keeps_score else None)
        self.hooks = [*self.hooks, stamp]
        self.description = _describe(config, data)
        kind = "held-out" if data.holdout else "training"
        rows = f"{len((data.holdout or data.train).features)} {kind} rows"
        self.scored_on = "the held-out stream" if config.data.stream else rows

    def batches(self) -> Any:
        return _batches(self.config, self._data, self.task)

    def evaluator(self, strategy: Strategy) -> Evaluator | None:
        rows = rows_to_evaluate(self.config, self._data)
        return None if rows is None else evaluator(self.config, self.task, rows, strategy)

    def init(self, folder: Path) -> Any:
        """A run that resumes has none, and goes on as its checkpoint says."""
        start, task = self._start, self.task
        if latest := Manager(folder / CHECKPOINTS).latest:
            if (scored := metadata(latest).get(_HELD_OUT)) not in (None, self._held_out):
                raise AnotherRun(folder, "the held-out rows have changed")
            self._keeps_score |= scored is not None
            task.resume(lambda: [entry.spec for entry in open_source(latest).entries.values()])
        return FromShapes(functools.partial(start.values, task)) if start.is_needed else None

    def note_what_is_odd(self) -> None:
        checks.note_narrow_inputs(self.config, self._data)

    @functools.cached_property
    def baseline(self) -> tuple[str, dict[str, float]] | None:
        trivial = scores.baseline(self._data)
        return (scores.describe_baseline(self._data), trivial) if trivial else None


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
    return changed(config, "data", features=features) if config.data.features == "auto" else config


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


def _describe(config: Config, data: Prepared) -> str:
    target = data.preprocessing.target
    rows = "a stream" if config.data.stream else f"{len(data.train.features)} rows"
    if target is None or config.model.step:  # A step of the user's own may have any goal.
        return f"Training on {rows}"
    goal = "a regression" if isinstance(target, Quantity) else f"{target.outputs} classes"
    return f"Training for {goal} on {rows}"

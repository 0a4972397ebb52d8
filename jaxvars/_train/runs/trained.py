"""Using the model that a run has left."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxvars._api as jv
from jaxvars import checkpoint
from jaxvars import export as exports
from jaxvars._core.state.state import layout_of
from jaxvars._export import ASSETS, MANIFEST
from jaxvars._export.swapping import locate
from jaxvars._train.config import user_code
from jaxvars._train.config.loading import Overrides
from jaxvars._train.data import raw, sources
from jaxvars._train.data.labels import STANDARDISED, Classes, Quantity
from jaxvars._train.data.preparing import Batch, prepare_for
from jaxvars._train.loop.dataset import Dataset
from jaxvars._train.loop.fitting import BEST
from jaxvars._train.reading import files
from jaxvars._train.reading.table import Table
from jaxvars._train.runs import notices, run_files, training
from jaxvars._train.runs.checkpoints import find_checkpoint
from jaxvars._train.runs.run_files import CONFIG, PREPROCESSING
from jaxvars._train.runs.run_folder import incompatible_changes
from jaxvars._train.support import memory
from jaxvars._train.support.console import note
from jaxvars._train.support.errors import ConfigError
from jaxvars._train.tasks.task import Task
from jaxvars.checkpoint._format import PathLike


def evaluate(run: PathLike, data: Any = None, overrides: Overrides = ()) -> dict[str, float]:
    """Return the metrics of a run's model by name, as `jaxvars evaluate` does, on one device.

    Args:
        run: The run's folder. Its best checkpoint is used if it kept one, and otherwise its latest.
        data: A file, a data frame, a dict of arrays or `(x, y)`. By default, the held-out rows.
        overrides: Config keys to change, such as `data.decimal`, in a dict or as `key=value`.
    """
    saved = _SavedRun(Path(run), overrides)
    config = saved.config
    with saved.model() as (task, state):
        rows = saved.held_out() if data is None else saved.labelled(data)
        if isinstance(rows, Batch):
            notices.if_inputs_are_rounded(config, saved.preprocessing, rows.features)
        return training.evaluator(config, task, rows, jv.get_strategy())(state)


def predict(
    run: PathLike, data: Any, overrides: Overrides = (), *, keep: str | Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Return the column `prediction` and others, such as `probability`, like `jaxvars predict`.

    Args:
        run: The run's folder, or a folder that `jaxvars export` wrote.
        data: A file, a data frame, a dict of arrays or one array. It needs no labels.
        overrides: Config keys to change, such as `data.decimal`, in a dict or as `key=value`.
        keep: Columns of `data` to return too, as text and before the others, such as an ID. One
            whose name the result has already is returned as `input_<name>`.
    """
    folder, stamp = locate(Path(run))
    exported = None if stamp is None else exports.load(run)
    saved = _SavedRun(folder if exported is None else folder / ASSETS, overrides)
    if locate(Path(run)) != (folder, stamp):  # It was replaced between the two reads.
        return predict(run, data, overrides, keep=keep)
    rows = saved.read(data)
    kept = _kept(rows, [keep] if isinstance(keep, str) else keep)
    features = saved.preprocessing.features.encode(rows, saved.config.data)
    notices.if_inputs_are_rounded(saved.config, saved.preprocessing, features)
    batches = Dataset(features, min(len(features), saved.config.eval.batch_size)).once()
    # Wait before copying to the host: if an allocation failed, waiting raises but copying hangs.
    if exported is not None:
        if saved.config.data.is_raw and features.shape[1:] != saved.example.shape[1:]:
            raise ConfigError(
                f"An export takes only rows of length {saved.example.shape[1]}, as in training, "
                f"not {features.shape[1]}. Pad them, or predict with the run."
            )
        parts = [jax.block_until_ready(exported["predict"](x)) for x, _ in batches]
    else:
        with saved.model() as (task, state):
            apply = jax.jit(lambda state, x: jv.transform(task.predict).apply(state, x)[0])
            parts = [jax.block_until_ready(apply(state, x)) for x, _ in batches]
    names = sorted(parts[0], key=lambda name: name != "prediction")
    columns = {name: np.concat([part[name] for part in parts])[: len(features)] for name in names}
    if isinstance(saved.preprocessing.target, Classes):
        columns["prediction"] = np.array(saved.preprocessing.target.names)[columns["prediction"]]
    elif isinstance(saved.preprocessing.target, Quantity) and STANDARDISED in columns:
        # An export from format version 1 has only the float32 prediction.
        columns["prediction"] = saved.preprocessing.target.in_units(columns.pop(STANDARDISED))
    taken = {"row", *columns}
    return {f"input_{name}" if name in taken else name: x for name, x in kept.items()} | columns


def _kept(rows: files.Rows, names: Sequence[str]) -> dict[str, np.ndarray]:
    if not names:
        return {}
    if not isinstance(rows, Table):
        raise ConfigError(f"{rows.source} is not a table, so it has no column to keep.")
    columns = (rows.require(name, "which is to be kept") for name in names)
    return {column.name: np.array(column.texts(), object)[column.codes] for column in columns}


def export(run: Path, out: Path) -> None:
    """Export a run's model as the function `predict`, with its preprocessing and config."""
    saved = _SavedRun(run)
    with saved.model() as (task, state):
        assets = {name: run / name for name in (PREPROCESSING, CONFIG)}
        exports.save(out, state, {"predict": (task.predict, saved.example)}, assets=assets)
    if getattr(saved.preprocessing.features, "on_host", False):
        note(
            "float32 cannot hold this model's raw features. If you call the export's `predict` "
            f"yourself, first subtract `shift` and divide by `scale`, from its {PREPROCESSING}."
        )


class _SavedRun:
    """The config and the preprocessing in a run's folder."""

    def __init__(self, folder: Path, overrides: Overrides = ()) -> None:
        if (folder / MANIFEST).exists():
            raise ConfigError(f"{folder} is an export, which can only predict. Pass the run.")
        if not (folder / CONFIG).is_file():
            raise ConfigError(f"{folder} is not a run: it has no {CONFIG}. Pass a run's folder.")
        if not (folder / PREPROCESSING).is_file():
            raise ConfigError(f"The run in {folder} saved no model. Train it again.")
        self._folder, self._overrides = folder, overrides
        self.config = run_files.read_config(folder, overrides)
        self.preprocessing = run_files.read_preprocessing(folder)
        features = self.preprocessing.features
        dtype = getattr(features, "dtype", "int32" if features.kind == "entries" else "float32")
        self.example = np.zeros((1, *features.shape), dtype)

    @contextlib.contextmanager
    def model(self) -> Iterator[tuple[Task, jv.State]]:
        """Yield the task and its trained state. Inside, the user's modules can be imported."""
        no_model = ConfigError(
            f"The run in {self._folder} has no model to use: its model.step never called the one "
            "that it was given. Read its variables with `jv.checkpoint.load`."
        )

        def check(skipped: checkpoint.Skipped) -> None:
            # Saved slots and counters go unused, and jaxvars' own `_` variables may be absent.
            missing = tuple(name for name in skipped.missing if not name.startswith("_"))
            if self.config.model.step and len(missing) == sum(x[0] != "_" for x in like) > 0:
                raise no_model
            if problems := checkpoint.Skipped(missing, (), skipped.misshapen):
                raise ConfigError(
                    f"The model is not the one that {self._folder} saved:\n{problems}"
                )

        with user_code.importing_from(self.config.python_path):
            task = training.make_task(self.config, self.preprocessing)
            if task.ignores_model(self.example):
                raise no_model
            init, arguments = jv.transform(task.predict).init, (jax.random.key(0), self.example)
            memory.check_variables(layout_of(jax.eval_shape(init, *arguments)).specs.values())
            like = init(*arguments)
            if (path := find_checkpoint(self._folder, prefer_best=True)).name == BEST:
                state = checkpoint.restore(path, like, partial=check)
            else:
                state = checkpoint.Manager(path.parent).restore(like, partial=check)
            self._check_is_same_run()
            yield task, state

    def _check_is_same_run(self) -> None:
        """Refuse a folder that a new run took over while it was read, as readers take no lock."""
        now = _SavedRun(self._folder, self._overrides)
        if now.preprocessing != self.preprocessing or incompatible_changes(self.config, now.config):
            raise ConfigError(
                f"A new run replaced the one in {self._folder} while it was being read. Try "
                "again, or pass the earlier run, which is now in a folder named `previous` there."
            )

    def read(self, data: Any) -> files.Rows:
        config, names = self.config.data, self.preprocessing.names
        if config.is_raw:
            return raw.features_in(data, config)
        if isinstance(data, str | os.PathLike):
            parts = files.read(Path(data), config, [*names, *filter(None, [config.label])])
        else:
            parts = sources.from_python("the data", data, config.label or next(iter(names), None))
        rows = parts.main if parts.test is None else parts.test
        return files.with_integers_rounded(rows) if self.preprocessing.version == 1 else rows

    def labelled(self, data: Any) -> Batch:
        config = self.config.data
        if not config.is_raw:
            return self.preprocessing.encode(self.read(data), config)
        source = "the data"
        if isinstance(data, str | os.PathLike):
            source, data = os.fspath(data), raw.read_file(data, config)[-1]
        rows = self.preprocessing.encode_raw(source, data, config)
        raw.check_has_label(source, rows.labels)
        return rows

    def held_out(self) -> Any:
        data = prepare_for(self.config, self.preprocessing.version, self.preprocessing)
        if data.preprocessing != self.preprocessing:
            raise ConfigError(
                "The run's data has changed since it was trained, so its held-out rows are no "
                "longer known. Pass the file to evaluate on. If the file is the same, but its "
                "encoding was guessed, set data.encoding."
            )
        if (rows := training.rows_to_evaluate(self.config, data)) is None:
            raise ConfigError("The run's stream holds no batches out. Pass a file to evaluate on.")
        return rows

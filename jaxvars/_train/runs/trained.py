"""Using the model that a run has left."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxvars._api as jv
from jaxvars import checkpoint
from jaxvars import export as exports
from jaxvars._export import ASSETS, MANIFEST
from jaxvars._export.swapping import locate
from jaxvars._train.config import user_code
from jaxvars._train.config.loading import Overrides
from jaxvars._train.data import files, sources
from jaxvars._train.data.labels import STANDARDISED, Classes, Quantity
from jaxvars._train.data.preparing import Batch, prepare_for
from jaxvars._train.loop.dataset import Dataset
from jaxvars._train.loop.fitting import BEST
from jaxvars._train.runs import notices, run_files, training
from jaxvars._train.runs.checkpoints import find_checkpoint
from jaxvars._train.runs.run_files import CONFIG, PREPROCESSING
from jaxvars._train.runs.run_folder import binding_changes
from jaxvars._train.support import memory
from jaxvars._train.support.console import note
from jaxvars._train.support.errors import ConfigError
from jaxvars._train.tasks.task import Task
from jaxvars.checkpoint._format import PathLike


def evaluate(run: PathLike, data: Any = None, overrides: Overrides = ()) -> dict[str, float]:
    """`jaxvars evaluate` from Python: the metrics of a run's model, on one device.

    Args:
        run: The run's folder. Its best checkpoint is used if it kept one, and else its latest.
        data: A file, a data frame, a dict of arrays or `(x, y)`. By default, the held-out rows.
        overrides: Config keys to change, such as `data.decimal`.
    """
    record = _Record(Path(run), overrides)
    config = record.config
    with record.model() as (task, state):
        rows = (
            record.held_out()
            if data is None
            else record.learnt.encode(record.read(data), config.data)
        )
        notices.if_inputs_are_rounded(config, record.learnt, rows.features)
        return training.evaluator(config, task, rows, jv.get_strategy())(state)


def predict(run: PathLike, data: Any, overrides: Overrides = ()) -> dict[str, np.ndarray]:
    """`jaxvars predict` from Python: the column `prediction`, and others such as `probability`.

    The arguments are those of `evaluate`, but `run` may also be a run's export, and `data` needs no
    labels and may be one array.
    """
    folder, stamp = locate(Path(run))
    exported = None if stamp is None else exports.load(run)
    record = _Record(folder if exported is None else folder / ASSETS, overrides)
    if locate(Path(run)) != (folder, stamp):  # One export's weights, and another's preprocessing.
        return predict(run, data, overrides)
    features = record.learnt.features.encode(record.read(data), record.config.data)
    notices.if_inputs_are_rounded(record.config, record.learnt, features)
    batches = Dataset(features, min(len(features), record.config.eval.batch_size)).once()
    # Waiting raises if an allocation failed. Copying a result to the host would never return.
    if exported is not None:
        parts = [jax.block_until_ready(exported["predict"](x)) for x, _ in batches]
    else:
        with record.model() as (task, state):
            apply = jax.jit(lambda state, x: jv.transform(task.predict).apply(state, x)[0])
            parts = [jax.block_until_ready(apply(state, x)) for x, _ in batches]
    names = sorted(parts[0], key=lambda name: name != "prediction")
    columns = {name: np.concat([part[name] for part in parts])[: len(features)] for name in names}
    if isinstance(record.learnt.target, Classes):
        columns["prediction"] = np.array(record.learnt.target.names)[columns["prediction"]]
    elif isinstance(record.learnt.target, Quantity) and STANDARDISED in columns:
        # An export from format version 1 has only the float32 prediction.
        columns["prediction"] = record.learnt.target.in_units(columns.pop(STANDARDISED))
    return columns


def export(run: Path, out: Path) -> None:
    """Export a run's model as the function `predict`, with its preprocessing and config."""
    record = _Record(run)
    with record.model() as (task, state):
        assets = {name: run / name for name in (PREPROCESSING, CONFIG)}
        exports.save(out, state, {"predict": (task.predict, record.example)}, assets=assets)
    if getattr(record.learnt.features, "on_host", False):
        note(
            "float32 cannot hold this model's raw features. If you call the export's `predict` "
            f"yourself, first subtract `shift` and divide by `scale`, from its {PREPROCESSING}."
        )


class _Record:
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
        self.learnt = run_files.read_preprocessing(folder)
        features = self.learnt.features
        self.example = np.zeros((1, *features.shape), "i4" if features.kind == "entries" else "f4")

    @contextlib.contextmanager
    def model(self) -> Iterator[tuple[Task, jv.State]]:
        """The task and its trained state, while the user's modules can be imported."""

        def check(skipped: checkpoint.Skipped) -> None:
            # Slots and counters are extra, and a model that draws no keys saved no stream.
            missing = tuple(name for name in skipped.missing if not name.startswith("_"))
            if problems := checkpoint.Skipped(missing, (), skipped.misshapen):
                raise ConfigError(
                    f"The model is not the one that {self._folder} saved:\n{problems}"
                )

        with user_code.importing_from(self.config.python_path):
            task = training.make_task(self.config, self.learnt)
            init, arguments = jv.transform(task.predict).init, (jax.random.key(0), self.example)
            memory.check_variables(jax.eval_shape(init, *arguments)._layout.specs.values())
            like = init(*arguments)
            if (path := find_checkpoint(self._folder, prefer_best=True)).name == BEST:
                state = checkpoint.restore(path, like, partial=check)
            else:
                state = checkpoint.Manager(path.parent).restore(like, partial=check)
            self._check_is_same_run()
            yield task, state

    def _check_is_same_run(self) -> None:
        """Refuse one run's weights with another's preprocessing. Readers take no lock."""
        now = _Record(self._folder, self._overrides)
        if now.learnt != self.learnt or binding_changes(self.config, now.config):
            raise ConfigError(
                f"A new run replaced the one in {self._folder} while it was being read. Try "
                "again, or pass the earlier run, which is now in a folder named `previous` there."
            )

    def read(self, data: Any) -> files.Rows:
        config = self.config.data
        if not isinstance(data, str | os.PathLike):
            label = config.label or next(iter(self.learnt.names), None)
            parts = sources.from_python("the data", data, label)
        else:
            parts = files.read(
                Path(data), config, [*self.learnt.names, *filter(None, [config.label])]
            )
        rows = parts.main if parts.test is None else parts.test
        return files.with_integers_rounded(rows) if self.learnt.version == 1 else rows

    def held_out(self) -> Batch:
        data = prepare_for(self.config, self.learnt.version)
        if data.preprocessing != self.learnt:
            raise ConfigError(
                "The run's data has changed since it was trained, so its held-out rows are no "
                "longer known. Pass the file to evaluate on."
            )
        return data.holdout or data.train

"""Using the model that a run has left."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxvars._api as jv
from jaxvars import export as exports
from jaxvars._command.config.loading import Overrides
from jaxvars._command.config.schema import FORMATS
from jaxvars._command.data.preparing import Batch
from jaxvars._command.runs import checks, run_files
from jaxvars._command.runs.jobs.rows import evaluator, example_row
from jaxvars._command.runs.language import exporting
from jaxvars._command.runs.language.using import FineTuned
from jaxvars._command.runs.run_files import PREPROCESSING
from jaxvars._command.runs.saved_run import SavedInputs, SavedRun
from jaxvars._export import ASSETS
from jaxvars._export.manifest import locate
from jaxvars._loop.dataset import Dataset
from jaxvars._storage.files import PathLike
from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars._tables.encoding.labels import STANDARDISED, Classes, Quantity
from jaxvars._tables.reading import files
from jaxvars._tables.reading.table import Table


def evaluate(
    run: PathLike, data: Any = None, overrides: Overrides = (), *, trust: bool = False
) -> dict[str, float]:
    """Return the metrics of a run's model by name, as `jaxvars evaluate` does, on one device.

    Args:
        run: The run's folder. Its best checkpoint is used if it kept one, and otherwise its latest.
        data: A file, a data frame, a dict of arrays or `(x, y)`. By default, the held-out rows.
        overrides: Config keys to change, such as `data.decimal`, in a dict or as `key=value`.
        trust: Whether to import the code that the run names, even if you did not train it.
    """
    saved = SavedRun(Path(run), overrides, trusted=trust)
    if saved.preprocessing.base:
        return FineTuned(saved).evaluate(data)
    with saved.importing(*["data.name"] * (data is None)):
        rows = saved.held_out() if data is None else saved.labelled(data)
        with saved.model(rows.features if isinstance(rows, Batch) else None) as (task, state):
            return evaluator(saved.config, task, rows, jv.get_strategy())(state)


def predict(
    run: PathLike,
    data: Any,
    overrides: Overrides = (),
    *,
    keep: str | Sequence[str] = (),
    trust: bool = False,
) -> dict[str, np.ndarray]:
    """Return the column `prediction` and others, such as `probability`, like `jaxvars predict`.

    Args:
        run: The run's folder, or a folder that `jaxvars export` wrote.
        data: A file, a data frame, a dict of arrays or one array. It needs no labels. A language
            model takes a file of questions, and gives its answers and `cut_off`.
        overrides: Config keys to change, such as `data.decimal`, in a dict or as `key=value`.
        keep: Columns of `data` to return too, as text and before the others, such as an ID. One
            whose name the result has already is returned as `input_<name>`.
        trust: Whether to import the code that the run names, even if you did not train it.
    """
    folder, stamp = locate(Path(run))
    if stamp is None:
        saved: SavedInputs = SavedRun(folder, overrides, trusted=trust)
    else:
        exported = exports.load(run)
        saved = SavedInputs(*run_files.read_assets(folder / ASSETS, overrides))
    if locate(Path(run)) != (folder, stamp):  # It was replaced between the two reads.
        return predict(run, data, overrides, keep=keep, trust=trust)
    keep = [keep] if isinstance(keep, str) else keep
    if isinstance(saved, SavedRun) and saved.preprocessing.base:
        return _joined(*FineTuned(saved).predict(data, keep))
    rows = saved.read(data)
    kept = _kept(rows, keep)
    features = saved.preprocessing.features.encode(rows, saved.config.data)
    batches = Dataset(features, min(len(features), saved.config.eval.batch_size)).once()
    # Wait before copying to the host: if an allocation failed, waiting raises but copying hangs.
    if isinstance(saved, SavedRun):
        with saved.model(features) as (task, state):
            apply = jax.jit(lambda state, x: jv.transform(task.predict).apply(state, x)[0])
            parts = [jax.block_until_ready(apply(state, x)) for x, _ in batches]
    else:
        _check_export_takes(features, saved)
        parts = [jax.block_until_ready(exported["predict"](x)) for x, _ in batches]
    names = sorted(parts[0], key=lambda name: name != "prediction")
    columns = {name: np.concat([part[name] for part in parts])[: len(features)] for name in names}
    if isinstance(saved.preprocessing.target, Classes):
        columns["prediction"] = np.array(saved.preprocessing.target.names)[columns["prediction"]]
    elif isinstance(saved.preprocessing.target, Quantity) and STANDARDISED in columns:
        # Without that column, an export has only the float32 prediction.
        columns["prediction"] = saved.preprocessing.target.in_units(columns.pop(STANDARDISED))
    return _joined(kept, columns)


def _joined(kept: dict[str, np.ndarray], columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    taken = {"row", *columns}
    return {f"input_{name}" if name in taken else name: x for name, x in kept.items()} | columns


def _check_export_takes(features: np.ndarray, saved: SavedInputs) -> None:
    shape = tuple(saved.preprocessing.features.shape)
    if saved.config.data.is_raw and features.shape[1:] != shape:
        raise ConfigError(
            f"An export takes only rows of length {shape[0]}, as in training, not "
            f"{features.shape[1]}. Pad them, or predict with the run."
        )
    if checks.rounds(features, saved.config, saved.preprocessing):
        raise ConfigError(
            f"This export takes its inputs as {saved.config.precision}, which would round some of "
            "these whole numbers, as they are larger than training saw. Predict with the run, "
            "which keeps them exact."
        )


def _kept(rows: files.Rows, names: Sequence[str]) -> dict[str, np.ndarray]:
    if not names:
        return {}
    if not isinstance(rows, Table):
        raise ConfigError(f"{rows.source} is not a table, so it has no column to keep.")
    columns = (rows.require(name, "which is to be kept") for name in names)
    return {column.name: np.array(column.texts(), object)[column.codes] for column in columns}


def export(
    run: Path, out: Path | None, format: str | None, overrides: Overrides, *, trust: bool
) -> Path:
    """Export a run's model, and return the folder."""
    saved = SavedRun(run, overrides, trusted=trust)
    if saved.preprocessing.base:
        format = format or FORMATS[0]
        exporting.export(FineTuned(saved), format, out := out or run / format)
    elif format or overrides:
        raise ConfigError(
            f"--format and keys are for the run of a language model, and {run} trained model.name="
            f"{saved.config.model.name}. Leave them out."
        )
    else:
        _export_function(saved, out := out or run / "export")
    return out


def _export_function(saved: SavedRun, out: Path) -> None:
    """Export the function `predict`, with what it takes to read rows for it."""
    with saved.model() as (task, state), tempfile.TemporaryDirectory() as folder:
        assets = run_files.write_assets(Path(folder), saved.config, saved.preprocessing)
        functions = {"predict": (task.predict, example_row(saved.preprocessing))}
        exports.save(out, state, functions, assets=assets)
    if getattr(saved.preprocessing.features, "on_host", False):
        note(
            "float32 cannot hold this model's raw features. If you call the export's `predict` "
            f"yourself, first subtract `shift` and divide by `scale`, from its {PREPROCESSING}."
        )

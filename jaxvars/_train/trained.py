"""Using the model that a run has left."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pydantic

import jaxvars as jv
from jaxvars._train import config as configs
from jaxvars._train import runs, user_code
from jaxvars._train.data import files, sources
from jaxvars._train.data.preparing import Batch, Preprocessing, prepare_for
from jaxvars._train.dataset import Dataset
from jaxvars._train.listing import find_checkpoint
from jaxvars._train.loop import BEST, CHECKPOINTS
from jaxvars._train.run_folder import CONFIG, PREPROCESSING
from jaxvars._train.schema import ConfigError

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Sequence[str]


def evaluate(run: PathLike, data: Any = None, overrides: Overrides = ()) -> dict[str, float]:
    """`jaxvars evaluate` from Python: the metrics of a run's model, on one device.

    Args:
        run: The run's folder. Its best checkpoint is used if it kept one, and else its latest.
        data: A file, a data frame, a dict of arrays or `(x, y)`. By default, the held-out rows.
        overrides: Config keys to change, such as `data.decimal`.
    """
    model = Trained(Path(run), overrides)
    with user_code.importing_from(model.config.python_path):
        if data is None:
            rows = model.held_out()
        else:
            rows = model.preprocessing.encode(model.read(data), model.config.data)
        return runs.evaluator(model.config, model.task, rows, jv.get_strategy())(model.state)


def predict(run: PathLike, data: Any, overrides: Overrides = ()) -> dict[str, np.ndarray]:
    """`jaxvars predict` from Python: the column `prediction`, and for classes `probability`.

    The arguments are those of `evaluate`, but `data` needs no labels, and may be one array.
    """
    model = Trained(Path(run), overrides)
    features = model.preprocessing.features.encode(model.read(data), model.config.data)
    batches = Dataset(features, min(len(features), model.config.eval.batch_size)).once()
    apply = jax.jit(lambda state, x: model.forward.apply(state, x)[0])
    with user_code.importing_from(model.config.python_path):
        parts = [apply(model.state, x) for x, _ in batches]
    return model.task.decode(jax.tree.map(lambda *x: np.concat(x)[: len(features)], *parts))


class Trained:
    """A run's config, preprocessing, task and weights."""

    def __init__(self, folder: Path, overrides: Overrides = ()) -> None:
        if not (folder / CONFIG).is_file():
            raise ConfigError(f"{folder} is not a run: it has no {CONFIG}. Pass a run's folder.")
        if not (folder / PREPROCESSING).is_file():
            raise ConfigError(f"The run in {folder} saved no model. Train it again.")
        self.config = configs.load(folder / CONFIG, overrides)
        try:
            self.preprocessing = Preprocessing.model_validate_json(
                (folder / PREPROCESSING).read_bytes()
            )
        except pydantic.ValidationError as error:
            raise ConfigError(
                f"{folder / PREPROCESSING} is damaged, or from a later jaxvars: {error}"
            ) from None
        self.example = np.zeros((1, *self.preprocessing.features.shape), np.float32)
        with user_code.importing_from(self.config.python_path):
            self.task = runs.make_task(self.config, self.preprocessing)
            self.forward = jv.transform(self.task.outputs)
            self.state = self._restore(folder, self.forward.init(jax.random.key(0), self.example))

    def read(self, data: Any) -> files.Rows:
        config = self.config.data
        if not isinstance(data, str | os.PathLike):
            label = config.label or next(iter(self.preprocessing.names), None)
            parts = sources.from_python("the data", data, label)
        else:
            expected = [*self.preprocessing.names, *filter(None, [config.label])]
            parts = files.read(Path(data), config, expected)
        return parts.main if parts.test is None else parts.test

    def held_out(self) -> Batch:
        data = prepare_for(self.config)
        if data.preprocessing != self.preprocessing:
            raise ConfigError(
                "The run's data has changed since it was trained, so its held-out rows are no "
                "longer known. Pass the file to evaluate on."
            )
        return data.holdout or data.train

    def _restore(self, folder: Path, like: jv.State) -> jv.State:
        def check(skipped: jv.checkpoint.Skipped) -> None:
            # Slots and counters are extra, and a model that draws no keys saved no stream.
            missing = tuple(name for name in skipped.missing if not name.startswith("_"))
            if problems := jv.checkpoint.Skipped(missing, (), skipped.misshapen):
                raise ConfigError(f"The model is not the one that {folder} saved:\n{problems}")

        if (path := find_checkpoint(folder, prefer_best=True)).name == BEST:
            return jv.checkpoint.restore(path, like, partial=check)
        return jv.checkpoint.Manager(folder / CHECKPOINTS).restore(like, partial=check)

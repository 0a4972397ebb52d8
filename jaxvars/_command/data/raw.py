"""Data that reaches the model as it is: sequences of token ids, and streams of batches."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from jaxvars._command.config import user_code
from jaxvars._command.config.schema import Config
from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading import files

Pair = tuple[np.ndarray, np.ndarray]


class RawFeatures(pydantic.BaseModel):
    kind: Literal["raw"] = "raw"
    shape: list[int]
    dtype: Literal["int32", "float32"]
    scales: ClassVar[bool] = False

    @classmethod
    def like(cls, x: np.ndarray) -> "RawFeatures":
        return cls(shape=list(x.shape[1:]), dtype="int32" if x.dtype.kind in "iu" else "float32")

    def encode(self, rows: Any, config: DataConfig) -> np.ndarray:
        x = np.asarray(getattr(rows, "features", None))
        fits = x.ndim == len(self.shape) + 1 and list(x.shape[2:]) == self.shape[1:]  # Any length.
        if not (fits and np.can_cast(x.dtype, self.dtype, "same_kind")):
            raise ConfigError(
                f"The model takes an array of {self.dtype} rows like {self.shape}, but was given "
                f"{x.dtype}{list(x.shape)}."
            )
        return _narrowed(x, self.dtype)

    def on_device(self, x: jax.Array) -> jax.Array:
        return jnp.asarray(x, self.dtype)


class Numbered(pydantic.BaseModel):
    """Classes by number: one for each row, or for each position. A negative one is masked."""

    kind: Literal["numbered"] = "numbered"
    outputs: int
    per_position: bool

    def decode(self, outputs: jax.Array) -> dict[str, jax.Array]:
        return {"prediction": outputs.argmax(-1), "probability": jax.nn.softmax(outputs).max(-1)}


def _narrowed(x: np.ndarray, dtype: str) -> np.ndarray:
    narrow = x.astype(dtype)
    if dtype == "int32" and (narrow != x).any():
        raise ConfigError(f"The data has {x[narrow != x][0]}, which does not fit in 32 bits.")
    return narrow


def pair_of(source: str, batch: Any, config: DataConfig, classes: int | None = None) -> Pair:
    """The features and the labels of `(x, y)` or `(x, y, mask)`. A masked label becomes -1."""
    parts = batch
    if isinstance(batch, Mapping):
        parts = [batch.get("x"), batch.get("y"), *([batch["mask"]] if "mask" in batch else [])]
    is_pair = isinstance(parts, tuple | list) and len(parts) in (2, 3)
    x, y, *masks = map(np.asarray, parts) if is_pair else (np.array(None),) * 2
    is_number, axes = config.task == "regression", 1 + (config.task == "sequence")
    kinds_fit = x.dtype.kind in "biuf" and y.dtype.kind in ("iuf" if is_number else "biu")
    shapes_fit = y.ndim == axes and x.shape[:1] == y.shape[:1]
    if not (kinds_fit and shapes_fit) or any(is_number or m.shape != y.shape for m in masks):
        raise ConfigError(
            f"{source} must give `(x, y)`, where y has {'numbers' if is_number else 'integers'} of "
            f"shape [{', '.join(['rows', 'time'][:axes])}], not "
            f"{jax.tree.map(np.shape, batch)!s:.80}. Classes may be followed by a mask of that "
            "shape. For [rows, time], set data.task=sequence."
        )
    if is_number:
        return x, y.astype(np.float32)
    y, classes = _narrowed(y, "int32"), classes or config.classes
    for mask in masks:
        if not np.isin(mask, (0, 1)).all():
            raise ConfigError(f"The mask of {source} must hold booleans, or only 0 and 1.")
        y = np.where(mask, y, -1)
    if classes and y.max(initial=0) >= classes:
        raise ConfigError(
            f"{source} has the label {y.max()}, but the model has {classes} classes, from 0. "
            "Check data.classes."
        )
    return x, y


def check_has_label(source: str, labels: Any) -> None:
    """Refuse rows whose metrics would be means over nothing."""
    if not (labels.size if labels.dtype.kind == "f" else (labels >= 0).any()):
        raise ConfigError(f"There is no label in {source} that is not masked.")


def read_sequences(config: DataConfig) -> list[Pair]:
    """The training pair, and the held-out one if it is given apart."""
    given: Any
    if ":" in config.name:
        source, given = config.name, user_code.call("data.name", config.name, **config.options)
        is_split = isinstance(given, tuple) and all(isinstance(x, tuple | Mapping) for x in given)
        parts = list(given) if is_split and len(given) == 2 else [given]
    elif config.name == "file" and config.path:
        source, parts = config.path, read_file(config.path, config)
    else:
        raise ConfigError("Set data.path to an .npz file, or data.name to a module:function.")
    pairs = [pair_of(source, part, config) for part in parts]
    if config.test_path:
        pairs[1:] = [pair_of(config.test_path, read_file(config.test_path, config)[-1], config)]
    return pairs


def read_file(path: Any, config: DataConfig) -> list[dict[str, np.ndarray]]:
    """An .npz file's `x`, `y` and `mask`, and then its `x_test` and so on, if it has them."""
    named = files.read_arrays(Path(path), config)
    main = {name.removesuffix("_train"): x for name, x in named.items()}
    test = {name.removesuffix("_test"): x for name, x in named.items() if name.endswith("_test")}
    if "x" not in main:
        raise ConfigError(f"{path} must hold an array named x, but has {', '.join(named)}.")
    return [main, test] if "x" in test else [main]


def features_in(data: Any, config: DataConfig) -> files.Arrays:
    """The features in a file, a batch or an array."""
    if isinstance(data, str | os.PathLike):
        data = read_file(data, config)[-1]
    if isinstance(data, tuple | Mapping):
        data = data[0] if isinstance(data, tuple) else data.get("x")
    return files.arrays_of("the data", data)._replace(features=np.asarray(data))


def open_stream(config: Config, split: str) -> Iterable[Any] | None:
    """The batches of "train" or "holdout". There need be none of the second."""
    size, data = config.batch_size if split == "train" else config.eval.batch_size, config.data
    source = user_code.call("data.name", data.name, split, size, **data.options)
    if source is None and split == "holdout":
        return None
    if not isinstance(source, Iterable) or isinstance(source, tuple | Mapping | np.ndarray):
        raise ConfigError(
            f"With data.stream, {data.name}(split, batch_size) must return an iterable of "
            f"batches, such as a generator, not a {type(source).__name__}."
        )
    return source

"""Data that reaches the model as it is: sequences of token ids, and streams of batches."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from jaxvars._core.support.convert import check_fits
from jaxvars._train.config import user_code
from jaxvars._train.config.schema import Config, DataConfig
from jaxvars._train.support.errors import ConfigError


class RawFeatures(pydantic.BaseModel):
    kind: Literal["raw"] = "raw"
    shape: list[int]
    dtype: Literal["int32", "float32"]

    @classmethod
    def like(cls, x: np.ndarray) -> "RawFeatures":
        return cls(shape=list(x.shape[1:]), dtype="int32" if x.dtype.kind in "iu" else "float32")

    def encode(self, rows: Any, config: DataConfig) -> np.ndarray:
        x = np.asarray(getattr(rows, "features", None))
        if x.ndim != len(self.shape) + 1 or not np.can_cast(x.dtype, self.dtype, "same_kind"):
            raise ConfigError(
                f"The model takes an array of {self.dtype} rows like {self.shape}, but was given "
                f"{x.dtype}{list(x.shape)}."
            )
        return check_fits(x).astype(self.dtype)

    def on_device(self, x: jax.Array) -> jax.Array:
        return jnp.asarray(x, self.dtype)


class Numbered(pydantic.BaseModel):
    """Classes by number: one for each row, or for each position. A negative one is masked."""

    kind: Literal["numbered"] = "numbered"
    outputs: int
    per_position: bool

    def decode(self, outputs: jax.Array) -> dict[str, jax.Array]:
        return {"prediction": outputs.argmax(-1), "probability": jax.nn.softmax(outputs).max(-1)}


def pair_of(source: str, batch: Any, config: DataConfig) -> tuple[np.ndarray, np.ndarray]:
    """The features and the labels of `(x, y)` or `(x, y, mask)`. A masked label becomes -1."""
    is_pair = isinstance(batch, tuple | list) and len(batch) in (2, 3)
    x, y, *masks = map(np.asarray, batch) if is_pair else (np.array(None),) * 2
    is_number, axes = config.task == "regression", 1 + (config.task == "sequence")
    kinds_fit = x.dtype.kind in "biuf" and y.dtype.kind in ("iuf" if is_number else "iu")
    shapes_fit = y.ndim == axes and x.shape[:1] == y.shape[:1]
    if not (kinds_fit and shapes_fit) or any(is_number or m.shape != y.shape for m in masks):
        raise ConfigError(
            f"{source} must give `(x, y)`, where y has {'numbers' if is_number else 'integers'} of "
            f"shape {['rows', 'time'][:axes]}, not {jax.tree.map(np.shape, batch)!s:.80}. "
            "Classes may be followed by a mask of that shape. For [rows, time], set "
            "data.task=sequence."
        )
    if is_number:
        return x, y.astype(np.float32)
    y = np.where(masks[0], y.astype(np.int64), -1) if masks else y
    if config.classes and y.size and y.max() >= config.classes:
        raise ConfigError(f"{source} has the label {y.max()}, but data.classes={config.classes}.")
    return x, check_fits(y).astype(np.int32)


def read_sequences(config: DataConfig) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training pair, and the held-out one if it is given apart."""
    if ":" not in config.name:
        return [read_file(x, config) for x in (config.path, *filter(None, [config.test_path]))]
    given = user_code.call("data.name", config.name, **config.options)
    is_split = isinstance(given, tuple) and all(isinstance(part, tuple) for part in given)
    return [pair_of(config.name, part, config) for part in (given if is_split else [given])]


def read_file(path: Any, config: DataConfig) -> tuple[np.ndarray, np.ndarray]:
    return pair_of(str(path), read_arrays(path, "x", "y", optional=["mask"]), config)


def read_arrays(path: Any, *names: str, optional: Iterable[str] = ()) -> list[np.ndarray]:
    if not (path and Path(path).suffix == ".npz" and Path(path).is_file()):
        raise ConfigError(f"Sequences come from a module:function or an .npz file, not {path}.")
    try:
        with np.load(path, allow_pickle=False) as file:
            return [file[name] for name in (*names, *(x for x in optional if x in file))]
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ConfigError(f"{path} must hold the arrays {', '.join(names)}: {error}") from None


def open_stream(config: Config, split: str) -> Iterable[Any] | None:
    """The batches of "train" or "holdout". There need be none of the second."""
    size, data = config.batch_size if split == "train" else config.eval.batch_size, config.data
    source = user_code.call("data.name", data.name, split, size, **data.options)
    if source is None and split == "holdout":
        return None
    if not isinstance(source, Iterable) or isinstance(source, tuple | np.ndarray):
        raise ConfigError(
            f"With data.stream, {data.name}(split, batch_size) must return an iterable of "
            f"batches, such as a generator, not a {type(source).__name__}."
        )
    return source

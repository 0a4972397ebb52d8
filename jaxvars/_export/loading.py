"""Reading an export."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars import checkpoint
from jaxvars._core.convert import convert
from jaxvars._core.errors import did_you_mean
from jaxvars._export import ASSETS, MANIFEST, VERSION, WEIGHTS
from jaxvars.checkpoint._format import CorruptCheckpoint, LaterFormat, PathLike, verify_files


class Export(Mapping[str, Callable[..., Any]]):
    """The functions of an export, by name. They share its weights, on the default device."""

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], assets: dict[str, Path]
    ) -> None:
        self._functions, self._assets = functions, assets

    @property
    def assets(self) -> dict[str, Path]:
        """The path of each asset file, by name."""
        return dict(self._assets)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self._functions:
            raise KeyError(f"The export has no function {name!r}.{did_you_mean(name, self)}")
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def __repr__(self) -> str:
        return f"Export(functions={list(self)}, assets={list(self._assets)})"


def load(path: PathLike) -> Export:
    """An export's functions. They need neither the model's code nor a strategy.

    A damaged file raises `jv.checkpoint.CorruptCheckpoint`, with its path.
    """
    folder = Path(path).absolute()
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} is not an export: it has no {MANIFEST}.")
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        later = content["version"] > VERSION
        if not later:
            files, entries, assets = content["files"], content["functions"], content["assets"]
    except (ValueError, LookupError, TypeError):
        raise CorruptCheckpoint(
            f"The export is damaged: {folder / MANIFEST} is unreadable."
        ) from None
    if later:
        raise LaterFormat(
            f"{folder} has format version {content['version']}, but this jaxvars reads versions up "
            f"to {VERSION}. Upgrade jaxvars."
        )
    verify_files(folder, files)
    weights = jax.device_put(checkpoint.load(folder / WEIGHTS))
    functions = {
        name: _function(name, folder / entry["file"], [weights[x] for x in entry["weights"]])
        for name, entry in entries.items()
    }
    return Export(functions, {name: folder / ASSETS / name for name in assets})


def _function(name: str, file: Path, weights: list[jax.Array]) -> Callable[..., Any]:
    exported: Any = jax.export.deserialize(bytearray(file.read_bytes()))
    (_, *wanted), _ = exported.in_tree.unflatten(exported.in_avals)
    compiled = jax.jit(exported.call)

    def fitted(like: Any, value: Any) -> jax.Array:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
        sizes = zip(like.shape, array.shape, strict=False)
        fits = array.ndim == like.ndim and all(a == b or not isinstance(a, int) for a, b in sizes)
        if not fits or (
            jnp.issubdtype(array.dtype, jnp.inexact) > jnp.issubdtype(like.dtype, jnp.inexact)
        ):
            raise ValueError(
                f"{name!r} takes {like.str_short()}, not {array.dtype}{list(array.shape)}."
            )
        if like.dtype == bool or jnp.issubdtype(like.dtype, jnp.integer):
            return convert(array, like.dtype, name, cast=True)  # Refuses what would wrap.
        return jnp.asarray(array, like.dtype)

    def call(*args: Any) -> Any:
        if len(args) != len(wanted):
            raise TypeError(f"{name!r} takes {len(wanted)} argument(s), not {len(args)}.")
        return compiled(weights, *jax.tree.map(fitted, wanted, list(args)))

    return call

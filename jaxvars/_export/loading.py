"""Reading an export."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._export import ASSETS, MANIFEST, WEIGHTS
from jaxvars._export.manifest import Manifest, locate, read_manifest
from jaxvars._export.migrations import check_weights
from jaxvars._storage.errors import CorruptCheckpoint, LaterFormat
from jaxvars._storage.files import PathLike
from jaxvars._storage.integrity import verify_files
from jaxvars._storage.rereading import retrying, unless_replaced
from jaxvars._support.convert import convert
from jaxvars._support.spelling import did_you_mean
from jaxvars.checkpoint._inner import open_source


class Export(Mapping[str, Callable[..., Any]]):
    """The functions of an export, by name. They share its weights, on the default device."""

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], path: Path, manifest: Manifest
    ) -> None:
        self._functions, self._path, self._manifest = functions, path, manifest

    @property
    def assets(self) -> dict[str, Path]:
        """The path of each asset file, by name. It raises if a later export has changed them."""
        folder, stamp = locate(self._path)
        names = self._manifest.assets
        if stamp != self._manifest.stamp:
            files = [f"{ASSETS}/{name}" for name in names]
            try:
                verify_files(folder, {file: self._manifest.files[file] for file in files})
            except (CorruptCheckpoint, OSError):
                raise OSError(
                    f"{self._path} has been replaced since it was loaded, and its assets no longer "
                    "belong to these functions. Load it again."
                ) from None
        return {name: folder / ASSETS / name for name in names}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self._functions:
            raise KeyError(f"The export has no function {name!r}.{did_you_mean(name, self)}")
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def __repr__(self) -> str:
        return f"Export(functions={list(self)}, assets={self._manifest.assets})"


def load(path: PathLike) -> Export:
    """An export's functions. They need neither the model's code nor a strategy.

    A damaged file raises `jv.checkpoint.CorruptCheckpoint`, with its path.
    """
    path = Path(path).absolute()
    manifest, programs, weights = retrying(functools.partial(_read, path))

    @functools.cache
    def weights_on(device: Any) -> dict[str, jax.Array]:
        return jax.device_put(weights, device)

    functions = {}
    for name, used in manifest.functions.items():
        exported, device = programs[name], _device_for(programs[name])
        functions[name] = _function(name, exported, [weights_on(device)[x] for x in used], device)
    return Export(functions, path, manifest)


def _read(path: Path) -> tuple[Manifest, dict[str, jax.export.Exported], dict[str, np.ndarray]]:
    """The checked parts of one and the same export."""
    folder, stamp = found = locate(path)
    with unless_replaced(path, lambda: locate(path) == found):
        if stamp is None:
            raise FileNotFoundError(f"{path} is not an export: it has no {MANIFEST}.")
        manifest = read_manifest(folder, stamp)
        verify_files(folder, manifest.files)
        source = open_source(folder / WEIGHTS)
        weights = source.load(source.entries, keep_codes=True)  # The programs expand them.
        programs = {name: _deserialize(manifest, name) for name in manifest.functions}
        check_weights(folder, manifest.functions, programs, weights)
    return manifest, programs, weights


def _deserialize(manifest: Manifest, name: str) -> jax.export.Exported:
    file = manifest.program(name)
    data = bytearray(file.read_bytes())
    try:
        exported = jax.export.deserialize(data)
        exported.mlir_module()  # Otherwise JAX parses the program only at the first call.
    except Exception as error:  # The file is intact, and its parsers raise errors of many kinds.
        if manifest.jax == jax.__version__:
            raise
        raise LaterFormat(
            f"{file} was exported with JAX {manifest.jax}, and this JAX, {jax.__version__}, cannot "
            f"read it. Install JAX {manifest.jax}, or export the model again with this one. The "
            f"cause: {error}"
        ) from error
    return exported


def _device_for(exported: jax.export.Exported) -> Any:
    """None for the default device. If the program is not for its platform, one that suits it."""
    if jax.export.default_export_platform() not in exported.platforms:
        for platform in exported.platforms:
            with contextlib.suppress(RuntimeError):  # This machine lacks that platform.
                return jax.local_devices(backend=platform)[0]
    return None


def _function(
    name: str, exported: Any, weights: list[jax.Array], device: Any
) -> Callable[..., Any]:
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
        arrays = jax.tree.map(fitted, wanted, list(args))
        if device is None:
            return compiled(weights, *arrays)
        with jax.default_device(device):  # For a function that takes no array at all.
            return compiled(weights, *jax.device_put(arrays, device))

    return call

"""Reading an export."""

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._core.frames.naming import STREAM
from jaxvars._core.specs.spec import Spec
from jaxvars._export import MANIFEST, WEIGHTS
from jaxvars._export.calling import Program
from jaxvars._export.instances import Export, Loaded
from jaxvars._export.manifest import Manifest, locate, read_manifest
from jaxvars._export.migrations import check_weights
from jaxvars._storage.errors import LaterFormat
from jaxvars._storage.files import PathLike
from jaxvars._storage.integrity import verify_files
from jaxvars._storage.rereading import retrying, unless_replaced
from jaxvars.checkpoint._inner import open_source


def load(path: PathLike) -> Export:
    """An export's functions. They need neither the model's code nor a strategy.

    They get the same random key in every call. For new ones, use `Export.instance`.

    A damaged file raises `jv.checkpoint.CorruptCheckpoint`, with its path.
    """
    path = Path(path).absolute()
    manifest, exported, specs, values = retrying(functools.partial(_read, path))
    written = {name for uses in manifest.functions.values() for name in uses.writes}
    # Outside an instance, the stream is a weight like any other.
    weights = {name: x for name, x in values.items() if name not in written or name == STREAM}
    weights_on = functools.cache(lambda device: jax.device_put(weights, device))

    # The functions that share variables run on one device.
    sharing = [name for name, x in manifest.functions.items() if not written.isdisjoint(x.weights)]
    home, programs = _device_for(exported[name] for name in sharing), {}
    for name, uses in manifest.functions.items():
        device = home if name in sharing else _device_for([exported[name]])
        programs[name] = Program(name, exported[name], uses, weights_on(device), device)
    where = jax.device_put(np.zeros(()), home).sharding
    specs, start = {x: specs[x] for x in written}, {x: values[x] for x in written}
    return Export(Loaded(path, manifest, programs, specs, start, where))


def _read(
    path: Path,
) -> tuple[Manifest, dict[str, jax.export.Exported], dict[str, Spec], dict[str, np.ndarray]]:
    """The checked parts of one and the same export."""
    folder, stamp = found = locate(path)
    with unless_replaced(path, lambda: locate(path) == found):
        if stamp is None:
            raise FileNotFoundError(f"{path} is not an export: it has no {MANIFEST}.")
        manifest = read_manifest(folder, stamp)
        verify_files(folder, manifest.files)
        source = open_source(folder / WEIGHTS)
        values = source.load(source.entries, keep_codes=True)  # The programs expand them.
        programs = {name: _deserialize(manifest, name) for name in manifest.functions}
        taken = {name: uses.weights for name, uses in manifest.functions.items()}
        check_weights(folder, taken, programs, values)
    return manifest, programs, {name: x.spec for name, x in source.entries.items()}, values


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


def _device_for(programs: Iterable[jax.export.Exported]) -> Any:
    """None for the default device. If a program is not for its platform, one that suits them."""
    lists = [program.platforms for program in programs]
    if not all(jax.export.default_export_platform() in platforms for platforms in lists):
        for platform in (x for x in lists[0] if all(x in platforms for platforms in lists)):
            with contextlib.suppress(RuntimeError):  # This machine lacks that platform.
                return jax.local_devices(backend=platform)[0]
    return None

"""Opening a checkpoint as a `Source`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars._core.support.convert import is_key
from jaxvars.checkpoint import _orbax
from jaxvars.checkpoint._format import Entry, Manifest, PathLike, read_manifest
from jaxvars.checkpoint._source import Source


def open_source(path: PathLike) -> Source:
    return _Checkpoint(read_manifest(path))


class _Checkpoint(Source):
    """A checkpoint in jaxvars' own format."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest.folder, manifest.entries)
        self._manifest = manifest

    def read(
        self, entries: Mapping[str, Entry], placed: Mapping[str, jax.ShapeDtypeStruct] | None = None
    ) -> dict[str, Any]:
        self._manifest.verify()  # First, so that Orbax never reads a damaged file.
        placed = placed or {}
        wanted = {entry.array: placed.get(name) for name, entry in entries.items() if entry.array}
        with self._manifest.reading():
            arrays = _orbax.read(self.path / self._manifest.arrays, wanted)
        return {
            name: arrays[entry.array] if entry.array and name in placed else _cut(entry, arrays)
            for name, entry in entries.items()
        }


def _cut(entry: Entry, arrays: Mapping[str, Any]) -> Any:
    spec, shape = entry.spec, (*entry.leading, *entry.spec.stored_shape)
    if is_key(spec.dtype):
        keys = jax.numpy.zeros(shape, spec.dtype)
        if entry.array is None:
            return keys
        return jax.random.wrap_key_data(arrays[entry.array], impl=jax.random.key_impl(keys))
    if entry.array is None:
        return np.zeros(shape, spec.dtype)
    array = arrays[entry.array]
    if entry.offset is None:
        return array[(..., *map(slice, shape))]  # A sharded variable was saved with its padding.
    return array[..., entry.offset : entry.offset + spec.size].reshape(shape)


def renamed(entry: Entry, name: str) -> Spec:
    """The spec of a value that `Source.read` gave under `name`."""
    whole = entry.spec.placed(entry.spec.placement.mesh, sharded=False)
    return dataclasses.replace(whole, name=name)

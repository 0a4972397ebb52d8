"""Reading saved variables."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars._core.support.convert import is_key
from jaxvars.checkpoint import _orbax
from jaxvars.checkpoint._format import Entry, Manifest


def read_values(
    manifest: Manifest,
    entries: Mapping[str, Entry],
    placed: Mapping[str, jax.ShapeDtypeStruct] | None = None,
) -> dict[str, Any]:
    """Each entry's stored value, on the host. Those in `placed` go straight to their devices.

    The checkpoint is verified first, so that Orbax never reads a damaged file. If it is
    replaced meanwhile this raises `Replaced`, so call it, and read the manifest, under `retrying`.
    """
    manifest.verify()
    placed = placed or {}
    wanted = {entry.array: placed.get(name) for name, entry in entries.items() if entry.array}
    with manifest.reading():
        arrays = _orbax.read(manifest.folder / manifest.arrays, wanted)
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
    """The spec of a value that `read_values` gave under `name`."""
    return dataclasses.replace(entry.spec, name=name, sharded=False)

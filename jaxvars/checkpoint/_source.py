"""`Source`: saved variables, whatever format they are in."""

import abc
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.moving import plain_value
from jaxvars._core.support.convert import is_key
from jaxvars.checkpoint import _orbax
from jaxvars.checkpoint._format import Entry, Manifest, PathLike, read_manifest


class Source(abc.ABC):
    """Says at once what is saved at `path`, and reads values only when asked.

    Another job may replace the files meanwhile. `read` then raises `Replaced`, so open and read a
    source under `retrying`.
    """

    def __init__(self, path: Path, entries: dict[str, Entry]) -> None:
        self.path = path
        #: The shape, the dtype and the modes of each saved variable, by name.
        self.entries = entries

    @abc.abstractmethod
    def read(
        self, entries: Mapping[str, Entry], placed: Mapping[str, jax.ShapeDtypeStruct] | None = None
    ) -> dict[str, Any]:
        """The stored value of some of its entries, under the names that they are given here.

        They are on the host, but those in `placed` may go straight to their devices.
        """

    def load(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """The values of `names`, as `State.to_dict` gives them."""
        values = {}
        for name, stored in sorted(self.read({name: self.entries[name] for name in names}).items()):
            data = np.asarray(jax.random.key_data(stored)) if is_key(stored.dtype) else stored
            values[name] = plain_value(self.entries[name].spec, data)
        return values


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

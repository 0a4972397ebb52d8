"""Opening a checkpoint of any format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._storage.files import PathLike
from jaxvars._storage.rereading import retrying
from jaxvars._support.convert import convert, is_key
from jaxvars.checkpoint import _orbax, _safetensors
from jaxvars.checkpoint._format import Entry, Manifest, read_content
from jaxvars.checkpoint._migrations import upgraded_manifest
from jaxvars.checkpoint._reading.source import Source
from jaxvars.checkpoint._tensorflow.locating import find_prefix


def open_source(path: PathLike) -> Source:
    if (prefix := find_prefix(Path(path))) is None:
        file = _safetensors.find_file(Path(path))
        return _safetensors.SafetensorsSource(file) if file else _Checkpoint(_read_manifest(path))
    from jaxvars.checkpoint._tensorflow.source import TensorFlowSource  # It imports protobuf.

    return TensorFlowSource(prefix)


def metadata(path: PathLike) -> dict[str, Any]:
    """The `metadata` that a checkpoint was saved with."""
    file = _safetensors.find_file(Path(path))
    if file is None:
        return read_content(path)["metadata"]
    return retrying(lambda: _safetensors.read_metadata(file))


def _read_manifest(path: PathLike) -> Manifest:
    content = upgraded_manifest(read_content(path))
    entries = {name: Entry.from_json(name, x) for name, x in content["variables"].items()}
    keys = ("arrays", "files", "metadata", "counter", "bases", "left_out", "version")
    return Manifest(Path(path).absolute(), entries, **{key: content[key] for key in keys})


class _Checkpoint(Source):
    """A checkpoint in jaxvars' own format."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest.folder, manifest.entries)
        self._manifest, step = manifest, manifest.metadata.get("step")
        self._is_verified = False
        self.description = f"format {manifest.version}{'' if step is None else f', step {step}'}"
        self.description += "".join(f", with {base}" for base in manifest.bases)
        for name, origin in manifest.left_out.items():
            self.hints[name] = (
                f"This checkpoint holds only what differs from {origin}, and not its frozen "
                "weights. For the whole model, use `jaxvars export RUN --format transformers`."
            )

    def verify(self) -> None:
        self._manifest.verify()
        self._is_verified = True

    def read(
        self, entries: Mapping[str, Entry], placed: Mapping[str, jax.ShapeDtypeStruct] | None = None
    ) -> dict[str, Any]:
        if not self._is_verified:  # First, so that Orbax never reads a damaged file.
            self.verify()
        placed = placed or {}
        wanted = {entry.array: placed.get(name) for name, entry in entries.items() if entry.array}
        arrays = {}
        with self._manifest.reading():
            for folder, own in self._manifest.by_folder(wanted).items():
                arrays.update(_orbax.read(folder, own))
        return {
            name: arrays[entry.array] if entry.array and name in placed else _cut(entry, arrays)
            for name, entry in entries.items()
        }


def _cut(entry: Entry, arrays: Mapping[str, Any]) -> Any:
    spec, shape = entry.spec, (*entry.leading, *entry.spec.stored_shape)
    if entry.array is None:
        return (jax.numpy if is_key(spec.dtype) else np).zeros(shape, spec.dtype)
    array = arrays[entry.array]
    if is_key(spec.dtype):
        return convert(array, spec.dtype, spec.name, cast=True)
    if entry.offset is None:
        return array[(..., *map(slice, shape))]  # A sharded variable was saved with its padding.
    return array[..., entry.offset : entry.offset + spec.size].reshape(shape)

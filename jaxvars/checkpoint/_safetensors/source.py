"""A safetensors file, or an index of several, as a `Source`."""

import contextlib
import dataclasses
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars._storage.errors import corrupt
from jaxvars._storage.rereading import unless_replaced
from jaxvars._support.convert import convert, is_key
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._migrations import FOREIGN
from jaxvars.checkpoint._reading.source import Source
from jaxvars.checkpoint._safetensors.bitsandbytes import Weight, weights_in
from jaxvars.checkpoint._safetensors.header import DTYPES, Header, read_header
from jaxvars.checkpoint._safetensors.locating import is_index, listed_in
from jaxvars.checkpoint._safetensors.schemes import config_beside, other_scheme, other_schemes

_READABLE = {
    **DTYPES,
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
#: Their elements share bytes. They are listed, so that no restore passes over one unasked.
_PACKED = {"F4": "float4_e2m1fn", "F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"}


class SafetensorsSource(Source):
    description = "safetensors"
    reads_singly = True

    def __init__(self, path: Path) -> None:
        super().__init__(path.absolute(), {})
        self._files: dict[str, Path] = {}
        self._headers: dict[Path, Header] = {}
        listed = listed_in(self.path) if is_index(path) else {self.path: None}
        self._stamps = {file: _stamp(file) for file in listed}
        for file, names in listed.items():
            with self._reading(file):
                header = self._headers[file] = read_header(file)
                for name in header.tensors if names is None else names:
                    self._add(file, header, name)
        self._nf4: dict[str, Weight] = {}
        self._gather_codes()

    def read(self, entries: Mapping[str, Entry], placed: Any = None) -> dict[str, Any]:
        return {name: self._read(entry.spec) for name, entry in entries.items()}

    def check_readable(self, names: Container[str]) -> None:
        for name, scheme in self._schemes.items():
            if name in names:
                raise other_scheme(self.path, name, scheme)

    def place_of(self, entry: Entry) -> tuple[Path, int] | None:
        if entry.spec.name in self._nf4:
            return None
        file = self._files[entry.spec.name]
        return file, self._headers[file].tensors[entry.spec.name].start

    def verify(self) -> None:
        for name, entry in self.entries.items():
            if name in self._headers[self._files[name]].checksums:
                self._read(entry.spec)

    def _add(self, file: Path, header: Header, name: str) -> None:
        if (tensor := header.tensors.get(name)) is None:
            raise corrupt(file, f"lacks {name!r}, which {self.path.name} lists in it")
        if (dtype := _READABLE.get(tensor.dtype) or _PACKED.get(tensor.dtype)) is None:
            raise _unreadable(file, name, tensor.dtype)
        form = (tensor.shape, jnp.dtype(dtype))
        entry = header.entries.get(name) or Entry(Spec(name, *form), (), None, None)
        if _form(entry) != form:
            raise corrupt(file, f"has another shape or dtype for {name!r} than it was saved with")
        spec = dataclasses.replace(entry.spec, collections=(FOREIGN, *entry.spec.collections))
        self.entries[name], self._files[name] = dataclasses.replace(entry, spec=spec), file

    def _gather_codes(self) -> None:
        """Make one entry of the tensors of each weight that another library has quantised."""
        others = (name for name, file in self._files.items() if not self._headers[file].checksums)
        specs = {name: self.entries[name].spec for name in others}
        config = config_beside(self.path) if specs else {}
        for weight in list(weights_in(self.path, specs, self._tensor, config)):
            for name in weight.tensors:
                del self.entries[name], specs[name]
            spec = dataclasses.replace(weight.spec, collections=(FOREIGN, "global"))
            self.entries[spec.name], self._nf4[spec.name] = Entry(spec, (), None, None), weight
        self._schemes = other_schemes(specs, config)

    def _read(self, spec: Spec) -> Any:
        if spec.name in self._nf4:
            return self._nf4[spec.name].words(self._tensor)
        value = self._tensor(spec.name)
        return convert(value, spec.dtype, spec.name, cast=True) if is_key(spec.dtype) else value

    def _tensor(self, name: str) -> np.ndarray:
        # The library would keep the pages of all that it has read in memory until it is closed,
        # and parse the whole header again each time that it is opened.
        header = self._headers[file := self._files[name]]
        tensor = header.tensors[name]
        if tensor.dtype in _PACKED:
            raise _unreadable(file, name, tensor.dtype)
        with self._reading(file):
            data = np.fromfile(file, np.uint8, tensor.end - tensor.start, offset=tensor.start)
            value = data.view(_READABLE[tensor.dtype]).reshape(tensor.shape)
        if not header.is_intact(name, value):
            raise corrupt(file, f"does not match the checksum of {name!r}")
        return value

    def _reading(self, file: Path) -> contextlib.AbstractContextManager[None]:
        return unless_replaced(file, lambda: _stamp(file) == self._stamps[file])


def read_metadata(file: Path) -> dict[str, Any]:
    """What `save` was given, or else the strings that another library left."""
    if is_index(file):
        listed_in(file)
        return {}
    stamp = _stamp(file)
    with unless_replaced(file, lambda: _stamp(file) == stamp):
        return read_header(file).metadata


def _unreadable(file: Path, name: str, dtype: str) -> ValueError:
    return ValueError(
        f"{file} holds {name!r} as {dtype}, which jaxvars cannot read. Convert it to 8 bits or "
        "more with the library that wrote it."
    )


def _form(entry: Entry) -> tuple[tuple[int, ...], Any]:
    """The shape and the dtype of an entry's tensor."""
    shape, dtype = (*entry.leading, *entry.spec.stored_shape), entry.spec.dtype
    if not is_key(dtype):
        return shape, dtype
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, dtype))
    return data.shape, data.dtype


def _stamp(file: Path) -> tuple[int, ...] | None:
    """What changes when a file is replaced or rewritten."""
    with contextlib.suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None

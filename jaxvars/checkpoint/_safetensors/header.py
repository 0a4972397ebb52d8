"""The header of a safetensors file, and what jaxvars keeps in its metadata."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxvars._storage.errors import LaterFormat, check_version, corrupt
from jaxvars._storage.integrity import is_sealed, seal, unseal
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._safetensors.migrations import as_summed, from_version_1

#: The key and the version of what jaxvars keeps in the metadata.
_KEY, VERSION = "jaxvars", 2
_FORMAT = "jaxvars safetensors"
#: The dtypes that jaxvars writes, by the format's names for them.
DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"},
}


class Tensor(NamedTuple):
    """A tensor's dtype, by the format's name for it, its shape, and its place in the file."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


@dataclasses.dataclass(frozen=True)
class Header:
    """A checked header. Other libraries' files have no checksums and no entries."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    version: int = VERSION

    def is_intact(self, name: str, value: np.ndarray) -> bool:
        if name not in self.checksums or self.checksums[name] == _checksum(value):
            return True
        return self.checksums[name] == _checksum(as_summed(value, self.version))


def strings_for(
    values: Mapping[str, np.ndarray], entries: Mapping[str, Entry], metadata: Any
) -> dict[str, str]:
    """A new file's metadata. It adds what the format lacks: checksums, and declarations."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    own = {
        "format": _FORMAT,
        "version": VERSION,
        "metadata": metadata,
        "tensors": {k: [codes[x.dtype.name], x.shape, _checksum(x)] for k, x in values.items()},
        "variables": {name: entry.to_json() for name, entry in entries.items()},
    }
    # Transformers refuses a file that names no format.
    return {"format": "pt", _KEY: seal(own).decode()}


def read_header(file: Path) -> Header:
    """The library checks the header. It does not tell where tensors lie, so that is read here."""
    import safetensors

    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing.")
    with file.open("rb") as stream:
        try:
            with safetensors.safe_open(file, "numpy"):
                length = int.from_bytes(stream.read(8), "little")
        except safetensors.SafetensorError as error:
            is_pointer = stream.read(24) == b"version https://git-lfs."
            hint = " (it is a Git LFS pointer: run `git lfs pull`)" if is_pointer else ""
            raise corrupt(file, f"cannot be read as safetensors{hint}: {error}") from None
        fields = json.loads(stream.read(length))
    strings = fields.pop("__metadata__", None) or {}
    tensors = {
        name: Tensor(x["dtype"], tuple(x["shape"]), *(8 + length + at for at in x["data_offsets"]))
        for name, x in sorted(fields.items())
    }
    if _KEY in strings:
        return _own_header(file, tensors, strings[_KEY].encode())
    if any(is_sealed(text.encode()) and _FORMAT in text for text in strings.values()):
        raise corrupt(file, "has the metadata of jaxvars under another name")
    return Header(tensors, strings)


def _own_header(file: Path, tensors: dict[str, Tensor], data: bytes) -> Header:
    own = unseal(file, data) if is_sealed(data) else None
    forms = {name: [tensor.dtype, list(tensor.shape)] for name, tensor in tensors.items()}
    try:
        own = own or from_version_1(json.loads(data), forms)
        check_version(file, own["version"], VERSION)
        if forms == {name: saved[:2] for name, saved in own["tensors"].items()}:
            checksums = {name: checksum for name, (_, _, checksum) in own["tensors"].items()}
            entries = {name: Entry.from_json(name, x) for name, x in own["variables"].items()}
            return Header(tensors, own["metadata"], checksums, entries, own["version"])
    except LaterFormat:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise corrupt(file, "has metadata of jaxvars that does not describe its tensors")


def _checksum(value: np.ndarray) -> int:
    return zlib.crc32(value.reshape(-1).view(np.uint8).data)

"""Reading and writing safetensors: one file, or an index of several."""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars._core.support.files import replacing
from jaxvars.checkpoint._format import MANIFEST, Entry, check_version
from jaxvars.checkpoint._integrity import corrupt
from jaxvars.checkpoint._migrations import FOREIGN
from jaxvars.checkpoint._source import Source

SUFFIX, _INDEX = ".safetensors", ".safetensors.index.json"
#: The version of what jaxvars keeps in a file's metadata, under its own name.
_VERSION = 1
_DTYPES = {
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"},
}


def find_file(path: Path) -> Path | None:
    """The file or the index that `path` means, which may be a model's folder, if there is one."""
    if not path.is_dir():
        return path if path.name.endswith((SUFFIX, _INDEX)) else None
    if (path / MANIFEST).exists():
        return None
    found = sorted(path.glob(f"*{_INDEX}")) or sorted(filter(Path.is_file, path.glob(f"*{SUFFIX}")))
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise FileNotFoundError(f"{path} holds several models: {names}. Pass one of those files.")
    return next(iter(found), None)


class SafetensorsSource(Source):
    description = "safetensors"

    def __init__(self, path: Path) -> None:
        super().__init__(path.absolute(), {})
        self._files: dict[str, Path] = {}
        self._checksums: dict[str, int] = {}
        listed = _listed_in(self.path) if path.name.endswith(_INDEX) else {self.path: None}
        for file, names in listed.items():
            with _opened(file) as tensors:
                own = _own_metadata(file, tensors)
                self._checksums.update(own.get("crc32", {}))
                for name in names or tensors.keys():
                    self._add(file, name, tensors.get_slice(name), own.get("collections", {}))

    def read(self, entries: Mapping[str, Entry], placed: Any = None) -> dict[str, Any]:
        return {name: self._read(entry.spec) for name, entry in entries.items()}

    def verify(self) -> None:
        for entry in self.entries.values():
            self._read(entry.spec)

    def _add(self, file: Path, name: str, tensor: Any, collections: Mapping[str, Any]) -> None:
        if tensor.get_dtype() not in _DTYPES:
            self.not_numbers.append(f"{name} ({tensor.get_dtype()})")
            return
        form = (tuple(tensor.get_shape()), jnp.dtype(_DTYPES[tensor.get_dtype()]))
        spec = Spec(name, *form, collections=(FOREIGN, *collections.get(name, ["global"])))
        self.entries[name], self._files[name] = Entry(spec, (), None, None), file

    def _read(self, spec: Spec) -> np.ndarray:
        # Opened for each tensor, or the pages of all that were read would stay in memory.
        with _opened(file := self._files[spec.name]) as tensors:
            value = tensors.get_tensor(spec.name)
        expected = self._checksums.get(spec.name)
        if value.shape != spec.shape or (expected is not None and _checksum(value) != expected):
            raise corrupt(file, f"does not match the checksum or the shape of {spec.name!r}")
        return value


def save(
    path: Path, values: Mapping[str, np.ndarray], specs: Mapping[str, Spec], metadata: Any
) -> None:
    """Replace the file in one step. The format has no checksums, so they go into its metadata."""
    from safetensors import numpy

    values = {name: np.asarray(value, order="C") for name, value in values.items()}
    for name, value in values.items():
        if value.dtype.name not in _DTYPES.values():
            raise TypeError(f"safetensors cannot hold {name!r}, of {value.dtype}. Save a folder.")
    own = {
        "version": _VERSION,
        "metadata": metadata,
        "crc32": {name: _checksum(value) for name, value in values.items()},
        "collections": {name: spec.collections for name, spec in specs.items()},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        # Transformers refuses a file that names no format.
        numpy.save_file(values, draft, {"format": "pt", "jaxvars": json.dumps(own)})


def read_metadata(file: Path) -> dict[str, Any]:
    """What `save` was given, or else the strings that another library left."""
    if file.name.endswith(_INDEX):
        return {}
    with _opened(file) as tensors:
        return _own_metadata(file, tensors).get("metadata", tensors.metadata() or {})


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import safetensors

    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing.")
    try:
        with safetensors.safe_open(file, "numpy") as tensors:
            yield tensors
    except safetensors.SafetensorError as error:
        hint = " (it is a Git LFS pointer: run `git lfs pull`)" if _is_pointer(file) else ""
        raise corrupt(file, f"cannot be read as safetensors{hint}: {error}") from None


def _is_pointer(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(24) == b"version https://git-lfs."


def _own_metadata(file: Path, tensors: Any) -> dict[str, Any]:
    if (text := (tensors.metadata() or {}).get("jaxvars")) is None:
        return {}
    try:
        own = json.loads(text)
        is_whole = isinstance(own["version"], int) and {"crc32", "collections"} <= own.keys()
    except (ValueError, LookupError, TypeError):
        is_whole = False
    if not is_whole:
        raise corrupt(file, "has metadata of jaxvars that cannot be read")
    check_version(file, own, _VERSION)
    return own


def _listed_in(index: Path) -> dict[Path, list[str]]:
    """The names in each file of an index. The files lie beside it."""
    files: dict[Path, list[str]] = {}
    try:
        for name, file in json.loads(index.read_bytes())["weight_map"].items():
            files.setdefault(index.with_name(file), []).append(name)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise corrupt(index, "has no `weight_map` from names to the files beside it") from None
    return files


def _checksum(value: np.ndarray) -> int:
    return zlib.crc32(value.reshape(-1).view(np.uint8).data)

"""Reading and writing safetensors: one file, or an index of several."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._core.specs.spec import Aggregation, Spec
from jaxvars._core.support.convert import is_key
from jaxvars._core.support.files import replacing
from jaxvars.checkpoint._format import MANIFEST, Entry, LaterFormat, check_version
from jaxvars.checkpoint._integrity import corrupt
from jaxvars.checkpoint._migrations import FOREIGN
from jaxvars.checkpoint._sharing import unless_replaced
from jaxvars.checkpoint._source import Source

SUFFIX, _INDEX = ".safetensors", ".safetensors.index.json"
#: The version of what jaxvars keeps in a file's metadata, under its own name.
_VERSION = 1
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "C64": "complex64"},
}


def find_file(path: Path) -> Path | None:
    """The file or the index that `path` means, which may be a model's folder, if there is one."""
    if not path.is_dir():
        return path if path.name.endswith((SUFFIX, _INDEX)) else None
    if (path / MANIFEST).exists():
        return None
    # A hidden file may be the draft of a save.
    found = sorted(path.glob(f"[!.]*{_INDEX}")) or sorted(path.glob(f"[!.]*{SUFFIX}"))
    if len(found := [file for file in found if not file.is_dir()]) > 1:
        names = ", ".join(file.name for file in found)
        raise FileNotFoundError(f"{path} holds several models: {names}. Pass one of those files.")
    return next(iter(found), None)


@dataclasses.dataclass(frozen=True)
class _Own:
    """What jaxvars keeps in a file's metadata. Other libraries' files have none of it."""

    metadata: dict[str, Any]
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)


class SafetensorsSource(Source):
    description = "safetensors"
    reads_singly = True

    def __init__(self, path: Path) -> None:
        super().__init__(path.absolute(), {})
        self._files: dict[str, Path] = {}
        self._checksums: dict[str, int] = {}
        listed = _listed_in(self.path) if path.name.endswith(_INDEX) else {self.path: None}
        self._stamps = {file: _stamp(file) for file in listed}
        for file, names in listed.items():
            with self._reading(file) as tensors:
                own = _own_metadata(file, tensors)
                self._checksums.update(own.checksums)
                for name in tensors.keys() if names is None else names:
                    self._add(file, name, tensors.get_slice(name), own.entries.get(name))

    def read(self, entries: Mapping[str, Entry], placed: Any = None) -> dict[str, Any]:
        return {name: self._read(entry.spec) for name, entry in entries.items()}

    def verify(self) -> None:
        for entry in self.entries.values():
            self._read(entry.spec)

    def _add(self, file: Path, name: str, tensor: Any, entry: Entry | None) -> None:
        if tensor.get_dtype() not in _DTYPES:
            self.not_numbers.append(f"{name} ({tensor.get_dtype()})")
            return
        form = (tuple(tensor.get_shape()), jnp.dtype(_DTYPES[tensor.get_dtype()]))
        entry = entry or Entry(Spec(name, *form), (), None, None)
        if _form(entry) != form:
            raise corrupt(file, f"has another shape or dtype for {name!r} than it was saved with")
        spec = dataclasses.replace(entry.spec, collections=(FOREIGN, *entry.spec.collections))
        self.entries[name], self._files[name] = dataclasses.replace(entry, spec=spec), file

    def _read(self, spec: Spec) -> Any:
        # Opened for each tensor, or the pages of all that were read would stay in memory.
        with self._reading(file := self._files[spec.name]) as tensors:
            value = tensors.get_tensor(spec.name)
        if spec.name in self._checksums and _checksum(value) != self._checksums[spec.name]:
            raise corrupt(file, f"does not match the checksum of {spec.name!r}")
        if is_key(spec.dtype):
            impl = jax.random.key_impl(jnp.zeros((), spec.dtype))
            return jax.random.wrap_key_data(value, impl=impl)
        return value

    @contextlib.contextmanager
    def _reading(self, file: Path) -> Iterator[Any]:
        with unless_replaced(file, lambda: _stamp(file) == self._stamps[file]), _opened(file) as x:
            yield x


def save(
    path: Path, values: Mapping[str, np.ndarray], entries: Mapping[str, Entry], metadata: Any
) -> None:
    """Replace the file in one step, with `values` as `State.to_dict` gives them.

    The format has no checksums and no PRNG keys, so those and the `entries` go into its metadata.
    """
    from safetensors import SafetensorError, numpy

    values = {name: np.asarray(value, order="C") for name, value in values.items()}
    for name, value in values.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"safetensors cannot hold a value named {name!r}. Rename it.")
        if value.dtype.name not in _DTYPES.values():
            raise TypeError(f"safetensors cannot hold {name!r}, of {value.dtype}. Save a folder.")
    own = {
        "version": _VERSION,
        "metadata": metadata,
        "crc32": {name: _checksum(value) for name, value in values.items()},
        "variables": {name: _as_plain(entry).to_json() for name, entry in entries.items()},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            # Transformers refuses a file that names no format.
            numpy.save_file(values, draft, {"format": "pt", "jaxvars": json.dumps(own)})
        except SafetensorError as error:
            raise OSError(error) from error
        with contextlib.suppress(OSError):  # The library makes a file that only its owner can read.
            draft.chmod(mode)


def read_metadata(file: Path) -> dict[str, Any]:
    """What `save` was given, or else the strings that another library left."""
    if file.name.endswith(_INDEX):
        _listed_in(file)
        return {}
    with _opened(file) as tensors:
        return _own_metadata(file, tensors).metadata


def _as_plain(entry: Entry) -> Entry:
    """The entry of a value that is whole, and whose copies are combined if they can be."""
    spec = entry.spec
    has_copies = spec.placement.per_replica and spec.aggregation is Aggregation.NONE
    spec = spec.placed(spec.placement.mesh if has_copies else None, sharded=False, partition=None)
    return dataclasses.replace(entry, spec=spec, array=None, offset=None)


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


def _own_metadata(file: Path, tensors: Any) -> _Own:
    strings = tensors.metadata() or {}
    if "jaxvars" not in strings:
        return _Own(strings)
    try:
        own = json.loads(strings["jaxvars"])
        check_version(file, own, _VERSION)
        entries = {name: Entry.from_json(name, x) for name, x in own["variables"].items()}
        if own["crc32"].keys() == set(tensors.keys()):
            return _Own(own["metadata"], own["crc32"], entries)
    except LaterFormat:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise corrupt(file, "has metadata of jaxvars that does not describe its tensors")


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

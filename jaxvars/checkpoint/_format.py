"""The manifest, which says what a checkpoint holds and lets every byte of it be checked.

A checkpoint is a folder with `checkpoint.json` and one Orbax folder, `arrays-<token>`. A save
writes a new Orbax folder and then replaces the manifest, so that the folder is whole at any moment.
"""

import dataclasses
import functools
import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxvars._core.convert import is_key
from jaxvars._core.modes import Aggregation, Synchronization
from jaxvars._core.spec import Spec

VERSION = 1
MANIFEST = "checkpoint.json"
ARRAYS = re.compile(r"arrays-[0-9a-f]{12}")

PathLike = str | os.PathLike[str]


class CorruptCheckpoint(ValueError):
    """A file of a checkpoint is missing, cut short or changed. The message names it."""


class LaterFormat(ValueError):
    """A later release wrote this."""


def writable_path(path: PathLike) -> Path:
    """`path`, made absolute, if Orbax would write where it says."""
    absolute = Path(path).absolute()
    if "://" in os.fspath(path) or (os.sep == "/" and "\\" in str(absolute)):
        raise ValueError(
            f"Cannot keep a checkpoint in {os.fspath(path)}: use a local or a mounted folder, with "
            "no backslash in its name."
        )
    return absolute


@dataclasses.dataclass(frozen=True)
class Entry:
    """One saved variable. Its spec's mesh has no devices, and only counts the replicas."""

    spec: Spec
    #: The axes before the variable's own, in a state that `jax.vmap` made.
    leading: tuple[int, ...]
    #: The array that holds it, or None if it has no elements; and where, if that array is shared.
    array: str | None
    offset: int | None

    def to_json(self) -> dict[str, Any]:
        spec = self.spec
        return {
            "shape": spec.shape,
            "dtype": _dtype_name(spec.dtype),
            "trainable": spec.trainable,
            "synchronization": spec.synchronization,
            "aggregation": spec.aggregation,
            "collections": spec.collections,
            "replicas": None if spec.mesh is None else spec.replicas,
            "sharded": spec.sharded,
            "leading": self.leading,
            "array": self.array,
            "offset": self.offset,
        }

    @classmethod
    def from_json(cls, name: str, fields: dict[str, Any]) -> "Entry":
        spec = Spec(
            name,
            tuple(fields["shape"]),
            _dtype(fields["dtype"]),
            fields["trainable"],
            Synchronization(fields["synchronization"]),
            Aggregation(fields["aggregation"]),
            tuple(fields["collections"]),
            fields["replicas"] and _replicas(fields["replicas"]),
            sharded=fields["sharded"],
        )
        return cls(spec, tuple(fields["leading"]), fields["array"], fields["offset"])


@functools.cache
def _replicas(count: int) -> Any:
    return AbstractMesh((count,), ("replica",))


def _dtype_name(dtype: Any) -> str:
    return f"key:{jax.random.key_impl(jnp.zeros((), dtype))}" if is_key(dtype) else dtype.name


@functools.cache
def _dtype(name: str) -> Any:
    kind, _, impl = name.partition(":")
    return jax.random.key(0, impl=impl).dtype if kind == "key" else jnp.dtype(name)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of `checkpoint.json` in `folder`."""

    folder: Path
    entries: dict[str, Entry]
    #: The Orbax folder, and the size and CRC-32 of each file in it.
    arrays: str
    files: dict[str, list[int]]
    metadata: dict[str, Any]
    #: A manager's count of saves, which orders its checkpoints.
    counter: int | None
    version: int = VERSION

    def commit(self) -> None:
        """Replace the manifest on disk, in one step."""
        content = {
            "format": "jaxvars checkpoint",
            "version": self.version,
            "counter": self.counter,
            "metadata": self.metadata,
            "arrays": self.arrays,
            "files": self.files,
            "variables": {name: entry.to_json() for name, entry in self.entries.items()},
        }
        body = json.dumps(content).encode().removeprefix(b"{") + b"\n"
        draft = self.folder / self.arrays / MANIFEST
        with draft.open("wb") as file:
            file.write(_seal(body) + body)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.folder / MANIFEST)
        sync_folders([self.folder, self.folder.parent])

    def verify(self) -> None:
        """Refuse a checkpoint of which any file is not as it was saved."""
        verify_files(self.folder / self.arrays, self.files)


def verify_files(folder: Path, files: Mapping[str, list[int]]) -> None:
    """Refuse any of `files` that lacks its size and checksum."""
    paths = [folder / name for name in files]
    for path, (size, _) in zip(paths, files.values(), strict=True):
        if not path.is_file():
            raise _corrupt(path, "is missing")
        if path.stat().st_size != size:
            raise _corrupt(path, f"has {path.stat().st_size} bytes, but was saved with {size}")
    for path, found, saved in zip(paths, checksums(paths), files.values(), strict=True):
        if found != saved:
            raise _corrupt(path, "has changed since it was saved")


def read_content(path: PathLike) -> dict[str, Any]:
    """The checked fields of a checkpoint's manifest."""
    file = Path(path, MANIFEST)
    if not file.is_file():
        inside = sorted(found.parent.name for found in Path(path).glob(f"*/{MANIFEST}"))
        hint = f" It holds {', '.join(inside)}: pass one, or use a Manager." if inside else ""
        raise FileNotFoundError(f"{os.fspath(path)} is not a checkpoint: {file} is missing.{hint}")
    data = file.read_bytes()
    length = len(_seal(b""))
    if data[:length] != _seal(data[length:]):
        raise _corrupt(file, "has changed since it was saved, or was cut short")
    content = json.loads(data)
    if content["version"] > VERSION:
        raise LaterFormat(
            f"{file} has format version {content['version']}, but this jaxvars reads versions up "
            f"to {VERSION}. Upgrade jaxvars."
        )
    return content


def read_manifest(path: PathLike) -> Manifest:
    content = read_content(path)
    entries = {name: Entry.from_json(name, x) for name, x in content["variables"].items()}
    fields = (content[key] for key in ("arrays", "files", "metadata", "counter", "version"))
    return Manifest(Path(path).absolute(), entries, *fields)


def metadata(path: PathLike) -> dict[str, Any]:
    """The `metadata` that a checkpoint was saved with."""
    return read_content(path)["metadata"]


def _seal(body: bytes) -> bytes:
    """The start of a manifest: a first JSON field that holds the checksum of all that follows.

    It is checked before the version is read, so no later format may change it.
    """
    return b'{"crc32": "%08x", ' % zlib.crc32(body)


def _corrupt(path: Path, what: str) -> CorruptCheckpoint:
    return CorruptCheckpoint(
        f"{path} {what}, so it cannot be used. Use a copy of it, or an earlier save."
    )


def checksums(paths: Iterable[Path], *, sync: bool = False) -> list[list[int]]:
    """The size and CRC-32 of each file. With `sync`, each is also forced to the disk."""

    def checksum(path: Path) -> list[int]:
        crc, buffer = 0, memoryview(bytearray(2**18))
        with path.open("r+b" if sync else "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                crc = zlib.crc32(buffer[:count], crc)
            if sync:
                os.fsync(file.fileno())
            return [file.tell(), crc]

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(checksum, paths))


def sync_folders(folders: Iterable[Path]) -> None:
    """Force the folders' lists of files to the disk, where the system allows it."""
    for folder in folders if os.name == "posix" else ():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

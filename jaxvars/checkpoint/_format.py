"""The manifest, which says what a checkpoint holds and lets every byte of it be checked.

A checkpoint is a folder with `checkpoint.json` and one Orbax folder, `arrays-<token>`. A save
writes a new Orbax folder and then replaces the manifest, so that the folder is whole at any moment.

A manager's checkpoints may also name bases: Orbax folders of frozen arrays, which they share.
"""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jaxvars._core.specs.adapters import role_from_json, role_to_json
from jaxvars._core.specs.spec import Spec, parse_modes
from jaxvars._rewrites.codes.coding import Coding
from jaxvars._storage.errors import CorruptCheckpoint, check_version
from jaxvars._storage.files import PathLike, write_whole
from jaxvars._storage.integrity import seal, unseal, verify_files
from jaxvars._storage.rereading import unless_replaced
from jaxvars._support.convert import is_key

VERSION = 3
MANIFEST = "checkpoint.json"
ARRAYS = re.compile(r"arrays-[0-9a-f]{12}")
BASE = re.compile(r"frozen-arrays-[0-9a-f]{12}")
#: A base lies in its checkpoint's folder, or up to this many levels above it.
LEVELS = 3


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
    #: The format version whose meaning it has. A value that waits in a store keeps its own.
    version: int = VERSION
    #: Whether `scan_layers` had stacked it.
    is_stack: bool = False

    def to_json(self) -> dict[str, Any]:
        spec = self.spec
        return {
            "shape": spec.shape,
            "dtype": _dtype_name(spec.dtype),
            "trainable": spec.trainable,
            "synchronization": spec.synchronization,
            "aggregation": spec.aggregation,
            "collections": spec.collections,
            "replicas": None if spec.placement.mesh is None else spec.placement.replicas,
            "sharded": spec.placement.sharded,
            "leading": self.leading,
            "array": self.array,
            "offset": self.offset,
            "version": self.version,
            **({"adapter": role_to_json(spec.role)} if spec.role else {}),
            **({"coding": spec.coding.to_json()} if spec.coding else {}),
            **({"stack": True} if self.is_stack or any(spec.placement.stacks) else {}),
        }

    @classmethod
    def from_json(cls, name: str, fields: dict[str, Any]) -> "Entry":
        spec = Spec(
            name,
            tuple(fields["shape"]),
            _dtype(fields["dtype"]),
            fields["trainable"],
            *parse_modes(fields["synchronization"], fields["aggregation"]),
            tuple(fields["collections"]),
            role=role_from_json(fields["adapter"]) if "adapter" in fields else None,
            coding=Coding.from_json(fields["coding"]) if "coding" in fields else None,
        ).placed(fields["replicas"] and _replicas(fields["replicas"]), sharded=fields["sharded"])
        leading, version = tuple(fields["leading"]), fields["version"]
        return cls(spec, leading, fields["array"], fields["offset"], version, "stack" in fields)


@functools.cache
def _replicas(count: int) -> Any:
    return AbstractMesh((count,), ("replica",))


def _dtype_name(dtype: Any) -> str:
    return f"key:{jax.random.key_impl(jnp.zeros((), dtype))}" if is_key(dtype) else dtype.name


@functools.cache
def _dtype(name: str) -> Any:
    kind, _, impl = name.partition(":")
    return jax.random.key(0, impl=impl).dtype if kind == "key" else jnp.dtype(name)


class BaseRecord(TypedDict):
    """What a base holds: the bytes of each array, and the size and CRC-32 of each file."""

    arrays: dict[str, int]
    files: dict[str, list[int]]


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
    bases: dict[str, BaseRecord]
    #: For each variable that was not saved because it lies elsewhere: where.
    left_out: dict[str, str]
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
            "bases": self.bases,
            **({"left_out": self.left_out} if self.left_out else {}),
            "variables": {name: entry.to_json() for name, entry in self.entries.items()},
        }
        # A draft among the arrays is cleared up with them if this process is killed.
        drafts = self.folder / self.arrays
        write_whole(self.folder / MANIFEST, seal(content), drafts=drafts, through_link=False)

    def verify(self) -> None:
        """Refuse a checkpoint of which any file is not as it was saved."""
        with self.reading():
            verify_files(self.folder / self.arrays, self.files)
            for name, record in self.bases.items():
                verify_files(self._find_base(name), record["files"])

    def by_folder(self, arrays: Mapping[str, Any]) -> dict[Path, dict[str, Any]]:
        """Divide a dict whose keys name arrays among the Orbax folders that hold those."""
        parts = {self.folder / self.arrays: (own := dict(arrays))}
        for name, record in self.bases.items():
            parts[self._find_base(name)] = {k: own.pop(k) for k in record["arrays"] if k in own}
        return parts

    def _find_base(self, name: str) -> Path:
        for folder in (self.folder, self.folder.resolve()):
            for place in (folder, *folder.parents[:LEVELS]):
                if (place / name).is_dir():
                    return place / name
        raise CorruptCheckpoint(
            f"{self.folder} lacks its frozen variables, which are in a folder named {name}. That "
            "was stored once, in the folder of the manager or the run that saved this checkpoint. "
            f"Copy it from there into {self.folder}."
        )

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """A block that reads the arrays. It raises `Replaced` if they may have gone meanwhile."""
        return unless_replaced(self.folder, self._is_current)

    def _is_current(self) -> bool:
        # Arrays are deleted only once the manifest has stopped naming them.
        try:
            return read_content(self.folder)["arrays"] == self.arrays
        except (FileNotFoundError, CorruptCheckpoint):
            return False


def read_content(path: PathLike) -> dict[str, Any]:
    """The checked fields of a checkpoint's manifest."""
    file = Path(path, MANIFEST)
    try:
        data = file.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        inside = sorted(found.parent.name for found in Path(path).glob(f"*/{MANIFEST}"))
        hint = f" It holds {', '.join(inside)}: pass one, or use a Manager." if inside else ""
        raise FileNotFoundError(
            f"{os.fspath(path)} is not a checkpoint: {file} is missing.{hint}"
        ) from None
    content = unseal(file, data)
    check_version(file, content["version"], VERSION)
    return content

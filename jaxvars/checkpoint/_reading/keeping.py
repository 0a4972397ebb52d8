"""Keeping saved values until their variables are declared, whatever becomes of their files.

Large weights wait on disk, so that a model which is to be quantised is never in memory as floats.
They stay in their own file, which is held open, or else go to a temporary file that has no name.
"""

import abc
import contextlib
import os
import shutil
import tempfile
import threading
import weakref
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxvars._core.specs.spec import is_bookkeeping
from jaxvars._support.convert import is_key
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._reading.source import Source

#: Weights of so many bytes each wait on disk, if they have so many in all.
LARGE, MANY = 2**16, 2**24
#: The bytes that must stay free on the disk of temporary files.
_SPARE = 2**30


class Kept(abc.ABC):
    """Calling it gives one value, as `Source.read` gave it."""

    @abc.abstractmethod
    def __call__(self) -> Any: ...

    @abc.abstractmethod
    def checksum(self) -> int: ...


def keep(source: Source, entries: Mapping[str, Entry]) -> dict[str, Kept]:
    """Read and check all `entries` now, and keep them."""
    large = {k: x for k, x in entries.items() if _size(x) >= LARGE and not is_bookkeeping(x.spec)}
    if sum(map(_size, large.values())) < MANY:
        large = {}
    small = source.read({name: entry for name, entry in entries.items() if name not in large})
    shelf = _Shelf(source)
    return {k: shelf.put(k, x) if k in large else _InMemory(small[k]) for k, x in entries.items()}


def checksum(value: Any) -> int:
    """The CRC-32 of a value on the host, or else 0."""
    return zlib.crc32(_bytes(value)) if isinstance(value, np.ndarray) else 0


def _size(entry: Entry) -> int:
    return 0 if is_key(entry.spec.dtype) else entry.spec.size * entry.spec.dtype.itemsize


def _bytes(value: np.ndarray) -> memoryview:
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data


class _InMemory(Kept):
    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return self._value

    def checksum(self) -> int:
        return checksum(self._value)


class _OpenFile:
    """It is closed once no value needs it."""

    def __init__(self, stream: IO[bytes], description: str) -> None:
        self.description = description
        self._stream, self._lock = stream, threading.Lock()
        weakref.finalize(self, stream.close)

    def append(self, value: np.ndarray) -> int:
        """Write the bytes of `value`, and say where."""
        offset, rest = self._stream.seek(0, os.SEEK_END), _bytes(value)
        while rest:
            rest = rest[self._stream.write(rest) :]
        return offset

    def fill(self, value: np.ndarray, offset: int) -> None:
        """Read into `value`, as far as the file goes."""
        rest = _bytes(value)
        with self._lock:
            self._stream.seek(offset)
            while rest and (count := self._stream.readinto(rest)):  # type: ignore[attr-defined]
                rest = rest[count:]


class _OnDisk(Kept):
    def __init__(self, name: str, value: np.ndarray, file: _OpenFile, offset: int) -> None:
        self._name, self._file, self._offset = name, file, offset
        self._shape, self._dtype, self._checksum = value.shape, value.dtype, checksum(value)

    def __call__(self) -> np.ndarray:
        value = np.zeros(self._shape, self._dtype)
        self._file.fill(value, self._offset)
        if checksum(value) != self._checksum:
            raise OSError(
                f"{self._file.description} was overwritten while {self._name!r} waited in it for "
                "its variable, so that value is lost. Restore again. Meanwhile the file may be "
                "deleted or replaced by a rename, but not be written to."
            )
        return value

    def checksum(self) -> int:
        return self._checksum

    def __reduce__(self) -> tuple[Any, ...]:
        return _InMemory, (self(),)  # An open file cannot go to another process.


class _Shelf:
    """The files in which the values of one source wait."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._files: dict[Path | None, _OpenFile] = {}

    def put(self, name: str, entry: Entry) -> Kept:
        # Elsewhere, an open file cannot be deleted.
        place = self._source.place_of(entry) if os.name == "posix" else None
        if place and place[0] not in self._files:
            # Before reading, which then tells whether the file has been replaced.
            with contextlib.suppress(OSError):
                self._files[place[0]] = _OpenFile(place[0].open("rb", buffering=0), str(place[0]))
        value = self._source.read({name: entry})[name]
        if place and place[0] in self._files:
            return _OnDisk(name, value, self._files[place[0]], place[1])
        with contextlib.suppress(OSError):  # Without room on the disk, it waits in memory.
            if shutil.disk_usage(tempfile.gettempdir()).free > value.nbytes + _SPARE:
                file = self._temporary()
                return _OnDisk(name, value, file, file.append(value))
        return _InMemory(value)

    def _temporary(self) -> _OpenFile:
        if None not in self._files:
            stream = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._files[None] = _OpenFile(stream, "A temporary file")
        return self._files[None]

"""A tensor bundle: an index of tensors by key, and the data files that hold their bytes."""

import collections
import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import jax.numpy as jnp
import numpy as np

from jaxvars._storage.errors import CorruptCheckpoint, corrupt
from jaxvars.checkpoint._tensorflow.messages import parse, text
from jaxvars.checkpoint._tensorflow.table import masked, read_table, unsupported, varint

#: TensorFlow's types by number, from 1. A quantized type is its integer. "-" holds no numbers.
_TYPES = (
    "float32 float64 int32 uint8 int16 int8 - complex64 int64 bool int8 uint8 int32 bfloat16 int16 "
    "uint16 uint16 complex128 float16 - - uint32 uint64 float8_e5m2 float8_e4m3fn float8_e4m3fnuz "
    "float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn"
).split()
_CHUNK_BYTES, _MOST_AXES = 2**24, 32


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    #: None for strings, and for other values that cannot be read as arrays.
    dtype: Any
    #: Where each part goes, and its `Entry`. Only a partitioned tensor has several.
    parts: list[tuple[tuple[slice, ...], Any]]


class Bundle:
    """Checks all lengths when it is opened, and a tensor's checksum when that is read."""

    def __init__(self, prefix: Path) -> None:
        self._prefix, self.index = prefix, Path(f"{prefix}.index")
        self._table = table = read_table(self.index)
        if b"" not in table:
            raise corrupt(self.index, "has no header")
        header = parse("Header", table.pop(b""), self.index)
        if header.endianness:
            raise unsupported(self.index, "is big-endian")
        self._shards = header.num_shards
        # The parts of a partitioned tensor have keys of their own, which start with a zero.
        self.tensors = {text(key): self._tensor(key) for key in table if key[0]}
        self._check_sizes()

    def read(self, key: str) -> np.ndarray:
        shape, dtype, parts = self.tensors[key]
        if len(parts) == 1:
            return self._checked_bytes(key, parts[0][1]).view(dtype).reshape(shape)
        whole = np.empty(shape, dtype)
        for place, entry in parts:
            whole[place] = self._checked_bytes(key, entry).view(dtype).reshape(whole[place].shape)
        return whole

    def read_string(self, key: str) -> bytes:
        """A scalar string, which is stored after its length and that length's checksum."""
        entry = self.tensors[key].parts[0][1]
        stream = io.BytesIO(self._bytes(entry)[0].tobytes())
        try:
            length = (varint(stream) % 2**32).to_bytes(4, "little")
        except EOFError:
            raise self._mismatch(key, entry) from None
        rest = stream.read()
        if masked(google_crc32c.value(length + rest)) != entry.crc32c:
            raise self._mismatch(key, entry)
        return rest[4:]

    def _tensor(self, key: bytes) -> Tensor:
        entry = parse("Entry", self._table[key], self.index)
        shape = tuple(dimension.size for dimension in entry.shape.dim)
        if not 1 <= entry.dtype <= len(_TYPES):
            raise unsupported(self.index, f"gives {text(key)!r} the unknown type {entry.dtype}")
        if _TYPES[entry.dtype - 1] == "-":
            return Tensor(shape, None, [((), entry)])
        wrong = corrupt(self.index, f"gives {text(key)!r} a shape that does not fit its bytes")
        if len(shape) > _MOST_AXES or min(shape, default=0) < 0:
            raise wrong
        if math.prod(filter(None, shape)) > 2**56:  # NumPy refuses it even beside an empty axis.
            raise wrong
        parts = [self._part(key, shape, x) for x in entry.slices] or [(_whole(shape), entry)]
        dtype = jnp.dtype(_TYPES[entry.dtype - 1])
        if not _are_disjoint(shape, [place for place, _ in parts]):
            raise wrong
        if sum(_size(place) for place, _ in parts) < math.prod(shape):
            # A slot that is made inside its partitioned variable's scope gets a name for each part.
            return Tensor(shape, None, parts)
        if any(part.size != _size(place) * dtype.itemsize for place, part in parts):
            raise wrong
        return Tensor(shape, dtype, parts)

    def _part(self, key: bytes, shape: tuple[int, ...], part: Any) -> tuple[tuple[slice, ...], Any]:
        extents = [(x.start, x.length if x.HasField("length") else -1) for x in part.extent]
        record = self._table.get(_part_key(key, extents))
        if record is None or len(extents) != len(shape):
            raise corrupt(self.index, f"lacks a part of {text(key)!r}")
        place = tuple(
            slice(start, size if length == -1 else start + length)
            for (start, length), size in zip(extents, shape, strict=True)
        )
        return place, parse("Entry", record, self.index)

    def _check_sizes(self) -> None:
        """After this, reading every tensor takes no more memory than the files' size."""
        entries = collections.defaultdict(list)
        for tensor in self.tensors.values():
            for _, entry in tensor.parts:
                if min(entry.offset, entry.size) < 0:
                    raise corrupt(self.index, "has a negative length")
                entries[entry.shard_id].append(entry)
        for own in entries.values():
            if not (file := self._file(own[0])).is_file():
                raise corrupt(file, f"is missing, though {self.index.name} needs it")
            needed = max(sum(x.size for x in own), *(x.offset + x.size for x in own))
            if (size := file.stat().st_size) < needed:
                raise corrupt(file, f"has {size} bytes, where {self.index.name} needs {needed}")

    def _file(self, entry: Any) -> Path:
        return Path(f"{self._prefix}.data-{entry.shard_id:05}-of-{self._shards:05}")

    def _bytes(self, entry: Any) -> tuple[np.ndarray, int]:
        """An entry's bytes, and their checksum."""
        data, crc = np.empty(entry.size, np.uint8), 0
        with self._file(entry).open("rb") as file:
            file.seek(entry.offset)
            for start in range(0, entry.size, _CHUNK_BYTES):
                chunk = file.read(min(_CHUNK_BYTES, entry.size - start))
                data[start : start + len(chunk)] = np.frombuffer(chunk, np.uint8)
                crc = google_crc32c.extend(crc, chunk)
        return data, masked(crc)

    def _checked_bytes(self, key: str, entry: Any) -> np.ndarray:
        data, crc = self._bytes(entry)
        if crc != entry.crc32c:
            raise self._mismatch(key, entry)
        return data

    def _mismatch(self, key: str, entry: Any) -> CorruptCheckpoint:
        return corrupt(self._file(entry), f"does not match the checksum of {key!r}")


def _whole(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(0, size) for size in shape)


def _size(place: tuple[slice, ...]) -> int:
    return math.prod(axis.stop - axis.start for axis in place)


def _are_disjoint(shape: tuple[int, ...], places: list[tuple[slice, ...]]) -> bool:
    """Whether the places lie inside an array, and none overlaps another."""
    axes = ((x, size) for place in places for x, size in zip(place, shape, strict=True))
    if not all(0 <= x.start <= x.stop <= size for x, size in axes):
        return False
    starts = np.array([[axis.start for axis in place] for place in places])
    stops = np.array([[axis.stop for axis in place] for place in places])
    overlaps = (
        (np.maximum(starts[:i], starts[i]) < np.minimum(stops[:i], stops[i])).all(1).any()
        for i in range(1, len(places))
    )
    return not any(overlaps)


def _part_key(key: bytes, extents: list[tuple[int, int]]) -> bytes:
    """A part's key, in TensorFlow's "ordered code", whose bytes sort as the values do."""

    def signed(number: int) -> bytes:
        length = max(number, ~number).bit_length() // 7 + 1
        marker = (2**length - 1) << 7 * length
        return (number % 256**length ^ marker).to_bytes(length, "big")

    rank = bytes([1, len(extents) % 256]) if extents else b"\0"
    numbers = b"".join(signed(number) for extent in extents for number in extent)
    return b"\0" + key + b"\0\1" + rank + numbers

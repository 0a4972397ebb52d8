"""A checkpoint's `.index` file, which is a LevelDB table: sorted pairs of bytes, in blocks."""

import io
from collections.abc import Iterator
from pathlib import Path

import google_crc32c

from jaxvars._storage.errors import CorruptCheckpoint, corrupt

_FOOTER_BYTES, _MAGIC = 48, (0xDB4775248B80FB57).to_bytes(8, "little")
#: Each key may repeat the start of the one before, so a small file could hold many huge keys.
_LONGEST_KEY = 4096


def masked(crc: int) -> int:
    """A CRC-32C as it is stored."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = _take(stream, 1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise EOFError


def read_table(file: Path) -> dict[bytes, bytes]:
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - _FOOTER_BYTES))
        footer = io.BytesIO(stream.read())
    if not footer.getvalue().endswith(_MAGIC):
        raise corrupt(file, "is cut short, or is not the index of a TensorFlow checkpoint")
    data, pairs, end = file.read_bytes(), dict[bytes, bytes](), 0
    try:
        _, _, offset, size = (varint(footer) for _ in range(4))
        for _, handle in _block(file, data, offset, size):
            place = io.BytesIO(handle)
            offset, size = varint(place), varint(place)
            if offset < end:
                raise corrupt(file, "has blocks that overlap")
            pairs.update(_block(file, data, offset, size))
            end = offset + size
    except EOFError:
        raise corrupt(file, "has a length that does not fit in it") from None
    return pairs


def _block(file: Path, data: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    # A block is followed by a byte that names its compression, and by a checksum of both.
    if size < 4 or offset + size + 5 > len(data):
        raise EOFError
    block, crc = data[offset : offset + size + 1], data[offset + size + 1 : offset + size + 5]
    if masked(google_crc32c.value(block)) != int.from_bytes(crc, "little"):
        raise corrupt(file, "has a block that does not match its checksum")
    if block[-1]:
        raise unsupported(file, "is compressed")
    restarts = int.from_bytes(block[-5:-1], "little")
    if (end := size - 4 * (restarts + 1)) < 0:
        raise EOFError
    stream, key = io.BytesIO(block[:end]), b""
    while stream.tell() < end:
        shared, own, length = (varint(stream) for _ in range(3))
        if shared + own > _LONGEST_KEY:
            raise unsupported(file, f"has a name of more than {_LONGEST_KEY} bytes")
        key = key[:shared] + _take(stream, own)
        yield key, _take(stream, length)


def _take(stream: io.BytesIO, count: int) -> bytes:
    if count >= 2**62 or len(taken := stream.read(count)) < count:
        raise EOFError
    return taken


def unsupported(file: Path, what: str) -> CorruptCheckpoint:
    return CorruptCheckpoint(
        f"{file} {what}, which jaxvars cannot read. Restore it in TensorFlow, and save it again."
    )

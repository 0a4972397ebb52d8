"""Checksums for a run's small files. Each holds its own, so that it can be replaced alone."""

import zlib
from pathlib import Path

from jaxvars._train.support.errors import DamagedFile

#: A file's first line, which holds the CRC-32 of all that follows it. In JSON, it opens the object.
YAML_SEAL = b"# crc32: %08x (delete this line if you edit the file)\n"
JSON_SEAL = b'{"crc32": "%08x",\n'


def sealed(seal: bytes, text: str) -> bytes:
    body = text.encode()
    return seal % zlib.crc32(body) + body


def check(seal: bytes, path: Path, data: bytes, advice: str) -> bool:
    """Whether `data` has a seal, which a file of version 1 has not. One that is broken raises."""
    first, newline, body = data.partition(b"\n")
    if b"crc32" not in first:
        return False
    if first + newline != seal % zlib.crc32(body):
        raise DamagedFile(f"{path} is damaged: it has changed since it was saved. {advice}")
    return True

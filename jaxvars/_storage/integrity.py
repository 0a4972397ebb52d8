"""Checksums of stored files, and the seal with which a file vouches for itself."""

import json
import os
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from jaxvars._storage.errors import corrupt
from jaxvars._storage.files import sync_folder


class Seal(NamedTuple):
    """The first bytes of a file, which hold the CRC-32 of all that follows them."""

    layout: bytes

    def on(self, text: str) -> bytes:
        body = text.encode()
        return self.layout % zlib.crc32(body) + body

    def is_intact(self, data: bytes) -> bool:
        length = len(self.layout % 0)
        return data[:length] == self.layout % zlib.crc32(data[length:])


# A seal is checked before the version is read, so no later format may change these bytes.
MANIFEST_SEAL = Seal(b'{"crc32": "%08x", ')
JSON_SEAL = Seal(b'{"crc32": "%08x",\n')
YAML_SEAL = Seal(b"# crc32: %08x (delete this line if you edit the file)\n")


def seal(content: Mapping[str, Any], *, indent: int | None = None) -> bytes:
    """A manifest: `content` as JSON, with the seal as its first field."""
    return MANIFEST_SEAL.on(json.dumps(content, indent=indent).removeprefix("{") + "\n")


def unseal(file: Path, data: bytes) -> dict[str, Any]:
    """The content of `file`, whose bytes are `data`, if it is as `seal` made it."""
    if not MANIFEST_SEAL.is_intact(data):
        raise corrupt(file, "has changed since it was saved, or was cut short")
    return json.loads(data)


def is_sealed(data: bytes) -> bool:
    """Whether `data` begins as `seal` begins it, whatever its checksum."""
    return data.startswith(b'{"crc32": "')


def record_files(folder: Path, names: list[str]) -> dict[str, list[int]]:
    """The size and CRC-32 of the named files in `folder`, which are also forced to the disk."""
    paths = [folder / name for name in names]
    found = _checksums(paths, sync=True)
    for inner in {folder / parent for name in names for parent in Path(name).parents}:
        sync_folder(inner)
    return dict(zip(names, found, strict=True))


def verify_files(folder: Path, files: Mapping[str, list[int]]) -> None:
    """Refuse any of `files` that lacks its size and checksum."""
    paths = [folder / name for name in files]
    for path, (size, _) in zip(paths, files.values(), strict=True):
        if not path.is_file():
            raise corrupt(path, "is missing")
        if path.stat().st_size != size:
            raise corrupt(path, f"has {path.stat().st_size} bytes, but was saved with {size}")
    for path, found, saved in zip(paths, _checksums(paths), files.values(), strict=True):
        if found != saved:
            raise corrupt(path, "has changed since it was saved")


def _checksums(paths: list[Path], *, sync: bool = False) -> list[list[int]]:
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

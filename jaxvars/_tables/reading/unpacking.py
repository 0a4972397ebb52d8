"""The bytes of a data file, which may be compressed or in an archive."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading.limits import Limit

ZIP = b"PK\3\4"
_COMPRESSED: dict[bytes, Callable[[io.BytesIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
#: `zipfile` raises RuntimeError for a password, and for a kind of compression that it lacks.
_DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
)
#: A zip archive with one of these members is itself a format: a workbook or an .npz file.
_WORKBOOK_PART, _ARRAY = re.compile(r"xl/workbook\.\w+|content\.xml"), re.compile(r".*\.npy")
#: Folders, what an operating system adds, and documentation.
_NO_TABLE = re.compile(
    r".*/|__MACOSX/.*|(.*/)?(\.[^/]*|(readme|licen[cs]e)(\.txt)?)|.*\.(md|pdf|names)", re.IGNORECASE
)


def content(path: Path, config: DataConfig) -> bytes:
    limit = Limit(str(path), config)
    try:
        limit.check(path.stat().st_size)
        with path.open("rb") as file:
            data = _expanded(limit.read(file), limit)
        if _members(data, limit) and not (is_workbook(data) or _has(data, _ARRAY)):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                data = limit.read(archive.open(_only_table(path, archive.namelist())))
        elif data[257:263] in (b"ustar\0", b"ustar "):
            with tarfile.open(fileobj=io.BytesIO(data)) as tar:
                name = _only_table(path, [member.name for member in tar if member.isfile()])
                data = limit.read(tar.extractfile(name) or io.BytesIO())
        _members(data := _expanded(data, limit), limit)
        return data
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read {path}: {reason}.") from None


def _expanded(data: bytes, limit: Limit) -> bytes:
    for start, opened in _COMPRESSED.items():
        if re.match(start, data):
            return limit.read(opened(io.BytesIO(data)))
    return data


def is_workbook(data: bytes) -> bool:
    return data.startswith(b"\xd0\xcf\x11\xe0") or _has(data, _WORKBOOK_PART)


def _has(data: bytes, member: re.Pattern[str]) -> bool:
    return any(map(member.fullmatch, _members(data)))


def _members(data: bytes, limit: Limit | None = None) -> list[str]:
    """The names in a zip archive. `zipfile` stops reading each at the size that it states."""
    members = zipfile.ZipFile(io.BytesIO(data)).infolist() if data.startswith(ZIP) else []
    if limit:
        limit.check(sum(member.file_size for member in members))
    return [member.filename for member in members]


def _only_table(path: Path, members: list[str]) -> str:
    names = [name for name in members if not _NO_TABLE.fullmatch(name)]
    if len(names) != 1:
        raise ConfigError(
            f"{path} must hold one table, but holds {', '.join(names) or 'none':.300}. Unpack it, "
            "and give the path of the table."
        )
    return names[0]

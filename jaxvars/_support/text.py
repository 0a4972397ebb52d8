"""Turning bytes into text."""

import chardet

UNICODE = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be".split()
#: Without the last two, which differ little from the first, "año" or "£" often looks Cyrillic.
_LATIN = ["cp1252", "cp1254", "cp1258"]
OTHER_SCRIPTS = ["cp1251", "cp1253", "cp932", "gb18030"]
#: Up to this confidence, what chardet takes for another script is as often Western text.
_CHANCE = 0.03


def encoding_of(data: bytes) -> str | None:
    """The encoding of `data`, or None if it cannot be told."""
    found = chardet.detect(
        data,
        max_bytes=len(data) or 1,
        include_encodings=UNICODE + _LATIN + OTHER_SCRIPTS,
        compat_names=False,
    )
    is_chance = found["encoding"] in OTHER_SCRIPTS and found["confidence"] < _CHANCE
    return None if is_chance else found["encoding"]

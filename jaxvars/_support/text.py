"""Turning bytes into text."""

import chardet

UNICODE = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be".split()
#: Unless chardet may choose these, it often takes "año" or "£" for Cyrillic. They differ from
#: cp1252 in a few letters, and it cannot tell which are meant.
_NEARLY_WESTERN = ["cp1254", "cp1258"]
OTHER_SCRIPTS = ["cp1251", "cp1253", "cp932", "gb18030"]
#: Up to this confidence, what chardet takes for another script is as often Western text.
_CHANCE = 0.03


def encoding_of(data: bytes) -> str | None:
    """The encoding of `data`, or None if it cannot be told."""
    found = chardet.detect(
        data,
        max_bytes=len(data) or 1,
        include_encodings=[*UNICODE, "cp1252", *_NEARLY_WESTERN, *OTHER_SCRIPTS],
        compat_names=False,
    )
    if (guess := found["encoding"]) in _NEARLY_WESTERN:
        is_same = data.decode(guess, "replace") == data.decode("cp1252", "replace")
        return "cp1252" if is_same else None
    return None if guess in OTHER_SCRIPTS and found["confidence"] < _CHANCE else guess

"""Turning bytes into text."""

import chardet

_ENCODINGS = (
    "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252 "
    "cp1251 cp1253 cp932 gb18030"
).split()
#: With less confidence than this, chardet takes the "ñ" of "año" or a "£" for another script.
_CHANCE = 0.04


def encoding_of(data: bytes) -> str:
    found = chardet.detect(
        data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS, compat_names=False
    )
    return found["encoding"] if found["encoding"] and found["confidence"] >= _CHANCE else "cp1252"

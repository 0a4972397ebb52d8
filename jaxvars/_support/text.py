"""Turning bytes into text."""

import re

import chardet

_WESTERN = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp932", "gb18030"]


def encoding_of(data: bytes) -> str:
    # Offered other scripts, chardet takes the "ñ" of "año" or a "£" for a Cyrillic letter. Their
    # words are runs of varied such bytes.
    offered = _WESTERN + _OTHER_SCRIPTS * bool(re.search(rb"(?:([\x80-\xff])(?!\1)){4}", data))
    found = chardet.detect(
        data, max_bytes=len(data) or 1, include_encodings=offered, compat_names=False
    )
    return found["encoding"] or "cp1252"

"""Splitting free text into words, in any script."""

import functools
import itertools
import re
import unicodedata

#: Chinese and Japanese have no spaces, so each of their characters counts as a word.
_IDEOGRAPHS = r"\u3040-\u30ff\u4e00-\u9fff"
#: Thai, Lao, Myanmar and Khmer have none either. One letter of theirs says little, so two count.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_SIGNS = "[!?$€£%]"
_BETWEEN_MARKS = re.compile(rf"[{_IDEOGRAPHS}]|[^\W{_IDEOGRAPHS}]+|{_SIGNS}")


def words_in(text: str, *, keeps_marks: bool = True) -> list[str]:
    """The words of `text`. Without `keeps_marks`, a vowel sign or a point ends a word."""
    text = text.casefold()
    if text.isascii() or not keeps_marks:
        return _BETWEEN_MARKS.findall(text)
    word, letter = _patterns()
    found: list[str] = []
    for match in word.finditer(text):
        letters = letter.findall(match["unspaced"] or "")
        found += list(map("".join, itertools.pairwise(letters))) or [match[0]]
    return found


@functools.cache
def _patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    """A word, and a letter with its marks. Python's `\\w` has no combining mark, and no joiner."""
    marks = "".join(x for x in map(chr, range(0x20000)) if unicodedata.category(x)[0] == "M")
    mark = f"[{marks}\u200c\u200d]"
    spaced = rf"[^\W{_IDEOGRAPHS}{_UNSPACED}]"
    unspaced = rf"(?P<unspaced>(?:(?=\w)[{_UNSPACED}]{mark}*)+)"
    word = rf"[{_IDEOGRAPHS}]|{unspaced}|(?:{spaced}+{mark}*)+|{_SIGNS}"
    return re.compile(word), re.compile(f".{mark}*")

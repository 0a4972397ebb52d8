"""Telling when two spellings of a category or a class are the same."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Sequence

#: Short answers, whose case means nothing. In other short codes, such as "Aa" or "mW", it may.
_SHORT_WORDS = frozenset(["no", "ok", "ja", "si", "sí", "on", "up", "да"])
_INITIALS = ({"y", "n"}, {"t", "f"}, {"m", "f"})


def count_spellings(values: Iterable[str]) -> collections.Counter[str]:
    """Each value's count, under its commonest spelling.

    "Red" and "red" are one value, but short codes like "a" and "A" are not.
    """
    counts, spellings = collections.Counter[str](), dict[str, str]()
    written = collections.Counter(values)
    folded = {value.casefold() for value in written if value}
    are_initials = any(folded <= pair for pair in _INITIALS)
    for value, count in written.most_common():
        is_word = are_initials or len(value) > 2 or value.casefold() in _SHORT_WORDS
        counts[spellings.setdefault(value.casefold() if is_word else value, value)] += count
    return counts


def index_finder(names: Sequence[str]) -> Callable[[str], int]:
    """A function from a text to its index in `names`, or -1. Case and a final `.0` may differ."""

    def loosely(text: str) -> str:
        return re.sub(r"^(-?\d+)[.,]0*$", r"\1", text.casefold())

    exact, loose = ({key(x): i for i, x in enumerate(names)} for key in (str, loosely))
    return functools.cache(lambda text: exact.get(text, loose.get(loosely(text), -1)))

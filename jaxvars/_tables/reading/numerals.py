"""Numbers as people write them: with either decimal mark, separators, and signs for their unit."""

import re
from collections.abc import Sequence

import numpy as np

_CURRENCY = r"(?:[$€£¥₹] ?)?"
_UNIT = re.compile("[%$€£¥₹]")
_NUMBER = {
    mark: re.compile(
        rf"(?P<open>\()?{_CURRENCY}(?P<sign>[-+\N{{MINUS SIGN}}])?{_CURRENCY}"
        rf"(?P<whole>[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+|\d*)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<power>[eE][-+]?\d+)?"
        r" ?(?:(?P<percent>%)|[$€£¥₹])?(?(open)\))"
    )
    for mark, group in (".,", ",.")
}


def parse_number(text: str, mark: str) -> float:
    """The number that `text` is with this decimal mark, or NaN."""
    match = _NUMBER[mark].fullmatch(text)
    if match is None or not (match["whole"] or match["fraction"]):
        return float("inf") if text.lstrip("+-").lower() in ("inf", "infinity") else np.nan
    whole = match["whole"] if match["whole"].isdigit() else re.sub(r"\D", "", match["whole"])
    value = float(f"0{whole}.{match['fraction'] or 0}{match['power'] or ''}")
    negative = match["open"] or match["sign"] not in (None, "+")
    return (-value if negative else value) / (100 if match["percent"] else 1)


def units_of(texts: Sequence[str]) -> np.ndarray:
    """Each text's percent or currency sign, which is empty if it has none."""
    if not _UNIT.search("".join(texts)):
        return np.full(len(texts), "")
    return np.array([found[0] if (found := _UNIT.search(text)) else "" for text in texts])


def as_fractions(bare: np.ndarray, fractions: np.ndarray) -> np.ndarray | None:
    """Numbers without a percent sign, in the unit of the `fractions` that had one.

    Beside 20%, both 21 and 0.21 mean 21%. This is None if their sizes do not show which is meant.
    """
    sizes, known = np.abs(bare[bare != 0]), np.abs(fractions[fractions != 0])
    if not len(sizes):
        return bare
    low, high = known.min(initial=np.inf) / 3, known.max(initial=0) * 3
    fitting = [x for x in (1, 100) if ((low <= sizes / x) & (sizes / x <= high)).all()]
    return bare / fitting[0] if len(fitting) == 1 else None

"""Writing a CSV file that a spreadsheet reads as it was meant."""

import re
from collections.abc import Mapping

import numpy as np

_SPECIAL = re.compile(r'[,"\r\n]')
_NUMBER = re.compile(r"-\d+(\.\d+)?(e[-+]\d+)?")
#: Text that would become another number, a date or a time: 007, 1.10, 1E5, 1-2, 3:4, MARCH1.
_CONVERTED = re.compile(
    r"0\d+|\d+\.\d*0|\d+E\d+|\d+([-/:]\d+)+|(?i:(jan|feb|mar|march|apr|may|sept?|oct|nov|dec) ?\d+)"
)


def as_csv(columns: Mapping[str, np.ndarray]) -> str:
    """The columns, after one that numbers the rows from 1.

    Those before `prediction` come from the user's file. They must still match it, as in a join, so
    only a formula among them is marked as text.
    """
    lines = [_line(["row", *map(_cell, columns)])]
    kept = list(columns).index("prediction")
    for number, row in enumerate(zip(*columns.values(), strict=True), 1):
        lines.append(_line([str(number), *map(_inert, row[:kept]), *map(_cell, row[kept:])]))
    return "".join(lines)


def _line(cells: list[str]) -> str:
    # Before Python 3.13, `csv` quotes a carriage return only if it also ends lines with one.
    quoted = ('"' + x.replace('"', '""') + '"' if _SPECIAL.search(x) else x for x in cells)
    return ",".join(quoted) + "\n"


def _cell(value: object) -> str:
    if isinstance(value, np.ndarray):  # A sequence.
        return " ".join(map(_cell, value))
    if isinstance(value, np.bool_):
        return "true" if value else "false"
    if isinstance(value, np.float64):  # Such as a time in milliseconds, which has 13 digits.
        return f"{value:.15g}"
    if not isinstance(value, str):
        return str(value) if isinstance(value, np.integer) else f"{value:.10g}"
    return f"'{value}" if _CONVERTED.fullmatch(value) else _inert(value)


def _inert(text: str) -> str:
    """`text`, with an apostrophe to mark it as such if a spreadsheet would otherwise run it."""
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text

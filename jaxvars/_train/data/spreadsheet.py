"""Writing a CSV file that a spreadsheet reads as it was meant."""

import csv
import io
import re
from collections.abc import Mapping

import numpy as np

_NUMBER = re.compile(r"-\d+(\.\d+)?(e[-+]\d+)?")
#: Text that would become another number, a date or a time: 007, 1.10, 1E5, 1-2, 3:4, MARCH1.
_CONVERTED = re.compile(
    r"0\d+|\d+\.\d*0|\d+E\d+|\d+([-/:]\d+)+|(?i:(jan|feb|mar|march|apr|may|sept?|oct|nov|dec) ?\d+)"
)


def as_csv(columns: Mapping[str, np.ndarray]) -> str:
    """The columns, after one that numbers the rows from 1."""
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["row", *map(_cell, columns)])
    for number, row in enumerate(zip(*columns.values(), strict=True), 1):
        writer.writerow([number, *map(_cell, row)])
    return file.getvalue()


def _cell(value: object) -> str:
    if isinstance(value, np.ndarray):  # A sequence.
        return " ".join(map(_cell, value))
    if isinstance(value, np.float64):  # Such as a time in milliseconds, which has 13 digits.
        return f"{value:.15g}"
    if not isinstance(value, str):
        return str(value) if isinstance(value, np.integer) else f"{value:.10g}"
    # An apostrophe marks text, which a spreadsheet would otherwise run or convert.
    is_formula = value.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula or _CONVERTED.fullmatch(value) else value

"""Writing a CSV file that a spreadsheet reads as it was meant."""

import csv
import io
import re
from collections.abc import Mapping

import numpy as np

_NUMBER = re.compile(r"-\d+(\.\d+)?(e[-+]\d+)?")


def as_csv(columns: Mapping[str, np.ndarray]) -> str:
    """The columns, after one that numbers the rows from 1."""
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["row", *map(_cell, columns)])
    for number, row in enumerate(zip(*columns.values(), strict=True), 1):
        writer.writerow([number, *map(_cell, row)])
    return file.getvalue()


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return str(value) if isinstance(value, np.integer) else f"{value:.8g}"
    # A spreadsheet would run these as formulas. An apostrophe marks text.
    is_formula = value.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value

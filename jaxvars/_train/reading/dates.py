"""Dates and times, in the ways that people write them."""

import re
import warnings
from typing import NamedTuple

import numpy as np

from jaxvars._train.reading.cells import Cells
from jaxvars._train.reading.table import Column
from jaxvars._train.support.console import note

#: The day on which a time without a date falls.
_EPOCH = "1970-01-01"
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_TIME = re.compile(r"\d\d?(:\d\d){1,2}([.,]\d+)?( ?[ap]\.?m\.?)?|\d\d? ?[ap]\.?m\.?", re.I)
#: Three numbers whose order is in question, and then perhaps a time.
_UNORDERED = re.compile(
    r"(?:[a-z]{3,9},? )?(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)((?:[ ,T].*)?)", re.I
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.年] ?(\d\d?)[-/.月] ?(\d\d?)日?((?:[ ,T].*)?)")
#: The other forms that have a year and a month. pandas would also take "May" or "3/4" for a date.
_PLAIN = re.compile(
    r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(T?\d{6})?|(19|20)\d\d[-/]\d\d|\d\d?/(19|20)\d\d|"
    rf"\d{{4}}[- ]?Q[1-4]|(?=.*(?<![a-z]){_MONTH})(?=.*(\d{{4}}|\d\D+\d\d)).{{6,50}}",
    re.I,
)
_ZONE = re.compile(r"(?<=\d:\d\d)(.*?)( ?(Z|UTC|GMT|[A-Z]{1,3}[SDE]T))?( ?[-+]\d\d(:?\d\d)?)?$")
_ORDERS = ("dmy", "mdy", "ymd")


class Dates(NamedTuple):
    #: Each row's time by its own clock, whatever its zone. NaT if it is missing.
    times: np.ndarray
    #: How dates like 01/02/2024 were read, if there were any.
    order: str | None


def are_dates(cells: Cells, column: Column) -> bool:
    """Whether nearly all of the values that are there are dates or times."""
    values = np.array(column.texts(), object)[~cells.missing(column)]
    if not len(values):
        return False
    sample = list(values[:: -(-len(values) // 200)])
    # A column of numbers is taken for dates like 20240131 only if it has no other.
    needed = len(sample) if cells.is_numeric(column) else 0.75 * len(sample)
    return any((~np.isnat(_parsed(sample, order))).sum() >= needed for order in _ORDERS)


def read_dates(cells: Cells, column: Column, usual_order: str | None = None) -> Dates:
    """The column's dates. `usual_order` settles day and month if the dates themselves do not."""
    table, texts = cells.table, column.texts()
    order = _order(cells, column, texts, usual_order)
    times = _parsed(texts, order or "dmy")
    there = ~cells.missing(column)
    if (bad := np.isnat(times) & there).any():
        if 2 * bad.sum() > there.sum():
            table.refuse(column, bad, "is not a date or a time. Write it like 2024-01-31 13:30.")
        note(f"{table.point_at(column, bad)} is not a date, and counts as missing.")
    return Dates(np.where(there, times, np.datetime64("NaT"))[column.codes], order)


def _order(cells: Cells, column: Column, texts: list[str], usual: str | None) -> str | None:
    matches = list(map(_UNORDERED.fullmatch, texts))
    if not (doubtful := [match for match in matches if match]):
        return None
    is_doubtful, given = np.array(list(map(bool, matches))), cells.config.date_order
    readings = {order: _parsed([x[0] for x in doubtful], order) for order in _ORDERS}
    valid = {order: ~np.isnat(times) for order, times in readings.items()}
    possible = np.any(list(valid.values()), 0)  # The rest are mistakes in any order.
    fitting = [order for order in _ORDERS if (valid[order] == possible).all()]
    firsts, lasts = ({int(match[part]) for match in doubtful} for part in (1, 4))
    if len(fitting) > 1 and len(lasts) <= len(firsts) and "ymd" not in (given, usual):
        fitting = [order for order in fitting if order != "ymd"]  # Days vary more than years.
    if given in fitting:
        return given
    if given or not fitting:
        likeliest = max(valid, key=lambda order: valid[order].sum())
        order = given or likeliest
        is_doubtful[is_doubtful] = possible & ~valid[order]
        cells.table.refuse(
            column,
            is_doubtful,
            f"is no date in the order {order}, which "
            f"{'data.date_order gives' if given else 'the others have'}. Write all in one order.",
        )
    if all(np.array_equal(readings[x], readings[fitting[0]], equal_nan=True) for x in fitting):
        return fitting[0] if len(fitting) == 1 else usual
    if usual in fitting:
        note(f"Column {column.name!r} is read in the order {usual}, as it was in training.")
        return usual
    is_doubtful[is_doubtful] = readings[fitting[0]] != readings[fitting[-1]]
    cells.table.refuse(
        column,
        is_doubtful,
        "is a date whose day and month cannot be told apart. Give their order with "
        f"{' or '.join(f'data.date_order={order}' for order in fitting)}. If these are not dates, "
        "list the column in data.categorical.",
    )


def _parsed(texts: list[str], order: str) -> np.ndarray:
    spelt = [_unambiguous(text, order) for text in texts]
    if not any(spelt):
        return np.full(len(texts), "NaT", "M8[s]")
    import pandas as pd  # Slow to import.

    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(spelt, format="mixed", errors="coerce", utc=True)
    return times.tz_localize(None).to_numpy("M8[s]")


def _unambiguous(text: str, order: str) -> str:
    """`text` with its year first and no zone, or nothing if it does not look like a date."""
    if len(text) > 60:
        return ""
    text = _ZONE.sub(r"\1", text)
    if _TIME.fullmatch(text):
        return f"{_EPOCH} {text}"
    if match := _UNORDERED.fullmatch(text):
        year, month, day = (match.group(1, 3, 4)[order.index(part)] for part in "ymd")
        if len(year) == 2:  # As in POSIX. dateutil's century would depend on today's date.
            year = f"{19 if int(year) >= 69 else 20}{year}"
        rest = match[5]
    elif match := _YEAR_FIRST.fullmatch(text):
        year, month, day, rest = match.groups()
    else:
        return text if _PLAIN.fullmatch(text) else ""
    # Left to itself, pandas would swap a day and a month that do not fit.
    fits = len(year) == 4 and len(day) <= 2 and int(month) <= 12
    return f"{year}-{month:0>2}-{day:0>2}{rest}" if fits else ""

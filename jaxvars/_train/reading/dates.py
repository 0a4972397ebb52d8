"""Dates and times, in the ways that people write them."""

import contextlib
import datetime
import re
from typing import NamedTuple

import numpy as np
from dateutil import parser

from jaxvars._train.reading.cells import Cells
from jaxvars._train.reading.table import Column
from jaxvars._train.support.console import note

#: What a text leaves out is taken from here, such as the day of a time.
_EPOCH = datetime.datetime(1970, 1, 1)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
#: Three numbers whose order is in question, and then perhaps a time. 1.2.10 is a version.
_UNORDERED = re.compile(
    r"(?!\d\.\d+\.\d\d$|\d\d\.\d\.\d\d$)"
    r"(?:[a-z]{3,9},? )?(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)((?:[ ,T].*)?)",
    re.I,
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.年] ?(\d\d?)[-/.月] ?(\d\d?)日?((?:[ ,T].*)?)")
_COMPACT = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)T?((?:\d{4}|\d{6}Z?)?)")
_QUARTER = re.compile(r"(\d{4})[- ]?Q([1-4])", re.I)
#: The other forms that are left to dateutil, which would also take "May" or "3/4" for a date.
_OTHER = re.compile(
    r"(19|20)\d\d[-/]\d\d|\d\d?/(19|20)\d\d|\d\d?(:\d\d.*| ?[ap]\.?m\.?)|"
    rf"(?=.*(?<![a-z]){_MONTH})(?=.*(\d{{4}}|\d\D+\d\d)).*",
    re.I,
)
#: Spellings that dateutil misreads or refuses, with what to write instead.
_RESPELT = [
    (re.compile(pattern, re.I), better)
    for pattern, better in [
        (r" \(.*\)$", ""),  # A zone's name in brackets.
        (r"([-+]\d{4}) [a-z]{3,5}$", r"\1"),  # +0100 CET
        (r"(\d{4}):(\d\d:)", r"\1 \2"),  # 13/Jan/2024:13:55:36
        (r"(\d[-/.]\d+[ T]\d\d?)[-.](\d\d)[-.](\d\d)$", r"\1:\2:\3"),  # 22-28-00
        (r"(\d[-/.]\d+[ T]\d\d?)[-.](\d\d)$", r"\1:\2"),  # 10.30
        (rf"^({_MONTH})-(\d\d)$", r"1-\1-\2"),  # Jan-24
    ]
]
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
    valid = np.any([~np.isnat(_parsed(sample, order)) for order in _ORDERS], 0)
    # Among dates, a few may be words like "unknown". But 25:30 or 2012-13 shows that the values
    # around it are no times or months, and a column of numbers may have no other number.
    alike = sum(text[0].isdigit() for text in np.array(sample)[~valid])
    allowed = 0 if cells.is_numeric(column) else max(1, len(sample) // 50)
    return bool(valid.mean() >= 0.75 and alike <= allowed)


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
    return Dates(np.where(there, times, np.datetime64("NaT", "s"))[column.codes], order)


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
    # Days vary more than years, unless they are the first or the last of each month.
    ends_in_years = len(lasts) <= len(firsts) and not lasts <= {1, 28, 29, 30, 31}
    if "ymd" in fitting[1:] and ends_in_years and "ymd" not in (given, usual):
        fitting.remove("ymd")
        if not (given or usual):
            note(f"Column {column.name!r} is read with the year last. If not, set data.date_order.")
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
            f"{'data.date_order gives' if given else 'the others have'}. Write all in one order. "
            "If these are not dates, list the column in data.categorical.",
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
        f"is a date whose day and {'year' if 'ymd' in fitting else 'month'} cannot be told apart. "
        "Give their order with "
        f"{' or '.join(f'data.date_order={order}' for order in fitting)}. If these are not dates, "
        "list the column in data.categorical.",
    )


def _parsed(texts: list[str], order: str) -> np.ndarray:
    return np.array([_time(_unambiguous(text, order)) for text in texts], "M8[s]")


class _FixedCentury(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """As in POSIX. By itself, dateutil goes by today's date."""
        return year if year >= 100 or century_specified else year + (1900 if year >= 69 else 2000)


_CENTURY = _FixedCentury()


def _time(text: str) -> datetime.datetime | None:
    with contextlib.suppress(ValueError):  # This is many times faster.
        return datetime.datetime.fromisoformat(text).replace(tzinfo=None)
    with contextlib.suppress(ValueError, OverflowError):
        return parser.parse(text, _CENTURY, default=_EPOCH, ignoretz=True) if text else None
    return None


def _unambiguous(text: str, order: str) -> str:
    """`text` as dateutil reads it rightly, or nothing if it does not look like a date."""
    if len(text) > 80:
        return ""
    for pattern, better in _RESPELT:
        text = pattern.sub(better, text)
    if match := _UNORDERED.fullmatch(text):
        year, month, day = (match.group(1, 3, 4)[order.index(part)] for part in "ymd")
        year, rest = str(_CENTURY.convertyear(int(year))) if len(year) == 2 else year, match[5]
    elif match := _YEAR_FIRST.fullmatch(text):
        year, month, day, rest = match.groups()
    elif match := _COMPACT.fullmatch(text):
        year, month, day, rest = *match.group(1, 2, 3), match[4] and f"T{match[4]}"
    elif match := _QUARTER.fullmatch(text):
        year, month, day, rest = match[1], str(3 * int(match[2]) - 2), "1", ""
    else:
        return text if _OTHER.fullmatch(text) else ""
    # Left to itself, dateutil would swap a day and a month that do not fit.
    fits = len(year) == 4 and len(day) <= 2 and int(month) <= 12
    return f"{year}-{month:0>2}-{day:0>2}{rest}" if fits else ""

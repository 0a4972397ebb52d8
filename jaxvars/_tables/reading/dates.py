"""Dates and times, in the ways that people write them."""

import contextlib
import datetime
import re
from typing import NamedTuple

import numpy as np
from dateutil import parser

from jaxvars._support.console import note
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.table import Column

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
#: The last year that two digits stand for in POSIX.
POSIX_LAST_YEAR = 2068


class Dates(NamedTuple):
    #: Each row's time by its own clock, whatever its zone. NaT if it is missing.
    times: np.ndarray
    #: How dates like 01/02/2024 were read, if there were any.
    order: str | None
    #: The last of the hundred years that two digits stand for in this column.
    last_year: int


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


def read_dates(
    cells: Cells,
    column: Column,
    usual_order: str | None = None,
    last_year: int | None = None,
    *,
    skips_mistakes: bool = False,
) -> Dates:
    """The column's dates. `usual_order` settles day and month if the dates themselves do not.

    Without a `last_year`, the column's own years show what two digits stand for.
    """
    table, texts, there = cells.table, column.texts(), ~cells.missing(column)
    order = _order(cells, column, texts, usual_order, guesses=skips_mistakes)
    times = _parsed(texts, order or "dmy", last_year or POSIX_LAST_YEAR)
    if last_year is None:
        last_year, changes = _last_year(cells, column, times, order or "dmy")
        times = _parsed(texts, order or "dmy", last_year) if changes else times
    if (bad := np.isnat(times) & there).any():
        # A word such as "unknown", or 0000-00-00, says that there is no date. 2021-02-30 meant one.
        mistakes = bad & np.array([bool(re.search("[1-9]", text)) for text in texts])
        if 2 * bad.sum() > there.sum() or (mistakes.any() and not skips_mistakes):
            table.refuse(
                column,
                mistakes if mistakes.any() else bad,
                "is not a date or a time. Write it like 2024-01-31 13:30, or name it in "
                "data.missing.",
            )
        note(f"{table.point_at(column, bad)} is not a date, and counts as missing.")
    return Dates(np.where(there, times, np.datetime64("NaT", "s"))[column.codes], order, last_year)


def _last_year(cells: Cells, column: Column, times: np.ndarray, order: str) -> tuple[int, bool]:
    """The end of the century around the column's years, and whether it changes any of `times`."""
    texts, valid = np.array(column.texts(), object), ~np.isnat(times)
    years = times.astype("M8[Y]").astype(int) + 1970
    is_short = valid & np.array([not re.match(r"\d{4}", text) for text in texts])
    is_short[is_short] = times[is_short] != _parsed(list(texts[is_short]), order, 1968)
    short, full = np.unique(years[is_short]), np.unique(years[valid & ~is_short])
    if len(full):  # Placeholders such as 1900 and 9999 are far from the rest.
        full = full[np.abs(full - np.median(years[valid & ~is_short])) < 90]
    if not len(both := np.unique(np.concat([short, full]) % 100)):
        return POSIX_LAST_YEAR, False
    # On a dial of a hundred years, the dates lie together, and the century ends in the widest gap.
    gaps = np.diff(both, append=both[0] + 100)
    end, gap = both[gaps.argmax()], gaps.max()
    is_usual = (POSIX_LAST_YEAR - end) % 100 < gap
    if len(short) and not is_usual and gap < 2 * np.sort(gaps)[-2:][0] and len(gaps) > 1:
        cells.table.refuse(
            column,
            is_short,
            "has a year of two digits, and the column's years do not show its century. Write them "
            "with four digits.",
        )
    if not len(short):
        return int(full[0] + full[-1]) // 2 + 50, False
    # Its middle is near the years of four digits, or else between 1940 and 2039.
    latest = (int(np.median(full)) if len(full) else 1990) + 99
    last = int(latest - (latest - end - gap // 2) % 100)
    return last, bool(short[0] <= last - 100 or short[-1] > last)


def _order(
    cells: Cells, column: Column, texts: list[str], usual: str | None, *, guesses: bool
) -> str | None:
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
    # And years follow one another, as the 1st and the 15th do not.
    is_clear = len(lasts) < len(firsts) and max(lasts) - min(lasts) < 3 * len(lasts)
    ends_in_years &= is_clear or guesses or bool(given or usual)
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


def _parsed(texts: list[str], order: str, last_year: int = POSIX_LAST_YEAR) -> np.ndarray:
    century = _Century(last_year)
    return np.array([_time(_unambiguous(x, order, century), century) for x in texts], "M8[s]")


class _Century(parser.parserinfo):
    """The hundred years up to a fixed one. By itself, dateutil goes by today's date."""

    def __init__(self, last_year: int) -> None:
        super().__init__()
        self._last_year = last_year

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if year >= 100 or century_specified:
            return year
        return self._last_year - (self._last_year - year) % 100


def _time(text: str, century: _Century) -> datetime.datetime | None:
    with contextlib.suppress(ValueError):  # This is many times faster.
        return datetime.datetime.fromisoformat(text).replace(tzinfo=None)
    with contextlib.suppress(ValueError, OverflowError):
        return parser.parse(text, century, default=_EPOCH, ignoretz=True) if text else None
    return None


def _unambiguous(text: str, order: str, century: _Century) -> str:
    """`text` as dateutil reads it rightly, or nothing if it does not look like a date."""
    if len(text) > 80:
        return ""
    for pattern, better in _RESPELT:
        text = pattern.sub(better, text)
    if match := _UNORDERED.fullmatch(text):
        year, month, day = (match.group(1, 3, 4)[order.index(part)] for part in "ymd")
        year, rest = str(century.convertyear(int(year))) if len(year) == 2 else year, match[5]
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

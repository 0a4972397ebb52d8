"""Telling what a table's columns hold, and saying so where that may come as a surprise."""

import enum
import re
from collections.abc import Sequence

import numpy as np

from jaxvars._support.console import note
from jaxvars._tables.encoding.identifiers import why_left_out, words_of_name
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.dates import are_dates
from jaxvars._tables.reading.table import Column, folded

#: Whole numbers with no more distinct values than this may be bands, like 1, 2, 3 and 4+.
_MOST_BANDS = 20
#: The same if one has no digit, like 2, 4 and more. Such a word may also be a sensor's ERROR.
_MOST_NAMED_BANDS = 6
_PADDED, _BRACKETED = re.compile(r"0\d+"), re.compile(r"\(\d+\)")
_CODE_NAME = re.compile(r"(.* )?(id|zip|(zip|post|bar)?code|phone|sku|isbn)")
#: A number with a bound or a unit, like <5 or 12 kg, is a measurement that needs correcting.
_MEASUREMENT = re.compile(r"[<>~≈≤≥= ]*[-+]?[\d.,]+( \D+|[a-z%+*°]\D*)?")
_IF_NUMBERS = "If they are quantities, list it in data.numeric."


class Kind(enum.Enum):
    NUMBERS = enum.auto()
    #: Categories that look like numbers, or that the config lists. They are never split into words.
    CODES = enum.auto()
    DATES = enum.auto()
    TEXT = enum.auto()
    #: A counter, an ID or a path, which is left out.
    IDENTIFIERS = enum.auto()


def inputs(cells: Cells) -> list[Column]:
    """The columns to learn from."""
    left_out = [*cells.config.ignore, *filter(None, [cells.config.label])]
    unused = {cells.table.require(name, "which the config names").name for name in left_out}
    return [column for column in cells.table.columns if column.name not in unused]


def unnamed_inputs(cells: Cells) -> list[Column]:
    """The inputs whose kind the config does not give."""
    listed = set(map(folded, [*cells.config.categorical, *cells.config.numeric]))
    return [column for column in inputs(cells) if folded(column.name) not in listed]


def kinds_of(cells: Cells, columns: Sequence[Column], *, rich: bool) -> list[tuple[Column, Kind]]:
    """Each column, with its kind. Plain features know no dates, and take any number for one."""
    config = cells.config
    listed = {
        cells.table.require(name, f"of data.{key}").name: kind
        for key, kind in (("categorical", Kind.CODES), ("numeric", Kind.NUMBERS))
        for name in getattr(config, key)
    }
    return [(x, listed.get(x.name) or _kind(cells, x, rich)) for x in columns]


def _kind(cells: Cells, column: Column, rich: bool) -> Kind:
    if (why := why_left_out(cells, column)) and not (rich and are_dates(cells, column)):
        key = "numeric" if cells.is_numeric(column) else "categorical"
        note(
            f"Column {column.name!r} is not used: it {why}, which can give the label away. If it "
            f"is a real input, list it in data.{key}."
        )
        return Kind.IDENTIFIERS
    is_numeric, there = cells.is_numeric(column), ~cells.missing(column)
    parsed = cells.parsed(column)[there]
    numbers = parsed[~np.isnan(parsed)]
    if rich and is_numeric and _are_counted_times(column.name, numbers):
        note(
            f"Column {column.name!r} looks like Unix times or a spreadsheet's day numbers, but is "
            "read as quantities. To use its weekday and hour, write it like 2024-01-31 13:30."
        )
        return Kind.NUMBERS
    has_fractions = (numbers != np.round(numbers)).any()
    if is_numeric and has_fractions and len(numbers) == len(parsed):
        return Kind.NUMBERS
    if rich and are_dates(cells, column):
        return Kind.DATES
    if not is_numeric:
        return Kind.TEXT
    name, texts = f"Column {column.name!r}", np.array(column.texts(), object)[there]
    if len(words := texts[np.isnan(parsed)]):
        counts = np.bincount(column.codes, minlength=len(there))[there]
        are_bands = not has_fractions and _are_bands(words, np.isnan(parsed), counts)
        if not (are_bands or _are_codes(words, len(texts))):
            return Kind.NUMBERS  # Reading them raises, and names the stray word.
        note(f"{name} has values like {words[0]!r} among its numbers, so it is read as categories.")
        return Kind.CODES
    example = next(filter(_PADDED.fullmatch, texts), None)
    is_one_length = len(set(map(len, texts))) == 1
    if are_bracketed := all(map(_BRACKETED.fullmatch, texts)):
        example = texts[0]
    has_code_name = bool(_CODE_NAME.fullmatch(words_of_name(column.name)))
    are_codes = has_code_name or (example and (is_one_length or are_bracketed))
    # As categories, numbers that hardly recur would be of no use.
    if rich and are_codes and 2 * len(texts) <= len(cells.table):
        example = example or texts[0]
        note(f"{name} has codes like {example!r}, so it is read as categories. {_IF_NUMBERS}")
        return Kind.CODES
    if example or has_code_name:
        note(
            f"{name} looks like codes, such as {example or texts[0]!r}, but is read as quantities. "
            "If they are codes, list it in data.categorical or data.ignore."
        )
    return Kind.NUMBERS


def _are_counted_times(name: str, numbers: np.ndarray) -> bool:
    spans = (20_000, 60_000), (3e8, 3e9), (3e11, 3e12)  # Days, seconds and milliseconds.
    fits = any(((low < numbers) & (numbers < high)).all() for low, high in spans)
    return fits and bool(re.search(r"date|day|time|when|_at$", name.casefold()))


def _are_bands(words: np.ndarray, is_word: np.ndarray, counts: np.ndarray) -> bool:
    """Whether there are a few values, which recur. A typing mistake occurs once."""
    most = _MOST_BANDS if all(re.search(r"\d", word) for word in words) else _MOST_NAMED_BANDS
    return len(counts) <= min(most, counts.sum() / 3) and counts[is_word].min() > 1


def _are_codes(words: np.ndarray, distinct: int) -> bool:
    """Whether enough of a column's distinct values mix digits with letters."""
    codes = sum(bool(re.search(r"\d", x)) and not _MEASUREMENT.fullmatch(x) for x in words)
    return codes >= max(3, min(20, distinct / 10), len(words) / 2)

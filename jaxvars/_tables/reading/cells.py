"""What a table's cells mean: missing values, numbers in any convention, and categories."""

import functools
from typing import NamedTuple

import numpy as np

from jaxvars._support.console import note
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading.numerals import as_fractions, parse_number, units_of
from jaxvars._tables.reading.table import Column, Table, folded

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "nat", "?", "\\n")
#: These are missing among numbers, but may be a category.
_NO_NUMBER = frozenset(["none", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "."])


class _Reading(NamedTuple):
    """For each distinct value: whether it is missing, and its number under each decimal mark."""

    missing: np.ndarray
    numbers: dict[str, np.ndarray]


class Cells:
    """Interprets the columns of one table."""

    def __init__(self, table: Table, config: DataConfig) -> None:
        self.table, self.config = table, config
        tokens = _MISSING if config.missing is None else ("", *config.missing)
        self._missing = {str(token).casefold() for token in tokens}
        self._missing_numbers = [parse_number(token, ".") for token in self._missing]
        self._text = set(map(folded, [*config.ignore, *config.categorical]))
        self._readings: dict[str, _Reading] = {}

    def categories(self, column: Column) -> np.ndarray:
        """Each row's text, which is empty if it is missing."""
        return np.array(self.texts(column), object)[column.codes]

    def texts(self, column: Column) -> list[str]:
        """Each distinct value's text, which is empty if it is missing."""
        return ["" if text.casefold() in self._missing else text for text in column.texts()]

    def missing(self, column: Column) -> np.ndarray:
        """Which distinct values mean a missing number or date."""
        return self._reading(column).missing

    def parsed(self, column: Column) -> np.ndarray:
        """Each distinct value's number, with either decimal mark, or NaN if it is none."""
        numbers = self._reading(column).numbers
        return np.where(np.isnan(numbers["."]), numbers[","], numbers["."])

    def likely_numbers(self, column: Column) -> np.ndarray:
        """Like `parsed`, with the one decimal mark that is likeliest. This never raises."""
        numbers = self._reading(column).numbers
        if self.config.decimal or np.array_equal(numbers["."], numbers[","], equal_nan=True):
            return numbers[self.config.decimal or "."]
        fit = {
            mark: ((~np.isnan(x)).sum(), mark == self._usual_mark) for mark, x in numbers.items()
        }
        return numbers[max(fit, key=fit.__getitem__)]

    def is_numeric(self, column: Column) -> bool:
        """Whether most of the values that are there are numbers."""
        missing, parsed = self.missing(column), ~np.isnan(self.parsed(column))
        if parsed.sum() >= 10 and 2 * parsed.sum() > (~missing).sum():
            return True  # By distinct values, as many rows may share one unknown placeholder.
        return bool(2 * parsed[column.codes].sum() > (~missing)[column.codes].sum())

    def all_numbers(self, column: Column) -> bool:
        """Whether every value that is there is a number, and no two are the same number."""
        missing, numbers = self._reading(column)
        count = len(set(np.array(column.values, object)[~missing]))
        return any(len(set(x[~np.isnan(x)])) == count for x in numbers.values())

    def numbers(self, column: Column) -> np.ndarray:
        """Each row's number, which is NaN if it is missing."""
        missing, numbers = self._reading(column)
        fits = {mark: ~(np.isnan(values) & ~missing) for mark, values in numbers.items()}
        likeliest = max([*fits], key=lambda mark: fits[mark][column.codes].sum())
        mark: str = self.config.decimal or likeliest
        if not fits[mark].all():
            self.table.refuse(
                column,
                ~fits[mark],
                f"is not a number like the others, whose decimal mark is {mark!r}. Correct it, "
                "name it in data.missing, or list the column in data.categorical or data.ignore.",
            )
        differ = (numbers["."] != numbers[","]) & ~missing
        if not self.config.decimal and fits["."].all() and fits[","].all() and differ.any():
            mark = self._settle_ambiguous_mark(column, differ)
        if (huge := np.abs(numbers[mark]) > np.finfo(np.float32).max).any():
            self.table.refuse(column, huge, "is infinite or too large. Leave the cell empty.")
        return numbers[mark][column.codes]

    def quantities(self, column: Column) -> np.ndarray:
        """Like `numbers`, all in one unit, though only some cells may have its sign."""
        numbers, units = self.numbers(column), self._units(column)
        signs = np.unique(units[units != ""]).tolist()
        if len(signs) > 1 and folded(column.name) not in map(folded, self.config.numeric):
            self.table.refuse(
                column,
                units == min(signs, key=lambda sign: (units == sign).sum()),
                f"has another unit than the others, which have {' and '.join(signs)}. Convert them "
                "to one, or list the column in data.numeric to disregard the signs.",
            )
        if signs != ["%"]:
            return numbers
        is_bare = (units == "") & ~self.missing(column)
        rows = is_bare[column.codes]
        if (
            fractions := as_fractions(numbers[rows], numbers[(units == "%")[column.codes]])
        ) is None:
            self.table.refuse(
                column,
                is_bare & (self.parsed(column) != 0),
                "has no percent sign as others have, and may be a percentage or a fraction. Write "
                "the sign in all cells or in none.",
            )
        numbers[rows] = fractions
        return numbers

    def has_percent(self, column: Column) -> bool:
        return "%" in self._units(column)

    def _units(self, column: Column) -> np.ndarray:
        if isinstance(column.values, np.ndarray):
            return np.full(len(column.values), "")
        return np.where(self.missing(column), "", units_of(column.values))

    def _reading(self, column: Column) -> _Reading:
        if column.name not in self._readings:
            values, numbers = column.values, column.numbers
            if isinstance(values, np.ndarray):
                missing = np.isnan(values)
            else:
                blank = self._missing | _NO_NUMBER
                missing = np.array([value.casefold() in blank for value in values])
            missing |= np.isin(numbers["."], self._missing_numbers)
            numbers = {mark: np.where(missing, np.nan, x) for mark, x in numbers.items()}
            self._readings[column.name] = _Reading(missing, numbers)
        return self._readings[column.name]

    @functools.cached_property
    def _usual_mark(self) -> str | None:
        """The decimal mark of all the columns that can be read in only one way, if they agree."""
        marks: set[str] = set()
        voters = (column for column in self.table.columns if folded(column.name) not in self._text)
        for missing, numbers in map(self._reading, voters):
            fitting = [mark for mark, x in numbers.items() if (np.isnan(x) == missing).all()]
            marks.update(fitting if len(fitting) == 1 else ())
        return marks.pop() if len(marks) == 1 else None

    def _settle_ambiguous_mark(self, column: Column, differ: np.ndarray) -> str:
        # Where commas separate fields, the locale's decimal mark is a point.
        points = self.table.delimiter in (",", None) and not any("," in x for x in column.values)
        if self._usual_mark == "," and not points:
            note(f"Column {column.name!r} is read with a decimal comma, as others have one.")
            return ","
        if self._usual_mark != "," and (points or self._usual_mark):
            return "."
        self.table.refuse(
            column,
            differ,
            "could have a decimal mark or a thousands separator. Say which is the decimal mark, "
            "with data.decimal=. or data.decimal=,",
        )

"""A table's named columns, whatever file they came from."""

import collections
import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from jaxvars._support.reported import ConfigError
from jaxvars._support.spelling import did_you_mean
from jaxvars._tables.reading.numerals import parse_number

#: The memory that one cell takes in a `Column`, however small it was in its file.
CELL_BYTES = 8
#: float64 holds every integer up to this, and not all beyond.
EXACT_IN_FLOAT64 = 2**53
NO_HEADER = "If the file has no header, name its columns with data.columns=[a,b,c]."


def tidy(text: str) -> str:
    """`text` without what does not show: stray spaces, and the way that accents are composed."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").split())


def folded(name: str) -> str:
    """A column's name, ignoring case, spacing and underscores, so that spellings compare equal."""
    return " ".join(tidy(name).casefold().replace("_", " ").split())


def number_text(value: float) -> str:
    return str(int(value)) if value.is_integer() else repr(float(value))


class Numeral(str):
    """The text of a cell that its file stores as a number, so that its value is in no doubt."""

    @classmethod
    def of(cls, text: str, mark: str | None) -> "Numeral":
        """It takes the decimal `mark` of any text that shares its column."""
        return cls(text.replace(".", mark or "."))


@dataclasses.dataclass(frozen=True)
class Column:
    """A column's distinct `values`, and each row's index into them, so each is parsed once."""

    name: str
    #: Text, or else floats with NaN for a missing one.
    values: Sequence[str] | np.ndarray
    codes: np.ndarray
    #: Whether the source had integers, which are kept as text since floats would merge some.
    long_integers: bool = False

    @classmethod
    def of(cls, name: str, cells: Sequence[str] | np.ndarray) -> "Column":
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf":
            numbers = cells.astype(float)
            if cells.dtype.kind != "f" and (np.abs(numbers) >= EXACT_IN_FLOAT64).any():
                return cls.of_long_integers(name, list(map(str, cells.tolist())))
            return cls(name, *np.unique(numbers, return_inverse=True))
        are_stored = all(isinstance(x, Numeral) or x == "" for x in cells)
        if are_stored and any("." in x or "," in x for x in cells):
            return cls.of(name, np.array([float(x.replace(",", ".") or "nan") for x in cells]))
        known: dict[object, int] = {}
        codes = np.fromiter((known.setdefault(cell, len(known)) for cell in cells), int, len(cells))
        return cls(name, [tidy(str(value)) for value in known], codes)

    @classmethod
    def of_long_integers(cls, name: str, digits: Sequence[str]) -> "Column":
        return dataclasses.replace(cls.of(name, digits), long_integers=True)

    def texts(self) -> list[str]:
        """The distinct values as text, which is empty for a missing float."""
        if not isinstance(self.values, np.ndarray):
            return list(self.values)
        return ["" if np.isnan(value) else number_text(value) for value in self.values]

    @functools.cached_property
    def numbers(self) -> dict[str, np.ndarray]:
        """For each decimal mark, the number that each distinct value is with it, or NaN."""
        if isinstance(self.values, np.ndarray):
            return dict.fromkeys(".,", self.values)
        return {mark: np.array([parse_number(x, mark) for x in self.values]) for mark in ".,"}

    def values_in(self, rows: np.ndarray) -> np.ndarray:
        """A mask of the distinct values that occur in the chosen `rows`."""
        return np.isin(np.arange(len(self.values)), self.codes[rows])

    def rounded(self) -> "Column":
        """The column with floats in place of long integers."""
        if not self.long_integers:
            return self
        numbers = np.array([float(digits or "nan") for digits in self.values])
        return Column.of(self.name, numbers[self.codes])


@dataclasses.dataclass(frozen=True)
class Table:
    source: str
    columns: list[Column]
    #: The number of each row in the source, for messages. `unit` is "line" or "row".
    places: np.ndarray
    unit: str = "row"
    #: What separates the fields, if the source is text.
    delimiter: str | None = None
    #: Whether long integers count as the nearest float, even as labels.
    rounds_integers: bool = False
    #: Reads the file naively, where that may differ: every quote is quoting, a sparse first row is
    #: a title, and a cell of Parquet is what Python prints. Some models were trained on that.
    naive_reading: Callable[[], "Table"] | None = None

    def __len__(self) -> int:
        return len(self.places)

    def naively(self) -> "Table":
        return self.naive_reading() if self.naive_reading else self

    def find(self, name: str) -> Column | None:
        alike = self._by_folded_name.get(folded(name), [])
        near = [column for column in alike if column.name == name] or alike
        if len(near) > 1:
            names = " and ".join(repr(column.name) for column in near)
            raise ConfigError(f"In {self.source}, {name!r} could be {names}. Rename one.")
        return near[0] if near else None

    @functools.cached_property
    def _by_folded_name(self) -> dict[str, list[Column]]:
        index = collections.defaultdict(list)
        for column in self.columns:
            index[folded(column.name)].append(column)
        return index

    def require(self, name: str, why: str) -> Column:
        if (column := self.find(name)) is not None:
            return column
        hint = did_you_mean(name, (column.name for column in self.columns))
        has_header = hint or not self.delimiter or any(map(_is_named_by_a_word, self.columns))
        offer = "" if has_header else f" {NO_HEADER}"
        raise ConfigError(
            f"{self.source} has no column {name!r}, {why}.{hint} {self.listing()}{offer}"
        )

    def listing(self) -> str:
        names = [column.name for column in self.columns]
        return f"Its columns are: {', '.join(names[:40])}{', ...' * (len(names) > 40)}."

    def refuse(self, column: Column, bad: np.ndarray, problem: str) -> NoReturn:
        """Raise for the first row whose value is one of the `bad` ones."""
        raise ConfigError(f"{self.point_at(column, bad)} {problem}")

    def point_at(self, column: Column, bad: np.ndarray) -> str:
        """The place and the value of the first row whose value is one of the `bad` ones."""
        rows = np.flatnonzero(bad[column.codes])
        value = str(column.values[column.codes[rows[0]]])
        more = f" (and {len(rows) - 1} more)" if len(rows) > 1 else ""
        return (
            f"{self.source}, {self.unit} {self.places[rows[0]]}{more}: {value!r:.60} in column "
            f"{column.name!r}"
        )

    def rows(self, kept: np.ndarray) -> "Table":
        """The table with only some rows, and only the values that those have."""
        columns = []
        for column in self.columns:
            used, codes = np.unique(column.codes[kept], return_inverse=True)
            known = column.values
            values = known[used] if isinstance(known, np.ndarray) else [known[i] for i in used]
            columns.append(dataclasses.replace(column, values=values, codes=codes))
        return dataclasses.replace(
            self, columns=columns, places=self.places[kept], naive_reading=None
        )


def _is_named_by_a_word(column: Column) -> bool:
    """Whether it has a word above numbers, which shows that the word is a header."""
    is_word = all(np.isnan(parse_number(column.name, mark)) for mark in ".,")
    return is_word and any(
        (~np.isnan(x))[column.codes].mean() > 0.5 for x in column.numbers.values()
    )

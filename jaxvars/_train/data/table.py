"""A table's named columns, whatever file they came from."""

import dataclasses
import unicodedata
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from jaxvars._core.errors import did_you_mean
from jaxvars._train.schema import ConfigError


def tidy(text: str) -> str:
    """`text` without what does not show: stray spaces, and the way that accents are composed."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").split())


def folded(name: str) -> str:
    """What two spellings of one column's name have in common."""
    return " ".join(tidy(name).casefold().replace("_", " ").split())


@dataclasses.dataclass(frozen=True)
class Column:
    """Cells as codes into their distinct values, so that each value is interpreted once."""

    name: str
    #: Text, or else floats with NaN for a missing one.
    values: Sequence[str] | np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, name: str, cells: Sequence[str] | np.ndarray) -> "Column":
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf":
            return cls(name, *np.unique(cells.astype(float), return_inverse=True))
        known: dict[object, int] = {}
        codes = np.fromiter((known.setdefault(cell, len(known)) for cell in cells), int, len(cells))
        return cls(name, [tidy(str(value)) for value in known], codes)


@dataclasses.dataclass(frozen=True)
class Table:
    source: str
    columns: list[Column]
    #: Where each row is in the source, and what that number counts.
    places: np.ndarray
    unit: str = "row"
    #: What separates the fields, if the source is text.
    delimiter: str | None = None

    def __len__(self) -> int:
        return len(self.places)

    def find(self, name: str) -> Column | None:
        exact = [column for column in self.columns if column.name == name]
        near = exact or [column for column in self.columns if folded(column.name) == folded(name)]
        if len(near) > 1:
            names = " and ".join(repr(column.name) for column in near)
            raise ConfigError(f"In {self.source}, {name!r} could be {names}. Rename one.")
        return near[0] if near else None

    def require(self, name: str, why: str) -> Column:
        if (column := self.find(name)) is not None:
            return column
        hint = did_you_mean(name, (column.name for column in self.columns))
        raise ConfigError(f"{self.source} has no column {name!r}, {why}.{hint} {self.listing()}")

    def listing(self) -> str:
        names = [column.name for column in self.columns]
        return f"Its columns are: {', '.join(names[:40])}{', ...' * (len(names) > 40)}."

    def refuse(self, column: Column, bad: np.ndarray, problem: str) -> NoReturn:
        """Raise for the first row whose value is one of the `bad` ones."""
        rows = np.flatnonzero(bad[column.codes])
        value = str(column.values[column.codes[rows[0]]])
        more = f" (and {len(rows) - 1} more)" if len(rows) > 1 else ""
        raise ConfigError(
            f"{self.source}, {self.unit} {self.places[rows[0]]}{more}: {value!r:.60} in column "
            f"{column.name!r} {problem}"
        )

    def rows(self, kept: np.ndarray) -> "Table":
        """The table with only some rows, and only the values that those have."""
        columns = []
        for column in self.columns:
            used, codes = np.unique(column.codes[kept], return_inverse=True)
            known = column.values
            values = known[used] if isinstance(known, np.ndarray) else [known[i] for i in used]
            columns.append(Column(column.name, values, codes))
        return dataclasses.replace(self, columns=columns, places=self.places[kept])

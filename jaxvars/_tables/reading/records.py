"""Finding the table among the records of a text file or a sheet: its header, and its rows."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading.numerals import parse_number
from jaxvars._tables.reading.table import NO_HEADER, Column, Table, folded, tidy

#: How many records are looked at to find the header.
SAMPLE = 200


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def count_of(self, names: Collection[str]) -> int:
        """How many of the column `names` are among its cells."""
        return len(set(map(folded, names)).intersection(map(folded, self.cells)))


class Fit(NamedTuple):
    """How much some records look like the expected table. A greater fit is better."""

    names_found: int
    has_columns: bool
    #: The share of the records below the header that are as wide as it is.
    share: float


def find_header(sample: Sequence[Record], expected: Collection[str]) -> tuple[Fit, int]:
    """How well the records fit, and the index of the one that is most like a header."""
    if not sample:
        return Fit(0, False, 0), 0
    width = _usual_width(sample)
    fullest = max(record.filled for record in sample if len(record.cells) == width)

    def likeness(record: Record) -> tuple[int, bool, bool]:
        # A title has fewer cells. A header may lack one, over a column of row numbers.
        wide = len(record.cells) >= width and record.filled >= max(min(2, fullest), fullest - 1)
        found = record.count_of(expected)
        return found, wide, bool(found) and record.filled >= fullest

    index = sample.index(header := max(sample, key=likeness))
    if header.count_of(expected) == 1 and _is_data(sample, index, expected):
        return find_header(sample, ())
    below = [len(record.cells) == len(header.cells) for record in sample[index + 1 :]]
    share = sum(below) / max(1, len(below))
    return Fit(header.count_of(expected), len(header.cells) > 1 and share > 0.5, share), index


def _is_data(sample: Sequence[Record], index: int, expected: Collection[str]) -> bool:
    """Whether a record has an expected name only as a value, below the real header."""
    cells = sample[index].cells
    above = [x.cells for x in sample[:index] if x.filled == len(x.cells) == len(cells)]
    if not above or len(set(above[0])) < len(cells) or not np.isnan(_numbers(above[0])).all():
        return False
    place = next(i for i, cell in enumerate(cells) if folded(cell) in map(folded, expected))
    below = [x.cells for x in sample[index + 1 :] if len(x.cells) == len(cells)]
    numbers = _numbers(cells)
    numbers = numbers[~np.isnan(numbers)]
    # A header may have years, or number its columns from 0.
    are_names = ((numbers >= 1900) & (numbers <= 2100)) | (numbers == np.arange(len(numbers)))
    return not below or any(x[place] == cells[place] for x in below) or not are_names.all()


def _numbers(cells: Sequence[str]) -> np.ndarray:
    return np.fmin.reduce([[parse_number(tidy(cell), mark) for cell in cells] for mark in ".,"])


def _usual_width(records: Sequence[Record]) -> int:
    widths = collections.Counter(len(record.cells) for record in records[:SAMPLE])
    return max(widths, key=lambda width: (widths[width], width))


class Records(NamedTuple):
    """The records of one source that are not blank."""

    source: str
    records: list[Record]
    #: None in a sheet.
    delimiter: str | None = None

    def table(self, config: DataConfig, expected: Collection[str]) -> Table:
        """The table. The `expected` column names help to find its header."""
        if config.columns and self.records:
            return self._named(config.columns, config.label)
        return self._below_header(expected)

    def _below_header(self, expected: Collection[str]) -> Table:
        index = find_header(self.records[:SAMPLE], expected)[1]
        if not (rows := self.records[index + 1 :]):
            raise ConfigError(f"{self.source} has no rows below a header line of column names.")
        header = self.records[index]
        self._check_is_header(header, self.records[:index], expected)
        if header.line > 1:
            note(
                f"{self.source}: the header is {self._unit} {header.line}; what is above it is "
                "not data."
            )
        if header.cells[0] == "#" and len(rows[0].cells) < len(header.cells):  # As NumPy writes.
            header = header._replace(cells=header.cells[1:])
        if self._has_row_names(header, rows):
            header = header._replace(cells=["", *header.cells])
        return self._table(header, rows)

    def _named(self, names: list[str], label: str | None) -> Table:
        """The table, with these names for its columns. Rows to predict may lack the label's."""
        if any(2 * record.count_of(names) > len(names) for record in self.records[:SAMPLE]):
            return self._below_header(names)
        width = _usual_width(self.records)
        if width == len(names) - 1:
            names = [name for name in names if folded(name) != folded(label or "")]
            note(f"{self.source} has a column fewer, so it is read as: {', '.join(names):.300}")

        def is_sparse(record: Record) -> bool:
            return 2 * record.filled <= min(width, 3)

        def is_title(record: Record) -> bool:
            first, count = record.cells[0], len(record.cells)
            is_text = bool(first.strip()) and np.isnan(_numbers([first])[0])
            return is_sparse(record) and (count != width or is_text)

        def below(is_above: Callable[[Record], bool]) -> Table:
            return self._rows_named(names, width, list(itertools.dropwhile(is_above, self.records)))

        table = below(is_title)
        if is_sparse(self.records[-len(table)]):
            return dataclasses.replace(table, naive_reading=lambda: below(is_sparse))
        return table

    def _rows_named(self, names: list[str], width: int, rows: list[Record]) -> Table:
        if width < len(names) or not rows or any(map(str.strip, rows[0].cells[len(names) :])):
            raise ConfigError(
                f"data.columns has {len(names)} names, but {self.source} has {width} column(s)."
            )
        if len(rows) < len(self.records):
            note(f"{self._at(rows[0])}: the rows start here; what is above is not data.")
        return self._table(Record(0, names), rows)

    @property
    def _unit(self) -> str:
        return "line" if self.delimiter else "row"

    def _at(self, record: Record) -> str:
        return f"{self.source}, {self._unit} {record.line}"

    def _check_is_header(
        self, header: Record, above: list[Record], expected: Collection[str]
    ) -> None:
        """Refuse to take a row of data for the header, which would lose it and all above it."""
        cells = [tidy(cell) for cell in header.cells if cell.strip()]
        numbers = _numbers(cells)
        counts_up = len(cells) > 1 and (np.diff(numbers) == 1).all()  # As pandas names columns.
        unnamed = not (np.isnan(numbers).any() or counts_up or header.count_of(expected))
        least = max(3, header.filled - 1)
        full = [x for x in above if len(x.cells) == len(header.cells) and x.filled >= least]
        if unnamed or len(full) > 1:
            raise ConfigError(
                f"{self._at((full or [header])[0])}: this looks like a row of data, but no header "
                f"with the expected names is above it. {NO_HEADER}"
            )

    def _has_row_names(self, header: Record, rows: list[Record]) -> bool:
        """Whether each row starts with a name of its own that has no header, as R writes them."""
        if any(len(cells) != len(header.cells) + 1 for _, cells in rows):
            return False
        firsts = [cells[0] for _, cells in rows]
        if self.delimiter == " " and re.match(r"\d\d?:\d\d", rows[0].cells[1]):
            return False  # A date and its time.
        # Where commas separate fields, the extra one may be half of a number like 1,5.
        halves = self.delimiter == "," and all(x.lstrip("-").isdecimal() for x in firsts)
        if halves and firsts != [str(number + 1) for number in range(len(rows))]:
            return False
        return len(set(firsts)) == len(rows) > 1 and any(cells[-1].strip() for _, cells in rows)

    def _table(self, header: Record, rows: list[Record]) -> Table:
        names = list(map(tidy, header.cells))
        for name, count in collections.Counter(filter(None, names)).items():
            if count > 1 and not header.line:
                raise ConfigError(f"data.columns has {name!r} twice.")
            if count > 1:
                raise ConfigError(
                    f"{self._at(header)}: two columns are named {name!r}. Rename one. {NO_HEADER}"
                )
        self._check_rows(header, rows, names)
        columns = []
        by_column = itertools.zip_longest(*(cells for _, cells in rows), fillvalue="")
        for position, (name, column) in enumerate(zip(names, by_column, strict=False), 1):
            if name and not re.fullmatch(r"Unnamed: \d+", name):
                columns.append(Column.of(name, column))
            elif any(map(str.strip, column)):
                note(f"{self.source}: column {position} has no name, and is not used.")
        places = np.array([line for line, _ in rows])
        return Table(self.source, columns, places, self._unit, self.delimiter)

    def _check_rows(self, header: Record, rows: list[Record], names: list[str]) -> None:
        width = 1 + max((position for position, name in enumerate(names) if name), default=0)
        for row in rows:
            if len(row.cells) < width or any(map(str.strip, row.cells[len(names) :])):
                given = f"the header on line {header.line}" if header.line else "data.columns"
                raise ConfigError(
                    f"{self._at(row)}: it has {len(row.cells)} fields, but {given} has {width}, "
                    f"separated by {self.delimiter!r}. Quote any value with a {self.delimiter!r} "
                    "in it, and remove notes and totals."
                )
            if row.cells[:width] == header.cells[:width]:
                raise ConfigError(
                    f"{self._at(row)}: the header appears again. Remove it. {NO_HEADER}"
                )

"""CSV and TSV files, as people and spreadsheets save them."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import charset_normalizer
import numpy as np

from jaxvars._train.config.schema import DataConfig
from jaxvars._train.data.cells import parse_number
from jaxvars._train.data.limits import Limit
from jaxvars._train.data.table import Column, Table, folded, tidy
from jaxvars._train.support.console import note
from jaxvars._train.support.errors import ConfigError

#: In order of preference. A comma comes late, since it also appears in numbers.
_DELIMITERS = "\t;,|"
_ENCODINGS = "utf_8 utf_16 utf_16_le utf_16_be utf_32 cp1252 cp1250 cp1251 cp1253 cp932 gbk".split()
_TOTALS = ("total", "totals", "total:", "grand total", "sum", "summe", "gesamt")
#: How many records are looked at to find the delimiter and the header.
_SAMPLE = 200
#: The fewest bytes of memory that parsing takes for each character, cell and line of a file.
_PER_CHARACTER, _PER_CELL, _PER_LINE = 5, 16, 150


class _Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read(source: str, data: bytes, config: DataConfig, expected: Collection[str]) -> Table:
    """The table in `data`. The `expected` column names help to find its header line."""
    limit = Limit(source, config)
    limit.check(len(data), memory_needed=_PER_CHARACTER * len(data))
    text = _decode(source, data, config.encoding)
    if not text.strip():
        raise ConfigError(f"{source} is empty.")
    declared = re.match(r'"?sep=(.)"?\s*?[\r\n]', text)  # Excel's way to name the delimiter.
    names = set(map(folded, expected))
    layouts = {
        delimiter: _layout(text, delimiter, names)
        for delimiter in config.delimiter or (declared and declared[1]) or _DELIMITERS
    }
    delimiter = max(layouts, key=lambda delimiter: layouts[delimiter][0])
    objects = _PER_LINE * max(map(text.count, "\r\n")) + _PER_CELL * text.count(delimiter)
    limit.check(len(data), memory_needed=_PER_CHARACTER * len(text) + objects)
    above, header, rows, skipped = layouts[delimiter][1], None, [], []
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    for record in _records(text, delimiter, source):
        if header is not None:
            rows.append(record)
        elif record.line == above:
            header = record
        else:
            skipped.append(record)
    if header is None or not rows:
        raise ConfigError(f"{source} has no rows below a header line of column names.")
    _check_header(source, header, skipped, names)
    if header.line > 1:
        note(f"{source}: the header is line {header.line}; what is above it is not data.")
    return _table(source, header, rows, delimiter)


def _check_header(source: str, header: _Record, above: list[_Record], names: set[str]) -> None:
    """Refuse to take a row of data for the header, which would lose it and all above it."""
    cells = [tidy(cell) for cell in header.cells if cell.strip()]
    numbers = np.fmin.reduce([[parse_number(cell, mark) for cell in cells] for mark in ".,"])
    counts_up = len(cells) > 1 and (np.diff(numbers) == 1).all()  # As pandas names columns.
    unnamed = not (np.isnan(numbers).any() or counts_up or names.intersection(map(folded, cells)))
    least = max(3, header.filled - 1)
    full = [x for x in above if len(x.cells) == len(header.cells) and x.filled >= least]
    if unnamed or len(full) > 1:
        raise ConfigError(
            f"{source}, line {(full or [header])[0].line}: this looks like a row of data, but no "
            "header with the expected names is above it. Add a line of column names."
        )


def _decode(source: str, data: bytes, encoding: str | None) -> str:
    if encoding is None:
        matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1)
        # A few accents fit many encodings, of which the Western is the commonest by far.
        western = not re.search(rb"[\x80-\xff]{4}", data)
        ranked = [
            (0 if western or name.startswith("utf") else match.chaos, _ENCODINGS.index(name))
            for match in matches
            for name in match.could_be_from_charset
            if not name.startswith(("utf_16", "utf_32")) or b"\0" in data
        ]
        encoding = _ENCODINGS[min(ranked)[1]] if ranked else "utf_8"
        if not encoding.startswith("utf"):
            note(f"{source}: read as {encoding}. If its text looks wrong, set data.encoding.")
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ConfigError(f"data.encoding={encoding} is not a known text encoding.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise ConfigError(
            f"{source}, line {line}: this is not {encoding} text. Set data.encoding, or save the "
            "table as CSV in UTF-8."
        ) from None
    return text.lstrip("\ufeff").rstrip("\x1a\0")


def _records(text: str, delimiter: str, source: str | None = None) -> Iterator[_Record]:
    """The records that are not blank. A bad quote raises if `source` is given, else ends them."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line, width = 1, 1
    try:
        for cells in reader:
            # Only a quoted field spans lines. A stray quote would swallow the rows after it.
            if source and reader.line_num > line and _swallows_rows(cells, delimiter, width):
                raise csv.Error("its field runs on over whole rows")
            if any(map(str.strip, cells)):
                yield _Record(line, cells)
                width = len(cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if source:
            raise ConfigError(
                f"{source}, line {line}: a quote is not closed ({error}). Write a quote inside a "
                'quoted field as "".'
            ) from None


def _swallows_rows(cells: list[str], delimiter: str, width: int) -> bool:
    later = [line for cell in cells for line in cell.splitlines()[1:] if line.strip()]
    like_rows = later and all(
        line.count(delimiter) >= max(1, width - 1) for line in later[:-1] or later
    )
    return bool(like_rows) and (len(later) > 1 or len(cells) != width)


def _layout(text: str, delimiter: str, names: set[str]) -> tuple[tuple[object, ...], int]:
    """A score for how well `delimiter` fits the text, and the header's line if it is used."""
    sample = list(itertools.islice(_records(text[: 2**22], delimiter), _SAMPLE))
    if not sample:
        return (0, False, 0), 1
    widths = collections.Counter(len(record.cells) for record in sample)
    width = max(widths, key=lambda width: (widths[width], width))
    fullest = max(record.filled for record in sample if len(record.cells) == width)

    def likeness(record: _Record) -> tuple[int, bool, bool]:
        # A title has fewer cells. A header may lack one, over a column of row numbers.
        wide = len(record.cells) >= width and record.filled >= max(min(2, fullest), fullest - 1)
        found = len(names.intersection(map(folded, record.cells)))
        return found, wide, bool(found) and record.filled >= fullest

    header = max(sample, key=likeness)
    below = [len(record.cells) == len(header.cells) for record in sample if record > header]
    share = sum(below) / max(1, len(below))
    return (likeness(header)[0], len(header.cells) > 1 and share > 0.5, share), header.line


def _table(source: str, header: _Record, rows: list[_Record], delimiter: str) -> Table:
    names = list(map(tidy, header.cells))
    width = max(position for position, name in enumerate(names) if name) + 1
    for line, cells in rows:
        if len(cells) < width or any(map(str.strip, cells[max(width, len(names)) :])):
            raise ConfigError(
                f"{source}, line {line}: it has {len(cells)} fields, but the header on line "
                f"{header.line} has {width}, separated by {delimiter!r}. Quote any value with a "
                f"{delimiter!r} in it, and remove notes and totals."
            )
        if cells[:width] == header.cells[:width]:
            raise ConfigError(f"{source}, line {line}: the header appears again. Remove it.")
    for position, cell in enumerate(rows[-1].cells[:width]):
        if folded(cell) in _TOTALS and sum(row.cells[position] == cell for row in rows) == 1:
            raise ConfigError(
                f"{source}, line {rows[-1].line}: this is a row of totals. Remove it."
            )
    for name, count in collections.Counter(filter(None, names)).items():
        if count > 1:
            raise ConfigError(f"{source}, line {header.line}: two columns are named {name!r}.")
    columns = []
    by_column = itertools.zip_longest(*(cells for _, cells in rows), fillvalue="")
    for position, (name, column) in enumerate(zip(names, by_column, strict=False), 1):
        if name and not re.fullmatch(r"Unnamed: \d+", name):
            columns.append(Column.of(name, column))
        elif any(map(str.strip, column)):
            note(f"{source}: column {position} has no name, and is not used.")
    return Table(source, columns, np.array([line for line, _ in rows]), "line", delimiter)

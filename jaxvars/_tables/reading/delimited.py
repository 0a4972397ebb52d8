"""Columns of text that are separated by commas, tabs, spaces and the like."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading.limits import Limit
from jaxvars._tables.reading.records import SAMPLE, Fit, Record, Records, find_header
from jaxvars._tables.reading.table import Table

#: In order of preference. A comma comes late, since it also appears in numbers.
_DELIMITERS = "\t;,|"


def read(source: str, text: str, config: DataConfig, expected: Collection[str]) -> Table:
    """The table in `text`. The `expected` column names help to find its header line."""
    declared = re.match(r'"?sep=(.)"?\s*?[\r\n]', text)  # Excel's way to name the delimiter.
    delimiter = config.delimiter or (declared and declared[1]) or _find_delimiter(text, expected)
    cells = len(re.findall(r"\S\s", text[: 2**20])) * max(1, len(text) // 2**20)
    Limit(source, config).check_text(text, cells if delimiter == " " else text.count(delimiter))
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))

    def table(*, has_quoting: bool) -> Table:
        records = list(_records(text, delimiter, source, has_quoting=has_quoting))
        return Records(source, records, delimiter).table(config, expected)

    if not _is_unquoted(text, delimiter):
        return table(has_quoting=True)
    unquoted = table(has_quoting=False)

    def naive_reading() -> Table:
        with contextlib.suppress(ConfigError):
            return table(has_quoting=True).naively()
        return unquoted

    return dataclasses.replace(unquoted, naive_reading=naive_reading)


def _is_unquoted(text: str, delimiter: str) -> bool:
    """Whether each line is a whole row, which would be spoilt by taking its quotes for quoting.

    Text seldom has tabs or bars, so many programs write fields between them as they are.
    """
    if delimiter not in "\t|" or '"' not in text:
        return False
    plain = [(x.line, len(x.cells)) for x in _records(text, delimiter, has_quoting=False)]
    rows = list(itertools.dropwhile(lambda row: row[1] == 1, plain))  # Below any title.
    if len({count for _, count in rows}) != 1:
        return False
    quoted = {(x.line, len(x.cells)) for x in _records(text, delimiter)}
    if rows[0] not in quoted:  # The header has a line break in quotes.
        return False
    lines = io.StringIO(text, newline=None).readlines()
    # A line of empty fields in quotes is blank only with quoting.
    return any(row not in quoted and re.search(r'[^\s"|]', lines[row[0] - 1]) for row in rows)


def _find_delimiter(text: str, expected: Collection[str]) -> str:
    start = text[: 2**22]
    lines = "".join(itertools.islice(io.StringIO(start, newline=None), SAMPLE))

    def fit(delimiter: str) -> Fit:
        records = _records(start, delimiter, has_quoting=not _is_unquoted(lines, delimiter))
        sample = itertools.islice(records, SAMPLE)
        return find_header(list(sample), expected)[0]

    fits = {delimiter: fit(delimiter) for delimiter in _DELIMITERS}
    best = max(fits, key=fits.__getitem__)
    # Spaces also occur inside fields, and after commas, so they come last.
    return " " if not fits[best].has_columns and fit(" ")[:2] > fits[best][:2] else best


def _records(
    text: str, delimiter: str, source: str | None = None, *, has_quoting: bool = True
) -> Iterator[Record]:
    """The records that are not blank. A bad quote raises if `source` is given, else ends them."""
    lines: Iterable[str] = io.StringIO(text, newline=None)
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting)
    line, width = 1, 1
    try:
        for cells in reader:
            # Only a quoted field spans lines. A stray quote would swallow the rows after it.
            if source and reader.line_num > line and _swallows_rows(cells, delimiter, width):
                raise csv.Error("its field runs on over whole rows")
            if any(map(str.strip, cells)):
                yield Record(line, cells)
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

"""Excel and OpenDocument workbooks."""

import io
from collections.abc import Collection
from typing import Any

import python_calamine as calamine

from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading.limits import Limit
from jaxvars._tables.reading.records import SAMPLE, Record, Records, find_header
from jaxvars._tables.reading.table import Numeral, Table, folded, number_text

#: The memory that a cell takes on its way from the workbook to a table, even if it is empty.
_PER_CELL = 64


def read(source: str, data: bytes, config: DataConfig, expected: Collection[str]) -> Table:
    """The table on the sheet that `data.sheet` names, or on the only one that could be meant."""
    try:
        book = calamine.load_workbook(io.BytesIO(data))
        names = _candidates(source, book.sheets_metadata, config.sheet)
        sheets = {name: _records(source, book.get_sheet_by_name(name), config) for name in names}
    except calamine.CalamineError as error:
        raise ConfigError(
            f"Cannot read the workbook {source}: {error}. Remove any password, and any stray cell "
            "far from the table, or save it as CSV."
        ) from None
    found = {
        name: find_header(records[:SAMPLE], expected)[0].names_found
        for name, records in sheets.items()
        if records
    }
    if not (best := [name for name in found if found[name] == max(found.values())]):
        raise ConfigError(f"{source} is empty.")
    if len(best) > 1:
        raise ConfigError(
            f"{source} has several sheets: {', '.join(best)}. Choose one with data.sheet."
        )
    if len(found) > 1:
        note(f"{source}: read the sheet {best[0]!r}. To read another, set data.sheet.")
    return Records(source, sheets[best[0]]).table(config, expected)


def _candidates(source: str, sheets: list[Any], wanted: str | None) -> list[str]:
    sheets = [sheet for sheet in sheets if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
    # A run's `data.sheet` also meets the workbook to predict, whose one sheet has its own name.
    if wanted is None or len(sheets) == 1:
        return [x.name for x in sheets if x.visible == calamine.SheetVisibleEnum.Visible]
    if named := [sheet.name for sheet in sheets if folded(sheet.name) == folded(wanted)]:
        return named
    names = ", ".join(sheet.name for sheet in sheets)
    raise ConfigError(f"{source} has no sheet {wanted!r}, which data.sheet names. It has: {names}.")


def _records(source: str, sheet: Any, config: DataConfig) -> list[Record]:
    size = _PER_CELL * sheet.height * sheet.width
    Limit(source, config).check(size, memory_needed=size)

    def text(cell: Any) -> str:
        is_number = type(cell) in (int, float)
        return Numeral.of(number_text(float(cell)), config.decimal) if is_number else str(cell)

    texts = (list(map(text, row)) for row in sheet.to_python())
    first = 1 + (sheet.start or [0])[0]
    return [Record(*row) for row in enumerate(texts, first) if any(map(str.strip, row[1]))]

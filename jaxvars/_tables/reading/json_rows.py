"""JSON with an object for each row: one on each line, or all in an array."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading.limits import Limit
from jaxvars._tables.reading.table import CELL_BYTES, Column, Numeral, Table, tidy

_FORM = "Save one object for each row, as pandas' `to_json(orient='records', lines=True)` does."


def is_json(text: str) -> bool:
    start = r"(?:\s*+(?:#|//)[^\r\n]*+)*+\s*+"
    return bool(re.match(start + r'((\[\s*)?\{\s*"|\[\s*\[\s*[-\d"])', text))


def read(source: str, text: str, config: DataConfig) -> Table:
    (limit := Limit(source, config)).check_text(text, 8 * text.count('":'))
    # No JSON string holds a line end, so a line that starts like a comment is one.
    text = re.sub(r"(?m)^[ \t]*+(#|//).*", "", re.sub(r"\r\n?", "\n", text))
    is_whole = bool(re.match(r"\s*(\[|\{\s*\n)", text))
    rows = dict(_objects(source, [text] if is_whole else text.split("\n"), config.decimal))
    if len(rows) == 1 and all(isinstance(x, dict | list) for x in rows[min(rows)].values()):
        raise ConfigError(f"{source} holds one object, not rows. {_FORM}")
    try:
        flat = [dict(_cells(row)) for row in rows.values()]
    except RecursionError:
        raise ConfigError(f"{source} is nested too deeply. {_FORM}") from None
    names = dict.fromkeys(name for row in flat for name in row)
    limit.check(CELL_BYTES * len(flat) * len(names))
    columns = [Column.of(tidy(name), [row.get(name, "") for row in flat]) for name in names]
    return Table(source, columns, np.array(list(rows)), "row" if is_whole else "line")


def _objects(
    source: str, parts: list[str], mark: str | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row, with its place. Numbers stay text, so that a long ID keeps its digits."""
    decoder = json.JSONDecoder(parse_int=Numeral, parse_float=lambda x: Numeral.of(x, mark))
    for line, part in enumerate(parts, 1):
        try:
            value = decoder.decode(part) if part.strip() else []
        except (json.JSONDecodeError, RecursionError) as error:
            raise ConfigError(
                f"{source}, line {line + getattr(error, 'lineno', 1) - 1} is not valid JSON: "
                f"{getattr(error, 'msg', 'it is nested too deeply')}. {_FORM}"
            ) from None
        rows = value if isinstance(value, list) else [value]
        if not all(isinstance(row, dict) for row in rows) or len(rows) > 1 < len(parts):
            raise ConfigError(f"{source}, line {line}: this is not an object. {_FORM}")
        yield from enumerate(rows, line)


def _cells(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{name}.")
        elif isinstance(value, list) and not all(isinstance(x, Numeral) for x in value):
            yield prefix + name, ", ".join(map(str, value))
        elif isinstance(value, list):
            yield from _cells({str(place): x for place, x in enumerate(value)}, f"{prefix}{name}.")
        elif isinstance(value, str):
            yield prefix + name, value
        else:
            yield prefix + name, "" if value is None else str(value)

"""JSON with an object for each row: one on each line, or all in an array."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxvars._train.config.schema import DataConfig
from jaxvars._train.reading.limits import Limit
from jaxvars._train.reading.table import CELL_BYTES, Column, Table, tidy
from jaxvars._train.support.errors import ConfigError

_FORM = "Save one object for each row, as pandas' `to_json(orient='records', lines=True)` does."


def is_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"|\s*\[\s*\[', text))


def read(source: str, text: str, config: DataConfig) -> Table:
    import pandas as pd  # Slow to import.

    (limit := Limit(source, config)).check_text(text, 8 * text.count('":'))
    is_array = text.lstrip().startswith("[")
    parts = [text] if is_array else text.split("\n")
    rows = dict(_objects(source, parts, config.decimal or "."))
    limit.check(CELL_BYTES * len(rows) * len(set().union(*rows.values())))
    if len(rows) == 1 and all(isinstance(x, dict | list) for x in rows[min(rows)].values()):
        raise ConfigError(f"{source} holds one object, not rows. {_FORM}")
    frame = pd.json_normalize(list(rows.values())).astype(object).fillna("")
    columns = [Column.of(tidy(str(name)), list(map(_text, cells))) for name, cells in frame.items()]
    return Table(source, columns, np.array(list(rows)), "row" if is_array else "line")


def _objects(source: str, parts: list[str], mark: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row, with its place. Numbers stay text, so that a long ID keeps its digits."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=lambda x: x.replace(".", mark))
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


def _text(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)

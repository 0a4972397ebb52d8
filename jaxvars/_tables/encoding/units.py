"""Keeping later rows in the unit of the training rows, with or without their percent signs."""

import numpy as np
import pydantic

from jaxvars._support.reported import ConfigError
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.table import Column


class Unit(pydantic.BaseModel):
    """How the training rows wrote a column's numbers."""

    percent: bool
    #: Their mean absolute value, where 20% is 0.2.
    size: float

    @classmethod
    def of(cls, cells: Cells, column: Column, values: np.ndarray) -> "Unit":
        return cls(percent=cells.has_percent(column), size=_size(values))


def quantities(cells: Cells, column: Column, unit: Unit | None) -> np.ndarray:
    """A column's numbers in the `unit` of training. If it saved none, each cell stands alone."""
    if unit is None:
        return cells.numbers(column)
    values = cells.quantities(column)
    if unit.percent == cells.has_percent(column) or not (size := _size(values)):
        return values
    # Without its sign, 20% is written as 0.2 or as 20. Only the second changes the number.
    if size > 15 * unit.size if unit.percent else size < unit.size / 15:
        had, has = ("percent signs", "none") if unit.percent else ("no percent signs", "them")
        raise ConfigError(
            f"Column {column.name!r} had {had} in training, but has {has} in {cells.table.source}, "
            "and its values seem to be 100 times off. Write them as in training."
        )
    return values


def _size(values: np.ndarray) -> float:
    sizes = np.abs(values[np.nan_to_num(values) != 0])
    return float(sizes.mean()) if len(sizes) else 0.0

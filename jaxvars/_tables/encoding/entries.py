"""Rows that are the entries of a sparse matrix: a row's ID, a column's ID and a value."""

from typing import ClassVar, Literal

import jax
import numpy as np
import pydantic

from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.files import Rows
from jaxvars._tables.reading.table import Column, Table


def as_entries(rows: Rows) -> Table:
    """A table as it is, or the elements of a matrix that are neither 0 nor NaN."""
    if isinstance(rows, Table):
        return rows
    matrix = np.nan_to_num(rows.features.reshape(len(rows.features), -1), posinf=np.inf)
    places = np.nonzero(matrix)
    columns = map(Column.of, ("row", "column", "value"), (*places, matrix[places] * 1.0))
    return Table(rows.source, list(columns), places[0] + 1)


def named_columns(table: Table, config: DataConfig, saved: object = None) -> DataConfig:
    """`config`, in which `row`, `column` and `label` default to the table's other columns.

    If those have the names that `saved` features know, they are matched by name and not by place.
    """
    given = {"row": config.row, "column": config.column, "label": config.label}
    if isinstance(saved, EntryFeatures):
        names = [*(ids.name for ids in saved.columns), saved.label]
        if all(map(table.find, names)):
            given = {key: given[key] or name for key, name in zip(given, names, strict=True)}
    wanted = filter(None, [*given.values(), *config.ignore])
    taken = {table.require(name, "which the config names").name for name in wanted}
    others = [column.name for column in table.columns if column.name not in taken]
    if len(others) < list(given.values()).count(None):
        raise ConfigError(f"{table.source} needs a row, a column and a value. {table.listing()}")
    return config.model_copy(update={key: name or others.pop(0) for key, name in given.items()})


class Identifier(pydantic.BaseModel):
    name: str
    #: In order, by number if they are numbers.
    values: list[str]


class EntryFeatures(pydantic.BaseModel):
    """Encodes an entry's row ID and column ID as indices. An unknown ID gets -1."""

    kind: Literal["entries"] = "entries"
    columns: list[Identifier]
    #: The column of values.
    label: str
    scales: ClassVar[bool] = False

    @classmethod
    def learn(cls, table: Table, config: DataConfig) -> "EntryFeatures":
        cells = Cells(table, config.model_copy(update={"missing": config.missing or []}))
        columns = []
        for column in (table.require(name or "", "") for name in (config.row, config.column)):
            ids = cells.categories(column)
            if (blank := ids == "").any():
                table.refuse(column, column.values_in(blank), "is no ID.")
            ordered = sorted(set(ids), key=lambda x: (len(x) if x.isdecimal() else np.inf, x))
            columns.append(Identifier(name=column.name, values=ordered))
        return cls(columns=columns, label=config.label or "")

    @property
    def shape(self) -> list[int]:
        return [2]

    def encode(self, rows: Rows, config: DataConfig) -> np.ndarray:
        table, found = as_entries(rows), []
        cells = Cells(table, config.model_copy(update={"missing": []}))
        for ids in self.columns:
            numbers = {value: number for number, value in enumerate(ids.values)}
            column = table.require(ids.name, "which the model was trained on")
            found.append([numbers.get(value, -1) for value in cells.categories(column)])
        pairs = np.array(found, np.int32).T
        if unknown := (pairs < 0).any(1).sum():
            note(
                f"{table.source}: {unknown} row(s) have an unknown ID, and get the baseline value."
            )
        return pairs

    def on_device(self, x: jax.Array) -> jax.Array:
        return x.astype(int)

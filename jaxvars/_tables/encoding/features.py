"""How rows become a model's inputs. It is learnt from the training rows, and saved as JSON."""

import abc
import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars._tables.encoding import narrowing
from jaxvars._tables.encoding.kinds import Kind, inputs, kinds_of
from jaxvars._tables.encoding.spellings import count_spellings, index_finder
from jaxvars._tables.encoding.units import Unit, quantities
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.files import Arrays, Rows, arrays_of
from jaxvars._tables.reading.limits import Limit
from jaxvars._tables.reading.table import Column, Table, folded
from jaxvars._tables.reading.totals import find_totals

#: A column gets an input for at most so many of its values, each seen at least twice.
MAX_CATEGORIES = 100
#: Arrays are scaled on the host if float32 would move a value by this share of their deviation.
_TOLERATED_ROUNDING = 1e-3
#: How many standard deviations from the mean of training suggest that a column is misread.
_FAR = 20


def moments(values: np.ndarray, axis: int | None = None) -> tuple[Any, Any]:
    """The mean and the standard deviation of what is not NaN. Constants get a deviation of 1."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # If all are NaN.
        mean = np.nan_to_num(np.nanmean(values, axis, np.float64))
        deviation = np.nan_to_num(np.nanstd(values, axis, np.float64))
    return mean, _one_if_constant(deviation, mean)


def _wide_moments(x: np.ndarray, axis: int | None) -> tuple[Any, Any]:
    """Like `moments`, for any dtype. NumPy squares in that of `x`, where float16 overflows."""
    count = np.maximum(sum((~np.isnan(part)).sum(axis) for part in narrowing.in_float64(x)), 1)
    mean = sum(np.nansum(part, axis) for part in narrowing.in_float64(x)) / count
    squares = sum(np.nansum((part - mean) ** 2, axis) for part in narrowing.in_float64(x))
    return mean, _one_if_constant(np.sqrt(squares / count), mean)


def _one_if_constant(deviation: Any, mean: Any) -> np.ndarray:
    return np.where(deviation > 1e-12 * np.abs(mean), deviation, 1.0)


def note_if_far(name: str, standardised: np.ndarray) -> None:
    if np.median(np.abs(standardised)) > _FAR:
        note(
            f"Column {name!r}: most values are far outside those of training. Check their unit, "
            "and data.decimal."
        )


class Number(pydantic.BaseModel):
    """A column of numbers. A missing one becomes the mean, and is flagged if training saw any."""

    kind: ClassVar[str] = "numbers"
    name: str
    mean: float
    shift: float
    scale: float
    flags_missing: bool
    unit: Unit | None = None

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    @property
    def scales(self) -> bool:
        return (self.shift, self.scale) != (0, 1)

    def encode(self, cells: Cells, column: Column) -> np.ndarray:
        values = quantities(cells, column, self.unit)
        if not self.scales:
            narrowing.note_if_rounded(f"Column {self.name!r}", values)
        missing = np.isnan(values)
        scaled = (np.where(missing, self.mean, values) - self.shift) / self.scale
        if self.scales:
            note_if_far(self.name, scaled)
        return np.stack([scaled, missing][: self.width], 1, dtype=np.float32)


class Category(pydantic.BaseModel):
    """A one-hot column. Missing counts as a category, and an unknown value gives all zeros."""

    kind: ClassVar[str] = "categories"
    name: str
    categories: list[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    def encode(self, cells: Cells, column: Column) -> np.ndarray:
        find = index_finder(self.categories)
        chosen = list(map(find, cells.categories(column)))
        if chosen.count(-1) > len(chosen) / 2:
            note(
                f"Column {self.name!r}: most values are not among its categories, and add nothing."
            )
        return (np.array(chosen)[:, None] == np.arange(self.width)).astype(np.float32)


class ColumnFeatures(pydantic.BaseModel, abc.ABC):
    """A table's features: the encodings of its columns, side by side."""

    kind: str
    columns: list[Any]
    #: The inputs from which nothing could be learnt.
    unused: list[str] = []
    #: For each kind of column that may come as a surprise, what a notice calls it.
    noted: ClassVar[dict[str, str]]

    @classmethod
    def learn(cls, cells: Cells, rows: np.ndarray) -> Self:
        table, learnt = cells.table, cls.encodings(cells, rows, inputs(cells))
        if not (columns := list(filter(None, learnt.values()))):
            raise ConfigError(
                f"{table.source} has no column to learn from. {table.listing()} To use one that "
                "counts the rows, list it in data.numeric."
            )
        for kind, phrase in cls.noted.items():
            if names := [column.name for column in columns if column.kind == kind]:
                note(f"Read as {phrase}: {', '.join(names):.400}")
        unused = [name for name in learnt if learnt[name] is None]
        return cls.model_validate({"columns": columns, "unused": unused})

    @staticmethod
    @abc.abstractmethod
    def encodings(cells: Cells, rows: np.ndarray, columns: Sequence[Column]) -> dict[str, Any]:
        """What each column's `rows` make of it, which is None if it is of no use."""

    @property
    @abc.abstractmethod
    def shape(self) -> list[int]: ...

    def encode(self, rows: Rows, config: DataConfig, cells: Cells | None = None) -> np.ndarray:
        if not isinstance(rows, Table):
            names = ", ".join(column.name for column in self.columns)
            raise ConfigError(f"The model takes a table, but {rows.source} is not one: {names}.")
        Limit(rows.source, config).check(4 * len(rows) * self.shape[0], "encoded")
        cells = cells or Cells(rows, config)
        try:
            return self._encoded(cells)
        except ConfigError:
            # Rows to predict keep their totals, whose caption may stand in a column of numbers.
            if not (totals := find_totals(cells)).any():
                raise
        quantitative = {folded(x.name) for x in self.columns if x.kind in ("numbers", "dates")}
        blanked = [
            _without_captions(cells, x, totals) if folded(x.name) in quantitative else x
            for x in cells.table.columns
        ]
        return self._encoded(Cells(dataclasses.replace(cells.table, columns=blanked), config))

    def _encoded(self, cells: Cells) -> np.ndarray:
        why = "which the model was trained on"
        parts = [x.encode(cells, cells.table.require(x.name, why)) for x in self.columns]
        return np.concat(parts, 1)

    def on_device(self, x: jax.Array) -> jax.Array:
        return x


class TableFeatures(ColumnFeatures):
    kind: Literal["table"] = "table"
    columns: list[Number | Category]
    noted: ClassVar = {"categories": "categories, not as numbers"}

    @staticmethod
    def encodings(cells: Cells, rows: np.ndarray, columns: Sequence[Column]) -> dict[str, Any]:
        def learn(column: Column, kind: Kind) -> Number | Category | None:
            if kind is Kind.IDENTIFIERS:
                return None
            if kind is Kind.NUMBERS:
                return _number(cells, column, rows)
            return _category(column.name, cells.categories(column)[rows])

        return {x.name: learn(x, kind) for x, kind in kinds_of(cells, columns, rich=False)}

    @property
    def scales(self) -> bool:
        return any(isinstance(column, Number) and column.scales for column in self.columns)

    @property
    def shape(self) -> list[int]:
        return [sum(column.width for column in self.columns)]


def _without_captions(cells: Cells, column: Column, totals: np.ndarray) -> Column:
    if isinstance(column.values, np.ndarray):
        return column
    is_caption = ~column.values_in(~totals) & np.isnan(cells.parsed(column))
    return dataclasses.replace(column, values=np.where(is_caption, "", column.values).tolist())


def _number(cells: Cells, column: Column, rows: np.ndarray) -> Number:
    values = cells.quantities(column)[rows]
    mean, deviation = map(float, moments(values))
    shift, scale = (mean, deviation) if cells.config.scale else (0.0, 1.0)
    if not cells.config.scale:
        narrowing.check_stay_apart(f"Column {column.name!r}", values)
    return Number(
        name=column.name,
        mean=mean,
        shift=shift,
        scale=scale,
        flags_missing=bool(np.isnan(values).any()),
        unit=Unit.of(cells, column, values),
    )


def _category(name: str, values: np.ndarray) -> Category | None:
    counts = count_spellings(values)
    common = [value for value, count in counts.most_common(MAX_CATEGORIES) if count > 1]
    if not any(common):
        note(f"Column {name!r} is not used: it is empty, or no value of it occurs twice.")
        return None
    if len(common) < len(counts):
        note(
            f"Column {name!r}: only {len(common)} of its {len(counts)} values are used, the "
            "commonest that occur twice. data.features=rich uses all, and reads dates and words."
        )
    return Category(name=name, categories=sorted(common, key=lambda x: (x.casefold(), x)))


class ArrayFeatures(pydantic.BaseModel):
    """Arrays keep their dtype, which is often less to copy, and are scaled on the device."""

    kind: Literal["array"] = "array"
    shape: list[int]
    shift: list[float] = [0.0]
    scale: list[float] = [1.0]
    #: Whether they are scaled on the host instead, as float32 cannot tell the raw values apart.
    on_host: bool = False

    @classmethod
    def learn(cls, x: np.ndarray, scales: bool) -> "ArrayFeatures":
        """Pixels are divided by 255. Other rows are standardised: by column, if they are flat."""
        shape = list(x.shape[1:])
        if not scales:
            narrowing.check_stay_apart("The data", x)
        if not scales or (x.dtype == np.uint8 and x.ndim > 2):
            return cls(shape=shape, scale=[255.0 if scales else 1.0])
        shift, scale = (np.ravel(a) for a in _wide_moments(x, 0 if x.ndim == 2 else None))
        on_host = _needs_float64(x, scale)
        return cls(shape=shape, shift=shift.tolist(), scale=scale.tolist(), on_host=on_host)

    @property
    def scales(self) -> bool:
        return (self.shift, self.scale) != ([0], [1])

    def takes(self, shape: Sequence[int]) -> bool:
        """Whether rows of this shape are these, perhaps flattened, and not with other axes."""
        own, other = ([size for size in x if size > 1] for x in (self.shape, shape))
        is_flat = min(len(own), len(other)) <= 1
        return own == other or (is_flat and math.prod(own) == math.prod(other))

    def encode(self, rows: Rows, config: DataConfig) -> np.ndarray:
        if isinstance(rows, Table):  # One column for each element, in order.
            cells, names = Cells(rows, config), filter(None, [config.label, *config.ignore])
            unused = {column.name for column in map(rows.find, names) if column}
            numbers = [cells.numbers(x) for x in rows.columns if x.name not in unused]
            rows = arrays_of(rows.source, np.stack(numbers, 1))
        x = rows.features
        if not self.takes(x.shape[1:]):
            raise ConfigError(
                f"The model takes rows of shape {self.shape}, but those of {rows.source} have "
                f"shape {list(x.shape[1:])}."
            )
        check_finite(rows)
        return self.encode_checked(rows)

    def encode_checked(self, rows: Arrays) -> np.ndarray:
        """Like `encode`, for rows that are known to be finite and of the right size."""
        x = rows.features.reshape(-1, *self.shape)
        if self.on_host:
            parts = ((part - self.shift) / self.scale for part in narrowing.in_float64(x))
            return np.concat([part.astype(np.float32) for part in parts])
        if not self.scales:
            narrowing.note_if_rounded(rows.source, x)
        if x.itemsize < 8:
            return x
        with np.errstate(over="ignore"):
            narrow = x.astype(np.float32)
        check_finite(rows._replace(features=narrow), "too large for float32")
        return narrow

    def on_device(self, x: jax.Array) -> jax.Array:
        scaled = x.astype(jnp.float32)
        if not self.on_host:
            scaled = (scaled - np.array(self.shift, "f4")) / np.array(self.scale, "f4")
        return jnp.where(jnp.isnan(x), 0, scaled)


def _needs_float64(x: np.ndarray, deviation: np.ndarray) -> bool:
    return not np.can_cast(x.dtype, np.float32) and any(
        (np.abs(narrowing.rounded(part, "float32") - part) > _TOLERATED_ROUNDING * deviation).any()
        for part in narrowing.in_float64(x)
    )


def check_finite(rows: Arrays, problem: str = "infinite") -> None:
    x = rows.features
    if x.dtype.kind == "f" and (bad := np.isinf(x).reshape(len(x), -1).any(1)).any():
        raise ConfigError(
            f"{rows.source}, row {bad.argmax() + 1}: a feature is {problem}. NaN means missing."
        )

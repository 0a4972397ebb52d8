"""How rows become a model's inputs. It is learnt from the training rows, and saved as JSON."""

import collections
import functools
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from jaxvars._train.config.data_keys import DataConfig
from jaxvars._train.data import narrowing
from jaxvars._train.data.kinds import Kind, inputs, kinds_of
from jaxvars._train.reading.cells import Cells
from jaxvars._train.reading.files import Arrays, Rows, arrays_of
from jaxvars._train.reading.limits import Limit
from jaxvars._train.reading.table import Column, Table, folded
from jaxvars._train.support.console import note
from jaxvars._train.support.errors import ConfigError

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


def index_finder(names: Sequence[str]) -> Callable[[str], int]:
    """A function from a text to its index in `names`, or -1. Case and a final `.0` may differ."""

    def loosely(text: str) -> str:
        return re.sub(r"^(-?\d+)[.,]0*$", r"\1", text.casefold())

    exact, loose = ({key(x): i for i, x in enumerate(names)} for key in (str, loosely))
    return functools.cache(lambda text: exact.get(text, loose.get(loosely(text), -1)))


class Number(pydantic.BaseModel):
    """A column of numbers. A missing one becomes the mean, and is flagged if training saw any."""

    kind: ClassVar[str] = "numbers"
    name: str
    mean: float
    shift: float
    scale: float
    flags_missing: bool

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    @property
    def scales(self) -> bool:
        return (self.shift, self.scale) != (0, 1)

    def encode(self, cells: Cells, column: Column) -> np.ndarray:
        values = cells.numbers(column)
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


class TableFeatures(pydantic.BaseModel):
    kind: Literal["table"] = "table"
    columns: list[Number | Category]
    #: The inputs from which nothing could be learnt.
    unused: list[str] = []

    @classmethod
    def learn(cls, cells: Cells, rows: np.ndarray) -> "TableFeatures":
        table, learnt = cells.table, cls.encodings(cells, rows, inputs(cells))
        if not (columns := list(filter(None, learnt.values()))):
            raise nothing_to_learn(table)
        if texts := [column.name for column in columns if isinstance(column, Category)]:
            note(f"Read as categories, not as numbers: {', '.join(texts):.400}")
        return cls(columns=columns, unused=[name for name in learnt if learnt[name] is None])

    @staticmethod
    def encodings(cells: Cells, rows: np.ndarray, columns: Sequence[Column]) -> dict[str, Any]:
        """What each column's `rows` make of it, which is None if it is of no use."""

        def learn(column: Column, kind: Kind) -> Number | Category | None:
            if kind is Kind.IDENTIFIERS:
                return None
            if kind is Kind.NUMBERS:
                return _number(column.name, cells.numbers(column)[rows], cells.config.scale)
            return _category(column.name, cells.categories(column)[rows])

        return {x.name: learn(x, kind) for x, kind in kinds_of(cells, columns, rich=False)}

    @property
    def scales(self) -> bool:
        return any(isinstance(column, Number) and column.scales for column in self.columns)

    @property
    def shape(self) -> list[int]:
        return [sum(column.width for column in self.columns)]

    def encode(self, rows: Rows, config: DataConfig, cells: Cells | None = None) -> np.ndarray:
        return encode_columns(self.columns, self.shape[0], rows, config, cells)

    def on_device(self, x: jax.Array) -> jax.Array:
        return x


def nothing_to_learn(table: Table) -> ConfigError:
    return ConfigError(
        f"{table.source} has no column to learn from. {table.listing()} To use one that counts "
        "the rows, list it in data.numeric."
    )


def encode_columns(
    columns: Sequence[Any], width: int, rows: Rows, config: DataConfig, cells: Cells | None
) -> np.ndarray:
    """The encodings of a table's `columns` side by side, which take `width` values for each row."""
    if not isinstance(rows, Table):
        names = ", ".join(column.name for column in columns)
        raise ConfigError(f"The model takes a table, but {rows.source} is not one: {names}.")
    Limit(rows.source, config).check(4 * len(rows) * width, "encoded")
    cells, why = cells or Cells(rows, config), "which the model was trained on"
    return np.concat([c.encode(cells, rows.require(c.name, why)) for c in columns], 1)


def _number(name: str, values: np.ndarray, scales: bool) -> Number:
    mean, deviation = map(float, moments(values))
    shift, scale = (mean, deviation) if scales else (0.0, 1.0)
    missing = bool(np.isnan(values).any())
    return Number(name=name, mean=mean, shift=shift, scale=scale, flags_missing=missing)


def count_spellings(values: np.ndarray) -> collections.Counter[str]:
    """Each value's count. "Red" and "red" are one value, but short codes like "a" and "A" not."""
    counts, spellings = collections.Counter[str](), dict[str, str]()
    for value, count in collections.Counter(values).most_common():
        counts[spellings.setdefault(value.casefold() if len(value) > 2 else value, value)] += count
    return counts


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
            cells, unused = (
                Cells(rows, config),
                {*map(folded, [config.label or "", *config.ignore])},
            )
            numbers = [cells.numbers(x) for x in rows.columns if folded(x.name) not in unused]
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

"""How labels become a model's targets, and its outputs become labels again."""

import collections
import difflib
import re
from typing import Any, Literal

import jax
import numpy as np
import pydantic

from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars._tables.encoding.features import moments
from jaxvars._tables.encoding.spellings import count_spellings, index_finder
from jaxvars._tables.encoding.units import Unit, quantities
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.files import Rows
from jaxvars._tables.reading.table import EXACT_IN_FLOAT64, Column, Table, number_text

#: With data.task=auto, a column of whole numbers holds classes if it has at most this many values.
MAX_NUMBERED_CLASSES = 20
#: An extra column of a regression's predictions: the output before it is scaled to label units.
STANDARDISED = "standardised"


class Labels:
    """Some `rows` and their labels, which are held as a table's column whatever their source."""

    def __init__(self, rows: Rows, config: DataConfig) -> None:
        self.rows = rows
        #: Whether they came as an array of integers, which marks them as classes.
        self.are_integers = False
        if isinstance(rows, Table):
            if config.label is None:
                raise ConfigError(
                    f"Set data.label to what {rows.source} is to predict. {rows.listing()}"
                )
            self.table, self.column = rows, rows.require(config.label, "which data.label names")
        elif rows.labels is None and rows.names:
            wanted = f"{config.label!r}, which data.label names" if config.label else "'y'"
            raise ConfigError(
                f"{rows.source} has no labels: it has no array {wanted}. Its arrays are: "
                f"{', '.join(rows.names):.300}."
            )
        elif rows.labels is None:
            raise ConfigError(
                f"{rows.source} has no labels. Set data.label to the name of their array, or to "
                "the path of their IDX file."
            )
        else:
            column = Column.of("label", rows.labels)
            self.are_integers = rows.labels.dtype.kind in "iu"
            self.column = column.rounded() if rows.rounds_integers else column
            self.table = Table(rows.source, [self.column], np.arange(1, len(rows.labels) + 1))
        self.cells = Cells(self.table, config)
        values = self.column.values
        codes = not isinstance(values, np.ndarray) and any(re.fullmatch(r"0\d+", x) for x in values)
        #: Whether the config says that each spelling of a short code is a class.
        self.is_listed = listed = any(
            self.table.find(name) is self.column for name in config.categorical
        )
        self.numeric = not (codes or listed) and self.cells.is_numeric(self.column)
        if config.task == "classification":
            self.numeric = self.numeric and self.cells.all_numbers(self.column)

    def missing(self) -> np.ndarray:
        if self.numeric:
            return np.isnan(self.numbers())
        return self.cells.categories(self.column) == ""

    def numbers(self) -> np.ndarray:
        return self.cells.numbers(self.column)

    def names(self) -> tuple[list[str], np.ndarray]:
        """The distinct labels in order, as text, and which one each row has."""
        if self.numeric:
            values, codes = np.unique(self.numbers(), return_inverse=True)
            if self.rows.rounds_integers or not (np.abs(values) >= EXACT_IN_FLOAT64).any():
                return list(map(number_text, values)), codes
        values, codes = np.unique(self.cells.categories(self.column), return_inverse=True)
        return values.tolist(), codes

    def refuse(self, rows: np.ndarray, problem: str) -> None:
        if rows.any():
            self.table.refuse(self.column, self.column.values_in(rows), problem)

    def are_classes(self, task: str) -> bool:
        if task != "auto":
            return task == "classification"
        if not self.numeric or self.are_integers:
            if (count := len(self.column.values)) > max(MAX_NUMBERED_CLASSES, len(self.table) / 2):
                raise ConfigError(
                    f"{self.table.source} has {count} different labels in {len(self.table)} rows. "
                    "Set data.task=regression, or data.task=classification if they are classes."
                )
            return True
        values = np.unique(self.numbers())
        return len(values) <= MAX_NUMBERED_CLASSES and bool((values == values.round()).all())


def read_labels(rows: Rows, config: DataConfig) -> Labels:
    """The labels of `rows`. A row without one is refused, or left out if the config says so."""
    labels = Labels(rows, config)
    missing = labels.missing()
    if not missing.any():
        return labels
    if not config.drop_unlabelled or missing.all():
        labels.refuse(
            missing,
            "counts as a missing label. Fill it in, or leave such rows out with "
            "data.drop_unlabelled=true. If it is a real label, set data.missing=[].",
        )
    note(f"{rows.source}: left out {missing.sum()} row(s) without a label.")
    if isinstance(rows, Table):
        return Labels(rows.rows(~missing), config)
    kept = np.asarray(rows.labels)[~missing]
    return Labels(rows._replace(features=rows.features[~missing], labels=kept), config)


class Classes(pydantic.BaseModel):
    kind: Literal["classification"] = "classification"
    names: list[str]

    @classmethod
    def learn(cls, *parts: Labels) -> "Classes":
        texts, codes = parts[0].names()
        kept = count_spellings(np.array(texts, object)[codes])
        names = [text for text in texts if text in kept]
        for part in parts[1:]:
            find = index_finder(names)
            names += count_spellings(name for name in part.names()[0] if find(name) < 0)
        if len(names) < 2:
            raise ConfigError(f"Every label in {parts[0].table.source} is {names[0]!r}.")
        counts = collections.Counter(name.casefold() for name in names)
        twins = [name for name in names if counts[name.casefold()] > 1]
        is_alphabet = sum(len(name) == 1 for name in twins) >= 20
        if twins and not (is_alphabet or parts[0].is_listed):
            raise ConfigError(
                f"The labels {sorted(twins, key=str.casefold)!r:.200} of {parts[0].table.source} "
                "differ only in letter case. If they are the same classes, spell each in one way. "
                f"If not, list {parts[0].column.name!r} in data.categorical."
            )
        return cls(names=names)

    @property
    def outputs(self) -> int:
        return len(self.names)

    def encode(self, labels: Labels) -> np.ndarray:
        names, codes = labels.names()
        numbers = np.array(list(map(index_finder(self.names), names)), np.int32)
        labels.refuse(
            numbers[codes] < 0, f"is not one of the model's classes: {self.names!r:.200}."
        )
        return numbers[codes]

    def check_were_seen(self, known: np.ndarray, held_out: np.ndarray) -> None:
        """Report held-out classes that no training row has. Refuse them if most rows have one."""
        if not (is_new := ~np.isin(held_out, known)).any():
            return
        seen, new = ([self.names[i] for i in np.unique(x)] for x in (known, held_out[is_new]))
        listed = []
        for name in new[:10]:
            twins = difflib.get_close_matches(name, seen[:1000], n=1)
            listed.append(f"{name!r:.40}" + (f" (training has {twins[0]!r:.40})" if twins else ""))
        found = (
            f"{is_new.sum()} of the {len(held_out)} held-out rows have a label that no training "
            f"row has: {', '.join(listed)}{', ...' * (len(new) > 10)}."
        )
        if is_new.mean() > 0.5:
            raise ConfigError(
                f"{found} The model could never predict them. Spell each label in one way, or "
                "set data.task=regression if they are quantities."
            )
        note(f"{found} They count as errors.")

    def decode(self, outputs: jax.Array) -> dict[str, jax.Array]:
        return {"prediction": outputs.argmax(1), "probability": jax.nn.softmax(outputs).max(1)}


class Quantity(pydantic.BaseModel):
    """A number to predict. The model learns it standardised."""

    kind: Literal["regression"] = "regression"
    mean: float
    scale: float
    unit: Unit | None = None

    @classmethod
    def learn(cls, labels: Labels, rows: Any) -> "Quantity":
        values = labels.cells.quantities(labels.column)[rows]
        mean, scale = map(float, moments(values))
        return cls(mean=mean, scale=scale, unit=Unit.of(labels.cells, labels.column, values))

    @property
    def outputs(self) -> int:
        return 1

    def encode(self, labels: Labels) -> np.ndarray:
        values = quantities(labels.cells, labels.column, self.unit)
        labels.refuse(np.isnan(values), "is not a number.")
        return ((values - self.mean) / self.scale).astype(np.float32)

    def decode(self, outputs: jax.Array) -> dict[str, jax.Array]:
        """The prediction in float32, and the value from which `in_units` gives it in float64."""
        return {"prediction": outputs[:, 0] * self.scale + self.mean, STANDARDISED: outputs[:, 0]}

    def in_units(self, standardised: np.ndarray) -> np.ndarray:
        return standardised.astype(np.float64) * self.scale + self.mean

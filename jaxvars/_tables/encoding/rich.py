"""The encodings of `data.features=rich`, which suit a table of dates, text and uneven numbers.

On the host, a row stays short: a number is its value and its place among the quantiles, and a text
is the numbers of its words. `RichFeatures.expand` widens those on the device, inside the model.
"""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

import jaxvars._api as jv
from jaxvars._support.console import note
from jaxvars._tables.encoding import kinds
from jaxvars._tables.encoding.features import ColumnFeatures, moments, note_if_far
from jaxvars._tables.encoding.kinds import Kind
from jaxvars._tables.encoding.spellings import count_spellings, index_finder
from jaxvars._tables.encoding.units import Unit, quantities
from jaxvars._tables.encoding.words import words_in
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.dates import read_dates
from jaxvars._tables.reading.table import Column

#: The most bins of one number, and of all together. Each is an input of the model.
_BINS, _ALL_BINS = 32, 2048
#: The fewest training rows for each bin, and for each value if every value gets its own.
_ROWS_PER_BIN, _ROWS_PER_VALUE = 50, 10
#: A column with more categories than this gets an embedding, of so many numbers.
_ONE_HOT, _EMBEDDING = 32, 16
#: The most categories or words that a column keeps, and the most different words of one cell.
_VOCABULARY, _WORDS = 100_000, 256


class Scale(pydantic.BaseModel):
    """Numbers, standardised and also encoded piecewise-linearly over bins.

    An input for each bin rises as the value crosses that bin (Gorishniy et al., 2022). So the first
    layer alone can follow a peak or a step, which is what trees do well.
    """

    mean: float
    deviation: float
    edges: list[float]
    flags_missing: bool

    @classmethod
    def learn(cls, values: np.ndarray, most_bins: int) -> "Scale":
        there, (mean, deviation) = values[~np.isnan(values)], map(float, moments(values))
        edges = np.unique(there)
        if len(edges) > min(most_bins + 1, len(there) / _ROWS_PER_VALUE):
            bins = min(most_bins, len(there) // _ROWS_PER_BIN)
            edges = np.unique(np.quantile(there, np.linspace(0, 1, bins + 1)))
        edges, flags = edges if len(edges) > 2 else edges[:0], len(there) < len(values)
        return cls(mean=mean, deviation=deviation, edges=edges.tolist(), flags_missing=flags)

    def encode(self, values: np.ndarray) -> np.ndarray:
        missing = np.isnan(values)
        values = np.where(missing, self.mean, values)
        parts = [(values - self.mean) / self.deviation, *[missing] * self.flags_missing]
        if self.edges:
            parts.append(np.interp(values, self.edges, np.arange(len(self.edges))))
        return np.stack(parts, 1, dtype=np.float32)

    def inputs(self) -> list[int | None]:
        """For each encoded value, how many bins it is spread over, or None if it stays as it is."""
        return [*[None] * (1 + self.flags_missing), *[len(self.edges) - 1] * bool(self.edges)]


class Numbers(pydantic.BaseModel):
    kind: Literal["numbers"] = "numbers"
    name: str
    scale: Scale
    unit: Unit | None = None

    def inputs(self) -> list[int | None]:
        return self.scale.inputs()

    def encode(self, cells: Cells, column: Column) -> np.ndarray:
        encoded = self.scale.encode(quantities(cells, column, self.unit))
        note_if_far(self.name, encoded[:, 0])
        return encoded


class Times(pydantic.BaseModel):
    """Dates or times: their trend as a number, and their weekday, month and hour one-hot."""

    kind: Literal["dates"] = "dates"
    name: str
    #: How the training file ordered day, month and year, if it showed that.
    order: str | None
    trend: Scale
    #: The weekdays (0 is Monday), months and hours that training saw, of those that varied.
    seen: dict[Literal["weekday", "month", "hour"], list[int]]
    #: The last of the hundred years that two digits stand for.
    last_year: int
    #: Whether a mistyped date counts as missing, instead of being refused.
    skips_mistakes: bool = False

    @classmethod
    def learn(cls, cells: Cells, column: Column, rows: np.ndarray, most_bins: int) -> "Times":
        times, order, last_year = read_dates(cells, column)
        seconds, parts = _calendar(times[rows])
        seen: Any = {part: np.unique(x[x >= 0]).tolist() for part, x in parts.items()}
        seen = {part: values for part, values in seen.items() if len(values) > 1}
        trend = Scale.learn(seconds, most_bins)
        return cls(name=column.name, order=order, trend=trend, seen=seen, last_year=last_year)

    def inputs(self) -> list[int | None]:
        return [*self.trend.inputs(), *[None] * sum(map(len, self.seen.values()))]

    def encode(self, cells: Cells, column: Column) -> np.ndarray:
        dates = read_dates(
            cells, column, self.order, self.last_year, skips_mistakes=self.skips_mistakes
        )
        seconds, parts = _calendar(dates.times)
        hot = [parts[part][:, None] == values for part, values in self.seen.items()]
        for part, chosen in zip(self.seen, hot, strict=True):
            if (is_new := ~chosen.any(1) & (parts[part] >= 0)).any():
                place = cells.table.point_at(column, column.values_in(is_new))
                note(f"{place} has a value of its {part} that training never saw.")
        return np.concat([self.trend.encode(seconds), *hot], 1, dtype=np.float32)


def _calendar(times: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The seconds since 1970 or NaN, and the parts of each time or -1."""
    seconds, days, months, hours = (times.astype(f"M8[{unit}]").astype(int) for unit in "sDMh")
    parts = {"weekday": (days + 3) % 7, "month": months % 12 + 1, "hour": hours % 24}
    missing = np.isnat(times)
    return np.where(missing, np.nan, seconds), {
        part: np.where(missing, -1, values) for part, values in parts.items()
    }


class Categories(pydantic.BaseModel):
    """One-hot if there are few, and otherwise embedded. Missing counts as a category."""

    kind: Literal["categories"] = "categories"
    name: str
    values: list[str]

    def inputs(self) -> list[int | None]:
        return [None] * len(self.values) if len(self.values) <= _ONE_HOT else []

    @property
    def slots(self) -> int:
        return int(len(self.values) > _ONE_HOT)

    def encode(self, cells: Cells, column: Column) -> np.ndarray:
        # A spreadsheet drops the zeros in front of a code.
        find = index_finder(self.values)
        unpadded = {x.lstrip("0"): i for i, x in enumerate(self.values) if x.isdecimal()}
        texts = cells.texts(column)
        found = np.array(
            [i if (i := find(x)) >= 0 or not x else unpadded.get(x, -1) for x in texts]
        )
        if (found < 0).any():
            note(
                f"{cells.table.point_at(column, found < 0)} is new to the model, and adds nothing."
            )
        chosen = found[column.codes, None]
        return (chosen if self.slots else chosen == np.arange(len(self.values))).astype(np.float32)


class Words(pydantic.BaseModel):
    """Free text, as the sum of the embeddings of its different words."""

    kind: Literal["words"] = "words"
    name: str
    values: list[str]
    #: The most words that one cell can have.
    slots: int
    #: Whether a word goes on over a combining mark, such as a vowel sign of Hindi.
    keeps_marks: bool = True

    def inputs(self) -> list[int | None]:
        return []

    def encode(self, cells: Cells, column: Column) -> np.ndarray:
        numbers = {word: number for number, word in enumerate(self.values)}
        texts = cells.texts(column)
        words = (dict.fromkeys(words_in(text, keeps_marks=self.keeps_marks)) for text in texts)
        known = [[numbers[word] for word in own if word in numbers] for own in words]
        encoded = np.full((len(known), self.slots), -1, np.float32)
        for row, own in zip(encoded, known, strict=True):
            row[: len(own)] = own[: self.slots]
        counts, point_at = np.array(list(map(len, known))), cells.table.point_at
        if (long := counts > self.slots).any():
            note(f"{point_at(column, long)} is cut after {self.slots} different words.")
        if (unknown := (counts == 0) & (np.array(texts, object) != "")).any():
            note(f"{point_at(column, unknown)} has no word that the model knows.")
        return encoded[column.codes]


def _from_text(name: str, texts: np.ndarray, may_be_words: bool) -> Categories | Words | None:
    counts = count_spellings(texts)
    there = {text: count for text, count in counts.items() if text}
    # The share of rows whose value occurs once is the chance that a later row's is new.
    novelty = sum(count == 1 for count in there.values()) / max(1, sum(there.values()))
    words = [words_in(text) for text in there] if may_be_words and novelty > 0.1 else []
    proper = sum(not re.search(r"\d", word) for own in words for word in own)  # Not a UUID's parts.
    if len(there) > _ONE_HOT * (novelty < 0.5) and proper >= 2 * len(there):
        words = [list(dict.fromkeys(own)) for own in words]
        vocabulary = collections.Counter(word for own in words for word in own)
        # Later texts may be longer than any so far.
        slots = min(_WORDS, len(vocabulary), max(32, 2 * max(map(len, words))))
        values = _commonest(name, vocabulary, "words")
        return Words(name=name, values=values, slots=slots)
    if novelty > 0.95:  # Much like an ID, but for any values that are common.
        counts = collections.Counter({text: count for text, count in counts.items() if count > 2})
    if not any(counts):
        why = "hardly any value of it occurs twice" if there else "it is empty"
        note(f"Column {name!r} is not used: {why}.")
        return None
    return Categories(name=name, values=_commonest(name, counts, "values"))


def _commonest(name: str, counts: collections.Counter[str], what: str) -> list[str]:
    if len(counts) > _VOCABULARY:
        note(f"Column {name!r}: only the {_VOCABULARY} commonest of {len(counts)} {what} are used.")
    return sorted(value for value, _ in counts.most_common(_VOCABULARY))


_Encoding = Annotated[Numbers | Times | Categories | Words, pydantic.Field(discriminator="kind")]


class RichFeatures(ColumnFeatures):
    """An encoded row has each column's `inputs`, and then its `slots` for embedded values."""

    kind: Literal["rich"] = "rich"
    columns: list[_Encoding]
    noted: ClassVar = {kind: kind for kind in ("dates", "categories", "words")}
    scales: ClassVar[bool] = True

    @staticmethod
    def encodings(cells: Cells, rows: np.ndarray, columns: Sequence[Column]) -> dict[str, Any]:
        found = kinds.kinds_of(cells, columns, rich=True)
        scaled = sum(kind in (Kind.NUMBERS, Kind.DATES) for _, kind in found)
        bins = min(_BINS, _ALL_BINS // max(1, scaled))

        def learn(column: Column, kind: Kind) -> Any:
            if kind is Kind.IDENTIFIERS:
                return None
            if kind is Kind.NUMBERS:
                values = cells.quantities(column)[rows]
                unit = Unit.of(cells, column, values)
                return Numbers(name=column.name, scale=Scale.learn(values, bins), unit=unit)
            if kind is Kind.DATES:
                return Times.learn(cells, column, rows, bins)
            return _from_text(column.name, cells.categories(column)[rows], kind is Kind.TEXT)

        return {column.name: learn(column, kind) for column, kind in found}

    @property
    def shape(self) -> list[int]:
        return [sum(len(x.inputs()) + getattr(x, "slots", 0) for x in self.columns)]

    @property
    def expanded_shape(self) -> list[int]:
        return [len(self._spread()[0]) + _EMBEDDING * len(list(self._embedded()))]

    def expand(self, x: jax.Array) -> jax.Array:
        """The inputs of the model's first layer. This declares the embeddings."""
        sources, bins = self._spread()
        chosen = x[:, sources]
        parts = [jnp.where(bins < 0, chosen, jnp.clip(chosen - bins, 0, 1) - 0.5)]
        for number, (rows, slots) in enumerate(self._embedded()):
            # Zeros, so that a rare value says little until it has been seen.
            zeros = jax.nn.initializers.zeros
            table = jv.get_variable(f"embeddings/{number}", (rows, _EMBEDDING), initializer=zeros)
            ids = x[:, slots].astype(jnp.int32)
            known = (ids >= 0)[..., None]
            total = jnp.where(known, table[jnp.maximum(ids, 0)], 0).sum(1, jnp.float32)
            parts.append(total / jnp.sqrt(jnp.maximum(known.sum(1), 1)))
        return jnp.concat(parts, axis=1)

    def _starts(self) -> Iterable[tuple[Any, int]]:
        start = 0
        for column in self.columns:
            yield column, start
            start += len(column.inputs()) + getattr(column, "slots", 0)

    def _spread(self) -> tuple[np.ndarray, np.ndarray]:
        """For each input that is no embedding, its place in an encoded row, and its bin or -1."""
        pairs = [
            (place, number)
            for column, start in self._starts()
            for place, bins in enumerate(column.inputs(), start)
            for number in ([-1] if bins is None else range(bins))
        ]
        sources, bins = np.array(pairs, np.int32).reshape(-1, 2).T
        return sources, bins

    def _embedded(self) -> Iterable[tuple[int, slice]]:
        """For each embedding, its number of rows, and where an encoded row has its ids."""
        for column, start in self._starts():
            if slots := getattr(column, "slots", 0):
                yield len(column.values), slice(start, start + slots)

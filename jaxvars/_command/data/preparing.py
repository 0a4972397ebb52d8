"""Splitting a run's rows, and learning its preprocessing from the training ones."""

import datetime
import functools
import zlib
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
import pydantic

from jaxvars._command import caching
from jaxvars._command.config.schema import RECIPES, Config
from jaxvars._command.data import raw, sources
from jaxvars._command.data.raw import Numbered, RawFeatures
from jaxvars._command.data.rules import Rules
from jaxvars._command.data.starting import Features, Start, Target
from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars._tables.encoding import narrowing
from jaxvars._tables.encoding.entries import EntryFeatures, as_entries, named_columns
from jaxvars._tables.encoding.features import (
    ArrayFeatures,
    ColumnFeatures,
    TableFeatures,
    check_finite,
)
from jaxvars._tables.encoding.labels import Classes, Quantity, read_labels
from jaxvars._tables.encoding.rich import RichFeatures
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.files import Arrays, Parts, Rows
from jaxvars._tables.reading.table import Table
from jaxvars._tables.reading.totals import without_totals

#: The format of a new run. `runs/migrations.py` turns earlier ones into it.
VERSION = 4

_ALL = slice(None)
_USUAL = Rules()
_BY_KIND = pydantic.Field(discriminator="kind")


class Batch(NamedTuple):
    features: np.ndarray
    labels: np.ndarray | None


class Base(pydantic.BaseModel):
    """The pretrained language model that a run began with."""

    name: str
    #: The Hub's commit, or None for a folder.
    revision: str | None
    #: The SHA-256 of each file.
    files: dict[str, str]
    #: The day that the examples' chat template sees, as some write it into the prompt.
    day: datetime.date = pydantic.Field(default_factory=datetime.date.today)

    def __str__(self) -> str:
        return f"{self.name} at revision {self.revision[:10]}" if self.revision else self.name


class Preprocessing(pydantic.BaseModel):
    """The content of a run's `preprocessing.json`."""

    #: The format in which the run began. It is only written back: `rules` say what it means.
    version: Annotated[int, pydantic.Field(ge=1, le=VERSION)] = VERSION
    rules: Rules = _USUAL
    features: Annotated[Features, _BY_KIND]
    target: Annotated[Target, _BY_KIND] | None
    #: The values of `precision` that cannot hold the unscaled features.
    too_narrow: list[str] = []
    #: The CRC-32 of the encoded training rows, to notice when a run is resumed on other data.
    checksum: int = 0
    base: Base | None = None

    @property
    def names(self) -> list[str]:
        """The columns that a table must have."""
        return [column.name for column in getattr(self.features, "columns", ())]

    def input_dtype(self, precision: str) -> str:
        if getattr(self.features, "dtype", None) == "int32":
            return "int32"
        has_ids = isinstance(self.features, RichFeatures)
        return "float32" if has_ids or precision in self.too_narrow else precision

    def encode(self, rows: Rows, config: DataConfig) -> Batch:
        """Features, with labels if the model has any, of all rows but those of totals."""
        return self.encode_all(_without_totals(rows, config), config)

    def encode_all(self, rows: Rows, config: DataConfig) -> Batch:
        assert not isinstance(self.target, Numbered)
        if self.target is None:
            return Batch(self.features.encode(rows, config), None)
        if isinstance(self.features, EntryFeatures):
            rows = as_entries(rows)
            config = config.model_copy(update={"label": self.features.label})
        labels = read_labels(rows, config)
        return Batch(self.features.encode(labels.rows, config), self.target.encode(labels))

    def encode_raw(self, source: str, batch: Any, config: DataConfig) -> Batch:
        """The checked form of `(x, y)` or `(x, y, mask)`, for streams and sequences."""
        x, y = raw.pair_of(source, batch, config, getattr(self.target, "outputs", None))
        return Batch(self.features.encode(Arrays(source, x, None), config), y)


class Prepared(NamedTuple):
    train: Batch
    #: None if nothing is held out.
    holdout: Batch | None
    preprocessing: Preprocessing


def prepare_again(config: Config, own: Preprocessing) -> Prepared:
    """The rows of a run that is resumed or evaluated, encoded by its `own` preprocessing."""
    prepared = _prepare_by(own.rules, config, own, is_own=True)
    prepared.preprocessing.version = own.version
    return prepared


def prepare_for(config: Config, start: Preprocessing | None = None) -> Prepared:
    """The rows of a new run.

    `start` is the preprocessing of the weights that the run starts from. The rows are encoded by
    it, so that those weights keep their meaning.
    """
    rules = start.rules.for_later_run() if start and start.names else _USUAL
    return _prepare_by(rules, config, start, is_own=False)


def default_features(config: Config, start: Preprocessing | None = None) -> str:
    """What `data.features=auto` means for a table: rich, unless the model needs plain ones."""
    # A user's code, and weights from elsewhere, were made for the inputs that they always had.
    is_ours = config.model.name == "mlp" and not config.model.step and config.data.scale
    weights_fit = start.features.kind == "rich" if start else not config.init.checkpoint
    return "rich" if is_ours and weights_fit else "plain"


def _prepare_by(
    rules: Rules, config: Config, start: Preprocessing | None, *, is_own: bool
) -> Prepared:
    data, model = config.data, config.model
    saved = None
    if start:
        saved = Start(config, start.features, start.target, start.rules, is_own=is_own)
    if data.is_raw:
        return _prepare_raw(config, rules, saved)
    if model.name == "wals":
        # If unobserved entries have no weight, centre the values, so that the baseline is the mean.
        return _prepare_entries(data, rules, saved, centres=not model.unobserved_weight)
    if data.features == "auto":
        data = data.model_copy(update={"features": default_features(config, start)})
    prepared = prepare(data, rules, saved, supervised=model.name not in RECIPES)
    if start and (learnt := prepared.preprocessing).features == start.features:
        learnt.too_narrow = sorted({*learnt.too_narrow, *start.too_narrow})
    return prepared


def prepare(
    config: DataConfig,
    rules: Rules = _USUAL,
    start: Start | None = None,
    *,
    supervised: bool = True,
) -> Prepared:
    """The encoded rows. Their split is stratified where it can be, and the same for every seed."""
    rows, test = _read(config, rules, config.label)
    parts = [read_labels(x, config) for x in (rows, test) if x is not None] if supervised else []
    labels = parts[0] if parts else None
    rows = labels.rows if labels else rows

    def classes() -> Classes | None:
        return Classes.learn(*parts) if parts[0].are_classes(config.task) else None

    target: Any = None
    if supervised:
        target = start.target_for(parts, classes) if start else classes()
    y = target.encode(labels) if labels and isinstance(target, Classes) else None
    count = len(rows) if isinstance(rows, Table) else len(rows.features)
    train, held = _split(count, y, config) if test is None else (_ALL, None)

    if isinstance(rows, Arrays):
        check_finite(rows)
    given = rows if isinstance(rows, Arrays) else labels.cells if labels else Cells(rows, config)
    learn = functools.partial(_learn_features, given, train, config)
    features = start.features_for(given, np.arange(count)[train], learn) if start else learn()
    if start and rules.screens_columns and isinstance(given, Cells):
        start.check_has_no_new_column(given, np.arange(count)[train])
    x = _encoded(features, given, config)
    if labels and y is None:
        target = target or Quantity.learn(labels, train)
        y = target.encode(labels)

    learnt = Preprocessing(rules=rules, features=features, target=target)
    data = _as_prepared(Batch(x, y), (train, held), test, learnt, config)
    # Saved weights may know a class that these training rows lack.
    if isinstance(target, Classes) and data.holdout and not (start and target is start.target):
        known, held_out = (np.asarray(part.labels) for part in (data.train, data.holdout))
        target.check_were_seen(known, held_out)
    if supervised and not rules.rounds_inputs and not features.scales:
        inputs = [part.features for part in (data.train, data.holdout) if part]
        for precision in ("bfloat16", "float16"):
            if not all(narrowing.holds(precision, x) for x in inputs):
                learnt.too_narrow.append(precision)
    return data


def _learn_features(rows: Cells | Arrays, train: Any, config: DataConfig) -> Any:
    if isinstance(rows, Cells):
        kind = RichFeatures if config.features == "rich" else TableFeatures
        return kind.learn(rows, np.arange(len(rows.table))[train])
    if config.name == "digits" and config.scale:
        return ArrayFeatures(shape=[64], scale=[16.0])
    return ArrayFeatures.learn(rows.features[train], config.scale)


def _encoded(features: Features, rows: Cells | Arrays, config: DataConfig) -> np.ndarray:
    """Like `features.encode`, without parsing or checking the rows a second time."""
    if isinstance(rows, Arrays):
        if isinstance(features, ArrayFeatures) and features.takes(rows.features.shape[1:]):
            return features.encode_checked(rows)
        return features.encode(rows, config)
    if isinstance(features, ColumnFeatures):
        return features.encode(rows.table, config, rows)
    return features.encode(rows.table, config)


def _read(config: DataConfig, rules: Rules, *columns: str | None) -> Parts:
    def read(rows: Rows) -> Rows:
        rows = rules.apply(rows)
        return rows if rules.takes_all_rows else _without_totals(rows, config)

    main, test = sources.read(config, list(filter(None, columns)), rules.guess_encoding)
    return Parts(read(main), None if test is None else read(test))


def _without_totals(rows: Rows, config: DataConfig) -> Rows:
    return without_totals(Cells(rows, config)) if isinstance(rows, Table) else rows


def _prepare_raw(config: Config, rules: Rules, start: Start | None) -> Prepared:
    """Of a stream, this has only the first batch, to show the model its form."""
    data = config.data
    if data.stream:
        source = raw.open_stream(config, "train")
        if source is None or (first := next(iter(source), None)) is None:
            raise ConfigError(f"{data.name} gives no batch to train on.")
        parts = [raw.pair_of(data.name, first, data)]
    else:
        parts = raw.read_sequences(data)
    features = RawFeatures.like(parts[0][0])
    main, *test = (Batch(features.encode(Batch(*part), data), part[1]) for part in parts)
    target: Any = Quantity(mean=0, scale=1)
    if data.task != "regression":
        classes = data.classes or max(2, *(int(y.max(initial=0)) + 1 for _, y in parts))
        target = Numbered(outputs=classes, per_position=data.task == "sequence")
    target = start.raw_target(target) if start else target
    learnt = Preprocessing(rules=rules, features=features, target=target)
    if data.stream:
        return Prepared(main, None, learnt)
    split = (_ALL, None) if test else _split(len(main.features), None, data)
    prepared = _as_prepared(main, split, None, learnt, data)
    prepared = prepared._replace(holdout=test[0]) if test else prepared
    for name, rows in (("training", prepared.train), ("held-out", prepared.holdout)):
        if rows is not None:
            raw.check_has_label(f"the {name} rows", rows.labels)
    return prepared


def _prepare_entries(
    config: DataConfig, rules: Rules, start: Start | None, *, centres: bool
) -> Prepared:
    rows, test = _read(config, rules, config.row, config.column, config.label)
    config = named_columns(table := as_entries(rows), config, start and start.features)
    labels = read_labels(table, config)
    features = EntryFeatures.learn(labels.table, config)
    train, held = _split(len(labels.table), None, config) if test is None else (_ALL, None)
    if start:
        features, target = start.entries_for(features)
    else:
        target = Quantity.learn(labels, train)
        values = labels.cells.quantities(labels.column)[train]
        target.mean = target.mean if centres else 0.0
        target.scale = float(np.sqrt(np.nanmean((values - target.mean) ** 2))) or 1
    whole = Batch(features.encode(labels.table, config), target.encode(labels))
    if not centres:
        _check_pairs_differ(whole.features, labels.table)
    learnt = Preprocessing(rules=rules, features=features, target=target)
    return _as_prepared(whole, (train, held), test, learnt, config)


def _check_pairs_differ(pairs: np.ndarray, table: Table) -> None:
    firsts = np.unique(pairs, axis=0, return_index=True)[1]
    if len(again := np.setdiff1d(np.arange(len(pairs)), firsts)):
        raise ConfigError(
            f"{table.source}, {table.unit} {table.places[again[0]]}: this row and column have a "
            "value already. With an unobserved weight, each pair must appear once."
        )


def _as_prepared(
    whole: Batch, split: Sequence[Any], test: Rows | None, learnt: Preprocessing, config: DataConfig
) -> Prepared:
    train, held = (
        None if rows is None else jax.tree.map(lambda x, rows=rows: x[rows], whole)
        for rows in split
    )
    assert train is not None
    for array in jax.tree.leaves(train):
        learnt.checksum = zlib.crc32(np.ascontiguousarray(array).data, learnt.checksum)
    return Prepared(train, held if test is None else learnt.encode_all(test, config), learnt)


def _split(count: int, classes: np.ndarray | None, config: DataConfig) -> Sequence[Any]:
    """The rows to train on, and those to hold out, if any."""
    if not config.holdout:
        return _ALL, None
    if classes is not None and np.unique(classes, return_counts=True)[1].min() < 2:
        note("A class has only one row, so the held-out rows are not stratified.")
        classes = None

    def split() -> Sequence[np.ndarray]:
        from sklearn.model_selection import train_test_split

        rows = np.arange(count)
        return train_test_split(rows, test_size=config.holdout, stratify=classes, random_state=0)

    strata = b"" if classes is None else classes.tobytes()
    try:
        return caching.from_sklearn(split, f"split {count} {config.holdout!r}".encode(), strata)
    except ValueError:
        raise ConfigError(
            f"data.holdout={config.holdout} leaves one side of the {count} rows empty, or with "
            "fewer rows than there are classes. Choose a value nearer 0.5, or 0 to hold none out."
        ) from None

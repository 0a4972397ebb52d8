"""Data sets, and the order in which their rows are batched."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from jaxvars._train.schema import ConfigError, DataConfig

T = TypeVar("T")


class Rows(NamedTuple):
    features: np.ndarray
    labels: np.ndarray


class Dataset(NamedTuple):
    train: Rows
    holdout: Rows
    classes: int


def load(config: DataConfig) -> Dataset:
    """The data set. Its split is stratified, and the same for every seed."""
    # Imported here, so that a bad config is reported without waiting for scikit-learn.
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    pixels, labels = load_digits(return_X_y=True)
    rows = Rows((pixels / 16).astype(np.float32), labels.astype(np.int32))
    try:
        parts = train_test_split(*rows, test_size=config.holdout, stratify=labels, random_state=0)
    except ValueError:
        raise ConfigError(
            f"data.holdout={config.holdout} leaves one side with fewer rows than there are "
            "classes. Choose a value nearer 0.2."
        ) from None
    return Dataset(Rows(*parts[0::2]), Rows(*parts[1::2]), int(labels.max()) + 1)


def shuffled(rows: int, seed: int) -> Iterator[int]:
    """Row numbers without end: each epoch has every row once, in an order set by the seed."""
    for epoch in itertools.count():
        yield from np.random.default_rng([seed, epoch]).permutation(rows).tolist()


def prefetched(items: Iterable[T]) -> Iterator[T]:
    """`items`, each produced in a thread while the one before it is in use."""
    source = iter(items)
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(lambda: list(itertools.islice(source, 1)))
        while ready := upcoming.result():
            upcoming = pool.submit(lambda: list(itertools.islice(source, 1)))
            yield ready[0]

"""Data sets."""

from typing import NamedTuple

import numpy as np

from jaxvars._train.schema import ConfigError, DataConfig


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

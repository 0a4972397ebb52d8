"""Where a config's data comes from."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxvars._command import caching
from jaxvars._command.config import user_code
from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading import files
from jaxvars._tables.reading.files import Parts, arrays_of

#: Where Debian's package puts it.
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def read(config: DataConfig, expected: Collection[str], guess: files.Guess) -> Parts:
    """The rows that `config` names. `expected` are names of their columns, if they have any."""
    if config.name == "digits":
        parts = Parts(arrays_of("the digits", *caching.from_sklearn(_digits, b"digits")))
    elif config.name == "fashion_mnist":
        path = Path(config.path or FASHION_MNIST)
        if not path.exists():
            raise ConfigError(
                f"Fashion-MNIST is not in {path}. On Debian or Ubuntu, run `apt install "
                "dataset-fashion-mnist`. Or download its four .gz files from "
                "https://github.com/zalandoresearch/fashion-mnist and set data.path to their "
                "folder."
            )
        parts = files.read(path, config, guess=guess)
    elif config.name == "file":
        if config.path is None:
            raise ConfigError("Set data.path to the data file, and data.label to what to predict.")
        parts = files.read(Path(config.path), config, expected, guess)
    else:
        returned = user_code.call("data.name", config.name, **config.options)
        parts = from_python(config.name, returned, config.label)
    if config.test_path is not None:
        return Parts(parts.main, files.read(Path(config.test_path), config, expected, guess).main)
    return parts


def _digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)


def from_python(source: str, given: Any, label: str | None) -> Parts:
    """Rows from `x`, `(x, y)`, `((x, y), (x_test, y_test))`, a dict of arrays or a data frame."""
    if isinstance(given, Mapping) or hasattr(given, "columns"):
        names = given.keys() if isinstance(given, Mapping) else given.columns
        return files.from_named(source, {name: given[name] for name in names}, label)
    if isinstance(given, list) and len(given) == 2 and np.ndim(given[0]) > np.ndim(given[1]):
        given = tuple(given)
    if not isinstance(given, tuple):
        return Parts(arrays_of(source, given))
    if len(given) != 2:
        raise ConfigError(
            f"{source} returned {len(given)} values. Return `(x, y)`, `((x, y), (x_test, "
            "y_test))`, or a dict of columns."
        )
    if all(isinstance(part, tuple) and len(part) == 2 for part in given):
        return Parts(*(arrays_of(source, *part) for part in given))
    return Parts(arrays_of(source, *given))

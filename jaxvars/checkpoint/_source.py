"""`Source`: saved variables, whatever format they are in."""

import abc
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._core.state.stored import plain_value
from jaxvars._core.support.convert import is_key
from jaxvars.checkpoint._format import Entry


class Source(abc.ABC):
    """Says at once what is saved at `path`, and reads values only when asked.

    Another job may replace the files meanwhile. `read` then raises `Replaced`, so open and read a
    source under `retrying`.
    """

    def __init__(self, path: Path, entries: dict[str, Entry]) -> None:
        self.path = path
        #: The shape, the dtype and the modes of each saved variable, by name.
        self.entries = entries

    @abc.abstractmethod
    def read(
        self, entries: Mapping[str, Entry], placed: Mapping[str, jax.ShapeDtypeStruct] | None = None
    ) -> dict[str, Any]:
        """The stored value of some of its entries, under the names that they are given here.

        They are on the host, but those in `placed` may go straight to their devices.
        """

    def load(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """The values of `names`, as `State.to_dict` gives them."""
        values = {}
        for name, stored in sorted(self.read({name: self.entries[name] for name in names}).items()):
            data = np.asarray(jax.random.key_data(stored)) if is_key(stored.dtype) else stored
            values[name] = plain_value(self.entries[name].spec, data)
        return values

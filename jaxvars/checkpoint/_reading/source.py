"""`Source`: saved variables, whatever format they are in."""

import abc
import functools
import warnings
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._core.specs.adapters import FactorName
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.coded import decoded
from jaxvars._core.state.moving import plain_value
from jaxvars._support.convert import is_key
from jaxvars._support.errors import library_depth
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._reading.fitting import fitted


class Source(abc.ABC):
    """Says at once what is saved at `path`, and reads values only when asked.

    Another job may replace the files meanwhile. `read` then raises `Replaced`, so open and read a
    source under `retrying`.
    """

    #: Its format, in a few words.
    description: str
    #: Whether it reads a few values at no more than their share of the cost of all.
    reads_singly = False

    def __init__(self, path: Path, entries: dict[str, Entry]) -> None:
        self.path = path
        #: The shape, the dtype and the modes of each saved variable, by name.
        self.entries = entries
        #: The names of what it holds besides, such as strings.
        self.not_numbers: list[str] = []
        #: For a name or a scope that it lacks, though its files seem to have it: why.
        self.hints: dict[str, str] = {}

    @functools.cached_property
    def by_ending(self) -> dict[str, str]:
        """Saved names, by what is left of them without some of their outer scopes."""
        depths = ((name, n) for name in self.entries for n in range(1, name.count("/") + 1))
        return {name.split("/", n)[-1]: name for name, n in depths}

    @abc.abstractmethod
    def verify(self) -> None:
        """Raise if any of its files is damaged."""

    @abc.abstractmethod
    def read(
        self, entries: Mapping[str, Entry], placed: Mapping[str, jax.ShapeDtypeStruct] | None = None
    ) -> dict[str, Any]:
        """The stored value of some of its entries, under the names that they are given here.

        They are on the host, but those in `placed` may go straight to their devices.
        """

    def read_for(self, entry: Entry, target: Spec, *, as_one: bool = False) -> Any:
        """One entry's value as `target` stores it, with few floats held if those are codes."""
        return fitted(self.read({target.name: entry})[target.name], entry, target, as_one=as_one)

    def check_readable(self, names: Container[str]) -> None:  # noqa: B027
        """Refuse these entries if any is in codes that would be read as nonsense."""

    def place_of(self, entry: Entry) -> tuple[Path, int] | None:
        """The file and the offset at which the very bytes of an entry's value lie, if any."""
        return None

    def load(self, names: Iterable[str], *, keep_codes: bool = False) -> dict[str, np.ndarray]:
        """The values of `names`, as `State.to_dict` gives them, or with words for their floats."""
        values = {}
        for name, stored in sorted(self.read({name: self.entries[name] for name in names}).items()):
            data = np.asarray(jax.random.key_data(stored)) if is_key(stored.dtype) else stored
            spec = self.entries[name].spec
            value = plain_value(spec, data)
            values[FactorName.of(name, spec.role)] = value if keep_codes else decoded(spec, value)
        return values

    def warn_of_not_numbers(self) -> None:
        if self.not_numbers:
            warnings.warn(
                f"{self.path} holds strings or other values that are not whole arrays, which are "
                f"left out: {self.not_numbers}.",
                stacklevel=library_depth(),
            )

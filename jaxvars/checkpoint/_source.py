"""`Source`: saved variables, whatever format they are in."""

import abc
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._core.specs.adapters import FactorName
from jaxvars._core.specs.spec import Aggregation, Spec
from jaxvars._core.state.moving import moved, plain_value
from jaxvars._support.convert import is_key
from jaxvars._support.errors import library_depth
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._migrations import shape_for, upgraded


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

    def load(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """The values of `names`, as `State.to_dict` gives them."""
        values = {}
        for name, stored in sorted(self.read({name: self.entries[name] for name in names}).items()):
            data = np.asarray(jax.random.key_data(stored)) if is_key(stored.dtype) else stored
            spec = self.entries[name].spec
            values[FactorName.of(name, spec.role)] = plain_value(spec, data)
        return values

    def warn_of_not_numbers(self) -> None:
        if self.not_numbers:
            warnings.warn(
                f"{self.path} holds strings or other values that are not whole arrays, which are "
                f"left out: {self.not_numbers}.",
                stacklevel=library_depth(),
            )


def renamed(entry: Entry, name: str) -> Spec:
    """The spec of a value that `Source.read` gave under `name`."""
    whole = entry.spec.placed(entry.spec.placement.mesh, sharded=False, partition=None)
    return dataclasses.replace(whole, name=name)


def fitted(stored: Any, entry: Entry, target: Spec, *, as_one: bool = False) -> Any:
    """A value that `Source.read` gave, as `target` stores it.

    With `as_one`, replicas that had trained their own copies all get the mean of those.
    """
    spec = dataclasses.replace(renamed(entry, target.name), shape=shape_for(entry, target))
    stored = upgraded(stored, entry, target)
    if as_one and spec.placement.per_replica and spec.aggregation is Aggregation.MEAN:
        stored, spec = plain_value(spec, stored), spec.placed(None)
    return moved(stored, spec, target)

"""What every bridge to a model library does: declare its leaves, call it, and export it."""

import abc
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxvars._core.frames.current import atomic
from jaxvars._core.frames.naming import full_name
from jaxvars._core.specs.modes import Aggregation
from jaxvars._core.variables.declare import library_variable
from jaxvars._core.variables.lookup import claim, exists, handle_for
from jaxvars.creators._lora import check_merged


class Leaf(NamedTuple):
    """One of a model's arrays, as a variable to declare."""

    name: str
    #: Has its shape and dtype.
    like: Any
    start: Callable[[], Any]
    #: Its collection, beside "global".
    collection: str
    #: Whether it is a weight, or a statistic to average over replicas. Only floats can be either.
    weight: bool = False
    averaged: bool = False


class Bridge(abc.ABC):
    """A model from another library, whose arrays are jaxvars variables under one prefix.

    A subclass names each leaf with `_name_of` and declares it with `_declare_leaf`. It runs the
    model inside `_as_one_call`, and exports the values that `_value` gives.
    """

    def __init__(self, name: str) -> None:
        self._name = full_name("", name)
        #: The name that creators gave each variable.
        self._renamed: dict[str, str] = {}

    @property
    def name(self) -> str:
        """The prefix of its variables."""
        return self._name

    @abc.abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def _as_one_call(self, fn: Callable[[], Any]) -> Any:
        """Call `fn`, so that all of its declarations and writes take effect or none do."""

        def run() -> Any:
            claim(self._name, self)
            return fn()

        return atomic(run)

    def _name_of(self, path: Iterable[Any]) -> str:
        keys = (".".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in path)
        # A slash within a key becomes ">", so that a name can be split into its path again.
        return "/".join(
            [
                self._name,
                *(re.sub(r"[^\w.>-]", "_", key.replace("/", ">"), flags=re.ASCII) for key in keys),
            ]
        )

    def _declare_leaf(self, leaf: Leaf) -> Any:
        """The leaf's variable, or whatever the creators put in its place."""
        floats = jnp.issubdtype(leaf.like.dtype, jnp.inexact)
        variable = library_variable(
            leaf.name,
            leaf.like.shape,
            leaf.like.dtype,
            leaf.start,
            trainable=leaf.weight and floats,
            aggregation=Aggregation.MEAN if leaf.averaged and floats else Aggregation.NONE,
            collections=("global", leaf.collection),
        )
        self._renamed[leaf.name] = getattr(variable, "name", leaf.name)
        return variable

    def _value(self, state: Mapping[str, Any] | None, name: str, export: str) -> jax.Array:
        """A leaf's value in `state` or the current store, for the method called `export`."""
        name = self._renamed.get(name, name)
        check_merged(name, exists if state is None else state.__contains__, export)
        return handle_for(name).read_value() if state is None else jnp.asarray(state[name])

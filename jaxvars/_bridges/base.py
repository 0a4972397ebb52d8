"""What every bridge to a model library does: declare its leaves, call it, and export it."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from jaxvars._bridges.stacks import Axes
from jaxvars._core.frames import context
from jaxvars._core.frames.current import atomic
from jaxvars._core.specs.placement import MODEL_AXIS, model_size
from jaxvars._core.specs.spec import Aggregation
from jaxvars._core.variables.declare import library_variable
from jaxvars._core.variables.lookup import handle_for
from jaxvars._core.variables.owners import Owner
from jaxvars.creators._lora import check_merged

#: A weight is trained, and a statistic is averaged over replicas. Only floats can be either.
Role = Literal["weight", "statistic", "other"]


class Bridge:
    """A model from another library, whose arrays are jaxvars variables under one prefix.

    A subclass names each leaf with `_name_of` and declares it with `_declare_leaf`. It runs the
    model inside `_as_one_call`, and exports the values that `_value` gives.
    """

    #: The name of the method that exports, for messages.
    _EXPORT: ClassVar[str]

    def __init__(self, owner: Owner) -> None:
        self._owner, self._name = owner, owner.name
        #: The name that creators gave each variable.
        self._renamed: dict[str, str] = {}

    @property
    def name(self) -> str:
        """The prefix of its variables."""
        return self._name

    def _as_one_call(self, fn: Callable[[], Any]) -> Any:
        """Call `fn`, so that all of its declarations and writes take effect or none do."""

        def run() -> Any:
            self._owner.claim()
            return fn()

        return atomic(run)

    def _name_of(self, path: Iterable[Any]) -> str:
        keys = (".".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in path)
        # A slash within a key becomes ">", so that a name can be split into its path again.
        parts = (re.sub(r"[^\w.>-]", "_", key.replace("/", ">"), flags=re.ASCII) for key in keys)
        return "/".join([self._name, *parts])

    def _declare_leaf(
        self,
        name: str,
        like: Any,
        start: Callable[[], Any],
        kind: str,
        role: Role,
        axes: Any = None,
        stacked: Axes = (),
    ) -> Any:
        """The variable of a leaf in the collection `kind`, or what creators put in its place.

        `axes` has the mesh axes that the library would split each of its axes over. Along
        the axes `stacked`, it holds separate layers.
        """
        role = role if jnp.issubdtype(like.dtype, jnp.inexact) else "other"
        modes: Any = {"aggregation": Aggregation.MEAN} if role == "statistic" else {}
        modes.update(trainable=role == "weight", collections=("global", kind))
        split = [x == MODEL_AXIS or (isinstance(x, tuple) and MODEL_AXIS in x) for x in axes or ()]
        if any(split) and model_size(context.current().mesh) > 1:
            split += [False] * (len(like.shape) - len(split))
            modes["partition"] = tuple(MODEL_AXIS if x else None for x in split)
        if stacked:
            modes["stacked_axes"] = stacked
        variable = library_variable(name, like.shape, like.dtype, start, **modes)
        self._renamed[name] = getattr(variable, "name", name)
        return variable

    def _value(self, state: Mapping[str, Any] | None, name: str) -> jax.Array:
        """A leaf's value in `state` or the current store."""
        name = self._renamed.get(name, name)
        check_merged(state, name, self._EXPORT)
        return handle_for(name).read_value() if state is None else jnp.asarray(state[name])

"""What every bridge to a model library does: declare its leaves, call it, and export it."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from jaxvars._bridges.stacks import Axes
from jaxvars._core.frames import context
from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.frame import Search
from jaxvars._core.specs.adapters import weight_of
from jaxvars._core.specs.placement import MODEL_AXIS, model_size
from jaxvars._core.specs.spec import Aggregation
from jaxvars._core.variables.declare import library_variable
from jaxvars._core.variables.lookup import handle_for
from jaxvars._core.variables.owners import Owner

#: A weight is trained, and a statistic is averaged over replicas. Only floats can be either.
Role = Literal["weight", "statistic", "other"]


class Bridge:
    """A model from another library, whose arrays are jaxvars variables under one prefix.

    A subclass names each leaf with `_name_of` and declares it with `_declare_leaf`. It runs the
    model inside `_as_one_call`, and exports the values that `_values` gives.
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

    def _values(
        self, state: Mapping[str, Any] | None, names: Iterable[str]
    ) -> dict[str, jax.Array]:
        """The value that each of these leaves has in `state` or the current store."""
        stored = {name: self._renamed.get(name, name) for name in names}
        self._check_merged(state, set(stored.values()))
        return {
            name: handle_for(own).read_value() if state is None else jnp.asarray(state[own])
            for name, own in stored.items()
        }

    def _check_merged(self, state: Mapping[str, Any] | None, weights: set[str]) -> None:
        """Factors are known by their names, which is all that a dict from NumPy keeps of them."""
        names = (x.name for x in current_frame().specs(Search.BY_USER)) if state is None else state
        others = set(names) - weights
        for name in sorted(others):
            is_factor = name.endswith("_a") and f"{name[:-1]}b" in others
            if is_factor and weight_of(name) in weights:
                raise ValueError(
                    f"{weight_of(name)!r} has the LoRA update {name[:-2].rpartition('/')[2]!r}, "
                    f"which would be left out. Export `{self._EXPORT}(lora.merge(state))`."
                )

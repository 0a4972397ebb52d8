"""What the Linen and NNX bridges share."""

import abc
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._core.frames.store import atomic
from jaxvars._core.specs.modes import Aggregation
from jaxvars._core.variables.declare import library_variable
from jaxvars._core.variables.lookup import claim, exists, handle_for
from jaxvars._core.variables.scopes import full_name

PARAMS, BATCH_STATS = "params", "batch_stats"


class FlaxModel(abc.ABC):
    """A Flax module whose variables are jaxvars variables. `from_flax` makes one."""

    def __init__(self, module: Any, name: str) -> None:
        self._module, self._name = module, full_name("", name)
        #: The name that creators gave each variable.
        self._renamed: dict[str, str] = {}

    @property
    def name(self) -> str:
        """The prefix of its variables."""
        return self._name

    def __call__(self, *args: Any, method: Any = None, **kwargs: Any) -> Any:
        """Call the module, or the one of its methods that `method` names."""

        def run() -> Any:
            claim(self._name, self)
            return self._call(method, args, kwargs)

        return atomic(run)

    @abc.abstractmethod
    def to_flax(self, state: Mapping[str, Any] | None = None) -> Any:
        """The values in `state`, or else in the current store, as plain Flax has them.

        That is a dict of collections for Linen, and a new module for NNX.
        """

    @abc.abstractmethod
    def _call(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def _name_of(self, path: Iterable[Any]) -> str:
        keys = (".".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in path)
        # A slash within a key becomes ">", so that a name can be split into its path again.
        return "/".join(
            [
                self._name,
                *(re.sub(r"[^\w.>-]", "_", key.replace("/", ">"), flags=re.ASCII) for key in keys),
            ]
        )

    def _declare(self, name: str, kind: str, like: Any, start: Callable[[], Any]) -> Any:
        """Declare a variable of the Flax collection `kind`."""
        floats = jnp.issubdtype(like.dtype, jnp.inexact)
        # Other collections, such as a decoder's cache, may hold rows, which must not be averaged.
        aggregation = Aggregation.MEAN if kind == BATCH_STATS and floats else Aggregation.NONE
        variable = library_variable(
            name,
            like.shape,
            like.dtype,
            start,
            trainable=kind == PARAMS and floats,
            aggregation=aggregation,
            collections=("global", f"flax/{kind}"),
        )
        self._renamed[name] = getattr(variable, "name", name)
        return variable

    def _value(self, state: Mapping[str, Any] | None, name: str) -> jax.Array:
        name = self._renamed.get(name, name)
        factor = f"{name}/lora_a"
        if exists(factor) if state is None else factor in state:
            raise ValueError(
                f"{name!r} has a LoRA update that would be left out. Export "
                "`to_flax(lora.merge(state))`."
            )
        return handle_for(name).read_value() if state is None else jnp.asarray(state[name])


def not_one_array(name: str) -> TypeError:
    return TypeError(f"{name!r} is not one array. Make each of its parts a Flax variable.")

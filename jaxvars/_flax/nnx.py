"""The bridge to Flax NNX."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxvars._core.keys import next_key
from jaxvars._core.trees import values_of
from jaxvars._flax.model import BATCH_STATS, PARAMS, FlaxModel, value_in, write_back


class NnxModel(FlaxModel):
    """The module's own values are the initial ones. It is never changed."""

    def to_flax(self, state: Mapping[str, Any] | None = None) -> nnx.Module:
        module = nnx.clone(self._module)
        for name, variable in self._variables(module).items():
            if not isinstance(variable, nnx.RngState):
                variable.set_value(value_in(state, name))
        return module

    def _call(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = nnx.clone(self._module)
        bound = []
        for name, variable in self._variables(module).items():
            value = variable.get_value()
            if isinstance(variable, nnx.RngKey):
                variable.set_value(jax.random.split(next_key(), value.shape))
            elif not isinstance(variable, nnx.RngState) and value is not None:
                value = jnp.asarray(value)
                ours = self._declare(
                    name, _kind(variable), value, functools.partial(jnp.asarray, value)
                )
                variable.set_value(jnp.asarray(ours))
                bound.append((ours, variable, variable.get_value()))
        args, kwargs = values_of((args, kwargs))
        if callable(method):
            out = method(module, *args, **kwargs)
        else:
            out = getattr(module, method or "__call__")(*args, **kwargs)
        write_back(
            (ours, theirs.get_value())
            for ours, theirs, old in bound
            if theirs.get_value() is not old
        )
        return out

    def _variables(self, module: nnx.Module) -> dict[str, nnx.Variable[Any]]:
        found = nnx.iter_graph(module)
        return {self._name_of(path): x for path, x in found if isinstance(x, nnx.Variable)}


def _kind(variable: nnx.Variable[Any]) -> str:
    if isinstance(variable, nnx.Param):
        return PARAMS
    return BATCH_STATS if isinstance(variable, nnx.BatchStat) else type(variable).__name__

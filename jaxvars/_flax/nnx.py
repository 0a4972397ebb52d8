"""The bridge to Flax NNX."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxvars._core.keys import next_key
from jaxvars._core.trees import is_array
from jaxvars._flax.model import BATCH_STATS, PARAMS, FlaxModel, write_back


class NnxModel(FlaxModel):
    """The module's own values are the initial ones. It is never changed."""

    def to_flax(self, state: Mapping[str, Any] | None = None) -> nnx.Module:
        module = nnx.clone(self._module)
        for name, variable in self._variables(module).items():
            variable.set_value(self._value(state, name))
        return module

    def _call(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = _with_fresh_keys(self._module)
        declared, before = {}, {}
        for name, variable in self._variables(module).items():
            value = jnp.asarray(variable.get_value())
            start = functools.partial(jnp.asarray, value)
            declared[name] = self._declare(name, _kind(variable), value, start)
            variable.set_value(jnp.asarray(declared[name]))
            before[name] = variable.get_value()
        args, kwargs = jax.tree.map(
            lambda x: _with_fresh_keys(x) if _is_rngs(x) else x, (args, kwargs), is_leaf=_is_rngs
        )
        fixed = _fixed_parts(module)
        call = method if callable(method) else getattr(type(module), method or "__call__")
        out = call(module, *args, **kwargs)
        if _fixed_parts(module) != fixed:
            raise ValueError(
                f"The call changed more of {self.name!r} than the values of its variables, and "
                "that change would be lost. Keep state in `nnx.Variable`s, and call methods like "
                "`eval` or `init_cache` on the module before wrapping it."
            )
        after = {name: variable.get_value() for name, variable in self._variables(module).items()}
        write_back((declared[name], new) for name, new in after.items() if new is not before[name])
        return out

    def _variables(self, module: nnx.Module) -> dict[str, nnx.Variable[Any]]:
        """The variables that hold state: not random streams, and not sown values."""
        return {
            self._name_of(path): node
            for path, node in nnx.iter_graph(module)
            if isinstance(node, nnx.Variable)
            and not isinstance(node, nnx.RngState | nnx.Intermediate)
            and node.get_value() is not None
        }


def _is_rngs(node: Any) -> bool:
    return isinstance(node, nnx.Rngs | nnx.RngStream)


def _with_fresh_keys(original: Any) -> Any:
    """A copy whose random streams draw from `next_key()`."""
    copy = nnx.clone(original)
    for _, node in nnx.iter_graph(copy):
        if isinstance(node, nnx.RngKey):
            node.set_value(jax.random.split(next_key(), node.get_value().shape))
    return copy


def _fixed_parts(module: nnx.Module) -> Any:
    """What a call may not change: the structure, and bare arrays. Drops sown values first."""
    nnx.pop(module, nnx.Intermediate)
    return nnx.graphdef(module), [id(x) for _, x in nnx.iter_graph(module) if is_array(x)]


def _kind(variable: nnx.Variable[Any]) -> str:
    if isinstance(variable, nnx.Param):
        return PARAMS
    return BATCH_STATS if isinstance(variable, nnx.BatchStat) else type(variable).__name__

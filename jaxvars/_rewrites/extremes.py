"""Keeping a NaN in a maximum or a minimum over an array that XLA has split between devices.

On one device, the result is NaN if an element is. XLA's all-reduce passes over a NaN.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import walk
from jaxvars._ir.rebuild import substituted, with_bodies
from jaxvars._ir.relay import Relay


def keeping_nan(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    """If `eqn` is such a reduction: what computes it wherever the parts of its operand lie."""
    if not _is_extreme(eqn.primitive, [atom.aval for atom in eqn.invars]):
        return None
    return functools.partial(_reduce, eqn.primitive, eqn.params)


def with_nans_kept(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`jaxpr`, for inputs that are split. What it maps by hand sees to its own parts."""
    return substituted(jaxpr, keeping_nan, skip=lambda eqn: eqn.primitive.name == "shard_map")


def nans_kept() -> contextlib.AbstractContextManager[Any]:
    """The same for the code that is traced within this."""
    return core.set_current_trace(_Keeper())


class _Keeper(Relay):
    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with core.set_current_trace(self.parent_trace):
            if _is_extreme(primitive, args):
                return _reduce(primitive, params, *args)
            inner = (e for body in core.jaxprs_in_params(params) for e in walk.all_equations(body))
            if primitive.name != "shard_map" and any(map(keeping_nan, inner)):
                params = with_bodies(params, lambda x: x.replace(jaxpr=with_nans_kept(x.jaxpr)))
        return super().process_primitive(primitive, args, params)


def _is_extreme(primitive: core.Primitive, operands: Any) -> bool:
    is_extreme = primitive in (primitives.reduce_max_p, primitives.reduce_min_p)
    return is_extreme and jnp.issubdtype(operands[0].dtype, jnp.floating)


def _reduce(primitive: core.Primitive, params: Mapping[str, Any], x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x).any(params["axes"]), jnp.nan, primitive.bind(x, **params))

"""Summing the gradients of half-precision lookups in float32.

JAX differentiates a lookup by adding each row's gradient into zeros, one at a time, in the table's
dtype. In bfloat16, the 257th equal addend changes nothing, so a frequent id hardly learns.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxvars._core import walk
from jaxvars._core.convert import is_half, widened


def may_repeat(eqn: core.JaxprEqn) -> bool:
    """Whether a gather or a scatter may address one element more than once."""
    numbers, indices = eqn.params["dimension_numbers"], walk.aval(eqn.invars[1])
    batches = [walk.aval(eqn.invars[0]).shape[axis] for axis in numbers.operand_batching_dims]
    return not eqn.params["unique_indices"] and math.prod(indices.shape[:-1]) > math.prod(batches)


def has_half_lookups(jaxpr: core.Jaxpr) -> bool:
    return any(_repeats_in_half(eqn, "gather") for eqn in walk.all_equations(jaxpr))


def with_wide_sums(fn: Callable[[Any], Any], operand: Any) -> Any:
    """`fn(operand)`, in which each half-precision `scatter-add` is done in float32."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(operand)
    jaxpr = walk.rewrite(traced.jaxpr, _in_float32)
    outputs = jax.core.eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(operand))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _repeats_in_half(eqn: core.JaxprEqn, name: str) -> bool:
    return (
        eqn.primitive.name == name and is_half(walk.aval(eqn.outvars[0]).dtype) and may_repeat(eqn)
    )


def _in_float32(eqn: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    return functools.partial(_add, eqn.params) if _repeats_in_half(eqn, "scatter-add") else None


def _add(params: Any, old: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    options = {key: params[key] for key in ("dimension_numbers", "mode", "indices_are_sorted")}
    return lax.scatter_add(widened(old), indices, widened(updates), **options).astype(old.dtype)

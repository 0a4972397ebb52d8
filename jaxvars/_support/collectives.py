"""Combining the replicas' values, whether they lie along a mapped axis or in one stack."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._support.convert import is_half, is_key, widened

#: The name of the axis that a `MirroredStrategy` maps.
REPLICA_AXIS = "replica"


def first_replica(value: jax.Array, axis: str) -> jax.Array:
    """Replica 0's `value`, on every replica."""
    if is_key(value.dtype):
        data = first_replica(jax.random.key_data(value), axis)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    # Select rather than multiply by a mask: 0 * NaN is NaN, so an ignored replica would leak in.
    kept = jnp.where(lax.axis_index(axis) == 0, value, jnp.zeros_like(value))
    return lax.psum(kept, axis).astype(value.dtype)


def _in_float32(combine: Callable[[Any, Any], jax.Array]) -> Callable[[Any, Any], Any]:
    """`combine` for each array of a tree. Half precision is rounded once, at the end."""

    def one(x: jax.Array, axis: Any) -> jax.Array:
        return combine(widened(x), axis).astype(x.dtype) if is_half(x.dtype) else combine(x, axis)

    return lambda tree, axis: jax.tree.map(lambda x: one(x, axis), tree)


def _keeping_nan(pick: Callable[[Any, Any], jax.Array]) -> Callable[[Any, Any], Any]:
    """`pick`, a maximum or minimum. Between devices, XLA's passes over a NaN."""

    def one(x: jax.Array, axis: Any) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return pick(x, axis)
        any_over = lax.pmax if isinstance(axis, str) else jnp.any
        return jnp.where(any_over(jnp.isnan(x), axis), jnp.nan, pick(x, axis))

    return lambda tree, axis: jax.tree.map(lambda x: one(x, axis), tree)


class Combiner(NamedTuple):
    """One way to combine: over a mapped axis name, and over an axis of an array."""

    mapped: Callable[[Any, str], Any]
    stacked: Callable[[jax.Array, int], jax.Array]


def _sum(stack: jax.Array, axis: int) -> jax.Array:
    return stack.sum(axis, dtype=None if stack.dtype == bool else stack.dtype)


#: Keyed by the values of `Aggregation` and `ReduceOp`.
COMBINERS: dict[str, Combiner] = {
    "sum": Combiner(_in_float32(lax.psum), _in_float32(_sum)),
    "mean": Combiner(_in_float32(lax.pmean), _in_float32(jnp.mean)),
    "min": Combiner(_keeping_nan(lax.pmin), _keeping_nan(jnp.min)),
    "max": Combiner(_keeping_nan(lax.pmax), _keeping_nan(jnp.max)),
    "only_first_replica": Combiner(first_replica, lambda x, axis: jnp.take(x, 0, axis)),
}


def varying(value: jax.Array, axis: str | None) -> jax.Array:
    """`value`, typed as differing along `axis` where JAX tracks that (`check_vma=True`).

    Gradients are then each replica's own, as they are where JAX does not track it.
    """
    if axis is None or axis not in jax.sharding.get_abstract_mesh().manual_axes:
        return value
    if axis in jax.typeof(value).manual_axis_type.varying:
        return value
    return lax.pcast(value, axis, to="varying")

"""A block of a random array, with the very numbers that the whole array has there.

JAX's default generator hashes the key with each element's flat index. So a block needs only the
indices of its own elements. No other generator is cut, except between its keys.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.random import threefry2x32_p

from jaxvars._ir import walk
from jaxvars._rewrites.memory.cutting.cuts import Block, Cut


def key_axes(eqn: core.JaxprEqn, axis: int) -> list[int | None] | None:
    """The axis of the keys that becomes `axis`, as a rule of `axes` gives it."""
    keys = walk.aval(eqn.invars[0])
    # Another generator may give other numbers for another count of keys.
    if str(keys.dtype) != "key<fry>" or len(eqn.outvars) != 1:
        return None
    if axis < keys.ndim:
        return [axis]
    with eqn.ctx.manager:
        is_by_index = jax.config.values["jax_threefry_partitionable"]
    return [None] if is_by_index and eqn.params["bit_width"] <= 32 and _matches_jax() else None


def block_of_bits(eqn: core.JaxprEqn, cut: Cut, block: Block, keys: jax.Array) -> jax.Array:
    if cut.axis < keys.ndim:
        return walk.listed(eqn, walk.bind(eqn, keys))[0]
    result = walk.aval(eqn.outvars[0])
    positions = [jnp.arange(size) for size in eqn.params["shape"]]
    positions[cut.axis - keys.ndim] = cut.positions(result.shape, block)
    return _bits(keys, eqn.params["shape"], positions).astype(result.dtype)


def _bits(keys: jax.Array, shape: Sequence[int], positions: Sequence[jax.Array]) -> jax.Array:
    """32 bits for each element of an array of this `shape`, at these positions on each axis."""
    full = (*keys.shape, *map(len, positions))

    def spread(x: Any, axes: Sequence[int]) -> jax.Array:
        return lax.broadcast_in_dim(x, full, axes)

    # An index may need more than 32 bits, which JAX's integers do not have by default.
    high = low = jnp.zeros(full, jnp.uint32)
    for axis, own in enumerate(positions):
        steps = np.arange(shape[axis], dtype=np.uint64) * math.prod(shape[axis + 1 :])
        tables = (jnp.asarray(x.astype(np.uint32)) for x in (steps >> 32, steps))
        upper, lower = (spread(table[own], [keys.ndim + axis]) for table in tables)
        low += lower
        high += upper + (low < lower).astype(jnp.uint32)
    words = (spread(x, range(keys.ndim)) for x in jnp.unstack(jax.random.key_data(keys), axis=-1))
    return lax.bitwise_xor(*threefry2x32_p.bind(*words, high, low))


@functools.cache
def _matches_jax() -> bool:
    """JAX does not promise that its generator stays as it is."""
    with jax.core.eval_context(), jax.threefry_partitionable(True):
        key, shape = jax.random.key(1, impl="threefry2x32"), (2, 3)
        own = jax.jit(lambda key: _bits(key, shape, list(map(jnp.arange, shape))))(key)
        return np.array_equal(own, jax.random.bits(key, shape, jnp.uint32))

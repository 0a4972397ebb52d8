"""Moving the arrays of blocks to the devices where they belong."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.blocks import Block
from jaxvars._core.support.convert import is_traced
from jaxvars._core.support.hosts import on_key_data, to_devices, to_host
from jaxvars._core.support.traces import is_untraced


def put(array: Any, where: NamedSharding) -> jax.Array:
    """`array` on the given devices, inside or outside `jit`."""
    if is_traced(array) or not (where.is_fully_addressable or is_untraced()):
        return jax.lax.with_sharding_constraint(array, where)
    return to_devices(array, where)


def sharding_of(block: Block, ndim: int, mesh: Mesh | None) -> NamedSharding | None:
    """Where a block's array of `ndim` axes belongs: with its strategy, or else on `mesh`."""
    return block.placement.sharding(ndim - len(block.shape), mesh)


def place(array: Any, block: Block, mesh: Mesh | None) -> jax.Array:
    """A block's array, where it belongs."""
    where = sharding_of(block, array.ndim, mesh)
    if where is None:  # For large arrays, `device_put` is several times faster than `jnp.asarray`.
        return jax.device_put(array) if isinstance(array, np.ndarray) else array
    return put(array, where)


def place_like(new: Any, old: jax.Array) -> jax.Array:
    """`new` where `old` lies, so that a function compiled for `old` accepts it."""
    if old.committed:
        return to_devices(new, old.sharding)
    return jax.device_put(new) if isinstance(new, np.ndarray) else uncommitted(new)


def uncommitted(array: Any) -> jax.Array:
    """`array`, free to follow other operands to any device."""
    if is_traced(array) or not getattr(array, "committed", False):
        return jnp.asarray(array)
    return on_key_data(lambda data: jnp.asarray(to_host(data)), array)


def portable(array: Any, mesh: Mesh | None) -> Any:
    """`array`, fit to be used on `mesh`. It stays on the host, or on that mesh, if it is there."""
    if isinstance(array, np.ndarray) or is_traced(array):
        return array
    return array if getattr(array.sharding, "mesh", False) == mesh else uncommitted(array)


def extract(block: Block, array: jax.Array, name: str, target: Spec) -> Any:
    """One variable's stored value, to go into the block of `target`.

    Shards that already lie as `target` needs them stay on their devices.
    """
    if block.placement.in_shards and block.placement == target.placement:
        return array
    if block.placement.in_shards and not is_traced(array):
        return block.unpad(to_host(array))
    return uncommitted(block.read(array, name))


def replace_array(new: jax.Array, old: jax.Array, block: Block, mesh: Mesh | None) -> jax.Array:
    """`new`, placed to take over from `old` as the array of `block`."""
    if is_traced(new) or is_traced(old):
        return place(new, block, mesh)
    return place_like(new, old)

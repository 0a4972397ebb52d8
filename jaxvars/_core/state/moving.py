"""Moving values: to the devices where they belong, and into and out of their stored form."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxvars._core.specs import rules
from jaxvars._core.specs.spec import Aggregation, Spec, Synchronization, misshapen
from jaxvars._core.state.blocks import Block
from jaxvars._core.state.coded import encoded
from jaxvars._support.convert import convert_unmoved, is_key, is_traced
from jaxvars._support.hosts import on_key_data, to_devices, to_host
from jaxvars._support.traces import is_untraced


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
    is_alike = block.placement == target.placement and block.specs[0].coding == target.coding
    if block.placement.in_parts and is_alike:
        return array
    if block.placement.in_parts and not is_traced(array):
        return block.unpad(to_host(array))
    return uncommitted(block.read(array, name))


def replace_array(new: jax.Array, old: jax.Array, block: Block, mesh: Mesh | None) -> jax.Array:
    """`new`, placed to take over from `old` as the array of `block`."""
    if is_traced(new) or is_traced(old):
        return place(new, block, mesh)
    return place_like(new, old)


def plain_value(spec: Spec, stored: np.ndarray) -> np.ndarray:
    """A copy of a stored value, as `to_dict` gives it. A PRNG key's is its data."""
    if not spec.placement.per_replica or spec.aggregation is Aggregation.NONE:
        return np.array(stored)
    if is_key(spec.dtype):
        # Its one aggregation takes the first copy, and its data has an axis more.
        return np.take(stored, 0, stored.ndim - 1 - len(spec.stored_shape))
    return np.array(rules.aggregate(spec, stored))  # type: ignore[arg-type]


def stored_value(spec: Spec, value: Any, leading: tuple[int, ...] = ()) -> Any:
    """A value from outside, checked and converted to the form in which `spec` is stored."""
    if spec.coding and np.shape(value) != (*leading, *spec.plain.shape):
        raise misshapen(spec.plain, np.shape(value), leading)
    value = encoded(spec, value) if spec.coding else value
    array = convert_unmoved(value, spec.dtype, spec.name, cast=True)
    array = portable(array, spec.placement.mesh) if spec.placement.in_parts else uncommitted(array)
    if spec.aggregation is Aggregation.NONE and array.shape == (*leading, *spec.stored_shape):
        return array
    if array.shape != (*leading, *spec.shape):
        raise misshapen(spec, array.shape, leading)
    if not spec.placement.per_replica:
        return array
    with_copies: Any = functools.partial(rules.as_stored, spec)
    for _ in leading:
        with_copies = jax.vmap(with_copies)
    return with_copies(array)


def is_movable(source: Spec, target: Spec) -> bool:
    """Whether a value stored for `source` has a counterpart for the replicas of `target`."""
    apart = source.synchronization is Synchronization.ON_READ
    return _keeps_copies(source, target) or not (apart and source.aggregation is Aggregation.NONE)


def moved(stored: Any, source: Spec, target: Spec) -> Any:
    """A value stored for `source`, as it is stored for the replicas of `target`."""
    if not (source.placement.per_replica or target.placement.per_replica):
        return stored
    leading = stored.shape[: stored.ndim - len(source.stored_shape)]
    if _keeps_copies(source, target):
        return stored.reshape((*leading, *target.stored_shape))
    if not is_movable(source, target):
        raise ValueError(
            f"Cannot move {source.name!r} from {source.placement.replicas} replica(s) to "
            f"{target.placement.replicas}: it has one copy per replica and aggregation 'none'. "
            "Keep the replica count, or pass `init_from` a dict without it."
        )
    value = rules.aggregate(source, stored) if source.placement.per_replica else stored
    return stored_value(target, value, leading)


def _keeps_copies(source: Spec, target: Spec) -> bool:
    if source.placement.replicas != target.placement.replicas:
        return False
    modes = [(spec.synchronization, spec.aggregation) for spec in (source, target)]
    return source.placement.replicas == 1 or modes[0] == modes[1]

"""Moving arrays between the host and devices that may belong to several processes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxvars._support.convert import is_key, is_traced

#: The most bytes that one broadcast between processes carries, and so adds to a device's memory.
_CHUNK = 2**22


def is_local(array: Any) -> bool:
    """Whether `array` is a known value that lies in this process alone."""
    return not is_traced(array) and getattr(array, "is_fully_addressable", True)


def on_key_data(fn: Callable[[Any], Any], array: Any) -> Any:
    """`fn(array)`, for an `fn` that knows only numbers and an array that may hold PRNG keys."""
    if not is_key(array.dtype):
        return fn(array)
    return jax.random.wrap_key_data(fn(jax.random.key_data(array)), impl=jax.random.key_impl(array))


def to_host(array: Any) -> np.ndarray:
    """`array` in NumPy. If other processes hold parts of it, they must make this call too."""
    if is_traced(array) or is_local(array) or array.is_fully_replicated:
        return np.asarray(array)
    mesh = array.sharding.mesh
    with jax.core.eval_context():
        if array.nbytes <= _CHUNK:
            return np.asarray(jax.device_put(array, NamedSharding(mesh, PartitionSpec())))
        # Part by part, since the whole may not fit on a device.
        whole = np.zeros(array.shape, array.dtype)
        for shard in array.addressable_shards:
            whole[shard.index] = shard.data
        indices = array.sharding.devices_indices_map(array.shape)
        for source, device in enumerate(mesh.devices.flat):
            whole[indices[device]] = _broadcast(whole[indices[device]], mesh, source)
    return whole


def to_devices(array: Any, where: Sharding) -> jax.Array:
    """`jax.device_put`, without its slow check that all processes pass the same value."""
    if where.is_fully_addressable or not is_local(array):
        return jax.device_put(array, where)
    make = jax.make_array_from_callback
    return on_key_data(lambda data: make(data.shape, where, np.asarray(data).__getitem__), array)


def from_first_process(array: Any, mesh: Mesh | None) -> Any:
    """The value that `array` has in the process of replica 0. All of the mesh's must call this."""
    if mesh is None or not mesh.is_multi_process or not is_local(array) or not array.size:
        return array
    with jax.core.eval_context():
        return on_key_data(lambda data: _broadcast(np.asarray(data), mesh, 0), array)


def _broadcast(data: np.ndarray, mesh: Mesh, source: int) -> np.ndarray:
    """The `data` of the process that has the mesh's device number `source`."""
    where = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def send(chunk: np.ndarray) -> np.ndarray:
        # Padded to one of a few sizes, each of which is compiled once.
        padded = np.zeros((1, max(2**14, 1 << (len(chunk) - 1).bit_length())), np.uint8)
        padded[0, : len(chunk)] = chunk
        stack = jax.make_array_from_callback((mesh.size, padded.size), where, lambda _: padded)
        return np.asarray(_row_picker(mesh)(stack, source))[: len(chunk)]

    flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    chunks = [send(flat[start : start + _CHUNK]) for start in range(0, len(flat), _CHUNK)]
    return np.concat(chunks).view(data.dtype).reshape(data.shape)


@functools.cache
def _row_picker(mesh: Mesh) -> Callable[[jax.Array, int], jax.Array]:
    def pick(stack: jax.Array, row: int) -> jax.Array:
        return jnp.where(jnp.arange(len(stack))[:, None] == row, stack, 0).sum(0, jnp.uint8)

    return jax.jit(pick, out_shardings=NamedSharding(mesh, PartitionSpec()))

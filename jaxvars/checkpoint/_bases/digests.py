"""Telling whether a frozen array is still the one that was stored, without moving it.

A frozen variable may be assigned, and a donated array has no lasting identity, so only its bits can
tell. Each element is mixed with its position, and the results are summed. A sum is the same however
the array is sharded, so each device reads its own shard and no collective is needed.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvars._core.specs.adapters import Base
from jaxvars._support.hosts import is_local
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._save import Snapshot

#: Frozen arrays with fewer bytes than this in all stay in each checkpoint.
LEAST = 2**20
#: How many independent sums of 32 bits make a digest.
_LANES = 2


def frozen_digests(snapshot: Snapshot) -> dict[str, list[int]]:
    """This process's part of the digest of each variable that belongs in a base."""
    frozen = {
        name: snapshot.arrays[entry.array]
        for name, entry in snapshot.entries.items()
        if entry.array and _belongs_in_base(entry)
    }
    if sum(array.nbytes for array in frozen.values()) < LEAST:
        return {}
    with jax.set_mesh(None):  # Each sum runs on its shard's device alone.
        sums = {k: list(_shard_sums(x, _shape(snapshot.entries[k]))) for k, x in frozen.items()}
    return {name: _total(parts) for name, parts in jax.device_get(sums).items()}


def key_of(entry: Entry, parts: Sequence[list[int]]) -> str:
    """A variable's array in a base is named for its content, given each process's digest."""
    spec = entry.spec
    facts = f"{spec.name!r} {spec.dtype} {_shape(entry)} {_total(parts)}"
    return hashlib.sha256(facts.encode()).hexdigest()[:32]


def _belongs_in_base(entry: Entry) -> bool:
    spec = entry.spec
    is_frozen = spec.frozen or isinstance(spec.role, Base)
    if not is_frozen or entry.offset is not None or not jnp.issubdtype(spec.dtype, jnp.number):
        return False
    # Without `jax_enable_x64`, JAX would drop half the bits before it summed them.
    return jax.dtypes.canonicalize_dtype(spec.dtype) == spec.dtype


def _shape(entry: Entry) -> tuple[int, ...]:
    return tuple(map(int, (*entry.leading, *entry.spec.stored_shape)))


def _total(parts: Sequence[Any]) -> list[int]:
    return [sum(int(part[lane]) for part in parts) % 2**32 for lane in range(_LANES)]


def _shard_sums(array: Any, shape: tuple[int, ...]) -> Iterator[jax.Array]:
    """The sums of the shards that this process would write, without their padding."""
    if is_local(array) and jax.process_index():
        return
    shards = [(array, [0] * array.ndim)]
    if isinstance(array, jax.Array):
        own = (shard for shard in array.addressable_shards if shard.replica_id == 0)
        shards = [(shard.data, [axis.start or 0 for axis in shard.index]) for shard in own]
    for data, start in shards:
        sizes = tuple(np.clip(np.subtract(shape, start), 0, data.shape).tolist())
        yield _sums(data, tuple(start), sizes)


@functools.partial(jax.jit, static_argnames=("start", "sizes"))
def _sums(shard: jax.Array, start: tuple[int, ...], sizes: tuple[int, ...]) -> jax.Array:
    """The sums of the first `sizes` elements of a shard, which begins at the index `start`."""
    words = _words(jnp.atleast_1d(lax.slice(shard, [0] * shard.ndim, sizes)))
    shape, lanes = words[0].shape, []
    for lane in range(_LANES):
        mixed = jnp.full(shape, lane, jnp.uint32)
        for axis, size in enumerate(sizes):
            index = np.uint32(start[axis]) + lax.iota(jnp.uint32, size)
            position = _mix(_mix(index) + np.uint32(1 + lane + _LANES * axis))
            mixed += lax.broadcast_in_dim(position, shape, [axis])
        for word in words:
            mixed = _mix(mixed + word)
        lanes.append(mixed)
    # XLA fuses one reduction of all lanes. With one for each, it would store them at full size.
    zeros, add = [np.uint32(0)] * _LANES, lambda a, b: list(map(lax.add, a, b))
    rows = lax.reduce(lanes, zeros, add, [len(shape) - 1])
    return jnp.stack([row.sum(dtype=jnp.uint32) for row in rows])


def _words(array: jax.Array) -> list[jax.Array]:
    """Arrays of uint32 with the shape of `array`, which together hold all its bits."""
    if jnp.iscomplexobj(array):
        return [*_words(array.real), *_words(array.imag)]
    bits = jax.dtypes.itemsize_bits(array.dtype)
    raw = lax.bitcast_convert_type(array, jnp.dtype(f"uint{bits}"))
    return [(raw >> shift).astype(jnp.uint32) for shift in range(0, bits, 32)]


def _mix(x: jax.Array) -> jax.Array:
    """The finalizer of MurmurHash3. It is one-to-one, so a change of one word always shows."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)

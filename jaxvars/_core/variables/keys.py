"""Random keys: those of initial values, and the stream behind `next_key`."""

import hashlib
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.staging import outside_replicas
from jaxvars._core.specs.spec import Spec
from jaxvars._support.collectives import first_replica
from jaxvars._support.errors import user_line


@jax.jit
def _fold_in_words(key: jax.Array, words: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1])


def key_for(frame: Frame, name: str) -> jax.Array:
    """A key that depends only on the seed and `name`."""
    # 64 bits: with 32, two of 10,000 variables would start out equal in one model of a hundred.
    words = np.frombuffer(hashlib.blake2b(name.encode(), digest_size=8).digest(), "<u4")
    return frame.vary_by_layer(name, _fold_in_words(frame.root.seed(), words))


def keys_for(frame: Frame, name: str) -> Iterator[jax.Array]:
    """The keys that the initial value of `name` draws."""
    return (key_for(frame, f"{name}:{draw}") for draw in itertools.count())


def next_key() -> jax.Array:
    """A new PRNG key. It differs by call, by step and by replica.

    The stream is a variable named `_rng`, so a saved run continues with the same draws. In an
    initial-value callable, the key comes from the seed and the variable's name instead.

    >>> bool(jax.random.uniform(jv.next_key()) == jax.random.uniform(jv.next_key()))
    False
    """
    initial_keys = context.current().initial_keys
    if initial_keys is not None:
        return next(initial_keys)
    frame = current_frame()
    frame.check_trace("next_key()")
    with frame.lock:
        if frame.find(STREAM) is None:
            frame.root.check_can_create(STREAM)
            data = _key_data(frame, STREAM)
            spec = Spec(STREAM, data.shape, data.dtype)
            saved = frame.root.saved_initial(spec)
            frame.create(spec, data if saved is None else saved)
        # The stream does not advance for initial values. So if one is computed from this key, it
        # gets another in its place, which comes from the seed and the number of this call.
        start = _key_data(frame, f"{STREAM}:{frame.root.draws}")
        frame.root.draws += 1
        now = start if context.current().initializing else split_stream(frame)
        if context.current().merging and frame.axis is not None:
            now = first_replica(now, frame.axis)  # Cross-replica code draws one key for all.
        return jax.random.wrap_key_data(frame.step_or_initial(now, start))


def split_stream(frame: Frame) -> jax.Array:
    """Advance the stream, and return the data of a key split from it."""
    kept, drawn = jax.random.split(jax.random.wrap_key_data(frame.get(STREAM)))
    frame.put(STREAM, jax.random.key_data(kept), user_line())
    return jax.random.key_data(drawn)


def branch_stream(data: jax.Array, index: jax.Array) -> jax.Array:
    """The stream of replica or lane `index`, from the result of `split_stream`."""
    return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(data), index))


def _key_data(frame: Frame, name: str) -> jax.Array:
    # Drawn rather than unwrapped, since the seed may be of another kind than JAX's default key.
    with outside_replicas(frame):
        shape = jax.random.key_data(jax.random.key(0)).shape
        return jax.random.bits(key_for(frame, name), shape, jnp.uint32)

"""PRNG keys in an export. Its programs take and return a variable that holds keys as their data."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._core.frames.naming import STREAM
from jaxvars._core.specs.spec import Spec
from jaxvars._support.convert import convert, is_key


def wrapped(data: jax.Array, spec: Spec) -> jax.Array:
    return convert(data, spec.dtype, spec.name, cast=True) if is_key(spec.dtype) else data


def unwrapped(value: jax.Array) -> jax.Array:
    return jax.random.key_data(value) if is_key(value.dtype) else value


def new_stream() -> Spec:
    """The variable behind `next_key()`, for a state that has never drawn a key."""
    like = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
    return Spec(STREAM, like.shape, like.dtype)


def stream_from(seed: int | jax.Array, spec: Spec) -> np.ndarray:
    """A value for the stream. It is drawn, since the seed may be a key of another kind."""
    if not isinstance(seed, int | np.integer | np.ndarray | jax.Array):
        raise TypeError(f"An instance's seed is an int or a PRNG key, not {seed!r}.")
    key = jax.random.key(seed) if np.ndim(seed) == 0 and not _is_key(seed) else seed
    return np.asarray(jax.random.bits(key, spec.shape, jnp.uint32))


def _is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and is_key(value.dtype)

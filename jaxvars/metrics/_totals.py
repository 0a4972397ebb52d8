"""Running totals that stay exact far beyond float32's 2**24, with 64-bit mode off.

A total is three float parts along a leading axis: a multiple of 2**16, a smaller whole number,
and a fraction. Its value is their sum, so the parts of several replicas simply add up. Whole
numbers are exact up to 2**40.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._inner import add_in_order
from jaxvars._support.convert import is_traced

_UNIT = 2**16
_WRAP = 2.0**32
#: Up to this many floats are added one by one, with a relative error below 1e-4.
_FEW = 1024


def from_float(amount: jax.Array) -> jax.Array:
    """The parts of a float."""
    amount = amount.astype(float)
    high = jnp.trunc(amount / _UNIT) * _UNIT
    rest = jnp.where(jnp.isfinite(amount), amount - high, 0)
    return jnp.stack([high, jnp.trunc(rest), rest - jnp.trunc(rest)])


def from_integer(wrapped: jax.Array, rounded: jax.Array) -> jax.Array:
    """The parts of a sum computed twice: in integers, which may wrap, and in floats, which round.

    The first has the low 32 bits right. The second only has to tell how often it wrapped.
    """
    wrapped = wrapped.astype(jnp.int32)
    low = wrapped & (_UNIT - 1)
    wraps = jnp.round((rounded.astype(float) - wrapped) / _WRAP)
    high = wraps * _WRAP + (wrapped - low)
    return jnp.stack([high, low, jnp.zeros_like(high)])


def histogram(bins: jax.Array, weights: jax.Array, size: int) -> jax.Array:
    """The sum of the weights in each of `size` bins."""
    empty, bins, weights = jnp.zeros(size, weights.dtype), bins.ravel(), weights.ravel()
    if len(weights) <= _FEW or not jnp.issubdtype(weights.dtype, jnp.inexact):
        return empty.at[bins].add(weights)
    return add_in_order(empty, bins, weights)


def add(total: jax.Array, parts: jax.Array) -> jax.Array:
    high, whole, fraction = total + parts
    whole, fraction = whole + jnp.trunc(fraction), fraction - jnp.trunc(fraction)
    carry = jnp.trunc(whole / _UNIT) * _UNIT
    return jnp.stack([high + carry, whole - carry, fraction])


def value(total: jax.Array) -> Any:
    """The total as a NumPy float64, or as a JAX float under a trace."""
    high, whole, fraction = total if is_traced(total) else np.asarray(total, np.float64)
    return high + whole + fraction

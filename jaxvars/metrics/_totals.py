"""Running totals that stay exact far beyond float32's 2**24, with 64-bit mode off.

A total is three float parts along a leading axis: a multiple of 2**16, a smaller whole number,
and a fraction. Its value is their sum, so the parts of several replicas simply add up. Whole
numbers are exact up to 2**40.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._core.convert import is_traced

PARTS = 3
_UNIT = 2**16


def from_float(amount: jax.Array) -> jax.Array:
    """The parts of a float."""
    amount = amount.astype(float)
    high = jnp.trunc(amount / _UNIT) * _UNIT
    rest = jnp.where(jnp.isfinite(amount), amount - high, 0)
    return jnp.stack([high, jnp.trunc(rest), rest - jnp.trunc(rest)])


def from_integer(wrapped: jax.Array, rounded: jax.Array) -> jax.Array:
    """The parts of a sum computed twice: in integers, which may wrap, and in floats, which round.

    The first has the low bits right, and the second the high ones.
    """
    low = (wrapped.astype(jnp.int32) & (_UNIT - 1)).astype(float)
    high = jnp.round((rounded.astype(float) - low) / _UNIT) * _UNIT
    return jnp.stack([high, low, jnp.zeros_like(low)])


def add(total: jax.Array, parts: jax.Array) -> jax.Array:
    high, whole, fraction = total + parts
    whole, fraction = whole + jnp.trunc(fraction), fraction - jnp.trunc(fraction)
    carry = jnp.trunc(whole / _UNIT) * _UNIT
    return jnp.stack([high + carry, whole - carry, fraction])


def value(total: jax.Array) -> Any:
    """The total as a NumPy float64, or as a JAX float under a trace."""
    high, whole, fraction = total if is_traced(total) else np.asarray(total, np.float64)
    return high + whole + fraction

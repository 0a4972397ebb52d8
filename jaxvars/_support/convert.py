"""Turning what users pass into arrays of a variable's dtype, without silent truncation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._support.trees import is_handle

_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def canonical_dtype(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def is_half(dtype: Any) -> bool:
    """Whether `dtype` is a float of fewer than 32 bits."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def wide(dtype: Any) -> Any:
    """At least float32. In half precision, sums overflow and small increments vanish."""
    return jnp.dtype(jnp.float32) if is_half(jnp.dtype(dtype)) else jnp.promote_types(dtype, "f4")


def widened(array: Any) -> Any:
    """`array` as float32 if it is in half precision, and otherwise as it is."""
    return array.astype(jnp.float32) if is_half(array.dtype) else array


def as_floats(value: Any) -> jax.Array:
    """`value` as floats of at least 32 bits. A host integer is converted before it could wrap."""
    if hasattr(value, "__jax_array__") or any(map(is_traced, jax.tree.leaves(value))):
        value = jnp.asarray(value)
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    return jnp.asarray(array.astype(canonical_dtype(wide(array.dtype))))


def check_fits(value: Any) -> Any:
    """`value`, unless it holds NumPy integers that JAX would wrap round by keeping 32 bits."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "iu":
        return value
    dtype = canonical_dtype(value.dtype)
    for end in (value.max(), value.min()) if dtype != value.dtype and value.size else ():
        if not np.iinfo(dtype).min <= end <= np.iinfo(dtype).max:
            raise OverflowError(
                f"JAX takes this {value.dtype} data as {dtype}, and {end} does not fit in one. "
                "Renumber the values, convert them with `.astype(...)`, leave them out, or turn on "
                "64-bit dtypes with `jax.config.update('jax_enable_x64', True)`."
            )
    return value


def check_batch_fits(batch: Any) -> Any:
    """`check_fits` for a pytree."""
    for leaf in jax.tree.leaves(batch, is_leaf=is_handle):
        check_fits(leaf)
    return batch


def to_jax(value: Any) -> jax.Array:
    """`jnp.asarray`, after `check_fits`."""
    return jnp.asarray(check_fits(value))


def as_array(value: Any, name: str) -> jax.Array | np.ndarray:
    """`value` as an array. Python and NumPy values stay on the host, at their full width."""
    if isinstance(value, jax.Array):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    if isinstance(value, list | tuple):
        value = jax.tree.map(lambda leaf: leaf, value)  # Reads the handles in it.
        if any(map(is_traced, jax.tree.leaves(value))):
            return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except TypeError as error:
        raise TypeError(f"The value for {name!r} is not an array. {error}") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in _KINDS):
        raise TypeError(
            f"The value for {name!r} must be a number or an array of numbers, not {value!r}."
        )
    return array


def convert(value: Any, dtype: Any, name: str, *, cast: bool = False) -> jax.Array:
    """`value` as an array of `dtype`, or an error if part of it would be lost.

    `cast` says that the user asked for this dtype, so that rounding to a narrower float is
    intended, and whole floats may become integers.
    """
    return jnp.asarray(convert_unmoved(value, dtype, name, cast=cast))


def convert_unmoved(value: Any, dtype: Any, name: str, *, cast: bool = False) -> Any:
    """Like `convert`, but a value on the host stays there."""
    array = as_array(value, name)
    if is_key(dtype) and cast and array.dtype == np.uint32:
        impl = jax.random.key_impl(jnp.zeros((), dtype))
        array = jax.random.wrap_key_data(jnp.asarray(array), impl=impl)
    if array.dtype != dtype:
        _check_lossless(array, dtype, name, cast)
    if is_key(dtype):
        return array
    # A host array is copied here: its owner may change it before JAX reads it.
    return array.astype(dtype) if isinstance(array, np.ndarray) else jnp.asarray(array, dtype)


def _check_lossless(array: Any, dtype: Any, name: str, cast: bool) -> None:
    refusal = TypeError(
        f"{name!r} holds {dtype} values, so a {array.dtype} value would be truncated. Convert it "
        "with `.astype(...)` if that is intended, or declare the variable with a wider dtype."
    )
    if is_key(dtype) or is_key(array.dtype):
        raise refusal
    if array.size == 0:
        return
    if _kind(array.dtype) > _kind(dtype):
        if not cast or is_traced(array) or np.any(np.asarray(array).astype(dtype) != array):
            raise refusal
    elif jnp.issubdtype(dtype, jnp.integer) and not is_traced(array):
        with jax.core.eval_context():
            low, high, limits = int(array.min()), int(array.max()), jnp.iinfo(dtype)
        if low < limits.min or high > limits.max:
            raise _overflow(name, dtype, low if low < limits.min else high)
    elif jnp.issubdtype(dtype, jnp.integer):
        # A Python int that `jit` has traced: its value is unknown, so its type must fit.
        if not (cast or np.can_cast(array.dtype, dtype)):
            raise refusal
    else:
        narrows = _kind(array.dtype) == _kind(dtype) and not np.can_cast(array.dtype, dtype)
        if narrows and isinstance(array, jax.Array) and not (cast or jax.typeof(array).weak_type):
            raise refusal
        if not is_traced(array):
            known = np.asarray(array)
            with np.errstate(over="ignore"):
                overflows = np.isinf(known.astype(dtype)) & np.isfinite(known)
            if overflows.any():
                raise _overflow(name, dtype, known[overflows][0])


def _kind(dtype: Any) -> int:
    return next(rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind))


def _overflow(name: str, dtype: Any, value: Any) -> OverflowError:
    return OverflowError(
        f"{name!r} holds {dtype} values, and {value} does not fit in one. Declare it with a wider "
        "dtype; 64-bit dtypes need `jax.config.update('jax_enable_x64', True)`."
    )

"""The ten ways to write a variable, as pure functions of one copy's value."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvars._core.specs.spec import Spec
from jaxvars._support.convert import as_array, convert, is_half, is_traced, widened

# A traced index outside the variable is dropped. JAX's default would wrap a negative one.
_DROP: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
# For indices of which no two name one row, so that the order of the updates cannot matter.
_ONCE: dict[str, Any] = {**_DROP, "unique_indices": True}


def _last_positions(indices: jax.Array) -> jax.Array:
    """For each index, the position of its last occurrence."""
    order = jnp.argsort(indices, stable=True)
    return order[jnp.searchsorted(indices[order], indices, side="right") - 1]


@jax.jit
def _scatter_update(old: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    # XLA lets any of several updates to one row win. Keep only the last, on every backend.
    is_last = _last_positions(indices) == jnp.arange(len(indices))
    return old.at[jnp.where(is_last, indices, -1)].set(updates, **_ONCE)


@functools.partial(jax.jit, static_argnums=0)
def _in_turn(
    combine: Callable[..., jax.Array], old: jax.Array, indices: jax.Array, updates: jax.Array
) -> jax.Array:
    """Apply the updates one at a time. Multiplying them together first could overflow."""

    def apply(rows: jax.Array, item: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        position, update = item
        return rows.at[position].set(combine(rows[position], update)), None

    if not len(indices):
        return old
    items = (_last_positions(indices), widened(updates))
    rows = lax.scan(apply, widened(old[indices]), items)[0]
    return _scatter_update(old, indices, rows.astype(old.dtype))


@jax.jit
def add_in_order(old: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    """`scatter_add`, which first sums each row's updates pairwise, in at least float32.

    An ordinary scatter adds them one by one, which loses the later ones of many. On a GPU it also
    adds them in any order, so that two replicas could round differently.
    """

    def add_within_runs(left: Any, right: Any) -> Any:
        starts = right[0].reshape(-1, *[1] * (updates.ndim - 1))
        return left[0] | right[0], jnp.where(starts, right[1], left[1] + right[1])

    if not len(indices):
        return old
    order = jnp.argsort(indices, stable=True)
    rows = indices[order]
    is_first = jnp.append(True, rows[1:] != rows[:-1])
    totals = lax.associative_scan(add_within_runs, (is_first, widened(updates)[order]))[1]
    last = old.at[jnp.where(jnp.roll(is_first, -1), rows, -1)]
    if not is_half(old.dtype):
        return last.add(totals, **_ONCE)
    return last.set((widened(old[rows]) + totals).astype(old.dtype), **_ONCE)


OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    "assign": lambda old, value: jnp.broadcast_to(value, old.shape),
    "assign_add": lambda old, value: old + value,
    "assign_sub": lambda old, value: old - value,
    "scatter_add": lambda old, indices, updates: old.at[indices].add(updates, **_DROP),
    "scatter_sub": lambda old, indices, updates: old.at[indices].subtract(updates, **_DROP),
    "scatter_mul": lambda old, indices, updates: old.at[indices].multiply(updates, **_DROP),
    "scatter_min": lambda old, indices, updates: old.at[indices].min(updates, **_DROP),
    "scatter_max": lambda old, indices, updates: old.at[indices].max(updates, **_DROP),
    "scatter_div": functools.partial(_in_turn, lax.div),
    "scatter_update": _scatter_update,
}

#: Slower forms for floats, whose rounding is the same on every device and does not pile up.
IN_ORDER: dict[str, Callable[..., jax.Array]] = {
    **OPERATIONS,
    "scatter_add": add_in_order,
    "scatter_sub": lambda old, indices, updates: add_in_order(old, indices, -updates),
    "scatter_mul": functools.partial(_in_turn, lax.mul),
}


class Write(NamedTuple):
    """One of the operations, with checked operands: a value, or indices and their updates."""

    operation: str
    operands: tuple[jax.Array, ...]
    #: Whether to use the operation's form in `IN_ORDER`.
    in_order: bool = False
    #: Whether it is a `scatter_update` that names no row twice, which is much cheaper.
    distinct: bool = False

    def apply(self, old: jax.Array) -> jax.Array:
        if self.distinct:
            return old.at[self.operands[0]].set(self.operands[1], **_ONCE)
        return (IN_ORDER if self.in_order else OPERATIONS)[self.operation](old, *self.operands)


#: Is told of a scatter's indices if they are traced, since those cannot be checked at once.
IndexObserver = Callable[[Spec, Any], None]


def dense_write(spec: Spec, operation: str, value: Any) -> Write:
    """An `assign`, `assign_add` or `assign_sub`, whose value is checked and converted."""
    _check_arithmetic(spec, operation)
    array = convert(value, spec.dtype, spec.name)
    if array.shape != spec.shape:
        raise ValueError(
            f"Cannot {operation} a value of shape {array.shape} to {spec.name!r}, whose shape is "
            f"fixed at {spec.shape}. Reshape the value, or broadcast it with `jnp.broadcast_to`."
        )
    return Write(operation, (array,))


def scatter_write(
    spec: Spec, operation: str, indices: Any, updates: Any, observe: IndexObserver | None
) -> Write:
    """A scatter, whose operands are a vector of indices and one row of updates for each."""
    _check_arithmetic(spec, operation)
    indices = _row_indices(spec, indices, observe)
    updates = as_array(updates, spec.name)
    exact_division = operation == "scatter_div" and jnp.issubdtype(spec.dtype, jnp.integer)
    if exact_division and not is_traced(updates) and not np.all(updates):
        raise ZeroDivisionError(f"scatter_div would divide the integers of {spec.name!r} by zero.")
    rows = (*indices.shape, *spec.shape[1:])
    if updates.shape not in (rows, ()) and (updates.size or indices.size):
        raise ValueError(
            f"{operation} on {spec.name!r} of shape {spec.shape} with indices of shape "
            f"{indices.shape} needs updates of shape {rows} or a scalar, not {updates.shape}."
        )
    updates = convert(updates, spec.dtype, spec.name)
    updates = updates if updates.ndim else jnp.broadcast_to(updates, rows)
    return Write(operation, (indices.reshape(-1), updates.reshape(indices.size, *spec.shape[1:])))


def _row_indices(spec: Spec, indices: Any, observe: IndexObserver | None) -> jax.Array:
    """`indices` into the variable's first axis. Those known now must lie inside it."""
    if not spec.shape:
        raise ValueError(f"{spec.name!r} is a scalar, so it has no rows to index. Use `assign`.")
    array = as_array(indices, spec.name)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"Indices into {spec.name!r} must be integers, not {array.dtype}.")
    if not is_traced(array):
        known = np.asarray(array)
        outside = known[(known < 0) | (known >= spec.shape[0])]
        if outside.size:
            raise IndexError(
                f"Index {outside[0]} is outside {spec.name!r}, which has {spec.shape[0]} rows. "
                "Indices count from 0, and negative ones do not wrap."
            )
    elif observe:
        observe(spec, array)
    return jnp.asarray(array, int)


def _check_arithmetic(spec: Spec, operation: str) -> None:
    if operation not in ("assign", "scatter_update") and not jnp.issubdtype(spec.dtype, jnp.number):
        raise TypeError(f"{operation} needs numbers, but {spec.name!r} holds {spec.dtype} values.")

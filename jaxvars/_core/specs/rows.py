"""`Rows`: the gradient of a table, as the rows that are not zero."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.specs.operations import OPERATIONS, IndexObserver, add_in_order, scatter_write
from jaxvars._core.specs.spec import Spec
from jaxvars._support.convert import wide


class Rows(NamedTuple):
    """A gradient that is the sum of `values[i]` in row `ids[i]`. An id out of range has none."""

    ids: jax.Array
    values: jax.Array

    @staticmethod
    def checked(spec: Spec, indices: Any, values: Any, observe: IndexObserver | None) -> "Rows":
        """From what `scatter_add` would take, in at least float32."""
        spec = dataclasses.replace(spec, dtype=wide(spec.dtype))
        return Rows(*scatter_write(spec, "scatter_add", indices, values, observe).operands)

    def exchanged(self, length: int, how: str, axis: str | None) -> "Rows":
        """The "sum" or "mean" over the replicas, or with "none" this one's, with no id repeated."""
        if axis is None or how == "none":
            return _distinct(self, length)
        ids, values = _distinct(lax.all_gather(self, axis, tiled=True), length)
        return Rows(ids, values / lax.axis_size(axis) if how == "mean" else values)

    def dense(self, length: int, *, repeats: bool = True) -> tuple[jax.Array, jax.Array]:
        """The dense gradient, and how often each row is touched."""

        def add(shape: tuple[int, ...], values: jax.Array) -> jax.Array:
            places = jnp.zeros(shape, values.dtype).at[self.ids]
            return places.add(
                values, mode="drop", wrap_negative_indices=False, unique_indices=not repeats
            )

        return add((length, *self.values.shape[1:]), self.values), add((length,), jnp.float32(1))


@functools.partial(jax.jit, static_argnums=1)
def _distinct(rows: Rows, length: int) -> Rows:
    """The same gradient with no id repeated. Unused places have the id `length`, and zeros."""
    ids, count = rows.ids, len(rows.ids)
    ids = jnp.where((ids < 0) | (ids >= length), length, ids)
    ordered = lax.sort(ids, is_stable=False)
    firsts = jnp.searchsorted(ordered, ids, method="scan_unrolled")
    # A GPU would add a row's gradients in any order, so that replicas could round differently.
    add = OPERATIONS["scatter_add"] if jax.default_backend() == "cpu" else add_in_order
    sums = add(jnp.zeros_like(rows.values), jnp.where(ids == length, count, firsts), rows.values)
    is_first = jnp.append(True, ordered[1:] != ordered[:-1])
    return Rows(jnp.where(is_first, ordered, length), sums)

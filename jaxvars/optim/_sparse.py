"""Sparse gradients."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxvars._core.frames import context
from jaxvars._core.specs.operations import OPERATIONS, scatter_write
from jaxvars._core.specs.spec import Spec
from jaxvars._core.support.convert import wide


class IndexedSlices(NamedTuple):
    """A gradient that is `values[i]` in row `indices[i]`, summed over repeats, and else zero.

    >>> table = jv.variable(jnp.zeros((3, 1)), name="table")
    >>> gradient = jv.IndexedSlices(jnp.array([2, 2]), jnp.array([[1.0], [3.0]]))
    >>> jv.optim.SGD(1.0).apply_gradients({"table": gradient})
    >>> table.tolist()
    [[0.0], [0.0], [-4.0]]
    """

    indices: Any  #: Row numbers, in any shape.
    values: Any  #: One row for each index.


def densify(spec: Spec, gradient: IndexedSlices) -> tuple[jax.Array, jax.Array]:
    """The dense gradient, in at least float32, and how often each row is touched."""
    spec = dataclasses.replace(spec, dtype=wide(spec.dtype))
    observe = context.current().on_indices
    indices, rows = scatter_write(spec, "scatter_add", *gradient, observe).operands
    add = OPERATIONS["scatter_add"]
    dense = add(jnp.zeros(spec.shape, spec.dtype), indices, rows)
    return dense, add(jnp.zeros(spec.shape[0], jnp.float32), indices, 1.0)

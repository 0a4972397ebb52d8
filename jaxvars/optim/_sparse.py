"""Sparse gradients."""

import dataclasses
from typing import Any, NamedTuple

from jaxvars._core.frames import context
from jaxvars._core.specs.operations import scatter_write
from jaxvars._core.specs.spec import Spec
from jaxvars._core.transforms.row_gradients import Rows
from jaxvars._support.convert import wide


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


def checked_rows(spec: Spec, gradient: IndexedSlices) -> Rows:
    """The gradient as a vector of ids and their rows, in at least float32."""
    spec, observe = dataclasses.replace(spec, dtype=wide(spec.dtype)), context.current().on_indices
    return Rows(*scatter_write(spec, "scatter_add", *gradient, observe).operands)

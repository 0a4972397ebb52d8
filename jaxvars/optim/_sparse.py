"""Sparse gradients."""

from typing import Any, NamedTuple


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

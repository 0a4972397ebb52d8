"""Checking and padding batches: pytrees of arrays that share their first axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def as_arrays(tree: Any) -> Any:
    """`tree` with arrays for leaves. Host data stays on the host."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), tree)


def count_rows(batch: Any) -> int:
    """The length of the first axis, which every array in `batch` must share."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
    lengths = {shape[:1] for shape in shapes}
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            f"A batch's arrays must share their first axis, but their shapes are {shapes}. Pass "
            "what has no rows to `run` as a plain argument."
        )
    return lengths.pop()[0]


def pad(batch: Any, replicas: int, size: int | None) -> tuple[Any, Any]:
    """`batch` padded to `size` rows, and a mask that is true for the real ones."""
    batch = as_arrays(batch)
    rows = count_rows(batch)
    if size is None:
        size = max(1, -(-rows // replicas)) * replicas
    if size < rows or size % replicas:
        raise ValueError(
            f"Cannot pad {rows} rows to size={size} for {replicas} replica(s): the size must be at "
            "least the number of rows, and a multiple of the number of replicas."
        )

    def extend(leaf: Any) -> Any:
        # A real row is valid input for any model. Zeros may give a NaN, which no mask removes from
        # a gradient.
        xp: Any = np if isinstance(leaf, np.ndarray) else jnp
        if not rows:
            return xp.zeros((size, *leaf.shape[1:]), leaf.dtype)
        return leaf[np.minimum(np.arange(size), rows - 1)]

    return jax.tree.map(extend, batch), np.arange(size) < rows

"""Following axes through a lookup, a product and a reshape."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxvars._ir import walk


def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, in which an id out of range gives the nearest row."""
    rows = jnp.asarray(table).at[ids.reshape(-1)].get(mode="clip", wrap_negative_indices=False)
    return rows.reshape(*ids.shape, *table.shape[1:])


def dot_labels(eqn: core.JaxprEqn) -> tuple[list[int], list[int], list[int]]:
    """A `dot_general` as an `einsum`: labels for the axes of each operand, and of the result."""
    summed, batched = eqn.params["dimension_numbers"]
    ranks = [walk.aval(atom).ndim for atom in eqn.invars]
    left, right = list(range(ranks[0])), list(range(ranks[0], sum(ranks)))
    for i, j in (*zip(*summed, strict=True), *zip(*batched, strict=True)):
        right[j] = left[i]
    free = [label for label in left + right if (label in left) != (label in right)]
    return left, right, [*(left[i] for i in batched[0]), *free]


def reshaped_factor(factor: jax.Array, old: Sequence[int], new: Sequence[int]) -> jax.Array | None:
    """`factor`, if it can follow a reshape of the array that it broadcasts against.

    It has size 1 on each axis of that array that it lacks, and then one more axis of its own.
    """
    # An axis is a range of strides. A new one must lie wholly within the factor's, or outside.
    own = [span for span, size in zip(_strides(old), factor.shape, strict=False) if size > 1]
    shape = []
    for low, high in _strides(new):
        covered = math.prod(min(high, b) / max(low, a) for a, b in own if a < high and low < b)
        if covered != 1 and not math.isclose(covered, high / low):
            return None
        shape.append(round(covered))
    fits = math.prod(shape) == factor.size // factor.shape[-1]
    return factor.reshape(*shape, factor.shape[-1]) if fits else None


def _strides(shape: Sequence[int]) -> list[tuple[int, int]]:
    return [(math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in range(len(shape))]

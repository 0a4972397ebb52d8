"""Results that lack the axis that is cut. Each block has a share in them, and the shares add up."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxvars._ir import walk
from jaxvars._rewrites.memory.cutting.axes import Cuts, has_rule, shape_of
from jaxvars._rewrites.memory.cutting.cuts import Block, Cut
from jaxvars._support.convert import is_half, widened

_TESTS = ("reduce_and", "reduce_or")


def summed_axes(eqn: core.JaxprEqn) -> Iterator[list[int | None]]:
    """For each axis that `eqn` sums over: which it is in each operand."""
    name, params = eqn.primitive.name, eqn.params
    if not has_rule(eqn):
        return
    is_test = name in _TESTS and walk.aval(eqn.outvars[0]).dtype == bool
    if name == "reduce_sum" or is_test:
        yield from ([axis] for axis in params["axes"])
    elif name == "dot_general":
        yield from map(list, zip(*params["dimension_numbers"][0], strict=True))
    elif name == "gather":  # As in `logits[arange(n), labels]`. One block has each element.
        axes = params["dimension_numbers"].start_index_map
        yield from ([axis, None] for axis in axes if params["slice_sizes"][axis] == 1)


def start(eqn: core.JaxprEqn) -> jax.Array:
    """The total of no shares."""
    result = walk.aval(eqn.outvars[0])
    nothing = jnp.full(result.shape, eqn.primitive.name == "reduce_and", _dtype_of_sum(eqn))
    axes = tuple(result.manual_axis_type.varying)  # Within a `shard_map` that tracks them.
    return lax.pcast(nothing, axes, to="varying")


def combined(eqn: core.JaxprEqn, total: jax.Array, share: jax.Array) -> jax.Array:
    return total & share if eqn.primitive.name == "reduce_and" else total + share


def _dtype_of_sum(eqn: core.JaxprEqn) -> Any:
    dtype = walk.aval(eqn.outvars[0]).dtype
    return jnp.dtype(jnp.float32) if is_half(dtype) else dtype


def share(eqn: core.JaxprEqn, cuts: Cuts, block: Block, first: Any, *operands: Any) -> jax.Array:
    """A block's share in the result, in at least float32.

    If blocks overlap, `first` is the first row that no earlier block had. Otherwise it is None.
    """
    if eqn.primitive.name == "gather":
        assert cuts[0] is not None
        return _found(eqn, cuts[0], block, block.start if first is None else first, *operands)

    def counted(atom: Any, cut: Any, x: jax.Array) -> jax.Array:
        is_new = cut.rows(shape_of(atom), block) + block.start >= first
        return lax.select(lax.broadcast_in_dim(is_new, x.shape, [cut.axis]), x, jnp.zeros_like(x))

    if first is not None and eqn.primitive.name not in _TESTS:  # A test may see a row twice.
        operands = tuple(map(counted, eqn.invars, cuts, operands))
    if eqn.primitive.name == "dot_general":
        return walk.bind(eqn, *operands, preferred_element_type=_dtype_of_sum(eqn))
    return walk.bind(eqn, *map(widened, operands))


def _found(
    gather: core.JaxprEqn, cut: Cut, block: Block, first: Any, x: jax.Array, indices: jax.Array
) -> jax.Array:
    """What a gather finds in this block, with zeros for what lies in others."""
    numbers, size = gather.params["dimension_numbers"], shape_of(gather.invars[0])[cut.axis]
    column = numbers.start_index_map.index(cut.axis)
    if indices.dtype.kind == "u" and indices.dtype.itemsize >= 4:
        indices = jnp.minimum(indices, 2**31 - 1)  # The largest would turn negative.
    indices = indices.astype(int)
    given = indices[..., column]
    rest, inner = jnp.divmod(jnp.clip(given, 0, size - 1), cut.inner)
    outer, row = jnp.divmod(rest, cut.length)
    own = (outer * block.size + row - block.start) * cut.inner + inner
    # An index out of range stays so, and belongs to the block at that end.
    own = jnp.where((given < 0) | (given >= size), given, own)
    indices = indices.at[..., column].set(own)
    found = walk.bind(gather, x, indices, indices_are_sorted=False, unique_indices=False)
    axes = [axis for axis in range(found.ndim) if axis not in numbers.offset_dims]
    is_here = lax.broadcast_in_dim(
        (first <= row) & (row < block.start + block.size), found.shape, axes
    )
    return lax.select(is_here, widened(found), jnp.zeros_like(widened(found)))

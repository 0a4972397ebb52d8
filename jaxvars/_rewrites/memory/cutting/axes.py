"""For each primitive: which parts of its operands give a block of its result, and how.

A rule is asked about one axis of the result. It gives the axis of each operand that becomes that
one, or None for an operand that is needed whole. It returns None if a row of the result needs other
rows than its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend import core

from jaxvars._ir import walk
from jaxvars._ir.axes import dot_labels
from jaxvars._ir.primitives import ELEMENTWISE, REDUCTIONS, SCATTERS, is_known
from jaxvars._rewrites.codes.paced import paced_p
from jaxvars._rewrites.memory.cutting import draws
from jaxvars._rewrites.memory.cutting.cuts import Block, Cut

Axes = list[int | None] | None
Cuts = list[Cut | None]

PRODUCTS = frozenset(["dot_general", "conv_general_dilated", paced_p.name])


def shape_of(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def has_rule(eqn: core.JaxprEqn) -> bool:
    types = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
    is_plain = not eqn.effects and not any(map(walk.is_explicitly_sharded, types))
    return eqn.primitive.name in _RULES and is_known(eqn) and is_plain


def operand_cuts(eqn: core.JaxprEqn, cut: Cut) -> Cuts | None:
    """Where to cut the operands of `eqn` for its results to be cut at `cut`, if anywhere."""
    if not has_rule(eqn):
        return None
    name, params, shape = eqn.primitive.name, eqn.params, shape_of(eqn.outvars[0])
    if name == "reshape":
        moved = cut.after_reshape(shape, shape_of(eqn.invars[0]))
        return [moved] if moved and params["dimensions"] is None else None
    if name == "slice" and shape[cut.axis] == cut.length:
        if params["strides"] and params["strides"][cut.axis] != 1:
            return None
        offset = cut.offset + params["start_indices"][cut.axis]
        return [cut._replace(length=shape_of(eqn.invars[0])[cut.axis], offset=offset)]
    if (axes := _RULES[name](eqn, cut.axis)) is None:
        return None
    axes += [None] * (len(eqn.invars) - len(axes))
    pairs = zip(eqn.invars, axes, strict=True)
    if any(axis is not None and shape_of(x)[axis] != shape[cut.axis] for x, axis in pairs):
        return None
    return [None if axis is None else cut._replace(axis=axis) for axis in axes]


def on_block(eqn: core.JaxprEqn, cut: Cut, block: Block, *operands: Any) -> Sequence[Any]:
    """A block of the results of `eqn`, from operands that are cut as `operand_cuts` says."""
    name, params, whole = eqn.primitive.name, eqn.params, shape_of(eqn.outvars[0])
    shape, changes = cut.shape(whole, block.size), dict[str, Any]()

    def resized(key: str, axis: int, size: int) -> None:
        changes[key] = (*params[key][:axis], size, *params[key][axis + 1 :])

    if name == "random_bits":
        return [draws.block_of_bits(eqn, cut, block, *operands)]
    if name == "iota" and params["dimension"] == cut.axis:
        positions = cut.positions(whole, block).astype(params["dtype"])
        return [lax.broadcast_in_dim(positions, shape, [cut.axis])]
    if name in ("iota", "broadcast_in_dim"):
        changes["shape"] = shape
    elif name == "reshape":
        changes["new_sizes"] = shape
    elif name == "slice":
        resized("start_indices", cut.axis, 0)
        resized("limit_indices", cut.axis, shape[cut.axis])
    elif name == "dynamic_slice":
        resized("slice_sizes", cut.axis, shape[cut.axis])
    elif name == "gather" and cut.axis in params["dimension_numbers"].offset_dims:
        resized("slice_sizes", _sliced_axis(eqn, cut.axis), shape[cut.axis])
    return walk.listed(eqn, walk.bind(eqn, *operands, **changes))


def free_axes(eqn: core.JaxprEqn, operand: int, gone: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(shape_of(eqn.invars[operand]))) if axis not in gone]


def _elementwise(eqn: core.JaxprEqn, axis: int) -> Axes:
    shapes = map(shape_of, eqn.invars)
    return [axis if shape and shape[axis] != 1 else None for shape in shapes]


def _bitcast(eqn: core.JaxprEqn, axis: int) -> Axes:
    return [axis] if shape_of(eqn.invars[0]) == shape_of(eqn.outvars[0]) else None


def _unless(acts_on: Callable[[Any, int], Any]) -> Callable[[core.JaxprEqn, int], Axes]:
    """For a primitive that keeps the axes in their places, and mixes the rows of some."""

    def rule(eqn: core.JaxprEqn, axis: int) -> Axes:
        if acts_on(eqn.params, axis):
            return None
        return [axis if shape_of(x) else None for x in eqn.invars]

    return rule


def _dropping(key: str) -> Callable[[core.JaxprEqn, int], Axes]:
    """For a primitive that removes the axes that a parameter names."""

    def rule(eqn: core.JaxprEqn, axis: int) -> Axes:
        gone = eqn.params[key]
        return [free_axes(eqn, 0, [gone] if isinstance(gone, int) else gone)[axis]]

    return rule


def _broadcast(eqn: core.JaxprEqn, axis: int) -> Axes:
    pairs = enumerate(zip(eqn.params["broadcast_dimensions"], shape_of(eqn.invars[0]), strict=True))
    return [next((own for own, (to, size) in pairs if to == axis and size != 1), None)]


def _stack(eqn: core.JaxprEqn, axis: int) -> Axes:
    new = eqn.params["axis"]
    return None if axis == new else [axis - (axis > new)] * len(eqn.invars)


def _product(eqn: core.JaxprEqn, axis: int) -> Axes:
    *operands, result = dot_labels(eqn)
    return [own.index(result[axis]) if result[axis] in own else None for own in operands]


def _convolution(eqn: core.JaxprEqn, axis: int) -> Axes:
    numbers = eqn.params["dimension_numbers"]
    is_batch = axis == numbers.out_spec[0] and eqn.params["batch_group_count"] == 1
    return [numbers.lhs_spec[0]] if is_batch else None


def _gather(eqn: core.JaxprEqn, axis: int) -> Axes:
    numbers = eqn.params["dimension_numbers"]
    if axis in numbers.offset_dims:
        own = _sliced_axis(eqn, axis)
        # A table that is cut could no longer be updated by rows.
        return None if own in numbers.start_index_map or walk.is_row_lookup(eqn) else [own]
    of_ids = axis - sum(other < axis for other in numbers.offset_dims)
    pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    return [dict(pairs).get(of_ids), of_ids]


def _sliced_axis(gather: core.JaxprEqn, axis: int) -> int:
    numbers = gather.params["dimension_numbers"]
    kept = free_axes(gather, 0, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    return kept[numbers.offset_dims.index(axis)]


def _scatter(eqn: core.JaxprEqn, axis: int) -> Axes:
    numbers = eqn.params["dimension_numbers"]
    if axis in numbers.operand_batching_dims:
        of_ids = numbers.scatter_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        return [axis, of_ids, free_axes(eqn, 2, numbers.update_window_dims)[of_ids]]
    kept = free_axes(eqn, 0, [*numbers.inserted_window_dims, *numbers.operand_batching_dims])
    if axis not in kept or axis in numbers.scatter_dims_to_operand_dims:
        return None
    return [axis, None, numbers.update_window_dims[kept.index(axis)]]


def _pools(params: Any, axis: int) -> bool:
    keys = ("window_dimensions", "window_strides", "base_dilation")
    return any(params[key][axis] != 1 for key in keys) or any(params["padding"][axis])


def _top_k(eqn: core.JaxprEqn, axis: int) -> Axes:
    return None if axis == eqn.params["axis"] % len(shape_of(eqn.invars[0])) else [axis]


# fmt: off
_RULES: dict[str, Callable[[core.JaxprEqn, int], Axes]] = {
    **dict.fromkeys([*ELEMENTWISE, "pvary", "sharding_constraint"], _elementwise),
    **dict.fromkeys([*REDUCTIONS, "reduce_prod", "argmax", "argmin"], _dropping("axes")),
    **dict.fromkeys(SCATTERS, _scatter),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split"],
                    _unless(lambda params, axis: axis == params["axis"])),
    **dict.fromkeys(["concatenate", "sort"],
                    _unless(lambda params, axis: axis == params["dimension"])),
    **dict.fromkeys(["reduce_window_max", "reduce_window_min", "reduce_window_sum"],
                    _unless(_pools)),
    # These pass an axis on only if its size stays the same, which `operand_cuts` checks.
    **dict.fromkeys(["slice", "dynamic_slice", "dynamic_update_slice", "tile", "reshape"],
                    _unless(lambda params, axis: False)),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim":     _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general":          _product,
    "gather":               _gather,
    "iota":                 lambda eqn, axis: [],
    "pad":                  _unless(lambda params, axis: any(params["padding_config"][axis])),
    "random_bits":          draws.key_axes,
    "rev":                  _unless(lambda params, axis: axis in params["dimensions"]),
    "squeeze":              _dropping("dimensions"),
    "stack":                _stack,
    "top_k":                _top_k,
    "transpose":            lambda eqn, axis: [eqn.params["permutation"][axis]],
    "unstack":              _dropping("axis"),
}
# fmt: on

"""The operations that can work on the parts of values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxvars._distribute.sharding.value import Sparse, Value
from jaxvars._distribute.uniformity import Spread
from jaxvars._ir.primitives import ELEMENTWISE, REARRANGING, SCATTERS
from jaxvars._ir.walk import aval, bind
from jaxvars._support.convert import is_traced, wide

_MODE = lax.GatherScatterMode
#: The ways to treat an index out of range that the rules below reproduce.
_MODES = (_MODE.CLIP, _MODE.FILL_OR_DROP, _MODE.PROMISE_IN_BOUNDS)


#: Computes an equation's one output from parts, or returns False if it needs whole inputs.
OnShards = Callable[[core.JaxprEqn, Sequence[Value], Value], bool]


def _elementwise(eqn: core.JaxprEqn, inputs: Sequence[Value], out: Value) -> bool:
    axis = next((x.axis for x in inputs if x.axis is not None), None)
    if axis is None or out.differs:
        return False
    parts = [x.along(axis) if x.spans(axis, out) else _masked(x.whole(), out, axis) for x in inputs]
    out.part, out.axis = bind(eqn, *parts), axis
    known = (x.model_axis for x in (*inputs, out) if x.aval.shape == out.aval.shape)
    out.model_axis = next((x for x in known if x is not None), None)
    return True


def _masked(operand: Any, out: Value, axis: int) -> Any:
    """An operand that is broadcast along `axis`, whose gradient leaves out the padding's NaNs."""
    if not (
        out.is_padded(axis) and is_traced(operand) and jnp.issubdtype(operand.dtype, jnp.inexact)
    ):
        return operand
    operand = jnp.broadcast_to(operand, out.part_shape(axis))
    return lax.select(out.is_real(axis, operand.shape, axis), operand, lax.stop_gradient(operand))


def _rearranged(eqn: core.JaxprEqn, inputs: Sequence[Value], out: Value) -> bool:
    """An operation that moves elements, and leaves the shard axis whole."""
    x, *starts = inputs
    if x.axis is None or out.differs or (axis := _axis_after(eqn, x.axis)) is None:
        return False
    name, params, size = eqn.primitive.name, eqn.params, x.part_size(x.axis)

    def with_size(key: str) -> dict[str, tuple[int, ...]]:
        return {key: (*params[key][:axis], size, *params[key][axis + 1 :])}

    changes: dict[str, Any] = {}
    if name == "reshape":
        if x.aval.shape[x.axis] != out.aval.shape[axis] and (
            x.is_padded(x.axis) or out.is_padded(axis)
        ):
            return False
        changes["new_sizes"] = out.part_shape(axis)
    elif name == "broadcast_in_dim":
        changes["shape"] = out.part_shape(axis)
    elif name in ("slice", "dynamic_slice"):
        changes = with_size("limit_indices" if name == "slice" else "slice_sizes")
    out.part, out.axis = bind(eqn, x.part, *(start.whole() for start in starts), **changes), axis
    if x.model_axis is not None and (moved := _axis_after(eqn, x.model_axis)) is not None:
        same_size = out.aval.shape[moved] % x.aval.shape[x.model_axis] == 0
        out.model_axis = moved if same_size else None
    return True


def _axis_after(eqn: core.JaxprEqn, axis: int) -> int | None:
    """The axis of the result whose equal parts are made of the operand's equal parts on `axis`."""
    name, params = eqn.primitive.name, eqn.params
    old, new = aval(eqn.invars[0]).shape, aval(eqn.outvars[0]).shape
    if name == "reshape":
        # It may be split into several axes, or be joined with later ones.
        before = math.prod(old[:axis])
        found = (i for i, size in enumerate(new) if math.prod(new[:i]) == before and size > 1)
        return None if params["dimensions"] or 0 in old else next(found, None)
    if name == "transpose":
        return params["permutation"].index(axis)
    if name == "squeeze":
        gone = params["dimensions"]
        return None if axis in gone else axis - sum(other < axis for other in gone)
    moved = params["broadcast_dimensions"][axis] if name == "broadcast_in_dim" else axis
    return moved if new[moved] == old[axis] else None


def _along_others(eqn: core.JaxprEqn, inputs: Sequence[Value], out: Value) -> bool:
    """An operation that joins, pads or overwrites arrays, but not along the shard axis."""
    name, arrays = eqn.primitive.name, [x for x in inputs if x.aval.ndim]
    # A piece is gathered before it is written into an array that each replica has whole.
    leading = arrays[:1] if name == "dynamic_update_slice" else arrays
    axis = next((x.axis for x in leading if x.axis is not None), None)
    if axis is None or out.differs or any(x.aval.ndim != out.aval.ndim for x in arrays):
        return False
    if not all(x.spans(axis, out) for x in arrays):
        return False
    # The gradient of the value that `pad` adds would take in that of the shards' own padding.
    if name == "pad" and (any(eqn.params["padding_config"][axis]) or out.is_padded(axis)):
        return False
    out.part = bind(eqn, *(x.along(axis) if x.aval.ndim else x.whole() for x in inputs))
    out.axis, out.model_axis = axis, arrays[0].model_axis
    return True


def _reduce(eqn: core.JaxprEqn, inputs: Sequence[Value], out: Value) -> bool:
    (x,), axes = inputs, eqn.params["axes"]
    if x.axis is None:
        return False
    if x.axis not in axes:
        out.part, out.axis = bind(eqn, x.part), x.axis - sum(axis < x.axis for axis in axes)
        return True
    # Reduced over the other axes first, so that little is gathered.
    others = tuple(axis for axis in axes if axis != x.axis)
    axis = x.axis - sum(other < x.axis for other in others)
    rest = bind(eqn, x.part, axes=others)
    real = x.is_real(x.axis, rest.shape, axis)
    own = bind(eqn, jnp.where(real, rest, _NEUTRAL[eqn.primitive.name](rest.dtype)), axes=(axis,))
    out.array = bind(eqn, lax.all_gather(own, x.replicas), axes=(0,))
    return True


def _extreme(dtype: Any, *, top: bool) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.array(jnp.iinfo(dtype).max if top else jnp.iinfo(dtype).min, dtype)
    if dtype == jnp.bool_:
        return jnp.array(top)
    limit: Any = np.array(np.inf, dtype)  # NaN, in the small floats that have no infinity.
    limit = limit if np.isinf(limit) else jnp.finfo(dtype).max
    return jnp.array(limit if top else -limit, dtype)


_NEUTRAL: dict[str, Callable[[Any], jax.Array]] = {
    "reduce_sum": functools.partial(jnp.zeros, ()),
    "reduce_or": functools.partial(jnp.zeros, ()),
    "reduce_and": lambda dtype: ~jnp.zeros((), dtype),
    "reduce_max": functools.partial(_extreme, top=False),
    "reduce_min": functools.partial(_extreme, top=True),
}


def _lookup(eqn: core.JaxprEqn, inputs: Sequence[Value], out: Value) -> bool:
    """Each replica answers all replicas' requests for its rows, and no other row moves."""
    (table, indices), numbers = inputs, eqn.params["dimension_numbers"]
    by_row = numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
    if table.axis is None or not by_row or numbers.operand_batching_dims:
        return False
    if eqn.params["mode"] not in _MODES:
        return False
    if not (_few(indices, table) and jnp.issubdtype(table.aval.dtype, jnp.number)):
        return False
    if table.axis != 0:
        return _lookup_of_columns(eqn, table, indices, out)
    fills = eqn.params["mode"] == _MODE.FILL_OR_DROP
    options = {"mode": _MODE.FILL_OR_DROP, "fill_value": 0, **_NO_PROMISES}

    def answer(asked: jax.Array) -> jax.Array:
        return bind(eqn, table.part, _own_rows(asked, table, clip=not fills), **options)

    if indices.spread is Spread.EQUAL:  # All ask for the same rows, as an optimizer does.
        out.array = lax.psum(answer(indices.whole()), table.replicas)
    else:
        answers = jax.vmap(answer)(lax.all_gather(indices.whole(), table.replicas))
        out.array = lax.psum_scatter(answers, table.replicas)
    if fills:
        rows = indices.whole()[..., 0].astype(int)
        valid = (rows >= 0) & (rows < table.aval.shape[0])
        batch = [axis for axis in range(out.aval.ndim) if axis not in numbers.offset_dims]
        inside = lax.broadcast_in_dim(valid, out.aval.shape, batch)
        fill = jnp.array(eqn.params["fill_value"], out.aval.dtype)
        out.array = jnp.where(inside, out.array, fill)
    return True


def _lookup_of_columns(eqn: core.JaxprEqn, table: Value, indices: Value, out: Value) -> bool:
    """Each replica has a part of every row, and sends that of the rows which are asked for."""
    assert table.axis is not None
    if tuple(eqn.params["slice_sizes"][1:]) != table.aval.shape[1:]:
        return False
    axis = eqn.params["dimension_numbers"].offset_dims[table.axis - 1]
    answer = functools.partial(bind, eqn, table.part, slice_sizes=(1, *table.part.shape[1:]))
    if indices.spread is Spread.EQUAL:
        out.part, out.axis = answer(indices.whole()), axis
        return True
    answers = jax.vmap(answer)(lax.all_gather(indices.whole(), table.replicas))
    rows = lax.all_to_all(answers, table.replicas, 0, axis + 1, tiled=True)[0]
    out.array = lax.slice_in_dim(rows, 0, out.aval.shape[axis], axis=axis)
    return True


def _scatter(eqn: core.JaxprEqn, inputs: Sequence[Value], out: Value) -> bool:
    table, indices, updates = inputs
    if table.axis is None or out.differs or not _scatters_rows(eqn):
        return False
    out.model_axis = table.model_axis
    if table.axis != 0:
        axis = eqn.params["dimension_numbers"].update_window_dims[table.axis - 1]
        if updates.aval.shape[axis] != table.aval.shape[table.axis]:
            return False
        out.part, out.axis = bind(eqn, table.part, indices.whole(), updates.along(axis)), table.axis
        return True
    rows = _own_rows(indices.whole(), table, clip=eqn.params["mode"] == _MODE.CLIP)
    options = {"mode": _MODE.FILL_OR_DROP, **_NO_PROMISES}
    out.part, out.axis = bind(eqn, table.part, rows, updates.whole(), **options), 0
    return True


def _sum(eqn: core.JaxprEqn, inputs: Sequence[Value], out: Value) -> bool:
    """A sum over replicas that goes into a sharded variable: each gets only its part of it."""
    (x,), axis = inputs, out.needed_axis
    if axis is None or not is_sum(eqn, out):
        return False
    out.axis = axis
    if axis != 0 or x.sparse is None:
        out.part = x.reduce_scattered(axis).astype(x.aval.dtype)
        return True
    dtype = wide(x.aval.dtype) if jnp.issubdtype(x.aval.dtype, jnp.floating) else x.aval.dtype
    total = jnp.broadcast_to(lax.psum(x.sparse.fill, x.replicas), x.part_shape(0)).astype(dtype)
    for part in x.sparse.shared:
        total += part * lax.axis_size(x.replicas)
    for scatter, *operands in x.sparse.terms:
        indices, updates = lax.all_gather(operands, x.replicas)
        rows = _own_rows(indices, x, clip=scatter.params["mode"] == _MODE.CLIP)
        numbers = scatter.params["dimension_numbers"]
        window = tuple(dim + 1 for dim in numbers.update_window_dims)
        stacked = numbers._replace(update_window_dims=window)
        total = lax.scatter_add(
            total, rows, updates.astype(dtype), stacked, mode=_MODE.FILL_OR_DROP
        )
    out.part = total.astype(x.aval.dtype)
    return True


_ALONG_OTHERS = ("bitcast_convert_type", "concatenate", "dynamic_update_slice", "pad")

RULES: dict[str, OnShards] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_NEUTRAL, _reduce),
    **dict.fromkeys(SCATTERS, _scatter),
    **dict.fromkeys(REARRANGING, _rearranged),
    **dict.fromkeys(_ALONG_OTHERS, _along_others),
    "gather": _lookup,
    "psum": _sum,
}


def is_sum(eqn: core.JaxprEqn, out: Value) -> bool:
    """Whether `eqn` sums over all replicas."""
    if eqn.primitive.name != "psum" or eqn.params["axis_index_groups"]:
        return False
    return tuple(eqn.params["axes"]) == (out.replicas,)


def summands(eqn: core.JaxprEqn, inputs: Sequence[Value]) -> Sequence[Value]:
    """The operands on whose sums over replicas `eqn` can run, to give the sum of its result."""
    name, dtype = eqn.primitive.name, aval(eqn.outvars[0]).dtype
    if not all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in inputs):
        return ()
    if not (
        inputs and dtype == wide(inputs[0].aval.dtype)
    ):  # Rounding does not pass through a sum.
        return ()
    if name in ("add", "add_any"):
        return inputs if inputs[0].aval.shape == inputs[1].aval.shape else ()
    by_scalars = not any(x.aval.ndim or x.differs for x in inputs[1:])
    return inputs[:1] if name in _SCALING and by_scalars else ()


def total_form(eqn: core.JaxprEqn, inputs: Sequence[Value], axis: int) -> Any:
    """The `total` of the result of `eqn`, if that of one of its operands is at hand."""
    summed = summands(eqn, inputs)
    if not any(x.total is not None and x.total_axis == axis for x in summed):
        return None
    return bind(eqn, *(x.reduce_scattered(axis) if x in summed else x.whole() for x in inputs))


def sparse_form(eqn: core.JaxprEqn, inputs: Sequence[Value]) -> Sparse | None:
    """The result of `eqn` as a `Sparse`, if it is one."""
    name, forms = eqn.primitive.name, [x.sparse for x in inputs]
    if name == "broadcast_in_dim" and not inputs[0].aval.ndim:
        return Sparse(inputs[0].whole(), ())
    if name in ("add", "add_any") and inputs[0].aval.shape == inputs[1].aval.shape and any(forms):
        zero = jnp.zeros((), inputs[0].aval.dtype)
        a, b = (Sparse(zero, (), (x.part,)) if x.axis == 0 else x.sparse for x in inputs)
        return a and b and Sparse(a.fill + b.fill, a.terms + b.terms, a.shared + b.shared)
    if not forms or (form := forms[0]) is None:
        return None
    if name == "scatter-add" and _scatters_rows(eqn) and _few(inputs[1], inputs[0]):
        return form._replace(terms=(*form.terms, (eqn, inputs[1].whole(), inputs[2].whole())))
    avals: list[Any] = [inputs[0].aval, *(var.aval for var in eqn.outvars)]
    if not (name in _SCALING and all(jnp.issubdtype(x.dtype, jnp.floating) for x in avals)):
        return None
    if any(x.aval.ndim or (x.differs and form.shared) for x in inputs[1:]):
        return None

    def scaled(x: jax.Array) -> jax.Array:
        return bind(eqn, x, *(factor.whole() for factor in inputs[1:]))

    terms = tuple((scatter, rows, scaled(updates)) for scatter, rows, updates in form.terms)
    return Sparse(scaled(form.fill), terms, tuple(map(scaled, form.shared)))


#: These are linear in their first operand.
_SCALING = ("convert_element_type", "copy", "div", "mul", "neg")
_NO_PROMISES = {"indices_are_sorted": False, "unique_indices": False}


def _few(indices: Value, table: Value) -> bool:
    """Whether a replica names fewer rows than there are. If not, the table is less to send."""
    return math.prod(indices.aval.shape) < table.aval.shape[0]


def _scatters_rows(eqn: core.JaxprEqn) -> bool:
    numbers = eqn.params["dimension_numbers"]
    by_row = numbers.scatter_dims_to_operand_dims == numbers.inserted_window_dims == (0,)
    return by_row and not numbers.operand_batching_dims and eqn.params["mode"] in _MODES


def _own_rows(indices: jax.Array, table: Value, *, clip: bool) -> jax.Array:
    """`indices` into this replica's part of `table`. Those of other rows lie outside it."""
    indices, last = indices.astype(int), table.aval.shape[0] - 1
    indices = jnp.clip(indices, 0, last) if clip else jnp.where(indices > last, -1, indices)
    return indices - table.offset(0)

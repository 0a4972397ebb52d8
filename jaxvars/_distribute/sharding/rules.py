"""Values of which each replica holds a part, and the operations that can work on parts."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxvars._core.jaxprs.walk import bind
from jaxvars._core.state.blocks import pad
from jaxvars._core.support.convert import is_traced, wide
from jaxvars._distribute.primitives import ELEMENTWISE, SCATTERS
from jaxvars._distribute.uniformity import Spread

_MODE = lax.GatherScatterMode
#: The ways to treat an index out of range that the rules below reproduce.
_MODES = (_MODE.CLIP, _MODE.FILL_OR_DROP, _MODE.PROMISE_IN_BOUNDS)


class Sparse(NamedTuple):
    """A scalar in every element, plus some rows. The gradient of a lookup has this form."""

    fill: jax.Array
    #: Each is a `scatter-add` equation, with its indices and its updates.
    terms: tuple[tuple[core.JaxprEqn, jax.Array, jax.Array], ...]
    #: Parts of further summands that are equal on all replicas, such as that of a weight penalty.
    shared: tuple[jax.Array, ...] = ()


@dataclasses.dataclass(eq=False)
class Value:
    """One value of a replica's program, in whichever forms are at hand."""

    aval: Any
    #: The name of the replica axis.
    replicas: str
    spread: Spread = Spread.EQUAL
    array: Any = None
    #: This replica's part along `axis`, padded so that all parts have one shape.
    part: Any = None
    axis: int | None = None
    sparse: Sparse | None = None
    #: If a sharded variable is computed from it element by element: that variable's shard axis.
    #: A sum over replicas can then be a reduce-scatter, which gives each only the part it needs.
    needed_axis: int | None = None

    @property
    def differs(self) -> bool:
        """Whether it may differ between replicas, so that none can supply a part of another's."""
        return self.spread is Spread.DIFFERENT

    def whole(self) -> Any:
        if self.array is None:
            assert self.axis is not None
            gathered = lax.all_gather(self.part, self.replicas, axis=self.axis, tiled=True)
            self.array = lax.slice_in_dim(gathered, 0, self.aval.shape[self.axis], axis=self.axis)
        return self.array

    def along(self, axis: int) -> Any:
        if axis == self.axis:
            return self.part
        size = self.part_size(axis)
        return lax.dynamic_slice_in_dim(self.padded(axis), self.offset(axis), size, axis)

    def padded(self, axis: int) -> jax.Array:
        return pad(self.whole(), axis, self.part_size(axis) * lax.axis_size(self.replicas))

    def part_size(self, axis: int) -> int:
        return -(-self.aval.shape[axis] // lax.axis_size(self.replicas))

    def part_shape(self, axis: int) -> tuple[int, ...]:
        shape = self.aval.shape
        return (*shape[:axis], self.part_size(axis), *shape[axis + 1 :])

    def offset(self, axis: int) -> jax.Array:
        return lax.axis_index(self.replicas) * self.part_size(axis)

    def is_real(self, axis: int, shape: tuple[int, ...], position: int) -> jax.Array:
        """False for the padding of the part along `axis`, in an array that has it at `position`."""
        places = self.offset(axis) + lax.broadcasted_iota(int, shape, position)
        return places < self.aval.shape[axis]

    def spans(self, axis: int, other: Value) -> bool:
        """Whether this operand has the `axis` of the result `other`, and is not broadcast."""
        return self.aval.ndim > axis and self.aval.shape[axis] == other.aval.shape[axis]


#: Computes an equation's one output from parts, or returns False if it needs whole inputs.
OnShards = Callable[[core.JaxprEqn, Sequence[Value], Value], bool]


def _elementwise(eqn: core.JaxprEqn, inputs: Sequence[Value], out: Value) -> bool:
    axis = next((x.axis for x in inputs if x.axis is not None), None)
    if axis is None or out.differs:
        return False
    parts = [x.along(axis) if x.spans(axis, out) else _masked(x.whole(), out, axis) for x in inputs]
    out.part, out.axis = bind(eqn, *parts), axis
    return True


def _masked(operand: Any, out: Value, axis: int) -> Any:
    """An operand that is broadcast along `axis`, whose gradient leaves out the padding's NaNs."""
    padded = out.aval.shape[axis] % lax.axis_size(out.replicas)
    if not (padded and is_traced(operand) and jnp.issubdtype(operand.dtype, jnp.inexact)):
        return operand
    operand = jnp.broadcast_to(operand, out.part_shape(axis))
    return lax.select(out.is_real(axis, operand.shape, axis), operand, lax.stop_gradient(operand))


def _broadcast(eqn: core.JaxprEqn, inputs: Sequence[Value], out: Value) -> bool:
    x = inputs[0]
    if x.axis is None:
        return False
    axes = eqn.params["broadcast_dimensions"]
    out.axis = axes[x.axis]
    out.part = lax.broadcast_in_dim(x.part, out.part_shape(axes[x.axis]), axes)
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
    if table.axis != 0 or not by_row or numbers.operand_batching_dims:
        return False
    if eqn.params["mode"] not in _MODES:
        return False
    if not (_few(indices, table) and jnp.issubdtype(table.aval.dtype, jnp.number)):
        return False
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


def _scatter(eqn: core.JaxprEqn, inputs: Sequence[Value], out: Value) -> bool:
    table, indices, updates = inputs
    if table.axis != 0 or out.differs or not _scatters_rows(eqn):
        return False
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
        out.part = lax.psum_scatter(x.padded(axis), x.replicas, scatter_dimension=axis, tiled=True)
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


RULES: dict[str, OnShards] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_NEUTRAL, _reduce),
    **dict.fromkeys(SCATTERS, _scatter),
    "broadcast_in_dim": _broadcast,
    "gather": _lookup,
    "psum": _sum,
}


def is_sum(eqn: core.JaxprEqn, out: Value) -> bool:
    """Whether `eqn` sums over all replicas."""
    if eqn.primitive.name != "psum" or eqn.params["axis_index_groups"]:
        return False
    return tuple(eqn.params["axes"]) == (out.replicas,)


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
    linear = name in ("convert_element_type", "copy", "div", "mul", "neg")
    if not (linear and all(jnp.issubdtype(x.dtype, jnp.floating) for x in avals)):
        return None
    if any(x.aval.ndim or (x.differs and form.shared) for x in inputs[1:]):
        return None

    def scaled(x: jax.Array) -> jax.Array:
        return bind(eqn, x, *(factor.whole() for factor in inputs[1:]))

    terms = tuple((scatter, rows, scaled(updates)) for scatter, rows, updates in form.terms)
    return Sparse(scaled(form.fill), terms, tuple(map(scaled, form.shared)))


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

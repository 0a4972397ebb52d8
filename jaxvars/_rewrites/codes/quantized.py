"""Keeping a weight in its codes, up to the product or the lookup that uses it.

A read of a variable that is stored in codes binds `markers.quantized_p`, which becomes a lazy
value. An operation that has no rule gets the whole weight.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxvars._ir import walk
from jaxvars._ir.lazy import Lazy, materialized
from jaxvars._rewrites.codes.coding import Coding
from jaxvars._rewrites.codes.paced import paced


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["words"],
    meta_fields=["coding", "name", "watcher", "moved", "casts", "changes"],
)
@dataclasses.dataclass(frozen=True)
class Quantized(Lazy):
    """The floats of `words` in their stored order, cast, transposed, and then changed further."""

    words: jax.Array
    coding: Coding
    name: str
    #: Is shown the equation, the table's shape and the ids of each lookup.
    watcher: Callable[..., None] | None = None
    #: `order` from its first axis that has moved, counted from the end. So it fits a row too.
    moved: tuple[int, ...] = ()
    casts: tuple[Any, ...] = ()
    #: Each is a function of `lax`, and then its arguments after the array.
    changes: tuple[tuple[Any, ...], ...] = ()

    @classmethod
    def of(cls, words: jax.Array, coding: Coding, **fields: Any) -> Self:
        stored = coding.order(len(coding.plain_shape(words.shape)))
        return cls(words, coding, **fields)._in_order(list(map(stored.index, range(len(stored)))))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-3], *self.coding.sizes("o"), *self.coding.sizes("i"))

    @property
    def order(self) -> list[int]:
        """For each axis before the `changes`, the stored one. The first are those of `stacks`."""
        count = len(self.stored_shape)
        return [*range(count - len(self.moved)), *(count + axis for axis in self.moved)]

    @property
    def stacks(self) -> list[int]:
        """For each axis of `words` that counts matrices, its own."""
        return list(map(self.order.index, range(self.words.ndim - 3)))

    @functools.cached_property
    def like(self) -> Any:
        shape = [self.stored_shape[axis] for axis in self.order]
        like = jax.ShapeDtypeStruct(shape, (self.coding.dtype, *self.casts)[-1])
        return jax.eval_shape(self._changed, like) if self.changes else like

    @property
    def cost(self) -> str:
        return f"The quantised {self.name!r} is expanded to floats, which a gradient may keep"

    def materialize(self) -> jax.Array:
        # The equation that wants it may be the one that takes it onto another kind of mesh.
        own, now = jax.typeof(self.words).sharding.mesh, jax.sharding.get_abstract_mesh()
        with jax.sharding.use_abstract_mesh(own if own.explicit_axes else now):
            floats = self.with_casts(self.coding.decode_in_order(self.words))
            return self._changed(floats.transpose(self.order))

    def at(self, indices: Sequence[jax.Array]) -> jax.Array:
        """Some elements, given indices in range for each axis, which broadcast together."""
        stored = jnp.broadcast_arrays(*(indices[self.order.index(i)] for i in range(len(indices))))
        return self.with_casts(self.coding.decode_at(self.words, stored))

    def with_casts(self, floats: jax.Array) -> jax.Array:
        return functools.reduce(lax.convert_element_type, self.casts, floats)

    def with_words(self, words: jax.Array) -> Self:
        return dataclasses.replace(self, words=words)

    def keeps_matrices(self, part: Sequence[int]) -> bool:
        """Whether a part of that shape is cut only along stacks."""
        cut = (axis for axis, size in enumerate(part) if size != self.shape[axis])
        return not self.changes and set(cut) <= set(self.stacks)

    def cast(self, dtype: Any) -> Self | None:
        is_float = jnp.issubdtype(dtype, jnp.inexact)
        return dataclasses.replace(self, casts=(*self.casts, dtype)) if is_float else None

    def transposed(self, order: Sequence[int]) -> Self:
        if self.changes:
            return self._then(lax.transpose, tuple(order))
        return self._in_order([self.order[axis] for axis in order])

    def reshaped(self, shape: Sequence[int]) -> Self:
        for axis in () if self.changes or len(shape) >= len(self.shape) else self.stacks:
            if self.shape[axis] == 1:
                first = self._with_first(axis)
                return first.with_words(first.words[0]).reshaped(shape)
        return self if tuple(shape) == self.shape else self._then(lax.reshape, tuple(shape))

    def sliced(self, place: Sequence[slice]) -> Self:
        place = [*place, *[slice(None)] * (len(self.shape) - len(place))]
        spans = [range(size)[own] for size, own in zip(self.shape, place, strict=True)]
        if self.keeps_matrices(list(map(len, spans))):
            return self.with_words(self.words[tuple(place[axis] for axis in self.stacks)])
        return self._then(lax.slice, *zip(*((x.start, x.stop, x.step) for x in spans), strict=True))

    def by_rows(self) -> Self | None:
        return self._with_first(0) if not self.changes and 0 in self.stacks else None

    def _with_first(self, axis: int) -> Self:
        """With a stack's `axis` moved to the front, in `words` too."""
        first, rest = self.order[axis], (x for i, x in enumerate(self.order) if i != axis)
        moved = self.with_words(jnp.moveaxis(self.words, first, 0))
        return moved._in_order([0, *(x + (x < first) for x in rest)])

    def _in_order(self, order: list[int]) -> Self:
        moved = itertools.dropwhile(lambda pair: pair[0] == pair[1], enumerate(order))
        return dataclasses.replace(self, moved=tuple(axis - len(order) for _, axis in moved))

    def _then(self, *change: Any) -> Self:
        return dataclasses.replace(self, changes=(*self.changes, change))

    def _changed(self, floats: jax.Array) -> jax.Array:
        return functools.reduce(lambda x, change: change[0](x, *change[1:]), self.changes, floats)


def _product(eqn: core.JaxprEqn, left: Any, right: Any) -> jax.Array | None:
    is_left = not isinstance(right, Quantized)
    weight, x = (left, right) if is_left else (right, left)
    if isinstance(x, Lazy) and not isinstance(x, Quantized):
        return None  # Its own rule comes first, and asks again with an array.
    # Without its words, so that the equation holds no traced value.
    form = jax.tree.structure(weight)

    def product(words: jax.Array, x: jax.Array) -> jax.Array:
        floats = jax.tree.unflatten(form, [words]).materialize()
        return walk.bind(eqn, *((floats, x) if is_left else (x, floats)))

    return paced(product, weight.words, materialized(x))


def _lookup(eqn: core.JaxprEqn, table: Any, ids: Any) -> Any:
    if not (isinstance(table, Quantized) and walk.is_row_lookup(eqn)) or table.changes:
        return None
    if any(walk.is_explicitly_sharded(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        return None
    rows, (length, *row) = ids[..., 0], table.shape
    if table.watcher:
        table.watcher(eqn, table.shape, rows)
    rows = rows.astype(jnp.int32) if rows.dtype.itemsize < 4 else rows  # To hold the length.
    inside = jnp.clip(rows, 0, length - 1)
    found = _rows(table, inside.astype(jnp.int32))
    if found is None or eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    is_inside = (inside == rows).reshape(*rows.shape, *[1] * len(row))
    fill = jnp.asarray(eqn.params["fill_value"], table.dtype)
    return jnp.where(is_inside, materialized(found), fill)


def _rows(table: Quantized, ids: jax.Array) -> Any:
    """`table[ids]`, for ids that are in range."""
    coding = table.coding
    if (stack := table.by_rows()) is not None:
        return stack.with_words(stack.words.at[ids].get(mode="promise_in_bounds"))
    if not table.moved and coding.sizes("o") == (coding.grid[0],) != (1,):  # They are stored rows.
        blocks = coding.decode_rows(table.words.at[ids].get(mode="promise_in_bounds"))
        return table.with_casts(blocks.reshape(*ids.shape, *table.shape[1:]))
    rest = jnp.indices(table.shape[1:], sparse=True)
    return _elements(table, [ids.reshape(*ids.shape, *[1] * len(rest)), *rest])


def _dynamic_slice(eqn: core.JaxprEqn, x: Quantized, *starts: Any) -> Any:
    sizes = eqn.params["slice_sizes"]
    if x.keeps_matrices(sizes):
        first = [*(starts[axis] for axis in x.stacks), *[jnp.zeros_like(starts[0])] * 3]
        shape = (*(sizes[axis] for axis in x.stacks), *x.words.shape[-3:])
        return x.with_words(lax.dynamic_slice(x.words, first, shape, allow_negative_indices=False))
    places = zip(starts, jnp.indices(sizes, sparse=True), x.shape, sizes, strict=False)
    indices = [jnp.clip(jnp.int32(start), 0, n - size) + own for start, own, n, size in places]
    return None if x.changes else _elements(x, indices)


def _elements(x: Quantized, indices: Sequence[jax.Array]) -> jax.Array | None:
    """None if the place of an element in its stored row might not fit in an int32."""
    return x.at(indices) if math.prod(x.coding.matrix) // x.coding.grid[0] < 2**31 else None


Quantized.rules = {
    **dict.fromkeys(["dot_general", "conv_general_dilated"], _product),
    "gather": _lookup,
    "dynamic_slice": _dynamic_slice,
    "stop_gradient": lambda eqn, x: x,
}

"""Evaluating a jaxpr without whole tables, where it only looks up their rows.

A *lookup* takes single rows, or parts of them, along an array's first axis. Each is a tap, whose
rows come from outside or are handed out. A cast is put off until the rows have been taken.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import walk
from jaxvars._ir.axes import take_rows
from jaxvars._ir.lazy import Lazy, materialized
from jaxvars._ir.taps import Survey, Tap, Tapped
from jaxvars._support.convert import widened

_MODE = lax.GatherScatterMode


class Uses(Survey):
    """What a jaxpr does with the inputs that have names. Its taps are their lookups."""

    @staticmethod
    def is_tap(eqn: core.JaxprEqn) -> bool:
        return _takes_rows(eqn) and 0 not in _shape_of_ids(eqn)

    def keeps_lazy(self, eqn: core.JaxprEqn) -> bool:
        rule = _Table.rules.get(eqn.primitive.name)
        return rule is not None and rule(eqn, _Table(walk.aval(eqn.invars[0]))) is not None

    def is_harmless(self, eqn: core.JaxprEqn) -> bool:
        return eqn.primitive.name == "stop_gradient"


def shape_of(lookup: Tap) -> tuple[int, ...]:
    """That of a lookup's ids, over all the times that it runs."""
    return (*lookup.lengths, *_shape_of_ids(lookup.eqn))


def clips(lookup: Tap) -> bool:
    """Whether an id out of range stands for the nearest row, in the gradient too."""
    return lookup.eqn.params.get("mode", _MODE.CLIP) == _MODE.CLIP


def _takes_rows(eqn: core.JaxprEqn) -> bool:
    params = eqn.params
    if eqn.primitive is primitives.gather_p:
        numbers = params["dimension_numbers"]
        by_row = 0 in numbers.start_index_map and params["slice_sizes"][0] == 1
        known = params["mode"] in (_MODE.CLIP, _MODE.FILL_OR_DROP, _MODE.PROMISE_IN_BOUNDS)
        return by_row and known and not numbers.operand_batching_dims
    if eqn.primitive is primitives.dynamic_slice_p:
        return tuple(params["slice_sizes"][:1]) == (1,)
    is_slice = eqn.primitive is primitives.slice_p and bool(params["start_indices"])
    return is_slice and params["limit_indices"][0] - params["start_indices"][0] == 1


def _shape_of_ids(eqn: core.JaxprEqn) -> tuple[int, ...]:
    return walk.aval(eqn.invars[1]).shape[:-1] if eqn.primitive is primitives.gather_p else ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Table(Lazy):
    array: jax.Array
    casts: tuple[Any, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def like(self) -> Any:
        return jax.ShapeDtypeStruct(self.array.shape, (self.array.dtype, *self.casts)[-1])

    def materialize(self) -> jax.Array:
        return self.converted(self.array)

    def converted(self, part: jax.Array) -> jax.Array:
        for dtype in self.casts:
            part = part.astype(dtype)
        return part

    def cast(self, dtype: Any) -> Self | None:
        is_kept = jnp.issubdtype(dtype, jnp.inexact)
        return dataclasses.replace(self, casts=(*self.casts, dtype)) if is_kept else None


def _look_up(run: Tapped, eqn: core.JaxprEqn, table: _Table, *indices: Any) -> jax.Array:
    def rows(offset: Any) -> jax.Array:
        taken = take_rows(table.array, ids)
        return taken if offset is None else taken + offset

    ids = _ids(eqn, *indices)
    return _from_rows(eqn, table.converted(run.exchange(ids, rows)), ids, *indices)


# Unlike the shared rules, these hold whatever sharding the result's type has.
_Table.rules = {
    "convert_element_type": lambda eqn, x: x.cast(eqn.params["new_dtype"]),
    **dict.fromkeys(["copy", "pvary"], lambda eqn, x: x),
}


def evaluate(
    jaxpr: core.Jaxpr, inputs: Sequence[Any], names: Sequence[str | None], offsets: Sequence[Any]
) -> tuple[list[Any], list[tuple[jax.Array, jax.Array]]]:
    """The outputs of `jaxpr`, and the ids and the rows of each lookup that `Uses` lists.

    Each lookup's rows have one of `offsets` added. If those are zeros, nothing changes, and their
    gradients are those of the rows.
    """
    run = _tapped(offsets)
    outputs = run.run(walk.Body(jaxpr, (), ()), _with_tables(inputs, names))
    return list(map(materialized, outputs)), run.found


def replay(
    jaxpr: core.Jaxpr, inputs: Sequence[Any], names: Sequence[str | None], rows: Sequence[Any]
) -> list[Any]:
    """The outputs of `jaxpr`, given the rows of each lookup. The tables are not read."""
    return _tapped(rows, replay=True).run(walk.Body(jaxpr, (), ()), _with_tables(inputs, names))


def ids_of(jaxpr: core.Jaxpr, inputs: Sequence[Any], names: Sequence[str | None]) -> list[Any]:
    """The ids of each lookup. It computes nothing else."""
    run = _tapped(itertools.repeat(None))
    return [ids for ids, _ in run.only_found(walk.Body(jaxpr, (), ()), _with_tables(inputs, names))]


def _tapped(given: Iterable[Any], *, replay: bool = False) -> Tapped:
    return Tapped({}, survey=Uses, rule=_look_up, given=iter(given), replay=replay)


def _ids(eqn: core.JaxprEqn, *indices: Any) -> jax.Array:
    if eqn.primitive is primitives.slice_p:
        return jnp.asarray(eqn.params["start_indices"][0], int)
    ids = jnp.asarray(indices[0])
    if eqn.primitive is primitives.gather_p:
        ids = ids[..., eqn.params["dimension_numbers"].start_index_map.index(0)]
    if ids.dtype.kind == "u" and ids.dtype.itemsize >= 4:  # The largest would turn negative.
        ids = jnp.minimum(ids, 2**31 - 1)
    return ids.astype(int)


def _from_rows(eqn: core.JaxprEqn, rows: jax.Array, ids: jax.Array, *indices: Any) -> jax.Array:
    """The result of a lookup, from the rows that it names."""
    params, (length, *row) = eqn.params, walk.aval(eqn.invars[0]).shape
    if eqn.primitive is primitives.slice_p:
        ends = {"start_indices": 0, "limit_indices": 1}
        return walk.bind(eqn, rows[None], **{k: (x, *params[k][1:]) for k, x in ends.items()})
    if eqn.primitive is primitives.dynamic_slice_p:
        return walk.bind(eqn, rows[None], jnp.zeros_like(indices[0]), *indices[1:])
    numbers, inside = params["dimension_numbers"], (ids >= 0) & (ids < length)
    fills = params["mode"] == _MODE.FILL_OR_DROP
    if walk.is_row_lookup(eqn):
        if not fills:
            return rows
        # In float32, since on some CPUs XLA aborts when it broadcasts a bfloat16 argument here.
        inside, wide = inside.reshape(*ids.shape, *[1] * len(row)), widened(rows)
        return jnp.where(inside, wide, jnp.array(params["fill_value"], wide.dtype)).astype(
            rows.dtype
        )
    # The same gather, on the rows in place of the table.
    places = jnp.arange(ids.size).reshape(ids.shape)
    places = jnp.where(inside, places, ids.size) if fills else places
    moved = jnp.asarray(indices[0], int).at[..., numbers.start_index_map.index(0)].set(places)
    return walk.bind(eqn, rows.reshape(ids.size, *row), moved, indices_are_sorted=False)


def _with_tables(inputs: Sequence[Any], names: Sequence[str | None]) -> list[Any]:
    return [_Table(x) if name else x for x, name in zip(inputs, names, strict=True)]

"""The row path: updating a table at the cost of the rows that a step has used."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.frames import context
from jaxvars._core.specs.operations import OPERATIONS, add_in_order
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.blocks import is_small
from jaxvars._core.transforms.row_gradients import Rows
from jaxvars.optim._update import Traits


class Plan(NamedTuple):
    """What to do with a gradient that is, or could be, rows."""

    #: Whether the replicas exchange it as rows.
    exchanged: bool
    #: Why the whole table is updated. None if only its rows are.
    why_dense: str | None
    #: Whether the other rows must stay as they are, whatever the rule would do to them.
    lazy: bool
    #: Whether it is of any use to compute it as rows.
    gains_from_rows: bool


def plan_for(
    spec: Spec, count: int, replicas: int, traits: Traits, looked_up: bool, obstacle: str | None
) -> Plan:
    """The plan for `count` rows on each replica, which come from lookups or an `IndexedSlices`.

    `obstacle` is anything but the rule that needs the whole table.
    """
    lazy = traits.lazy_weights and (traits.lazy_lookups or not looked_up)
    if why := _why_rows_cost_more(spec, count * replicas):
        return Plan(False, why, lazy, gains_from_rows=lazy)
    ignores_zeros = traits.ignores_zeros and not (traits.decays and traits.decays(spec.name))
    if not (ignores_zeros or (lazy and traits.lazy_slots)):
        obstacle = "the rule may change rows that have no gradient"
    if obstacle is None:
        return Plan(True, None, lazy, gains_from_rows=True)
    if replicas == 1 and not context.current().workers:
        return Plan(False, obstacle, lazy, gains_from_rows=lazy)
    # The partitioner exchanges a sharded table's dense gradient as rows, and builds only shards.
    why = f"{obstacle}, though the replicas exchange only rows"
    return Plan(not spec.placement.in_shards, why, lazy, gains_from_rows=True)


def _why_rows_cost_more(spec: Spec, count: int) -> str | None:
    """Why a gradient of `count` rows, over all replicas, is better made dense at once."""
    if count >= spec.shape[0]:
        return f"its {count:,} lookups are no fewer than its {spec.shape[0]:,} rows"
    if is_small(spec) or not count:
        return "it is so small that updating all of it is faster"
    return None


def exchanged(rows: Rows, length: int, how: str, axis: str | None) -> Rows:
    """The "sum" or "mean" of the replicas' gradients, or with "none" this one's, as `distinct`."""
    if axis is None or how == "none":
        return distinct(rows, length)
    ids, values = distinct(lax.all_gather(rows, axis, tiled=True), length)
    return Rows(ids, values / lax.axis_size(axis) if how == "mean" else values)


@functools.partial(jax.jit, static_argnums=1)
def distinct(rows: Rows, length: int) -> Rows:
    """The same gradient with no id repeated. Unused places have the id `length`, and zeros."""
    ids, count = rows.ids, len(rows.ids)
    ids = jnp.where((ids < 0) | (ids >= length), length, ids)
    ordered = lax.sort(ids, is_stable=False)
    firsts = jnp.searchsorted(ordered, ids, method="scan_unrolled")
    # A GPU would add a row's gradients in any order, so that replicas could round differently.
    add = OPERATIONS["scatter_add"] if jax.default_backend() == "cpu" else add_in_order
    sums = add(jnp.zeros_like(rows.values), jnp.where(ids == length, count, firsts), rows.values)
    is_first = jnp.append(True, ordered[1:] != ordered[:-1])
    return Rows(jnp.where(is_first, ordered, length), sums)


def densify(rows: Rows, length: int, *, repeats: bool = True) -> tuple[jax.Array, jax.Array]:
    """The dense gradient, and how often each row is touched."""

    def add(shape: tuple[int, ...], values: jax.Array) -> jax.Array:
        places = jnp.zeros(shape, values.dtype).at[rows.ids]
        return places.add(
            values, mode="drop", wrap_negative_indices=False, unique_indices=not repeats
        )

    return add((length, *rows.values.shape[1:]), rows.values), add((length,), jnp.float32(1))

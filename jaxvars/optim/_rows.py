"""The row path: updating a table at the cost of the rows that a step has used."""

from typing import NamedTuple

from jaxvars._inner import Spec, context, is_small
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

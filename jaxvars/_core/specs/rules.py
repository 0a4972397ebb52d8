"""The rule table: what each write does, by synchronization, aggregation and context."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.specs.operations import Write
from jaxvars._core.specs.spec import Aggregation, Spec, Synchronization
from jaxvars._support.collectives import COMBINERS
from jaxvars._support.convert import is_half, widened

#: Prefixes the `named_scope` around an aggregated write, so that a hang can name the variable.
WRITE_SCOPE = "write:"

Operands = tuple[jax.Array, ...]
#: Turns a write's operands into those that each copy applies. The last argument names the mapped
#: replica axis; outside replicated code it is None, and per-replica copies are stacked.
Route = Callable[[Spec, Operands, Any], Operands]


def _as_given(spec: Spec, operands: Operands, axis: str | None) -> Operands:
    return operands


def _combined(spec: Spec, operands: Operands, axis: str) -> Operands:
    return tuple(COMBINERS[spec.aggregation].mapped(operand, axis) for operand in operands)


def _gathered(spec: Spec, operands: Operands, axis: str) -> Operands:
    indices, updates = (lax.all_gather(operand, axis, tiled=True) for operand in operands)
    if spec.aggregation is Aggregation.MEAN:
        updates = widened(updates) / lax.axis_size(axis)
    return indices, updates


def _counted_once(spec: Spec, operands: Operands, axis: str | None) -> Operands:
    # Dividing by the number of replicas would lose counts, so replica 0 takes the whole.
    (value,) = operands
    if axis is None:
        replica = jnp.arange(spec.placement.replicas).reshape(-1, *[1] * len(spec.shape))
    else:
        replica = lax.axis_index(axis)
    return (jnp.where(replica == 0, value, jnp.zeros_like(value)),)


@dataclasses.dataclass(frozen=True)
class _Refused:
    why: str


_NO_MERGE = _Refused(
    "the replicas' updates cannot be summed or averaged for this operation. Gather them with "
    "`all_gather` and write in `merge_call`, or use aggregation='only_first_replica'"
)
_NO_ROWS = _Refused("each replica has its own copy of the rows. Scatter inside `strategy.run`")


class Routes(NamedTuple):
    """A row of the table: the route inside a replica, and in cross-replica context."""

    replica: Route | _Refused
    cross_replica: Route | _Refused


_DENSE = "assign assign_add assign_sub"
_ADDITIVE = "scatter_add scatter_sub"
_SCALING = "scatter_mul scatter_div"
_SELECTING = "scatter_min scatter_max scatter_update"
_SCATTERS = f"{_ADDITIVE} {_SCALING} {_SELECTING}"
_ALL = f"{_DENSE} {_SCATTERS}"

# fmt: off
_TABLE: list[tuple[str, str, str, Routes]] = [
    # synchronization, aggregation,             operation,  in a replica,    across replicas
    ("on_write none", "none",                   _ALL,       Routes(_as_given, _as_given)),
    ("on_write none", "only_first_replica",     _ALL,       Routes(_combined, _as_given)),
    ("on_write none", "sum mean",               _DENSE,     Routes(_combined, _as_given)),
    ("on_write none", "sum mean",               _ADDITIVE,  Routes(_gathered, _as_given)),
    ("on_write none", "sum",                    _SCALING,   Routes(_gathered, _as_given)),
    ("on_write none", "mean",                   _SCALING,   Routes(_NO_MERGE, _as_given)),
    ("on_write none", "sum mean",               _SELECTING, Routes(_NO_MERGE, _as_given)),
    ("on_read", "sum",                          _DENSE,     Routes(_as_given, _counted_once)),
    ("on_read", "none mean only_first_replica", _DENSE,     Routes(_as_given, _as_given)),
    ("on_read", " ".join(Aggregation),          _SCATTERS,  Routes(_as_given, _NO_ROWS)),
]
# fmt: on

RULES: dict[tuple[Synchronization, Aggregation, str], Routes] = {
    (Synchronization(synchronization), Aggregation(aggregation), operation): routes
    for synchronizations, aggregations, operations, routes in _TABLE
    for synchronization in synchronizations.split()
    for aggregation in aggregations.split()
    for operation in operations.split()
}


def route(spec: Spec, write: Write, axis: str | None = None, in_replica: bool = False) -> Write:
    """The write that each copy of the variable applies when the code asks for `write`."""
    # Each device computes its own copy of a mirrored variable, and all must round alike.
    mirrored = spec.synchronization is not Synchronization.ON_READ
    copied = mirrored and (axis is not None or spec.placement.replicas > 1)
    in_order = is_half(spec.dtype) or (copied and jnp.issubdtype(spec.dtype, jnp.inexact))
    operation, operands = write.operation, write.operands
    if axis is None and not spec.placement.per_replica:
        return Write(operation, operands, in_order)
    routes = RULES[spec.synchronization, spec.aggregation, operation]
    chosen = routes.replica if in_replica else routes.cross_replica
    if isinstance(chosen, _Refused):
        raise NotImplementedError(
            f"Cannot {operation} {spec.name!r} ({spec.synchronization}, aggregation "
            f"{spec.aggregation}) in {'' if in_replica else 'cross-'}replica context: {chosen.why}."
        )
    with jax.named_scope(f"{WRITE_SCOPE}{spec.name}:"):
        return Write(operation, chosen(spec, operands, axis), in_order)


def as_stored(spec: Spec, value: jax.Array, axis: str | None = None) -> jax.Array:
    """The stored value for which a cross-replica read gives `value`."""
    if axis is None and not spec.placement.per_replica:
        return value
    like = value if axis else jnp.broadcast_to(value, spec.stored_shape)
    return route(spec, Write("assign", (value,)), axis).apply(like)


def aggregate(spec: Spec, stored: jax.Array, axis: str | None = None) -> jax.Array:
    """What a cross-replica read of an `on_read` variable's copies gives."""
    if spec.aggregation is Aggregation.NONE:
        raise ValueError(
            f"{spec.name!r} has one copy per replica and aggregation 'none', so it has no single "
            "value. Read the copies with `strategy.local_results(variable)` or "
            "`state.components(name)`, or declare an aggregation."
        )
    combiner = COMBINERS[spec.aggregation]
    if axis is None:
        return combiner.stacked(stored, stored.ndim - len(spec.stored_shape))
    return combiner.mapped(stored, axis)

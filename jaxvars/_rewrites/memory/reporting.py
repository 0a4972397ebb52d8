"""Telling the user what was done to fit a function, and what stands in the way."""

import collections
from collections.abc import Iterator
from typing import Any

from jax.extend import core

from jaxvars._ir import reasons, walk
from jaxvars._ir.reasons import Reason, Saving
from jaxvars._rewrites.codes.paced import paced_p
from jaxvars._rewrites.memory.cutting.repeating import recomputed_p
from jaxvars._rewrites.memory.estimating import bytes_of
from jaxvars._rewrites.memory.regions import Blocker, Value


def _equations(jaxpr: core.Jaxpr, blocker: Blocker) -> Iterator[tuple[core.JaxprEqn, Any]]:
    """Each equation outside the loops, with the one around it that could not be entered, if any."""
    for eqn in jaxpr.eqns:
        yield eqn, None
        is_open = blocker.enters(eqn) or eqn.primitive is recomputed_p
        for body in () if blocker.is_loop(eqn) else walk.bodies(eqn):
            for inner, closed in _equations(body, blocker):
                yield inner, closed if is_open else eqn


def report_savings(jaxpr: core.Jaxpr, blocker: Blocker) -> None:
    found = collections.Counter[tuple[str, str]]()
    for eqn, _ in _equations(jaxpr, blocker):
        if blocker.is_loop(eqn):
            value, loops = blocker.placed[eqn]
            counts = " and ".join(str(loop.blocks.count) for loop in loops)
            what = f"Computes {_described(value)} in {counts} blocks"
            found[what, reasons.line_of(value.maker)] += 1
        elif eqn.primitive is recomputed_p:
            inner = eqn.params["jaxpr"].eqns
            spares = any(eqn.params["keeps"](e) and not blocker.is_loop(e) for e in inner)
            what = f"Recomputes a run of {len(inner)} operations{' but for its products' * spares}"
            found[what, reasons.line_of(inner[0])] += 1
    for (what, line), count in found.items():
        reasons.report(Saving(what, line, count))


def report_obstacle(jaxpr: core.Jaxpr, blocker: Blocker) -> Reason | None:
    """Say which is the largest value that is left whole, and why."""
    made = [
        (Value(var, eqn), closed)
        for eqn, closed in _equations(jaxpr, blocker)
        for var in eqn.outvars
        if var in blocker.refused or closed or eqn.primitive is not recomputed_p
    ]
    if not made:
        return None
    value, closed = max(made, key=lambda pair: bytes_of([pair[0].var]))
    if closed and closed.primitive is paced_p:
        why = "it is a quantised weight, which its product expands"
    elif closed:
        why = f"it is inside a `{closed.primitive.name}`, which must stay as it is"
    elif value.var in blocker.avoidable:
        why = "blocks of it would not lower the estimate"
    elif value.var not in blocker.refused:
        why = "it is too small a part of the peak to be worth a loop"
    elif eqn := blocker.refused[value.var]:
        line = reasons.line_of(eqn)
        why = reasons.why_whole(eqn) + (f" ({line})" if line else "")
    else:
        why = "it is returned, or carried by a loop"
    cost = f"`limit_memory` leaves {_described(value)} whole"
    reasons.report(reason := Reason(cost, why, reasons.line_of(value.maker)))
    return reason


def _described(value: Value) -> str:
    type_ = walk.aval(value.var)
    return f"a {type_.dtype}{list(type_.shape)}"

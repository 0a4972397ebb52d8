"""What `gradient_aggregation="sum"` means for a loss that is already combined over replicas.

Summing assumes that each replica's loss is its own share of the whole. A `global_mean` is the
whole, on every replica, so summing its gradients would count it once for each.
"""

import warnings
from collections.abc import Container, Iterable
from typing import Any, Literal

import numpy as np
from jax import lax
from jax.extend import core

from jaxvars._core.frames.staging import Staged
from jaxvars._core.jaxprs import walk
from jaxvars._core.jaxprs.program import variables_in
from jaxvars._core.support.convert import is_traced
from jaxvars._core.support.errors import library_depth
from jaxvars._distribute.agreement import input_spreads, may_be_split
from jaxvars._distribute.uniformity import Spread, follow, unifies


def is_whole_loss(loss: Staged, trainables: Container[str]) -> bool:
    """Whether to count a staged loss once, and not once for each replica. In doubt, this warns."""
    kind = _kind(loss, trainables)
    if kind == "mixed":
        _warn("A part of this loss is already combined over the replicas, and a part may not be")
    if kind == "divided":
        _warn(f"This loss is combined over the replicas, and then divided by {_replicas(loss)}")
    return kind == "whole"


def check_gradients(loss: Staged, trainables: Container[str]) -> None:
    """Warn if gradients that the user took of this loss should not be summed."""
    if _kind(loss, trainables) != "share":
        _warn("These gradients may be those of a loss that is already combined over the replicas")


def _kind(
    loss: Staged, trainables: Container[str]
) -> Literal["share", "whole", "divided", "mixed"]:
    """Whether the loss is a replica's share, the whole, the whole over N, or a bit of each."""
    program, jaxpr, axis = loss.main, loss.main.jaxpr, loss.frame.axis or ""
    if _replicas(loss) == 1 or not _unifies(walk.all_equations(jaxpr), axis):
        return "share"
    inputs = input_spreads(loss, program, (), lambda x: may_be_split(x, loss.frame.parent))
    spreads: dict[Any, Spread] = dict(zip(jaxpr.invars, inputs, strict=True))
    constants = dict(zip(jaxpr.invars, program.consts, strict=False))
    keyed = zip(jaxpr.invars[len(program.consts) :], program.keys, strict=True)
    trained = {var for var, key in keyed if key in trainables}  # Values that have a gradient.
    combined: set[core.Var] = set()  # Those that went through a collective, and are now equal.
    divided: set[core.Var] = set()  # Those of them that were then divided by N.
    mixed: set[core.Var] = set()  # What a replica makes of one, other than by using it on its rows.
    for eqn in jaxpr.eqns:
        marks = [Spread.EQUAL if isinstance(x, core.Literal) else spreads[x] for x in eqn.invars]
        operands = set(variables_in(eqn.invars))
        try:
            spreads.update(zip(eqn.outvars, follow(eqn, marks, axis), strict=True))
        except ValueError:  # A collective under a captured condition. `run` knows if it may hang.
            spreads.update(dict.fromkeys(eqn.outvars, Spread.DIFFERENT))
            mixed.update(eqn.outvars)
        if not operands & trained:
            continue
        trained.update(eqn.outvars)
        inner = (e for body in walk.bodies(eqn) for e in walk.all_equations(body))
        if operands & combined or _unifies([eqn, *inner], axis):
            combined.update(x for x in eqn.outvars if spreads[x] is not Spread.DIFFERENT)
        if operands & divided or (
            operands & combined and _divides(eqn, constants, _replicas(loss))
        ):
            divided.update(combined.intersection(eqn.outvars))
        own = [x for x in operands - mixed if spreads[x] is Spread.DIFFERENT]
        if (operands & combined or operands & mixed) and all(walk.aval(x).size == 1 for x in own):
            mixed.update(x for x in eqn.outvars if x not in combined)
    result = set(variables_in(jaxpr.outvars[:1]))
    if result & combined:
        return "divided" if result & divided else "whole"
    return "mixed" if result & mixed else "share"


def _replicas(loss: Staged) -> int:
    return lax.axis_size(loss.frame.axis)


def _unifies(equations: Iterable[core.JaxprEqn], axis: str) -> bool:
    return any(unifies(eqn, axis) for eqn in equations)


def _divides(eqn: core.JaxprEqn, constants: dict[core.Var, Any], count: int) -> bool:
    """Whether `eqn` divides a scalar by the number `count`, or multiplies it by the inverse."""
    wanted = {"div": count, "mul": 1 / count}.get(eqn.primitive.name)
    if wanted is None or walk.aval(eqn.outvars[0]).shape:
        return False
    values = (x.val if isinstance(x, core.Literal) else constants.get(x) for x in eqn.invars)
    return any(x is not None and not is_traced(x) and np.isclose(x, wanted) for x in values)


def _warn(cause: str) -> None:
    warnings.warn(
        f"{cause}. With gradient_aggregation='sum', the combined part counts once for each "
        "replica. Make the whole loss a plain mean, and use gradient_aggregation='mean'.",
        stacklevel=library_depth(),
    )

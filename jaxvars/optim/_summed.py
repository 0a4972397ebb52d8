"""What `gradient_aggregation="sum"` means for a loss that is already combined over replicas.

Summing assumes that each replica's loss is its own share of the whole. A `global_mean` is the
whole, on every replica, so summing its gradients would count it once for each.
"""

import warnings
from collections.abc import Container, Iterable
from typing import Any

from jax.extend import core

from jaxvars._core import walk
from jaxvars._core.convert import is_traced
from jaxvars._core.errors import library_depth
from jaxvars._core.program import variables_in
from jaxvars._core.staging import Staged
from jaxvars._distribute.agreement import input_spreads
from jaxvars._distribute.uniformity import Spread, follow, unifies

#: The operations through which a term stays a term of the loss.
_LINEAR = frozenset("add add_any sub neg mul div select_n convert_element_type".split())


def is_whole_loss(staged: Staged, trainables: Container[str], axis: str) -> bool:
    """Whether a staged loss was combined over the replicas, and is the same on all of them.

    If only a term of it may be, neither a sum nor a mean is right, and this warns.
    """
    program, jaxpr = staged.main, staged.main.jaxpr
    if not _unifies(walk.all_equations(jaxpr), axis):
        return False
    # Nothing here says which captured arrays the caller has split, so any may differ.
    inputs = input_spreads(staged, program, (), const_differs=is_traced)
    spreads: dict[Any, Spread] = dict(zip(jaxpr.invars, inputs, strict=True))
    keyed = zip(jaxpr.invars[len(program.consts) :], program.keys, strict=True)
    trained = {var for var, key in keyed if key in trainables}  # Values that have a gradient.
    combined: set[core.Var] = set()  # Those that went through a collective, and are now equal.
    terms: set[core.Var] = set()  # Scalars that have one of those as a term.
    for eqn in jaxpr.eqns:
        marks = [Spread.EQUAL if isinstance(x, core.Literal) else spreads[x] for x in eqn.invars]
        operands, unclear = set(variables_in(eqn.invars)), False
        try:
            spreads.update(zip(eqn.outvars, follow(eqn, marks, axis), strict=True))
        except ValueError:  # A collective under a captured condition. `run` knows if it may hang.
            spreads.update(dict.fromkeys(eqn.outvars, Spread.DIFFERENT))
            unclear = True
        if not operands & trained:
            continue
        trained.update(eqn.outvars)
        inner = (e for body in walk.bodies(eqn) for e in walk.all_equations(body))
        if operands & combined or _unifies([eqn, *inner], axis):
            combined.update(x for x in eqn.outvars if spreads[x] is not Spread.DIFFERENT)
        if unclear or (eqn.primitive.name in _LINEAR and (operands & combined or operands & terms)):
            terms.update(x for x in eqn.outvars if not walk.aval(x).shape)
    loss = set(variables_in(jaxpr.outvars[:1]))
    if loss & terms and not loss & combined:
        warn_of_sum(
            "A part of this loss is already combined over the replicas, and a part may not be"
        )
    return bool(loss & combined)


def _unifies(equations: Iterable[core.JaxprEqn], axis: str) -> bool:
    return any(unifies(eqn, axis) for eqn in equations)


def warn_of_sum(cause: str) -> None:
    warnings.warn(
        f"{cause}. With gradient_aggregation='sum', the combined part counts once for each "
        "replica. Make the whole loss a mean, and use gradient_aggregation='mean'.",
        stacklevel=library_depth(),
    )

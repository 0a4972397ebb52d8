"""Backward slices: the equations that some outputs need, effects and writes to refs included."""

import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval
from jax.ref import AbstractRef

from jaxvars._ir import walk


def needed(
    eqns: Sequence[core.JaxprEqn],
    outputs: Sequence[Any],
    *,
    effects: bool = False,
    given: Container[core.Var] = (),
) -> tuple[list[core.JaxprEqn], set[core.Var]]:
    """The equations that `outputs` need, or that have `effects`, and the variables they use.

    What is `given` need not be computed.
    """
    kept, live = [], set(variables_in(outputs))
    for eqn in reversed(eqns):
        is_used = any(var in live and var not in given for var in affected_by(eqn))
        if is_used or (effects and has_side_effects(eqn)):
            kept.append(eqn)
            live.update(variables_in(eqn.invars))
    return kept[::-1], live


def needed_by_each(
    eqns: Sequence[core.JaxprEqn],
    outputs: Sequence[Any],
    computes: Callable[[core.JaxprEqn, int], bool] = lambda eqn, by: True,
) -> tuple[list[tuple[core.JaxprEqn, int]], dict[core.Var, int]]:
    """`needed`, for each output by itself but in one pass.

    With each equation and variable goes the set of outputs that need it, as a number with one bit
    for each. Unless `computes(eqn, that set)`, the results of `eqn` count as given.
    """
    kept, live = [], dict[core.Var, int]()

    def add(atoms: Sequence[Any], by: int) -> None:
        live.update({var: live.get(var, 0) | by for var in variables_in(atoms)})

    for position, output in enumerate(outputs):
        add([output], 1 << position)
    for eqn in reversed(eqns):
        if (by := union(live.get(var, 0) for var in affected_by(eqn))) and computes(eqn, by):
            kept.append((eqn, by))
            add(eqn.invars, by)
    return kept[::-1], live


def union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def members(bits: int, of: Sequence[Any]) -> Iterator[Any]:
    """The items at the positions whose bits are set."""
    while bits:
        yield of[(bits & -bits).bit_length() - 1]
        bits &= bits - 1


def inputs_needed(jaxpr: core.Jaxpr, wanted: Sequence[bool]) -> list[bool]:
    """For each input, whether the wanted outputs depend on it. This sees into loops and refs."""
    return partial_eval.dce_jaxpr(jaxpr, wanted)[1]


def conditions(jaxpr: core.Jaxpr) -> dict[core.Var, list[Any]]:
    """The inputs that are needed only if some `cond` is true, with those conditions."""
    tests: dict[core.Var, list[Any]] = {var: [] for var in jaxpr.invars}
    eqns, live = needed(jaxpr.eqns, jaxpr.outvars)
    always = set(variables_in(jaxpr.outvars))
    for eqn in eqns:
        operands = eqn.invars
        if isinstance(cond := walk.opened(eqn), walk.Cond):
            used = inputs_needed(cond.branches[0].jaxpr, [var in live for var in eqn.outvars])
            operands = [operands[0], *itertools.compress(operands[1:], used)]
            for var in tests.keys() & variables_in(eqn.invars):
                tests[var].append(eqn.invars[0])
        always.update(variables_in(operands))
    return {var: own for var, own in tests.items() if var not in always}


def enclosed(
    like: core.Jaxpr, eqns: Sequence[core.JaxprEqn], outputs: Sequence[core.Var]
) -> core.Jaxpr:
    """A jaxpr of equations that have no effects. Its inputs are what they take from outside."""
    made = {var for eqn in eqns for var in eqn.outvars}
    used = dict.fromkeys(var for eqn in eqns for var in variables_in(eqn.invars))
    inputs = [var for var in used if var not in made]
    return like.replace(
        constvars=[], invars=inputs, outvars=list(outputs), eqns=list(eqns), effects=set()
    )


def last_uses(jaxpr: core.Jaxpr) -> dict[core.Var, int]:
    """For each variable that is used: the place of its last user. An output's is past the end."""
    last = {var: place for place, eqn in enumerate(jaxpr.eqns) for var in variables_in(eqn.invars)}
    return last | dict.fromkeys(variables_in(jaxpr.outvars), len(jaxpr.eqns))


def affected_by(eqn: core.JaxprEqn) -> Sequence[Any]:
    """The variables whose values may depend on `eqn`: its results, and the refs that it takes."""
    if not eqn.effects:
        return eqn.outvars
    return [*eqn.outvars, *(x for x in eqn.invars if isinstance(x.aval, AbstractRef))]


def sources_of_first_output(jaxpr: core.Jaxpr) -> list[bool]:
    """For each output, whether the first one is computed from it."""
    _, sources = needed(jaxpr.eqns, jaxpr.outvars[:1])
    return [not isinstance(atom, core.Literal) and atom in sources for atom in jaxpr.outvars]


def has_side_effects(eqn: core.JaxprEqn) -> bool:
    # JAX also records the use of a mapped axis as an effect, but an unused collective can go.
    return any(not isinstance(effect, _axis_effects()) for effect in eqn.effects)


@functools.cache
def _axis_effects() -> tuple[type, ...]:
    """The class of that effect, which JAX does not publish."""
    with jax.core.eval_context():
        trace = jax.make_jaxpr(lambda: lax.axis_index("probe"), axis_env=[("probe", 1)])()
    return tuple(map(type, trace.effects))


def variables_in(atoms: Sequence[Any]) -> Iterator[core.Var]:
    return (atom for atom in atoms if not isinstance(atom, core.Literal))

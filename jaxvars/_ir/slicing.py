"""Backward slices: the equations that some outputs need, effects and writes to refs included."""

import functools
from collections.abc import Container, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.ref import AbstractRef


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

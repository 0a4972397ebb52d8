"""Telling what may run more than once."""

from jax.extend import core

from jaxvars._ir import walk
from jaxvars._ir.primitives import UNPREDICTABLE, is_known
from jaxvars._rewrites import custom_rules

#: Stands for its `jaxpr` under a `remat` that saves the results of the equations that it `keeps`.
recomputed_p = core.Primitive("jaxvars_recomputed")
recomputed_p.multiple_results = True


def can_repeat(eqn: core.JaxprEqn) -> bool:
    """Not an effect, a collective or a callback, each of which happens once, even in a rule."""
    return all(_is_pure(x) and _has_pure_rules(x) for x in (eqn, *walk.inside(eqn)))


def _is_pure(eqn: core.JaxprEqn) -> bool:
    is_understood = is_known(eqn) or eqn.primitive is recomputed_p or walk.expands(eqn)
    return is_understood and not eqn.effects and eqn.primitive.name not in UNPREDICTABLE


def _has_pure_rules(eqn: core.JaxprEqn) -> bool:
    if not custom_rules.mode_of(eqn) or custom_rules.is_jaxs_own(eqn):
        return True
    try:
        rule = custom_rules.derivative(eqn)
    except Exception:  # The call may never be differentiated.
        return False
    return all(map(_is_pure, walk.all_equations(rule.jaxpr)))

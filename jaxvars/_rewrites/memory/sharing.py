"""Telling equal layers apart from the others, so that JAX traces and differentiates one of them."""

import contextlib
import functools
from collections.abc import Callable, Hashable

from jax.extend import core

from jaxvars._ir.structure import structure
from jaxvars._rewrites import custom_rules


def keyer() -> Callable[[core.Jaxpr], Hashable]:
    """A function that gives one key to jaxprs that have the same values and derivatives."""
    return functools.partial(structure, of_rules=functools.cache(_of_rules))


def _of_rules(eqn: core.JaxprEqn) -> Hashable:
    # A backward rule is Python that has yet to run, so nothing is known to equal it.
    if custom_rules.mode_of(eqn) == "jvp":
        with contextlib.suppress(Exception):  # The call may never be differentiated.
            if not (rule := custom_rules.derivative(eqn)).consts:
                return structure(rule.jaxpr, _place_of_rules)
    return eqn


def _place_of_rules(eqn: core.JaxprEqn) -> Hashable:
    """Within a rule, which may call its own function without end. A user's may be a closure."""
    if not custom_rules.is_jaxs_own(eqn):
        return eqn
    return eqn.params["call_jaxpr"].jaxpr.debug_info.func_src_info

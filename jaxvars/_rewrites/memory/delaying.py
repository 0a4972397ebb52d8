"""Making a recomputation wait for its cotangent, where XLA would not.

Before JAX 0.12, XLA's CPU backend drops a `remat`'s barrier before it orders the operations. It
then recomputes all unrolled layers at once, and nothing is saved. So after the gradient has been
taken, each stretch gets its activations in a way that seems to depend on its cotangent.
"""

import functools
from collections.abc import Callable, Container
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import walk
from jaxvars._ir.rebuild import call_changed, substituted
from jaxvars._ir.walk import is_inexact
from jaxvars._rewrites.memory.estimating import is_old_cpu
from jaxvars._rewrites.memory.recomputing import POLICY


def recomputes_too_early(jaxpr: core.Jaxpr) -> bool:
    """Whether the gradient of `jaxpr` would."""
    return is_old_cpu() and any(map(_remats_of, jaxpr.eqns))


def with_late_recomputation(fn: Callable[[Any], Any], operand: Any) -> Any:
    """`fn(operand)`, which takes a gradient."""

    def change(jaxpr: core.Jaxpr) -> core.Jaxpr:
        made = {var for eqn in jaxpr.eqns for var in eqn.outvars}
        late = {x for x in jaxpr.eqns if any(e.params["differentiated"] for e in _remats_of(x))}
        return substituted(
            jaxpr,
            lambda eqn: functools.partial(_delayed, eqn, made) if eqn in late else None,
            skip=lambda eqn: True,
        )

    return call_changed(fn, [operand], change)


def _remats_of(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    eqns = eqn.params["jaxpr"].eqns if eqn.primitive is primitives.jit_p else [eqn]
    return [x for x in eqns if x.params.get("policy") is POLICY]


def _delayed(eqn: core.JaxprEqn, made: Container[core.Var], *operands: Any) -> Any:
    """The operands that were `made` in the step all wait for each other. Weights are not copied."""
    atoms = enumerate(eqn.invars)
    tied = [i for i, x in atoms if isinstance(x, core.Var) and x in made and is_inexact(x)]
    firsts = (operands[i].ravel()[:1].real.sum().astype(jnp.float32) for i in tied)
    never = ((total := sum(firsts, jnp.float32(0))) < 0) & (total > 0)
    late = {i: jnp.where(never, jnp.zeros_like(operands[i]), operands[i]) for i in tied}
    return walk.bind(eqn, *(late.get(i, x) for i, x in enumerate(operands)))

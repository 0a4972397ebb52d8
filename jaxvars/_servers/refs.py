"""Turning the refs of a flat trace into values.

A write to a ref has no result, so a pass that follows results backwards would leave it out. Here
each equation that uses refs takes their contents instead, and returns their new contents.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.ref import AbstractRef

from jaxvars._ir import walk


def is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, AbstractRef)


def uses_refs(eqn: core.JaxprEqn) -> bool:
    return any(map(is_ref, (*eqn.invars, *eqn.outvars)))


def without_refs(eqns: Sequence[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """Equations that compute the same results as `eqns`, which make all the refs that they use."""
    contents: dict[core.Var, core.Var] = {}
    return [_on_contents(eqn, contents) if uses_refs(eqn) else eqn for eqn in eqns]


def _on_contents(eqn: core.JaxprEqn, contents: dict[core.Var, core.Var]) -> core.JaxprEqn:
    """`eqn` as a pure call. This updates `contents`, which has each ref's latest value."""
    given: list[Any] = list(dict.fromkeys(filter(is_ref, eqn.invars)))
    arrays = [atom for atom in eqn.invars if not is_ref(atom)]
    remaining = [] if eqn.primitive.name in ("freeze", "free_ref") else given
    targets = [*eqn.outvars, *remaining]

    def call(old: list[Any], values: list[Any]) -> list[Any]:
        refs, rest = dict(zip(given, map(jax.new_ref, old), strict=True)), iter(values)
        results = walk.bind(eqn, *(refs[x] if is_ref(x) else next(rest) for x in eqn.invars))
        every = [*walk.listed(eqn, results), *(refs[ref] for ref in remaining)]
        return [x[...] if is_ref(var) else x for var, x in zip(targets, every, strict=True)]

    old = [contents[ref] for ref in given]
    types = ([atom.aval for atom in atoms] for atoms in (old, arrays))
    (pure,) = jax.make_jaxpr(jax.jit(call))(*types).eqns
    outvars = []
    for var, new in zip(targets, pure.outvars, strict=True):
        if is_ref(var):
            contents[var] = var = core.Var(new.aval)
        outvars.append(var)
    return pure.replace(invars=[*old, *arrays], outvars=outvars, source_info=eqn.source_info)

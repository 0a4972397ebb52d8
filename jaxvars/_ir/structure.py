"""A key that is equal for jaxprs that compute the same, wherever they were traced."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._support.convert import is_key

_CUSTOM_DERIVATIVES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)

#: Gives a key for the rules of a custom derivative.
OfRules = Callable[[core.JaxprEqn], Hashable]


def structure(jaxpr: core.Jaxpr, of_rules: OfRules = lambda eqn: None) -> Hashable:
    """A custom derivative's rules are new on every trace, so by default they do not count."""
    numbers: dict[core.Var, int] = {}

    def define(variables: Any) -> Hashable:
        for var in variables:
            numbers[var] = len(numbers)
        return tuple(var.aval for var in variables)

    def use(atoms: Any) -> Hashable:
        return tuple(
            (x.aval, _digest(x.val)) if isinstance(x, core.Literal) else numbers[x] for x in atoms
        )

    parts = [define([*jaxpr.constvars, *jaxpr.invars])]
    for eqn in jaxpr.eqns:
        params = eqn.params
        if eqn.primitive in _CUSTOM_DERIVATIVES:
            params = {"call_jaxpr": params["call_jaxpr"], "rules": of_rules(eqn)}
        frozen = _frozen(params, of_rules)
        parts.append((eqn.primitive, frozen, eqn.ctx, use(eqn.invars), define(eqn.outvars)))
    return (*parts, use(jaxpr.outvars))


def _frozen(param: Any, of_rules: OfRules) -> Any:
    if isinstance(param, core.ClosedJaxpr):
        return structure(param.jaxpr, of_rules), tuple(map(_digest, param.consts))
    if isinstance(param, core.Jaxpr):
        return structure(param, of_rules)
    if isinstance(param, dict):
        return tuple((key, _frozen(value, of_rules)) for key, value in param.items())
    if isinstance(param, tuple | list):
        return tuple(_frozen(value, of_rules) for value in param)
    if isinstance(param, np.ndarray | jax.Array):
        return _digest(param)
    try:
        hash(param)
    except TypeError:
        return object()  # Equal to nothing.
    return type(param), param


def _digest(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and is_key(value.dtype):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes(), digest_size=16).digest()

"""Compiling staged programs, once for each structure.

An eager `strategy.run` traces its function on every call, so that it never acts on stale Python
state. `jax.jit` would compile each of those traces anew, as it caches by function identity.
"""

import collections
import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import walk
from jaxvars._ir.program import Program
from jaxvars._support.convert import is_key

_CAPACITY = 256
_compiled: collections.OrderedDict[Hashable, Callable[..., Any]] = collections.OrderedDict()
_lock = threading.Lock()

# Only the primal computation of these runs, and their derivative rules are new on every trace.
_CUSTOM_DERIVATIVES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


def needs_compiling(jaxpr: core.Jaxpr) -> bool:
    """Whether evaluating `jaxpr` operation by operation would compile part of it every time."""
    used = {eqn.primitive for eqn in walk.all_equations(jaxpr)}
    return any(x in walk.CONTROL_FLOW or x.name == "shard_map" for x in used)


def compile_once(
    fn: Callable[..., Any], program: Program, closure: Hashable = (), *, donate: bool = False
) -> Callable[..., Any]:
    """`lambda *inputs: fn(program, *inputs)`, compiled once for all programs of one structure.

    The program's constants are passed as arguments. `closure` stands for whatever else `fn` uses.
    With `donate`, the results may take over the memory of the first input.
    """
    bare = program.with_consts(())

    def run(consts: Sequence[Any], *inputs: Any) -> Any:
        return fn(bare.with_consts(consts), *inputs)

    run.__name__ = fn.__name__  # For profiles.
    inputs = (tuple(bare.keys), tuple(bare.positions))
    key = (fn.__code__, _structure(bare.jaxpr), inputs, closure, donate)
    with _lock:
        compiled = _compiled.setdefault(key, jax.jit(run, donate_argnums=(1,) if donate else ()))
        _compiled.move_to_end(key)
        if len(_compiled) > _CAPACITY:
            _compiled.popitem(last=False)
    return functools.partial(compiled, program.consts)


def _structure(jaxpr: core.Jaxpr) -> Hashable:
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
            params = {"call_jaxpr": params["call_jaxpr"]}
        parts.append((eqn.primitive, _frozen(params), use(eqn.invars), define(eqn.outvars)))
    return (*parts, use(jaxpr.outvars))


def _frozen(param: Any) -> Any:
    if isinstance(param, core.ClosedJaxpr):
        return _structure(param.jaxpr), tuple(map(_digest, param.consts))
    if isinstance(param, core.Jaxpr):
        return _structure(param)
    if isinstance(param, dict):
        return tuple((key, _frozen(value)) for key, value in param.items())
    if isinstance(param, tuple | list):
        return tuple(map(_frozen, param))
    if isinstance(param, np.ndarray | jax.Array):
        return _digest(param)
    try:
        hash(param)
    except TypeError:
        return object()  # Equal to nothing, so the program is compiled again.
    return type(param), param


def _digest(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and is_key(value.dtype):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes(), digest_size=16).digest()

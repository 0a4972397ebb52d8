"""Compiling staged programs, once for each structure.

An eager `strategy.run` traces its function on every call, so that it never acts on stale Python
state. `jax.jit` would compile each of those traces anew, as it caches by function identity.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxvars._ir import walk
from jaxvars._ir.program import Program
from jaxvars._ir.structure import structure

_CAPACITY = 256
_compiled: collections.OrderedDict[Hashable, Callable[..., Any]] = collections.OrderedDict()
_lock = threading.Lock()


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
    key = (fn.__code__, structure(bare.jaxpr), inputs, closure, donate)
    with _lock:
        compiled = _compiled.setdefault(key, jax.jit(run, donate_argnums=(1,) if donate else ()))
        _compiled.move_to_end(key)
        if len(_compiled) > _CAPACITY:
            _compiled.popitem(last=False)
    return functools.partial(compiled, program.consts)

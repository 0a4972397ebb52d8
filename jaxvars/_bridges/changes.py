"""Telling which variables a call changed, and which it only passed along.

Flax's transformations take every variable in and give every variable back, so a variable that was
only read comes out of `nnx.jit` or `linen.remat` as a new array. The call's jaxpr shows which it
is. An array counts as changed unless it is proved to be the same one, so no write is ever missed.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from jax.extend import core

from jaxvars._core.frames import context
from jaxvars._core.frames.staging import stage
from jaxvars._core.frames.store import current_frame
from jaxvars._core.jaxprs import walk
from jaxvars._core.support.convert import is_key, is_traced
from jaxvars._core.support.trees import is_array

K = TypeVar("K")
#: Each variable's value before a call, and after it.
Pairs = Mapping[K, tuple[Any, Any]]

#: Primitives that call one jaxpr on their operands, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def changed(pairs: Pairs[K], call_again: Callable[[], Pairs[K]]) -> dict[K, Any]:
    """The new values among `pairs`. If that is in doubt, `call_again` is traced, but never run."""
    # Ordered, so that JAX can flatten it without sorting keys that mix numbers and names.
    new = OrderedDict((key, after) for key, (before, after) in pairs.items() if after is not before)
    doubtful = [key for key in new if all(map(is_array, pairs[key]))]
    if not doubtful:
        return new

    def both_ends() -> list[Any]:
        again = call_again()
        return [value for key in doubtful for value in again[key]]

    # An NNX module may use jaxvars itself. This trace's declarations and writes are thrown away.
    with context.scope("a second trace of a Flax module", sharing=True):
        trace = stage(current_frame(), both_ends).trace
    sources = _sources(trace.jaxpr)
    constants = dict(zip(trace.jaxpr.constvars, trace.consts, strict=True))
    for key, before, after in zip(doubtful, sources[::2], sources[1::2], strict=False):
        if before is after or _equal_constants(before, after, constants):
            del new[key]
    return new


def _sources(jaxpr: Any) -> list[Any]:
    """For each output, the earliest variable or literal in `jaxpr` that has the same value."""
    same: dict[Any, Any] = {}
    transposed: dict[Any, tuple[Any, Sequence[int]]] = {}

    def source(atom: Any) -> Any:
        return atom if isinstance(atom, core.Literal) else same.get(atom, atom)

    for eqn in jaxpr.eqns:
        operands = [source(atom) for atom in eqn.invars]
        if eqn.primitive.name == "transpose" and not isinstance(operands[0], core.Literal):
            # To map or scan over another axis, Flax moves it to the front and then back.
            start, order = transposed.get(operands[0], (operands[0], range(operands[0].aval.ndim)))
            order = [order[axis] for axis in eqn.params["permutation"]]
            transposed[eqn.outvars[0]] = start, order
            if order == sorted(order):
                same[eqn.outvars[0]] = start
            continue
        for result, options in zip(eqn.outvars, _forwarded(eqn), strict=False):
            picked = [None if option is None else operands[option] for option in options]
            if picked[0] is not None and all(atom is picked[0] for atom in picked):
                same[result] = picked[0]
    return [source(atom) for atom in jaxpr.outvars]


def _forwarded(eqn: Any) -> Sequence[Sequence[int | None]]:
    """For each result, the positions of the operands that it may be. None is any other value."""
    name = eqn.primitive.name
    if name in _CALLS:
        return [[position] for position in _inputs_returned(eqn.params[_CALLS[name]])]
    if name == "call_hi_primitive":
        return [[position] for position in _forwarded_by_remat3(eqn)]
    if name == "select_n":  # What `cond` becomes under `vmap`.
        return [range(1, len(eqn.invars))]
    if name == "cond":
        branches = (_inputs_returned(branch, offset=1) for branch in eqn.params["branches"])
        return list(zip(*branches, strict=True))
    if name == "while":
        returned = _inputs_returned(eqn.params["body_jaxpr"], offset=eqn.params["cond_nconsts"])
        return _carried(returned, range(len(eqn.invars) - len(eqn.outvars), len(eqn.invars)))
    if name == "scan":
        return _forwarded_by_scan(eqn)
    return []


def _forwarded_by_remat3(eqn: Any) -> list[int | None]:
    """With `jax_remat3` on, `jax.checkpoint` keeps its jaxpr in an object among the parameters."""
    for operation in eqn.params.values():
        if type(operation).__name__ == "RematTraced" and hasattr(operation, "jaxpr"):
            body = _opened(operation.jaxpr)
            if (len(body.invars), len(body.outvars)) == (len(eqn.invars), len(eqn.outvars)):
                return _inputs_returned(body)
    return []


def _forwarded_by_scan(eqn: Any) -> list[list[int | None]]:
    carry, returned = walk.scan_carry(eqn), _inputs_returned(eqn.params["jaxpr"])
    stacked = [None if x is None or x < carry.stop else x for x in returned[len(carry) :]]
    return [*_carried(returned[: len(carry)], carry), *([position] for position in stacked)]


def _carried(returned: Sequence[int | None], carry: range) -> list[list[int | None]]:
    """A loop's result is its start or what the body returns, if that is itself or a constant.

    Another part of the carry may start as the same array, and then change.
    """
    return [
        [own, x if x is not None and (x == own or x < carry.start) else None]
        for own, x in zip(carry, returned, strict=True)
    ]


def _inputs_returned(jaxpr: Any, offset: int = 0) -> list[int | None]:
    """For each output, the position of the input that it is, counted from `offset`, or None."""
    jaxpr = _opened(jaxpr)
    positions = {id(var): position for position, var in enumerate(jaxpr.invars, offset)}
    return [positions.get(id(atom)) for atom in _sources(jaxpr)]


def _opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _equal_constants(first: Any, second: Any, constants: Mapping[Any, Any]) -> bool:
    """Whether both are known arrays, and equal. A trace may record one such array several times."""
    a, b = (x.val if isinstance(x, core.Literal) else constants.get(x) for x in (first, second))
    if a is None or b is None or is_traced(a) or is_traced(b) or is_key(first.aval.dtype):
        return False
    return first.aval.dtype == second.aval.dtype and np.array_equal(a, b)

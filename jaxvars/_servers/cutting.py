"""Cutting a step in two: what a worker computes and pushes, and what the servers then compute.

A server evaluates each write to a shared variable on its *current* values, so that no other
worker's write is lost. It goes back through the step as far as the worker's own work: a gradient, a
loss, or what the model has made of the batch.
"""

import collections
import functools
import itertools
import operator
import warnings
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._core.frames.marks import Mark
from jaxvars._ir import walk
from jaxvars._ir.propagate import Analysis
from jaxvars._ir.rebuild import substituted
from jaxvars._ir.slicing import inputs_needed, members, needed_by_each, union, variables_in
from jaxvars._servers.tracing import Trace, is_mark, line_of, marks_inside
from jaxvars._support.errors import library_depth

_HEAVY = {primitives.dot_general_p, primitives.conv_general_dilated_p}


class Need(NamedTuple):
    """The write of each of some variables needs the current value of each of some others."""

    writes: set[str]
    values: set[str]


class Cut(NamedTuple):
    #: The key of each value that workers push.
    messages: dict[core.Var, str]
    #: The shared variables that are written.
    written: list[str]
    needs: list[Need]


class _Sources(NamedTuple):
    """What a value is computed from, looking back no further than a push.

    A set of variables is a number, with one bit for each shared variable that the step writes.
    """

    variables: int = 0
    #: Those of them that reach it without going through a matrix product with the batch.
    direct: int = 0
    #: Whether it depends on anything that only the worker has, such as the batch.
    batch: bool = False
    pushed: bool = False
    #: The worker's arrays that reach it without being reduced to a scalar: a gradient by its
    #: variable's name, and any other as None.
    arrays: frozenset[str | None] = frozenset()


class _Origins(Analysis[_Sources]):
    """The sources of each value in a step. `bits` has the bit of each variable."""

    nothing = _Sources()

    def __init__(self, trace: Trace, bits: dict[str, int]) -> None:
        super().__init__()
        self._bits = bits
        for var, key in trace.inputs.items():
            own = _Sources(batch=True, arrays=frozenset([None] if walk.aval(var).shape else []))
            self.known[var] = _Sources(bits[key], bits[key]) if key in bits else own
        self.propagate(trace.jaxpr, [])

    def transfer(self, eqn: core.JaxprEqn, inputs: list[_Sources]) -> list[_Sources]:
        parts = zip(self.nothing, *inputs, strict=True)
        of = _Sources(*(functools.reduce(operator.or_, part) for part in parts))
        if _is_push(eqn):
            of = _Sources(pushed=True, arrays=frozenset([eqn.params.get("name")]))
        elif is_mark(eqn, Mark.ROWS):  # The server of some rows must pick out its own.
            table = self._bits.get(eqn.params["name"], 0)
            of = of._replace(variables=of.variables | table, direct=of.direct | table)
        elif of.batch and _is_heavy(eqn):
            of = of._replace(direct=0)
        if not any(walk.aval(var).shape for var in eqn.outvars):
            of = of._replace(arrays=frozenset())
        elif len(of.arrays) > 1:  # Which ones does not matter, and the sets would keep growing.
            of = of._replace(arrays=frozenset([None]))
        return [of] * len(eqn.outvars)


def cut_step(trace: Trace) -> Cut:
    names = list(filter(trace.is_shared, trace.writes))
    bits = {name: 1 << i for i, name in enumerate(names)}
    marks = (eqn for eqn in trace.jaxpr.eqns if is_mark(eqn, Mark.PUSH))
    weights = union(bits.get(eqn.params["name"], 0) for eqn in marks)  # Those with a gradient.
    sources = _Origins(trace, bits)

    def is_for_server(eqn: core.JaxprEqn, fed: int) -> bool:
        return _is_for_server(eqn, sources[eqn.outvars[0]], fed, weights)

    # With each equation and value go the variables whose writes a server computes from it.
    writes = [trace.writes[name] for name in names]
    on_servers, feeds = needed_by_each(trace.jaxpr.eqns, writes, is_for_server)
    for eqn, fed in on_servers:
        if (of := sources[eqn.outvars[0]]).batch and _is_heavy(eqn):
            _warn_of_repeating(next(members(of.variables & fed, names)), eqn)
            break
    made_on_servers = {*trace.consts, *(var for eqn, _ in on_servers for var in eqn.outvars)}
    # Grouped, since under a norm of all updates there are as many pairs as variables squared.
    values_for = collections.defaultdict[int, set[str]](set)
    messages: dict[core.Var, str] = {}
    replaced = union(bits.values())  # Those of which a server does not use the old value.
    for var, fed in feeds.items():
        if own := bits.get(trace.inputs.get(var, "")):
            values_for[fed & ~own].add(trace.inputs[var])
            replaced &= ~(fed & own)
        elif var not in made_on_servers:
            messages[var] = f":message{len(messages)}"
    for eqn in filter(_is_push, trace.jaxpr.eqns):
        for name in members(_carried_through(eqn, sources, feeds, replaced), names):
            raise ValueError(
                f"The new value of {name!r} is made from its old one in the `{eqn.primitive}` at "
                f"{line_of(eqn)}, which also computes a gradient. A worker does that on the value "
                "that it pulled, so it would undo the others' writes. Compute only the change in "
                "there, and apply it afterwards, as with `assign_add`."
            )
    needs = [Need(set(members(fed, names)), values) for fed, values in values_for.items()]
    return Cut(messages, names, needs)


def _carried_through(
    eqn: core.JaxprEqn, sources: _Origins, feeds: dict[core.Var, int], among: int
) -> int:
    """The variables whose old values go through `eqn` into their own writes, past its pushes."""
    operands = list(dict.fromkeys(variables_in(eqn.invars)))
    among &= union(sources[var].variables for var in operands)
    suspects = [(var, fed) for var in eqn.outvars if (fed := feeds.get(var, 0) & among)]
    if not suspects or is_mark(eqn, Mark.PUSH):
        return 0
    alone = walk.bodies(eqn)[0].replace(
        constvars=[], invars=operands, outvars=eqn.outvars, eqns=[eqn], effects=set()
    )
    alone = substituted(alone, lambda e: jnp.zeros_like if is_mark(e, Mark.PUSH) else None)
    carried = 0
    for result, fed in suspects:
        used = inputs_needed(alone, [var is result for var in eqn.outvars])
        carried |= fed & union(sources[x].variables for x in itertools.compress(operands, used))
    return carried


def _is_for_server(eqn: core.JaxprEqn, of: _Sources, fed: int, weights: int) -> bool:
    """Whether a server evaluates `eqn`, which is made `of` these and goes into the writes `fed`."""
    if _is_push(eqn):
        return False
    if of.variables & fed:  # `count + 1`. On a pulled count, it would undo the writes made since.
        return True
    if of.variables and of.batch:  # `(x - mean) / count` is the server's, `x + bias` the model's.
        return bool(of.direct & ~weights)
    if of.variables:  # `rate(iterations)`, or the new weight that a moving average follows.
        return True
    if not (of.batch or of.pushed):  # A constant.
        return True
    # `gradient ** 2`, or the worker would push both. The norm of all gradients is the worker's.
    return len(of.arrays) == 1 and None not in of.arrays


def _is_push(eqn: core.JaxprEqn) -> bool:
    return is_mark(eqn, Mark.PUSH) or any(True for _ in marks_inside(eqn, Mark.PUSH))


def _is_heavy(eqn: core.JaxprEqn) -> bool:
    return any(e.primitive in _HEAVY for e in (eqn, *walk.inside(eqn)))


def _warn_of_repeating(name: str, eqn: core.JaxprEqn) -> None:
    warnings.warn(
        f"The new value of {name!r} depends on its old one through the `{eqn.primitive}` at "
        f"{line_of(eqn)}, so its server repeats that on each batch, for all workers in turn. To "
        "leave it to the workers, use `jv.grad` for a gradient, write the variable outside any "
        "loop, or make it on_read.",
        stacklevel=library_depth(),
    )

"""Finding, at trace time, which parts of a loss are a replica's own share, and which are whole."""

import enum
import functools
import operator
from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxvars._core.frames.staging import Staged
from jaxvars._distribute.agreement import input_spreads, may_be_split
from jaxvars._distribute.uniformity import Spread, follow, unifies
from jaxvars._ir import walk
from jaxvars._ir.propagate import Analysis
from jaxvars._support.convert import is_key, is_traced


class Is(enum.Flag):
    """What is known about a value in a loss."""

    #: It may differ between replicas. With `FROM_ROWS`, it comes from an array that does.
    OWN = enum.auto()
    FROM_ROWS = enum.auto()
    #: It has a gradient.
    TRAINED = enum.auto()
    #: Its gradient goes through a collective, which made it the same on all replicas.
    COMBINED = enum.auto()
    #: A replica made it of a combined value, other than by using that on its rows or its share.
    MIXED = enum.auto()
    #: It is the same on all replicas, and was divided by their number, as if to make a share.
    DIVIDED = enum.auto()
    #: It is a constant: the number of replicas, or the inverse of that.
    COUNT = enum.auto()
    INVERSE = enum.auto()


NOTHING = Is(0)
#: A loss that is either of these is more than a replica's share.
NO_SHARE = Is.COMBINED | Is.MIXED


class Facts(Analysis[Is]):
    """Follows `Is` through a jaxpr."""

    nothing = NOTHING

    def __init__(self, axis: str, replicas: int) -> None:
        super().__init__()
        self.axis, self.replicas = axis, replicas

    def __getitem__(self, atom: Any) -> Is:
        is_literal = isinstance(atom, core.Literal)
        return self.of_constant(atom.val) if is_literal else super().__getitem__(atom)

    def of_constant(self, value: Any) -> Is:
        type_ = jax.typeof(value)
        if is_traced(value) or not isinstance(type_, jax.core.ShapedArray) or type_.shape:
            return NOTHING
        if is_key(type_.dtype):
            return NOTHING
        if complex(value) == self.replicas:
            return Is.COUNT
        return Is.INVERSE if np.isclose(complex(value), 1 / self.replicas) else NOTHING

    def join(self, first: Is, second: Is) -> Is:
        return first | second

    def stored(self, eqn: core.JaxprEqn, inputs: Sequence[Is]) -> Is:
        return union(inputs) & ~(Is.COUNT | Is.INVERSE)

    def transfer(self, eqn: core.JaxprEqn, inputs: list[Is]) -> list[Is]:
        marks = [Spread.DIFFERENT if fact & Is.OWN else Spread.EQUAL for fact in inputs]
        try:
            own = [spread is Spread.DIFFERENT for spread in follow(eqn, marks, self.axis)]
        except ValueError:  # A collective under a captured condition. `run` knows if it may hang.
            return [union(inputs) & Is.TRAINED | Is.OWN | Is.MIXED] * len(eqn.outvars)
        match bodies := walk.opened(eqn):
            case walk.Call() | walk.Cond():
                outputs = self.enter(bodies, inputs)
            case walk.Loop():
                outputs = self._loop(bodies, inputs, own)
            case _:
                return [self._plain(eqn, inputs, *x) for x in zip(eqn.outvars, own, strict=True)]
        return [_as_own(x) if differs else x for x, differs in zip(outputs, own, strict=True)]

    def _loop(self, loop: walk.Loop, inputs: list[Is], own: list[bool]) -> list[Is]:
        start, stop, given = loop.carry.start, loop.carry.stop, union(inputs)
        if union(inputs[stop:]) & Is.OWN:  # It runs over rows, and uses its constants on each.
            inputs[:start] = [fact & ~Is.COMBINED for fact in inputs[:start]]
        return [
            fact | given & Is.COMBINED if fact & Is.TRAINED and not differs else fact
            for fact, differs in zip(self.enter(loop, inputs), own, strict=True)
        ]

    def _plain(self, eqn: core.JaxprEqn, inputs: list[Is], result: core.Var, own: bool) -> Is:
        name, given, type_ = eqn.primitive.name, union(inputs), walk.aval(result)
        if name in ("convert_element_type", "pvary") and given & (Is.COUNT | Is.INVERSE):
            return given
        fact = Is.OWN | given & Is.FROM_ROWS if own else NOTHING
        if not (given & Is.TRAINED and jax.dtypes.issubdtype(type_.dtype, np.inexact)):
            return fact
        if any(unifies(e, self.axis) for e in (eqn, *walk.inside(eqn))):
            given |= Is.COMBINED
        if own:
            mixes = given & NO_SHARE and not _keeps_a_share(eqn, inputs)
            return fact | Is.TRAINED | (Is.MIXED if mixes else NOTHING)
        # A penalty is often halved, so only a division says that it is meant as a share.
        halves = name == "mul" and Is.INVERSE | Is.COMBINED in given
        if not type_.shape and (halves or (name == "div" and inputs[1] & Is.COUNT)):
            given |= Is.DIVIDED
        return given & (Is.TRAINED | Is.COMBINED | Is.DIVIDED)


def facts_of(loss: Staged, trainables: Container[str]) -> Facts:
    """The facts about each value in a staged loss. It has none, if it combines nothing."""
    program, axis = loss.main, loss.frame.axis or ""
    facts = Facts(axis, lax.axis_size(axis))
    if facts.replicas == 1 or not any(unifies(e, axis) for e in walk.all_equations(program.jaxpr)):
        return facts
    spreads = input_spreads(loss, program, (), lambda x: may_be_split(x, loss.frame.parent))
    inputs = [
        *map(facts.of_constant, program.consts),
        *(Is.TRAINED if key in trainables else NOTHING for key in program.keys),
    ]
    for position, (var, spread) in enumerate(zip(program.jaxpr.invars, spreads, strict=True)):
        if spread is Spread.DIFFERENT:
            inputs[position] |= Is.OWN | (Is.FROM_ROWS if walk.aval(var).shape else NOTHING)
    facts.propagate(program.jaxpr, inputs)
    return facts


def union(facts: Iterable[Is]) -> Is:
    return functools.reduce(operator.or_, facts, NOTHING)


def _as_own(fact: Is) -> Is:
    mixed = Is.MIXED if fact & Is.COMBINED else NOTHING
    return fact & (Is.FROM_ROWS | Is.TRAINED | Is.MIXED) | Is.OWN | mixed


def _keeps_a_share(eqn: core.JaxprEqn, inputs: Sequence[Is]) -> bool:
    """Whether `eqn` uses a combined value on a replica's rows, or scales its share by one."""
    name, pairs = eqn.primitive.name, zip(eqn.invars, inputs, strict=True)
    own = [walk.aval(x) for x, fact in pairs if fact & (Is.OWN | Is.MIXED) == Is.OWN]
    if name == "concatenate":  # As `jnp.stack` joins scalars.
        return any(x.size > 1 for x in own)
    scaled = {"mul": inputs, "div": inputs[:1]}.get(name, ())
    is_scaled = bool(union(scaled) & Is.FROM_ROWS) and not union(inputs) & Is.MIXED
    return is_scaled or any(x.shape for x in own)

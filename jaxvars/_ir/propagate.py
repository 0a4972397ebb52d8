"""Forward analyses: following a fact about each value through a jaxpr."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from jax.extend import core

from jaxvars._ir import walk
from jaxvars._ir.slicing import affected_by

Fact = TypeVar("Fact")


class Analysis(abc.ABC, Generic[Fact]):
    """A subclass says what one equation makes of its operands' facts."""

    #: The fact about a constant, and about any value of which `transfer` says nothing.
    nothing: Fact

    def __init__(self) -> None:
        #: The latest fact about each variable, in bodies too.
        self.known: dict[core.Var, Fact] = {}

    @abc.abstractmethod
    def transfer(self, eqn: core.JaxprEqn, inputs: list[Fact]) -> Sequence[Fact]:
        """The facts about the results of `eqn`. It may call `enter` for its bodies."""

    def join(self, first: Fact, second: Fact) -> Fact:
        """The fact about a value that may be either of two."""
        return first or second

    def stored(self, eqn: core.JaxprEqn, inputs: Sequence[Fact]) -> Fact | None:
        """The fact about a ref that `eqn` takes, if it changes."""
        return None

    def __getitem__(self, atom: Any) -> Fact:
        is_literal = isinstance(atom, core.Literal)
        return self.nothing if is_literal else self.known.get(atom, self.nothing)

    def propagate(self, jaxpr: core.Jaxpr, inputs: Sequence[Fact]) -> list[Fact]:
        """The facts about the outputs of `jaxpr`, given those about its inputs."""
        self.known.update(zip(jaxpr.invars, inputs, strict=True))
        for eqn in jaxpr.eqns:
            given = [self[atom] for atom in eqn.invars]
            results = self.transfer(eqn, list(given)) or [self.nothing] * len(eqn.outvars)
            self.known.update(zip(eqn.outvars, results, strict=True))
            if eqn.effects and (held := self.stored(eqn, given)) is not None:
                self.known.update(dict.fromkeys(affected_by(eqn)[len(results) :], held))
        return [self[atom] for atom in jaxpr.outvars]

    def enter(self, bodies: walk.Call | walk.Cond | walk.Loop, inputs: list[Fact]) -> list[Fact]:
        """The facts that the bodies of an equation give its results, leaving aside any test."""

        def through(body: walk.Body) -> list[Fact]:
            return self.propagate(body.jaxpr, body.inputs(inputs))

        match bodies:
            case walk.Call(body):
                return through(body)
            case walk.Cond([first, *others]):
                outputs = through(first)
                for branch in others:
                    outputs = list(map(self.join, outputs, through(branch)))
                return outputs
        assert isinstance(bodies, walk.Loop)
        inputs, carry = list(inputs), slice(bodies.carry.start, bodies.carry.stop)
        while True:  # Until the facts about the carry stop growing.
            outputs = through(bodies.body)
            if (joined := list(map(self.join, inputs[carry], outputs))) == inputs[carry]:
                return [*joined, *outputs[len(joined) :]]
            inputs[carry] = joined


def reached(
    jaxpr: core.Jaxpr, inputs: Sequence[bool], passes: Callable[[core.JaxprEqn, bool], bool]
) -> list[bool]:
    """Which outputs have a mark. `passes(eqn, whether an operand has it)` marks its results."""

    class Marks(Analysis[bool]):
        nothing = False

        def transfer(self, eqn: core.JaxprEqn, inputs: list[bool]) -> list[bool]:
            return [passes(eqn, any(inputs))] * len(eqn.outvars)

        def stored(self, eqn: core.JaxprEqn, inputs: Sequence[bool]) -> bool | None:
            return passes(eqn, any(inputs)) or None

    return Marks().propagate(jaxpr, inputs)

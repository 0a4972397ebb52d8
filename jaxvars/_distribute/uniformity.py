"""Finding, at trace time, the values that may differ between replicas.

`shard_map` can track this itself (`check_vma=True`), but then a plain `lax.scan` with a zero carry
fails to trace, and gradients of replicated weights arrive already summed. So `run` turns that off
and follows the dependencies of the staged program instead.
"""

import enum
import re
import warnings
from collections.abc import Iterator, Sequence

import jax
from jax.extend import core, source_info_util
from jax.extend.core.primitives import linear_solve_p
from jax.ref import AbstractRef

from jaxvars._core.specs.rules import WRITE_SCOPE
from jaxvars._distribute.axis_use import hidden_use_of_axis, is_unordered, names_axis
from jaxvars._ir import primitives, walk
from jaxvars._ir.primitives import is_known
from jaxvars._ir.propagate import Analysis
from jaxvars._support.errors import library_depth


class Spread(enum.IntEnum):
    """How far the replicas' values may be apart. A result takes the greatest of its sources'."""

    EQUAL = 0
    #: Equal on a CPU. An accelerator may have added the same numbers in another order.
    UNORDERED = 1
    #: Computed from equal values, but by a primitive that is not known.
    UNKNOWN = 2
    DIFFERENT = 3


Spreads = list[Spread]
#: Gains each construct that holds a collective, and whose condition is only probably equal. With
#: it goes the message that refuses it.
Doubts = list[tuple[core.JaxprEqn, str]] | None


def spreads(
    jaxpr: core.Jaxpr, inputs: Sequence[Spread], axis: str, doubts: Doubts = None
) -> Spreads:
    """The spread of each output along `axis`, given that of each input.

    Raises:
        ValueError: If some replicas could wait in a collective that others never reach.
    """
    return Spreading(axis, doubts).propagate(jaxpr, inputs)


def follow(eqn: core.JaxprEqn, inputs: Spreads, axis: str) -> Spreads:
    """`spreads`, for one equation."""
    return Spreading(axis).transfer(eqn, inputs)


class Spreading(Analysis[Spread]):
    nothing = Spread.EQUAL

    def __init__(self, axis: str, doubts: Doubts = None) -> None:
        super().__init__()
        self._axis, self._doubts = axis, doubts

    def join(self, first: Spread, second: Spread) -> Spread:
        return max(first, second)

    def transfer(self, eqn: core.JaxprEqn, inputs: Spreads) -> Spreads:
        match bodies := walk.opened(eqn):
            case walk.Call(expanded=True):
                return self.enter(bodies, inputs)
            case walk.Cond(branches):
                self._check_choice(eqn, branches, inputs[0])
                outputs = [max(x, inputs[0]) for x in self.enter(bodies, inputs)]
            case walk.Loop(body, carry, walk.Body() as test):
                outputs = self.enter(bodies, inputs)
                given = test.inputs([*inputs[: carry.start], *outputs])
                (choice,) = self.propagate(test.jaxpr, given)
                self._check_choice(eqn, [test, body], choice)
                outputs = [max(x, choice) for x in outputs]
            case walk.Call() | walk.Loop():
                outputs = self.enter(bodies, inputs)
            case _ if eqn.primitive is linear_solve_p:
                outputs = self._linear_solve(eqn, inputs)
            case _ if unifies(eqn, self._axis):
                outputs = [Spread.EQUAL] * len(eqn.outvars)
            case _:
                return [_without_rule(eqn, inputs, self._axis, self._doubts)] * len(eqn.outvars)
        return outputs if is_known(eqn) else [max(spread, Spread.UNKNOWN) for spread in outputs]

    def _check_choice(self, eqn: core.JaxprEqn, bodies: list[walk.Body], choice: Spread) -> None:
        for body in bodies:
            _check_no_collective(body.jaxpr, choice, eqn, self._axis, self._doubts)

    def _linear_solve(self, eqn: core.JaxprEqn, inputs: Spreads) -> Spreads:
        """Only the solver runs. The other three bodies are there for derivatives."""
        lengths = eqn.params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        operands = inputs[start : start + lengths.solve] + inputs[sum(lengths) :]
        return self.propagate(eqn.params["jaxprs"].solve.jaxpr, operands)


def unifies(eqn: core.JaxprEqn, axis: str) -> bool:
    """Whether `eqn` gives every replica the same result, whatever their inputs."""
    over_all = names_axis(eqn, axis) and not eqn.params.get("axis_index_groups")
    return eqn.primitive.name in primitives.UNIFYING and over_all


def unknown_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """The equations at any depth whose results count as `Spread.UNKNOWN`."""
    return (e for e in walk.all_equations(jaxpr) if not (is_known(e) or walk.expands(e)))


def _without_rule(eqn: core.JaxprEqn, inputs: Spreads, axis: str, doubts: Doubts) -> Spread:
    """Anything may reach anything, and a body may run as often as the inputs decide."""
    bodies = walk.bodies(eqn)
    inner = [e for body in bodies for e in walk.all_equations(body)]
    spread = max([*inputs, *(_introduced(e, axis) for e in (eqn, *inner))])
    for body in bodies:
        _check_no_collective(body, spread, eqn, axis, doubts)
    return spread


def _introduced(eqn: core.JaxprEqn, axis: str) -> Spread:
    """The spread that `eqn` itself gives to equal inputs, leaving its bodies aside."""
    name = eqn.primitive.name
    # What a mutable reference holds is not followed, so it may be anything.
    if name in primitives.UNPREDICTABLE or any(isinstance(x.aval, AbstractRef) for x in eqn.invars):
        return Spread.DIFFERENT
    if _use_of_axis(eqn, axis) and name != "pvary" and not unifies(eqn, axis):
        return Spread.DIFFERENT
    if not (is_known(eqn) or walk.expands(eqn)):
        return Spread.UNKNOWN
    return Spread.UNORDERED if is_unordered(eqn) else Spread.EQUAL


def _use_of_axis(eqn: core.JaxprEqn, axis: str) -> str | None:
    if names_axis(eqn, axis):
        return "index" if eqn.primitive.name in primitives.SILENT else "collective"
    return None if is_known(eqn) or walk.bodies(eqn) else hidden_use_of_axis(eqn, axis)


def _check_no_collective(
    body: core.Jaxpr, choice: Spread, construct: core.JaxprEqn, axis: str, doubts: Doubts
) -> None:
    """Refuse a collective in a body that replicas may run unequally often."""
    if choice is Spread.EQUAL or (choice is Spread.UNORDERED and jax.default_backend() == "cpu"):
        return
    for eqn in walk.all_equations(body):
        if _use_of_axis(eqn, axis) == "collective":
            message = _hang_message(eqn, "needs every replica", construct)
            if choice is Spread.DIFFERENT:
                raise ValueError(message)
            if doubts is not None:
                doubts.append((construct, message))
            break
    branches = choice is Spread.DIFFERENT and construct.primitive in walk.CONTROL_FLOW
    for eqn in unknown_equations(body) if branches else ():
        message = _hang_message(eqn, "is unknown to jaxvars, and may need every replica", construct)
        warnings.warn(message, stacklevel=library_depth())


def _hang_message(eqn: core.JaxprEqn, need: str, construct: core.JaxprEqn) -> str:
    write = re.search(f"{WRITE_SCOPE}([^:]+):", str(eqn.source_info.name_stack))
    what = f"The aggregated write to {write[1]!r}" if write else f"`{eqn.primitive.name}`"
    lines = (source_info_util.summarize(e.source_info) for e in (eqn, construct))
    return (
        f"{what} at {next(filter(None, lines), 'an unknown line')} {need}, but is under a "
        f"`{construct.primitive.name}` whose condition may differ between them, so it could hang. "
        "Make the condition the same everywhere with `all_reduce`, or move this outside and select "
        "its operand with `jnp.where`."
    )

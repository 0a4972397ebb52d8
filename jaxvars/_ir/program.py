"""Cutting pure programs out of one trace.

A staged function is traced once, with a marker wherever it reads a variable. Two programs are cut
from that trace: the step itself, and the initial values of the variables that it declares. They
differ only in what the markers stand for.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxvars._ir.slicing import members, needed, needed_by_each

T = TypeVar("T")

#: Stands for an input of the program, named by `key`.
input_p = core.Primitive("jaxvars_input")
input_p.def_abstract_eval(lambda *, key, aval: aval)

#: Stands for its first operand in the step, and for its second in initial values.
step_or_initial_p = core.Primitive("jaxvars_step_or_initial")
step_or_initial_p.def_abstract_eval(lambda in_step, initially: in_step)


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr whose inputs are `consts`, the values named by `keys`, then some arguments."""

    jaxpr: core.Jaxpr
    consts: list[Any]
    keys: list[str]
    positions: list[int]
    #: Whether it is a part that runs beside the step, and so must write only to copies of refs.
    aside: bool = False

    def __call__(self, values: Mapping[str, Any], args: Sequence[Any] = ()) -> list[Any]:
        outputs = jax.core.eval_jaxpr(self.jaxpr, (), *self.inputs(values, args))
        # A constant output comes back as the NumPy value that the trace recorded.
        return [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs]

    def inputs(self, values: Mapping[str, Any], args: Sequence[Any]) -> list[Any]:
        named = (values[key] for key in self.keys)
        inputs = [*self.consts, *named, *(args[position] for position in self.positions)]
        return [jax.new_ref(x[...]) if self.aside and is_ref(x) else x for x in inputs]

    def by_input(self, of_key: Callable[[str], T]) -> list[T | None]:
        """For each input of the jaxpr: what `of_key` says of it, if it has a key."""
        return [*[None] * len(self.consts), *map(of_key, self.keys), *[None] * len(self.positions)]

    def with_consts(self, consts: Sequence[Any]) -> "Program":
        return dataclasses.replace(self, consts=list(consts))


def cut(
    trace: core.ClosedJaxpr, outputs: Sequence[int], *, initial: bool, lift_floats: bool = False
) -> Program:
    """The part of `trace` that computes the outputs at these positions.

    The step keeps equations with effects, such as `jax.debug.print`. Initial values keep only
    the writes to the refs that they read. With `lift_floats`, traces that differ only in a float,
    such as a learning rate, give one program.
    """
    jaxpr = trace.jaxpr
    consts = dict(zip(jaxpr.constvars, trace.consts, strict=True))
    aliases: dict[core.Var, Any] = {}
    inputs: dict[core.Var, str] = {}

    def resolve(atom: Any) -> Any:
        if not isinstance(atom, core.Literal):
            return aliases.get(atom, atom)
        value, aval = atom.val, cast(Any, atom.aval)
        if not np.ndim(value):
            if not (lift_floats and jnp.issubdtype(aval.dtype, jnp.floating)):
                return atom
            if not isinstance(value, jax.Array):
                value = float(value) if aval.weak_type else np.asarray(value, aval.dtype)
        # What the trace inlined becomes an input, like the arrays that it closed over.
        var = core.Var(atom.aval)
        consts[var] = value
        return var

    eqns = []
    for eqn in jaxpr.eqns:
        if eqn.primitive is input_p:
            inputs[eqn.outvars[0]] = eqn.params["key"]
        elif eqn.primitive is step_or_initial_p:
            aliases[eqn.outvars[0]] = resolve(eqn.invars[initial])
        else:
            eqns.append(eqn.replace(invars=[resolve(atom) for atom in eqn.invars]))

    outvars = [resolve(jaxpr.outvars[position]) for position in outputs]
    kept, live = needed(eqns, outvars, effects=not initial)
    consts = {var: value for var, value in consts.items() if var in live}
    inputs = {var: key for var, key in inputs.items() if var in live}
    positions = [position for position, var in enumerate(jaxpr.invars) if var in live]
    invars = [*consts, *inputs, *(jaxpr.invars[position] for position in positions)]
    part = jaxpr.replace(constvars=[], invars=invars, outvars=outvars, eqns=kept, effects=set())
    return Program(part, list(consts.values()), list(inputs.values()), positions, aside=initial)


def is_ref(value: Any) -> bool:
    return isinstance(value, jax.Ref)


def one_by_one(program: Program) -> Iterator[Program]:
    """For each output, the part of `program` that computes it."""
    jaxpr = program.jaxpr
    kept, live = needed_by_each(jaxpr.eqns, jaxpr.outvars)

    def dealt(items: Iterable[tuple[Any, int]]) -> list[list[Any]]:
        hands: list[list[Any]] = [[] for _ in jaxpr.outvars]
        for item, by in items:
            for hand in members(by, hands):
                hand.append(item)
        return hands

    needs = [live.get(var, 0) for var in jaxpr.invars]
    rest, kinds = iter(needs), (program.consts, program.keys, program.positions)
    sources = [dealt((source, next(rest)) for source in kind) for kind in kinds]
    inputs = dealt(zip(jaxpr.invars, needs, strict=True))
    for output, invars, eqns, *own in zip(
        jaxpr.outvars, inputs, dealt(kept), *sources, strict=True
    ):
        part = jaxpr.replace(invars=invars, outvars=[output], eqns=eqns)
        yield Program(part, own[0], own[1], own[2], program.aside)

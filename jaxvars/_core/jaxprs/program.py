"""Cutting pure programs out of one trace.

A staged function is traced once, with a marker wherever it reads a variable. Two programs are cut
from that trace: the step itself, and the initial values of the variables that it declares. They
differ only in what the markers stand for.
"""

import bisect
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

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

    def __call__(self, values: Mapping[str, Any], args: Sequence[Any] = ()) -> list[Any]:
        outputs = jax.core.eval_jaxpr(self.jaxpr, (), *self.inputs(values, args))
        # A constant output comes back as the NumPy value that the trace recorded.
        return [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs]

    def inputs(self, values: Mapping[str, Any], args: Sequence[Any]) -> list[Any]:
        named = (values[key] for key in self.keys)
        return [*self.consts, *named, *(args[position] for position in self.positions)]

    def with_consts(self, consts: Sequence[Any]) -> "Program":
        return dataclasses.replace(self, consts=list(consts))


def cut(
    trace: core.ClosedJaxpr, outputs: Sequence[int], *, initial: bool, lift_floats: bool = False
) -> Program:
    """The part of `trace` that computes the outputs at these positions.

    The step keeps equations with effects, such as `jax.debug.print`. Initial values do not. With
    `lift_floats`, traces that differ only in a float, such as a learning rate, give one program.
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
    live = set(variables_in(outvars))
    kept = []
    for eqn in reversed(eqns):
        if (has_side_effects(eqn) and not initial) or not live.isdisjoint(eqn.outvars):
            kept.append(eqn)
            live.update(variables_in(eqn.invars))

    consts = {var: value for var, value in consts.items() if var in live}
    inputs = {var: key for var, key in inputs.items() if var in live}
    positions = [position for position, var in enumerate(jaxpr.invars) if var in live]
    invars = [*consts, *inputs, *(jaxpr.invars[position] for position in positions)]
    part = jaxpr.replace(
        constvars=[], invars=invars, outvars=outvars, eqns=kept[::-1], effects=set()
    )
    return Program(part, list(consts.values()), list(inputs.values()), positions)


def one_by_one(program: Program) -> Iterator[Program]:
    """For each output, the part of `program` that computes it, in time linear in that part."""
    jaxpr = program.jaxpr
    makers = {var: number for number, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
    places = {var: number for number, var in enumerate(jaxpr.invars)}
    sources = [*program.consts, *program.keys, *program.positions]
    ends = (len(program.consts), len(program.consts) + len(program.keys))
    for output in jaxpr.outvars:
        eqns, inputs, wanted = set(), set(), list(variables_in([output]))
        while wanted:
            var = wanted.pop()
            if var in places:
                inputs.add(places[var])
            elif makers[var] not in eqns:
                eqns.add(makers[var])
                wanted.extend(variables_in(jaxpr.eqns[makers[var]].invars))
        kinds: tuple[list[Any], ...] = ([], [], [])
        for place in sorted(inputs):
            kinds[bisect.bisect(ends, place)].append(sources[place])
        invars = [jaxpr.invars[place] for place in sorted(inputs)]
        kept = [jaxpr.eqns[number] for number in sorted(eqns)]
        yield Program(jaxpr.replace(invars=invars, outvars=[output], eqns=kept), *kinds)


def sources_of_first_output(jaxpr: core.Jaxpr) -> list[bool]:
    """For each output, whether the first one is computed from it."""
    sources = set(variables_in(jaxpr.outvars[:1]))
    for eqn in reversed(jaxpr.eqns):
        if not sources.isdisjoint(eqn.outvars):
            sources.update(variables_in(eqn.invars))
    return [not isinstance(atom, core.Literal) and atom in sources for atom in jaxpr.outvars]


def has_side_effects(eqn: core.JaxprEqn) -> bool:
    # JAX also records the use of a mapped axis as an effect, but an unused collective can go.
    return any(not isinstance(effect, _axis_effects()) for effect in eqn.effects)


@functools.cache
def _axis_effects() -> tuple[type, ...]:
    """The class of that effect, which JAX does not publish."""
    with jax.core.eval_context():
        trace = jax.make_jaxpr(lambda: lax.axis_index("probe"), axis_env=[("probe", 1)])()
    return tuple(map(type, trace.effects))


def variables_in(atoms: Sequence[Any]) -> Iterator[core.Var]:
    return (atom for atom in atoms if not isinstance(atom, core.Literal))

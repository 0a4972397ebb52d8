"""Running a replica's program when each replica holds only a part of some variables.

A step is staged and checked as if every variable were mirrored, so sharding cannot change what it
means. This pass then evaluates it on the parts. Operations that have a rule in `rules.py` stay on
them. Any other, control flow included, has its inputs gathered first, and so has one with a
parameter that its rule does not allow for.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core, source_info_util
from jax.extend.core.primitives import jit_p

from jaxvars._core.jaxprs import walk
from jaxvars._core.jaxprs.walk import bind
from jaxvars._distribute.primitives import ELEMENTWISE, SCATTERS, is_known
from jaxvars._distribute.sharding import rules
from jaxvars._distribute.sharding.rules import Value
from jaxvars._distribute.uniformity import Spread, follow


class _Step(NamedTuple):
    eqn: core.JaxprEqn
    inputs: list[Value]
    outputs: list[Value]


def run_on_shards(
    jaxpr: core.Jaxpr,
    inputs: Sequence[Any],
    spreads: Sequence[Spread],
    in_axes: Sequence[int | None],
    out_axes: Sequence[int | None],
    replicas: str,
) -> list[Any]:
    """Evaluate `jaxpr`. An input or output with an axis is this replica's part along it."""
    sources = []
    for var, x, spread, axis in zip(jaxpr.invars, inputs, spreads, in_axes, strict=True):
        forms = {"array": x} if axis is None else {"part": x, "axis": axis}
        sources.append(Value(var.aval, replicas, spread, **forms))
    steps: list[_Step] = []
    results = _inline(jaxpr, sources, replicas, steps)
    for result, axis in zip(results, out_axes, strict=True):
        result.needed_axis = result.needed_axis if axis is None else axis
    for step in reversed(steps):
        _propagate_needed_axis(step)
    for step in steps:
        with source_info_util.user_context(step.eqn.source_info.traceback), step.eqn.ctx.manager:
            _evaluate(step)
    return [x.whole() if a is None else x.along(a) for x, a in zip(results, out_axes, strict=True)]


def _inline(
    jaxpr: core.Jaxpr, inputs: Sequence[Value], replicas: str, steps: list[_Step]
) -> list[Value]:
    """Append the equations of `jaxpr`, and those of the `jit`s in it, and return its outputs."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def find(atom: Any) -> Value:
        is_literal = isinstance(atom, core.Literal)
        return Value(atom.aval, replicas, array=atom.val) if is_literal else known[atom]

    for eqn in jaxpr.eqns:
        operands = list(map(find, eqn.invars))
        call = walk.opened(eqn) if eqn.primitive is jit_p and is_known(eqn) else None
        if isinstance(call, walk.Call):
            pairs = zip(call.body.jaxpr.constvars, call.body.consts, strict=True)
            consts = [Value(var.aval, replicas, array=const) for var, const in pairs]
            outputs = _inline(call.body.jaxpr, [*consts, *operands], replicas, steps)
        else:
            found = follow(eqn, [x.spread for x in operands], replicas)
            outputs = [Value(v.aval, replicas, m) for v, m in zip(eqn.outvars, found, strict=True)]
            steps.append(_Step(eqn, operands, outputs))
        known.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(find, jaxpr.outvars))


def _propagate_needed_axis(step: _Step) -> None:
    """If each replica needs only its shard of the output, it needs only that of the inputs."""
    name = step.eqn.primitive.name
    if name in ELEMENTWISE | SCATTERS and (axis := step.outputs[0].needed_axis) is not None:
        for x in step.inputs[:1] if name in SCATTERS else step.inputs:
            if x.spans(axis, step.outputs[0]):
                x.needed_axis = axis


def _evaluate(step: _Step) -> None:
    eqn, inputs, outputs = step
    understood = len(outputs) == 1 and is_known(eqn)
    rule = rules.RULES.get(eqn.primitive.name)
    if understood and rule and rule(eqn, inputs, outputs[0]):
        return
    arrays = bind(eqn, *(x.whole() for x in inputs))
    for out, array in zip(
        outputs, arrays if eqn.primitive.multiple_results else [arrays], strict=True
    ):
        out.array = array
    if understood:
        # The dense form above is then often unused, and `jit` drops it.
        outputs[0].sparse = rules.sparse_form(eqn, inputs)

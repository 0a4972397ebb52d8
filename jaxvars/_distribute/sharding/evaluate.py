"""Running a replica's program when each replica holds only a part of some variables.

A step is staged and checked as if every variable were mirrored, so sharding cannot change what it
means. This pass then evaluates it on the parts. Operations that have a rule in `rules.py` stay on
them, and parts go into `jit`, `scan` and `remat` as they are. Any other operation has its inputs
gathered first, and so has one with a parameter that its rule does not allow for.

A value may be computed in several forms, such as whole and as a part. `jit` drops the unused ones.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.extend.core.primitives import jit_p, remat_p, scan_p

from jaxvars._core.state.blocks import is_small
from jaxvars._distribute.sharding import rules
from jaxvars._distribute.sharding.hints import hinted_axes
from jaxvars._distribute.sharding.value import Value
from jaxvars._distribute.uniformity import follow
from jaxvars._ir import rebuild, walk
from jaxvars._ir.primitives import ELEMENTWISE, SCATTERS, is_known
from jaxvars._ir.propagate import reached
from jaxvars._ir.reasons import give_up
from jaxvars._ir.walk import bind
from jaxvars._support.convert import is_traced

_ADDS = ("add", "add_any")


class _Step(NamedTuple):
    eqn: core.JaxprEqn
    inputs: list[Value]
    outputs: list[Value]


def run_on_shards(
    body: walk.Body, inputs: Sequence[Value], wanted: Sequence[Value], replicas: str
) -> list[Value]:
    """Evaluate `body`. `wanted` has, for each output, what is known of its later use."""
    steps: list[_Step] = []
    results = _inline(body, inputs, replicas, steps)
    for result, use in zip(results, wanted, strict=True):
        _wish(result, use, "needed_axis", "total_axis", "model_axis")
    for step in reversed(steps):
        _pass_wishes_back(step)
    for step in steps:
        with source_info_util.user_context(step.eqn.source_info.traceback), step.eqn.ctx.manager:
            _evaluate(step)
    return results


def _inline(
    body: walk.Body, inputs: Sequence[Value], replicas: str, steps: list[_Step]
) -> list[Value]:
    """Append the equations of `body`, and those of the `jit`s in it, and return its outputs."""

    def constant(atom: Any, array: Any) -> Value:
        return Value(atom.aval, replicas, array=array)

    def append(eqn: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        call = walk.opened(eqn) if eqn.primitive is jit_p and is_known(eqn) else None
        if isinstance(call, walk.Call):
            return walk.fold(call.body, operands, append, constant)
        found = follow(eqn, [x.spread for x in operands], replicas)
        outputs = [Value(v.aval, replicas, m) for v, m in zip(eqn.outvars, found, strict=True)]
        steps.append(_Step(eqn, operands, outputs))
        return outputs

    return walk.fold(body, inputs, append, constant)


def _wish(value: Value, use: Value, *fields: str) -> None:
    for field in fields:
        if getattr(value, field) is None:
            setattr(value, field, getattr(use, field))


def _pass_wishes_back(step: _Step) -> None:
    """If each replica needs only its shard of the output, it needs only that of the inputs."""
    eqn, inputs, outputs = step
    if len(outputs) != 1 or not is_known(eqn):
        return
    (out,), name = outputs, eqn.primitive.name
    if axes := hinted_axes(eqn):
        out.needed_axis, out.model_axis = axes
    if out.total_axis is not None:
        for x in rules.summands(eqn, inputs):
            _wish(x, out, "total_axis", "model_axis")
    if out.needed_axis is None:
        return
    if rules.is_sum(eqn, out) and inputs[0].total is None:
        inputs[0].total_axis = out.needed_axis
        _wish(inputs[0], out, "model_axis")
    elif name in ELEMENTWISE | SCATTERS:
        for x in inputs[:1] if name in SCATTERS else inputs:
            if x.spans(out.needed_axis, out):
                x.needed_axis = out.needed_axis
                if x.aval.shape == out.aval.shape:
                    _wish(x, out, "model_axis")


def _evaluate(step: _Step) -> None:
    eqn, inputs, outputs = step
    is_sharded = any(x.axis is not None for x in inputs) or any(map(_is_wished, outputs))
    if is_sharded and eqn.primitive in (scan_p, remat_p) and is_known(eqn):
        match walk.opened(eqn):
            case walk.Loop() as loop:
                return _scan(step, loop)
            case walk.Call(body):
                return _remat(step, body)
    understood = len(outputs) == 1 and is_known(eqn)
    rule = rules.RULES.get(eqn.primitive.name)
    if understood and rule and rule(eqn, inputs, outputs[0]):
        return None
    is_opaque = not is_known(eqn) or eqn.primitive in walk.CONTROL_FLOW
    if is_opaque and any(x.axis is not None and not is_small(x.aval) for x in inputs):
        give_up("Each replica gathers a sharded array, and computes on all of it", eqn)
    for out, array in zip(outputs, walk.listed(eqn, bind(eqn, *_operands(inputs))), strict=True):
        out.array = array
    if understood:
        outputs[0].sparse = rules.sparse_form(eqn, inputs)
        if (axis := outputs[0].total_axis) is not None:
            outputs[0].total = rules.total_form(eqn, inputs, axis)
    return None


def _is_wished(value: Value) -> bool:
    return value.total_axis is not None or value.needed_axis is not None


def _operands(inputs: Sequence[Value]) -> list[Any]:
    """Whole arrays. Each large one is gathered anew, and only once the batch has come this far."""
    others = (x for x in inputs if x.axis is None and x.differs and is_traced(x.array))
    numbers = (x for x in others if jnp.issubdtype(x.aval.dtype, jnp.number) and x.aval.size)
    other = next(numbers, None)
    return [
        x.whole_after(other.array)
        if other and x.axis is not None and not is_small(x.aval)
        else x.whole()
        for x in inputs
    ]


class _Forms(NamedTuple):
    """The arrays of a value that cross into a body, or out of it."""

    array: Any = None
    part: Any = None
    total: Any = None


def _held(value: Value) -> _Forms:
    return _Forms(value.array) if value.axis is None else _Forms(part=value.part)


def _holding(like: Value, forms: _Forms, axis: int | None) -> Value:
    return dataclasses.replace(like, **forms._asdict(), axis=None if forms.part is None else axis)


def _result(value: Value, use: Value) -> _Forms:
    total = None if use.total_axis is None else value.reduce_scattered(use.total_axis)
    return _held(value)._replace(total=total)


def _receive(out: Value, forms: _Forms, inner: Value) -> None:
    """Give `out` the forms that a body computed as `inner`, and perhaps stacked."""
    out.array, out.part, out.total = forms
    gained = out.aval.ndim - inner.aval.ndim
    out.axis = None if inner.axis is None or forms.part is None else inner.axis + gained
    if inner.model_axis is not None:
        out.model_axis = inner.model_axis + gained


def _remat(step: _Step, body: walk.Body) -> None:
    eqn, inputs, outputs = step
    results: list[Value] = []  # The body's outputs, once it has been traced.

    def call(held: list[_Forms]) -> list[_Forms]:
        nonlocal results
        values = [_holding(x.like(x.aval), y, x.axis) for x, y in zip(inputs, held, strict=True)]
        results = run_on_shards(body, values, outputs, (*inputs, *outputs)[0].replicas)
        return list(map(_result, results, outputs))

    found = rebuild.remat(eqn.params, call, list(map(_held, inputs)))
    for out, forms, inner in zip(outputs, found, results, strict=True):
        _receive(out, forms, inner)


def _scan(step: _Step, loop: walk.Loop) -> None:
    eqn, inputs, outputs = step
    jaxpr, count = loop.body.jaxpr, len(loop.carry)
    first, end = loop.carry.start, loop.carry.stop
    starts, rows = inputs[first:end], [_by_rows(x) for x in inputs[end:]]
    # A carry is in parts only if no iteration makes it differ between replicas.
    carry_axes = [None if y.differs else x.axis for x, y in zip(starts, outputs, strict=False)]
    wanted = [out.like(var.aval) for out, var in zip(outputs, jaxpr.outvars, strict=True)]
    for place, axis in enumerate(carry_axes):
        wanted[place].needed_axis = axis
        if not _only_accumulates(jaxpr, first + place, place):
            wanted[place].total_axis = None
    results: list[Value] = []  # The body's outputs, once it has been traced.

    def carried(value: Value, use: Value) -> _Forms:
        axis, forms = use.needed_axis, _result(value, use)
        if axis is None:
            return _Forms(array=value.whole(), total=forms.total)
        return _Forms(part=value.along(axis), total=forms.total)

    def run(body: walk.Body, held: list[_Forms]) -> list[_Forms]:
        nonlocal results
        carry, items = held[first:end], held[end:]
        values = [_holding(x.like(x.aval), _held(x), x.axis) for x in inputs[:first]]
        for start, forms, use in zip(starts, carry, wanted, strict=False):
            like = use.like(start.aval, max(start.spread, use.spread))
            values.append(_holding(like, forms, use.needed_axis))
        for x, forms, var in zip(rows, items, jaxpr.invars[end:], strict=True):
            values.append(_holding(x.like(var.aval), forms, x.axis and x.axis - 1))
        results = run_on_shards(body, values, wanted, (*inputs, *outputs)[0].replicas)
        ys = list(map(_result, results[count:], wanted[count:]))
        return [*map(carried, results[:count], wanted), *ys]

    held = [*map(_held, inputs[:first]), *map(carried, starts, wanted), *map(_held, rows)]
    found = rebuild.rebuilt(eqn, run, held)
    inner = [dataclasses.replace(x, axis=x.needed_axis) for x in wanted[:count]]
    for out, forms, value in zip(outputs, found, [*inner, *results[count:]], strict=True):
        _receive(out, forms, value)


def _by_rows(x: Value) -> Value:
    """A scanned operand, cut along another axis than the one that is scanned over."""
    if x.axis != 0:
        return x
    free = [axis for axis in range(1, x.aval.ndim) if axis != x.model_axis]
    if not free or is_small(x.aval):
        return _holding(x, _Forms(x.whole()), None)
    axis = max(free, key=x.aval.shape.__getitem__)
    return _holding(x, _Forms(part=x.along(axis)), axis)


def _only_accumulates(jaxpr: core.Jaxpr, source: int, result: int) -> bool:
    """Whether a loop's body adds to a carry, as it does to the gradient of a shared weight."""
    marks = [position == source for position in range(len(jaxpr.invars))]
    return reached(jaxpr, marks, lambda e, is_sum: is_sum and e.primitive.name in _ADDS)[result]

"""Finding, at trace time, the values that may differ between replicas.

`shard_map` can track this itself (`check_vma=True`), but then a plain `lax.scan` with a zero carry
fails to trace, and gradients of replicated weights arrive already summed. So `run` turns that off
and follows the dependencies of the staged program instead.
"""

import re
from collections.abc import Sequence
from typing import Any

from jax.extend import core, source_info_util
from jax.ref import AbstractRef

from jaxvars._core.program import all_equations
from jaxvars._core.rules import WRITE_SCOPE

#: Over all replicas, these give each the same result.
_UNIFYING = frozenset(
    {"psum", "psum_invariant", "pmin", "pmax", "all_gather", "all_gather_invariant"}
)
#: These name an axis but exchange nothing.
_SILENT = frozenset({"axis_index", "pvary"})
#: These may give equal inputs unequal results.
_UNPREDICTABLE = frozenset({"pure_callback", "io_callback", "buffer_callback", "rng_uniform"})
#: These only call their jaxpr.
_CALLS = frozenset(
    {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
)

Marks = list[bool]


def may_differ(jaxpr: core.Jaxpr, inputs: Sequence[bool], axis: str) -> Marks:
    """Which outputs may differ along `axis`, given which inputs may.

    Raises:
        ValueError: If some replicas could wait in a collective that others never reach.
    """
    marked = {var for var, differs in zip(jaxpr.invars, inputs, strict=True) if differs}

    def marks(atoms: Sequence[Any]) -> Marks:
        return [not isinstance(atom, core.Literal) and atom in marked for atom in atoms]

    for eqn in jaxpr.eqns:
        outputs = follow(eqn, marks(eqn.invars), axis)
        marked.update(var for var, differs in zip(eqn.outvars, outputs, strict=True) if differs)
    return marks(jaxpr.outvars)


def follow(eqn: core.JaxprEqn, inputs: Marks, axis: str) -> Marks:
    """`may_differ`, for one equation."""
    name = eqn.primitive.name
    if name in _CONTROL_FLOW:
        return _CONTROL_FLOW[name](eqn, inputs, axis)
    inner = list(core.jaxprs_in_params(eqn.params))
    if name in _CALLS and len(inner) == 1 and len(inner[0].invars) == len(inputs):
        return may_differ(inner[0], inputs, axis)
    if name in _UNIFYING and uses_axis(eqn, axis) and not eqn.params.get("axis_index_groups"):
        return [False] * len(eqn.outvars)
    differs = any(inputs) or _introduces_difference(eqn, axis)
    for jaxpr in inner:  # An unfamiliar primitive: assume that anything may reach anything.
        differs = differs or any(_introduces_difference(e, axis) for e in all_equations(jaxpr))
        may_differ(jaxpr, [differs] * len(jaxpr.invars), axis)
    return [differs] * len(eqn.outvars)


def uses_axis(eqn: core.JaxprEqn, axis: str) -> bool:
    """Whether `eqn` is a collective over `axis`, or asks for its index."""
    named = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    return axis in named if isinstance(named, tuple | list) else named == axis


def _introduces_difference(eqn: core.JaxprEqn, axis: str) -> bool:
    name = eqn.primitive.name
    # What a mutable reference holds is not followed, so it may be anything.
    if name in _UNPREDICTABLE or any(isinstance(x.aval, AbstractRef) for x in eqn.invars):
        return True
    if not uses_axis(eqn, axis) or name == "pvary":
        return False
    return name not in _UNIFYING or bool(eqn.params.get("axis_index_groups"))


def _either(first: Sequence[bool], second: Sequence[bool]) -> Marks:
    return [a or b for a, b in zip(first, second, strict=True)]


def _cond(eqn: core.JaxprEqn, inputs: Marks, axis: str) -> Marks:
    choice, *operands = inputs
    outputs = [choice] * len(eqn.outvars)
    for branch in eqn.params["branches"]:
        if choice:
            _refuse_collectives(branch.jaxpr, axis, eqn)
        outputs = _either(outputs, may_differ(branch.jaxpr, operands, axis))
    return outputs


def _scan(eqn: core.JaxprEqn, inputs: Marks, axis: str) -> Marks:
    body = eqn.params["jaxpr"].jaxpr

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    # JAX versions name these counts differently, but only scanned operands gain an axis.
    carried = unstacked(eqn.outvars, body.outvars)
    end = unstacked(eqn.invars, body.invars)
    carry = slice(end - carried, end)
    inputs = list(inputs)
    while True:
        outputs = may_differ(body, inputs, axis)
        merged = _either(inputs[carry], outputs[:carried])
        if merged == inputs[carry]:
            return [*merged, *outputs[carried:]]
        inputs[carry] = merged


def _while(eqn: core.JaxprEqn, inputs: Marks, axis: str) -> Marks:
    test, body = eqn.params["cond_jaxpr"].jaxpr, eqn.params["body_jaxpr"].jaxpr
    carried = len(eqn.outvars)
    test_consts = inputs[: len(test.invars) - carried]
    body_consts = inputs[len(test_consts) : len(inputs) - carried]
    carry = inputs[len(inputs) - carried :]
    while (merged := _either(carry, may_differ(body, body_consts + carry, axis))) != carry:
        carry = merged
    if not any(may_differ(test, test_consts + carry, axis)):
        return carry
    _refuse_collectives(test, axis, eqn)
    _refuse_collectives(body, axis, eqn)
    return [True] * carried


_CONTROL_FLOW = {"cond": _cond, "scan": _scan, "while": _while}


def _refuse_collectives(jaxpr: core.Jaxpr, axis: str, construct: core.JaxprEqn) -> None:
    for eqn in all_equations(jaxpr):
        if uses_axis(eqn, axis) and eqn.primitive.name not in _SILENT:
            write = re.search(f"{WRITE_SCOPE}([^:]+):", str(eqn.source_info.name_stack))
            what = f"The aggregated write to {write[1]!r}" if write else f"`{eqn.primitive.name}`"
            lines = (source_info_util.summarize(e.source_info) for e in (eqn, construct))
            raise ValueError(
                f"{what} at {next(filter(None, lines), 'an unknown line')} needs every replica, "
                f"but is under a `{construct.primitive.name}` whose condition may differ between "
                "them, so it could hang. Make the condition the same everywhere with `all_reduce`, "
                "or move this outside and select its operand with `jnp.where`."
            )

"""Summing half-precision gradients in float32.

JAX differentiates a lookup by adding each row's gradient into zeros, and a scan by adding each
iteration's into a carry, one at a time and in the weight's dtype. In bfloat16, the 257th equal
addend changes nothing, so a frequent id or a long sequence would hardly count.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import walk
from jaxvars._ir.primitives import is_known
from jaxvars._ir.propagate import Analysis
from jaxvars._ir.rebuild import call_changed, can_rebuild, rebuilt, substituted
from jaxvars._support.convert import is_half, widened


def sums_in_half(jaxpr: core.Jaxpr) -> bool:
    """Whether the gradient of `jaxpr` may have such a sum."""
    return any(
        _repeats_in_half(eqn, primitives.gather_p)
        or (eqn.primitive is primitives.scan_p and any(map(_is_half, eqn.invars)))
        for eqn in walk.all_equations(jaxpr)
    )


def with_wide_sums(fn: Callable[[Any], Any], operand: Any) -> Any:
    """`fn(operand)`, in which each half-precision `scatter-add` and scanned sum is float32."""
    return call_changed(fn, [operand], lambda jaxpr: substituted(jaxpr, _in_float32))


def with_wide_reads(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`jaxpr`, for others to differentiate: what it reads again and again, it reads as float32."""
    return substituted(jaxpr, _read_in_float32)


def _read_in_float32(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    if _repeats_in_half(eqn, primitives.gather_p):
        return lambda table, ids: walk.bind(eqn, widened(table), ids).astype(table.dtype)
    if _is_scan(eqn) and isinstance(loop := walk.opened(eqn), walk.Loop):
        positions = {i for i in range(loop.carry.start) if _is_half(eqn.invars[i])}
        return functools.partial(_scan_with_wide_constants, eqn, positions) if positions else None
    return None


def _scan_with_wide_constants(scan: core.JaxprEqn, positions: set[int], *operands: Any) -> Any:
    def run(body: walk.Body, inputs: list[Any]) -> list[jax.Array]:
        for i in positions:
            inputs[i] = inputs[i].astype(operands[i].dtype)
        return jax.core.eval_jaxpr(with_wide_reads(body.jaxpr), body.consts, *inputs)

    return rebuilt(scan, run, _widened_at(operands, positions))


def _widened_at(operands: Sequence[Any], positions: Container[int]) -> list[Any]:
    return [widened(x) if i in positions else x for i, x in enumerate(operands)]


def _is_half(atom: Any) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray) and is_half(atom.aval.dtype)


def _repeats_in_half(eqn: core.JaxprEqn, primitive: core.Primitive) -> bool:
    is_half = eqn.primitive is primitive and _is_half(eqn.outvars[0])
    return is_half and is_known(eqn) and walk.may_repeat(eqn)


def _is_scan(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is primitives.scan_p and can_rebuild(eqn)


def _in_float32(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    if _repeats_in_half(eqn, primitives.scatter_add_p):
        return functools.partial(_add, eqn.params)
    if _is_scan(eqn) and (sums := _gradient_sums(eqn)):
        return functools.partial(_scan, eqn, sums)
    return None


def _add(params: Any, old: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    options = {key: params[key] for key in ("dimension_numbers", "mode", "indices_are_sorted")}
    return lax.scatter_add(widened(old), indices, widened(updates), **options).astype(old.dtype)


class _Totals(Analysis[frozenset[int]]):
    """The fact about a value: the inputs of which it is the running total."""

    nothing = frozenset[int]()

    def __init__(self) -> None:
        super().__init__()
        #: The inputs whose totals have any other use.
        self.read: set[int] = set()

    def transfer(self, eqn: core.JaxprEqn, inputs: list[frozenset[int]]) -> list[frozenset[int]]:
        # Only differentiation adds with this primitive. A user's own sums stay as they are.
        if eqn.primitive is primitives.add_jaxvals_p and inputs[0].isdisjoint(inputs[1]):
            return [inputs[0] | inputs[1]]
        self.read.update(*inputs)
        return []


def _gradient_sums(scan: core.JaxprEqn) -> dict[int, int]:
    """For each half-precision carry that is only ever added to: its operand, by its result."""
    loop = walk.opened(scan)
    assert isinstance(loop, walk.Loop)
    body, totals = loop.body.jaxpr, _Totals()
    if not (halves := [(i, x) for i, x in enumerate(loop.carry) if _is_half(body.invars[x])]):
        return {}
    outputs = totals.propagate(body, [frozenset([i]) for i in range(len(body.invars))])
    uses = collections.Counter(itertools.chain(totals.read, *outputs))
    return {i: operand for i, operand in halves if operand in outputs[i] and uses[operand] == 1}


def _scan(scan: core.JaxprEqn, sums: dict[int, int], *operands: Any) -> list[jax.Array]:
    """`scan`, whose body adds to zeros in place of `sums`, which are kept beside it in float32."""

    def run(body: walk.Body, inputs: list[Any]) -> list[jax.Array]:
        zeros = {i: jnp.zeros_like(inputs[i], operands[i].dtype) for i in sums.values()}
        given = (zeros.get(i, x) for i, x in enumerate(inputs))
        outputs = jax.core.eval_jaxpr(substituted(body.jaxpr, _in_float32), body.consts, *given)
        return [inputs[sums[i]] + widened(x) if i in sums else x for i, x in enumerate(outputs)]

    results = rebuilt(scan, run, _widened_at(operands, sums.values()))
    return [x.astype(operands[sums[i]].dtype) if i in sums else x for i, x in enumerate(results)]

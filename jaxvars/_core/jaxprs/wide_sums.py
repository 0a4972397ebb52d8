"""Summing half-precision gradients in float32.

JAX differentiates a lookup by adding each row's gradient into zeros, and a scan by adding each
iteration's into a carry, one at a time and in the weight's dtype. In bfloat16, the 257th equal
addend changes nothing, so a frequent id or a long sequence would hardly count.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._core.jaxprs import walk
from jaxvars._core.jaxprs.program import variables_in
from jaxvars._core.support.convert import is_half, widened


def sums_in_half(jaxpr: core.Jaxpr) -> bool:
    """Whether the gradient of `jaxpr` may have such a sum."""
    return any(
        _repeats_in_half(eqn, primitives.gather_p)
        or (eqn.primitive is primitives.scan_p and any(map(_is_half, eqn.invars)))
        for eqn in walk.all_equations(jaxpr)
    )


def with_wide_sums(fn: Callable[[Any], Any], operand: Any) -> Any:
    """`fn(operand)`, in which each half-precision `scatter-add` and scanned sum is float32."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(operand)
    jaxpr = walk.rewrite(traced.jaxpr, _in_float32)
    outputs = jax.core.eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(operand))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def with_wide_reads(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`jaxpr`, for others to differentiate: what it reads again and again, it reads as float32."""
    return walk.rewrite(jaxpr, _read_in_float32)


def _read_in_float32(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    if _repeats_in_half(eqn, primitives.gather_p):
        return lambda table, ids: walk.bind(eqn, widened(table), ids).astype(table.dtype)
    if eqn.primitive is primitives.scan_p and isinstance(loop := walk.opened(eqn), walk.Loop):
        positions = {i for i in range(loop.carry.start) if _is_half(eqn.invars[i])}
        return functools.partial(_scan_with_wide_constants, eqn, positions) if positions else None
    return None


def _scan_with_wide_constants(scan: core.JaxprEqn, positions: set[int], *operands: Any) -> Any:
    body = scan.params["jaxpr"]
    inner = with_wide_reads(body.jaxpr)

    def step(*inputs: Any) -> list[jax.Array]:
        given = (
            x.astype(body.in_avals[i].dtype) if i in positions else x for i, x in enumerate(inputs)
        )
        return jax.core.eval_jaxpr(inner, body.consts, *given)

    operands = tuple(widened(x) if i in positions else x for i, x in enumerate(operands))
    types = [jax.typeof(operands[i]) if i in positions else x for i, x in enumerate(body.in_avals)]
    return walk.bind(scan, *operands, jaxpr=jax.make_jaxpr(step)(*types))


def _is_half(atom: Any) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray) and is_half(atom.aval.dtype)


def _repeats_in_half(eqn: core.JaxprEqn, primitive: core.Primitive) -> bool:
    return eqn.primitive is primitive and _is_half(eqn.outvars[0]) and walk.may_repeat(eqn)


def _in_float32(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    if _repeats_in_half(eqn, primitives.scatter_add_p):
        return functools.partial(_add, eqn.params)
    if eqn.primitive is primitives.scan_p and (sums := _gradient_sums(eqn)):
        return functools.partial(_scan, eqn, sums)
    return None


def _add(params: Any, old: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    options = {key: params[key] for key in ("dimension_numbers", "mode", "indices_are_sorted")}
    return lax.scatter_add(widened(old), indices, widened(updates), **options).astype(old.dtype)


def _gradient_sums(scan: core.JaxprEqn) -> dict[int, int]:
    """For each half-precision carry that is only ever added to: its operand, by its result."""
    loop = walk.opened(scan)
    assert isinstance(loop, walk.Loop)
    body = loop.body.jaxpr
    users = collections.defaultdict[Any, list[Any]](list)
    for eqn in body.eqns:
        for var in variables_in(eqn.invars):
            users[var].append(eqn)
    for var in variables_in(body.outvars):
        users[var].append(None)
    sums = {}
    for result, operand in enumerate(loop.carry):
        total = body.invars[operand]
        # Only differentiation adds with this primitive. A user's own sums stay as they are.
        while (
            len(users[total]) == 1
            and (eqn := users[total][0])
            and eqn.primitive is primitives.add_jaxvals_p
        ):
            (total,) = eqn.outvars
        if _is_half(total) and users[total] == [None] and total is body.outvars[result]:
            sums[result] = operand
    return sums


def _scan(scan: core.JaxprEqn, sums: dict[int, int], *operands: Any) -> list[jax.Array]:
    """`scan`, whose body adds to zeros in place of `sums`, which are kept beside it in float32."""
    body, positions = scan.params["jaxpr"], set(sums.values())
    inner = walk.rewrite(body.jaxpr, _in_float32)

    def step(*inputs: Any) -> list[jax.Array]:
        given = list(inputs)
        for operand in positions:
            given[operand] = jnp.zeros_like(inputs[operand], body.in_avals[operand].dtype)
        outputs = jax.core.eval_jaxpr(inner, body.consts, *given)
        return [inputs[sums[i]] + widened(x) if i in sums else x for i, x in enumerate(outputs)]

    operands = tuple(widened(x) if i in positions else x for i, x in enumerate(operands))
    types = [jax.typeof(operands[i]) if i in positions else x for i, x in enumerate(body.in_avals)]
    results = walk.bind(scan, *operands, jaxpr=jax.make_jaxpr(step)(*types))
    return [x.astype(body.out_avals[i].dtype) if i in sums else x for i, x in enumerate(results)]

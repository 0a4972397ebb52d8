"""Looking inside equations, and replacing them. Every pass over a jaxpr opens bodies through here.

JAX keeps a body in one of two ways. `jit`, `scan` and the like hold a jaxpr in their parameters.
A *high-level* primitive, such as `custom_root` on JAX 0.12, holds none, and is expanded to ordinary
primitives only when it is compiled.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core


def aval(atom: core.Var | core.Literal) -> Any:
    """The type of an operand or a result. For an array, it has `shape` and `dtype`."""
    return atom.aval


def bodies(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    """The jaxprs that `eqn` may run."""
    if held := list(core.jaxprs_in_params(eqn.params)):
        return held
    expanded = expansion(eqn)
    return [] if expanded is None else [expanded]


def expansion(eqn: core.JaxprEqn) -> core.Jaxpr | None:
    """What a high-level primitive computes, as a jaxpr of its operands. None for any other."""
    primitive, avals = eqn.primitive, [atom.aval for atom in eqn.invars]
    if any(core.jaxprs_in_params(eqn.params)) or not primitive.is_high(*avals, **eqn.params):
        return None
    try:
        return _trace(eqn, lambda *operands: primitive.to_lojax(*operands, **eqn.params)).jaxpr
    except Exception:  # It stays an unknown primitive, which no pass takes for harmless.
        return None


def all_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """The equations of `jaxpr` and of every body in it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in bodies(eqn):
            yield from all_equations(body)


def may_repeat(eqn: core.JaxprEqn) -> bool:
    """Whether a gather or a scatter may address one element more than once."""
    numbers, indices = eqn.params["dimension_numbers"], aval(eqn.invars[1])
    batches = [aval(eqn.invars[0]).shape[axis] for axis in numbers.operand_batching_dims]
    return not eqn.params["unique_indices"] and math.prod(indices.shape[:-1]) > math.prod(batches)


def scan_carry(eqn: core.JaxprEqn) -> range:
    """The positions of a scan's carry among its operands. Its results start with the carry."""
    body = eqn.params["jaxpr"].jaxpr

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ([getattr(atom.aval, "ndim", 0) for atom in atoms] for atoms in (outer, inner))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    # JAX versions name these counts differently, but only scanned operands gain an axis.
    end = unstacked(eqn.invars, body.invars)
    return range(end - unstacked(eqn.outvars, body.outvars), end)


def bind(eqn: core.JaxprEqn, *operands: Any, **changes: Any) -> Any:
    """Apply the primitive of `eqn` to `operands`, with `changes` made to its parameters."""
    primitive = eqn.primitive
    return primitive.bind(*operands, **primitive.get_bind_params({**eqn.params, **changes}))


def rewrite(
    jaxpr: core.Jaxpr, substitute: Callable[[core.JaxprEqn], Callable[..., Any] | None]
) -> core.Jaxpr:
    """`jaxpr`, in which `substitute(eqn)`, unless it is None, computes what `eqn` did.

    This reaches the jaxprs in parameters, but not into high-level primitives.
    """

    def within(param: Any) -> Any:
        if isinstance(param, core.Jaxpr):
            return rewrite(param, substitute)
        if isinstance(param, core.ClosedJaxpr):
            return param.replace(jaxpr=rewrite(param.jaxpr, substitute))
        return tuple(map(within, param)) if type(param) is tuple else param

    def rewritten(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if (fn := substitute(eqn)) is not None:
            (call,) = _trace(eqn, jax.jit(fn)).eqns
            return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)
        inner = (e for body in core.jaxprs_in_params(eqn.params) for e in all_equations(body))
        if not any(map(substitute, inner)):
            return eqn  # JAX caches what it derives from a body by the body's identity.
        return eqn.replace(params={key: within(param) for key, param in eqn.params.items()})

    return jaxpr.replace(eqns=list(map(rewritten, jaxpr.eqns)))


def _trace(eqn: core.JaxprEqn, fn: Callable[..., Any]) -> core.ClosedJaxpr:
    """Trace `fn` on the operands of `eqn`, under the mapped axes that `eqn` was traced under."""
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        return jax.make_jaxpr(fn, axis_env=axes)(*(atom.aval for atom in eqn.invars))

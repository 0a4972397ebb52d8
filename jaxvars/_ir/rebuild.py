"""Running the bodies of `jit`, `remat`, `scan`, `cond` and `while` anew, and replacing equations.

An operand of a rebuilt equation may be any pytree, so a pass can send its own values into a body.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import walk
from jaxvars._ir.primitives import is_known

#: Gives the outputs of a body, from its inputs.
Run = Callable[[walk.Body, list[Any]], Sequence[Any]]
_REBUILT = frozenset([primitives.jit_p, primitives.remat_p, *walk.CONTROL_FLOW])


def can_rebuild(eqn: core.JaxprEqn) -> bool:
    """Not a custom derivative or a `shard_map`, which mean more than their bodies show."""
    is_by_platform = eqn.params.get("branches_platforms") is not None
    return eqn.primitive in _REBUILT and is_known(eqn) and not is_by_platform


def rebuilt(eqn: core.JaxprEqn, run: Run, operands: Sequence[Any]) -> list[Any]:
    """The results of `eqn`, whose bodies `run` evaluates.

    A scan may be given more rows than it had, after its own, and may return more. A `jit` is
    inlined.
    """
    match walk.opened(eqn):
        case walk.Call(body) if eqn.primitive is primitives.jit_p:
            return list(run(body, list(operands)))
        case walk.Call(body):
            return remat(eqn.params, functools.partial(run, body), operands)
        case walk.Cond(branches):
            calls = [functools.partial(run, body, body.inputs(operands)) for body in branches]
            return list(lax.switch(operands[0], calls))
        case walk.Loop(test=None) as loop:
            return _scan(eqn, loop, run, operands)
        case walk.Loop() as loop:
            return _while(loop, run, operands)
    raise AssertionError(f"{eqn.primitive} has no body.")


def remat(
    params: Mapping[str, Any], call: Callable[[list[Any]], Sequence[Any]], operands: Sequence[Any]
) -> list[Any]:
    """`call(operands)`, with the options among the parameters of a `remat`."""
    flags = params["prevent_cse"]
    flags = [flags] * max(1, len(operands)) if isinstance(flags, bool) else flags
    if not params.get("differentiated"):
        recomputed = jax.checkpoint(call, prevent_cse=any(flags), policy=params["policy"])
        return list(recomputed(list(operands)))
    # This is the recomputation. As in JAX, a barrier keeps XLA from merging it with the first.
    barred = {i: x for i, x in enumerate(operands) if flags[i] and not isinstance(x, jax.Ref)}
    barred = lax.optimization_barrier(barred)
    return list(call([barred.get(i, x) for i, x in enumerate(operands)]))


def _scan(eqn: core.JaxprEqn, loop: walk.Loop, run: Run, operands: Sequence[Any]) -> list[Any]:
    start, stop, count = loop.carry.start, loop.carry.stop, len(loop.carry)

    def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = list(run(loop.body, [*operands[:start], *carry, *rows]))
        return outputs[:count], outputs[count:]

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, list(operands[start:stop]), list(operands[stop:]), **options)
    return [*carry, *stacked]


def _while(loop: walk.Loop, run: Run, operands: Sequence[Any]) -> list[Any]:
    def on_carry(body: Any, carry: list[Any]) -> list[Any]:
        return list(run(body, body.inputs([*operands[: loop.carry.start], *carry])))

    return lax.while_loop(
        lambda carry: on_carry(loop.test, carry)[0],
        functools.partial(on_carry, loop.body),
        list(operands[loop.carry.start :]),
    )


def substituted(
    jaxpr: core.Jaxpr,
    substitute: Callable[[core.JaxprEqn], Callable[..., Any] | None],
    skip: Callable[[core.JaxprEqn], bool] = lambda _: False,
) -> core.Jaxpr:
    """`jaxpr`, in which `substitute(eqn)`, unless it is None, computes what `eqn` did.

    All else stays as it is, so this reaches every jaxpr in a parameter, and a custom derivative
    keeps its rule. It does not reach into high-level primitives, or those that it must `skip`.
    """

    def within(body: core.ClosedJaxpr) -> core.ClosedJaxpr:
        return body.replace(jaxpr=substituted(body.jaxpr, substitute, skip))

    def changed(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if (fn := substitute(eqn)) is not None:
            return computed_by(eqn, fn)
        inner = (e for body in core.jaxprs_in_params(eqn.params) for e in walk.all_equations(body))
        if not any(map(substitute, inner)) or skip(eqn):
            return eqn  # JAX caches what it derives from a body by the body's identity.
        if eqn.params.get("check_vma"):
            return computed_by(eqn, _mapped_like(eqn, lambda x: substituted(x, substitute, skip)))
        return eqn.replace(params=with_bodies(eqn.params, within))

    return jaxpr.replace(eqns=list(map(changed, jaxpr.eqns)))


def computed_by(eqn: core.JaxprEqn, fn: Callable[..., Any]) -> core.JaxprEqn:
    """A call of `fn`, with the operands, the results and the line of `eqn`."""
    (call,) = walk.trace_on_operands(eqn, jax.jit(fn)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def _mapped_like(
    eqn: core.JaxprEqn, change: Callable[[core.Jaxpr], core.Jaxpr]
) -> Callable[..., Any]:
    """A `shard_map` whose body is changed inside it, where types say how values vary."""
    params, (body,) = eqn.params, walk.bodies(eqn)
    return jax.shard_map(
        lambda *inputs: tuple(jax.core.eval_jaxpr(change(body), (), *inputs)),
        axis_names=params["newly_manual_axes"],
        **{key: params[key] for key in ("mesh", "in_specs", "out_specs")},
    )


def call_changed(
    fn: Callable[..., Any], args: Sequence[Any], change: Callable[[core.Jaxpr], core.Jaxpr]
) -> Any:
    """`fn(*args)`, after `change` has been made to its trace."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    outputs = jax.core.eval_jaxpr(change(traced.jaxpr), traced.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def with_bodies(
    params: Mapping[str, Any], change: Callable[[core.ClosedJaxpr], core.ClosedJaxpr]
) -> dict[str, Any]:
    """`params`, with `change` applied to each jaxpr in them."""

    def within(param: Any) -> Any:
        if isinstance(param, core.ClosedJaxpr):
            return change(param)
        if isinstance(param, core.Jaxpr):
            return change(core.ClosedJaxpr(param, ())).jaxpr
        if type(param) is tuple:
            return tuple(map(within, param))
        is_named = isinstance(param, tuple) and hasattr(param, "_fields")  # A solver's four bodies.
        return type(param)(*map(within, param)) if is_named else param

    return {key: within(param) for key, param in params.items()}

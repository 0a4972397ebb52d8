"""Passing a custom derivative's rules the traced values that they close over.

Under `jax.grad`, a rule runs while the function does, so it may use any value in reach. In a staged
function it runs later, when those values stand for nothing any more. So each rule is traced at the
call, and a call whose rules close over values is replaced by one that has them as operands.
"""

import contextlib
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, linear_util, source_info_util
from jax.extend.core import primitives

from jaxvars._ir import rebuild, walk
from jaxvars._ir.program import is_ref
from jaxvars._support.convert import is_traced
from jaxvars._support.trees import partition

#: By the `id` of a tracer that a rule may close over: the value that stands for it here.
Reachable = Mapping[int, Any]

_JVP = ("custom_jvp_call", "CustomJVPTraced")
_VJP = ("custom_vjp_call", "CustomVJPTraced")
_REMAT = (primitives.remat_p.name, "RematTraced")
#: Reverse mode looks for rules in the bodies of these.
_HOLDERS = (primitives.jit_p.name, "scan", "cond", *_REMAT)

#: Its rules, such as that of `relu`, close over nothing. A model calls them too often to check.
_JAX_NN = jax.nn.gelu.__code__.co_filename

#: Bodies in which no rule closes over a tracer. Each `jnp` function has one, and repeats it.
_self_contained: weakref.WeakSet[core.Jaxpr] = weakref.WeakSet()


def evaluate(trace: core.ClosedJaxpr, inputs: Sequence[Any], reachable: Reachable) -> list[Any]:
    """The outputs of `trace`, in which rules get what they close over as operands."""
    consts = [reachable.get(id(x), x) for x in trace.consts]
    apply = functools.partial(_apply, reachable=reachable)
    return walk.evaluate(walk.Body(trace.jaxpr, consts, ()), inputs, apply)


def may_close_over(
    primitive: core.Primitive, params: Mapping[str, Any], reachable: Reachable
) -> bool:
    """Whether an operation is a custom derivative, or holds one that needs a reachable value."""
    kind, params = _described(primitive, params)
    if kind in _HOLDERS:
        return any(id(x) in reachable for x in _closed_over_within(params))
    return _has_rules(kind, params)


def is_from_jax_nn(function: Any) -> bool:
    """For a jaxpr, or a function that JAX has wrapped."""
    return function.debug_info.func_filename == _JAX_NN


def mode_of(eqn: core.JaxprEqn) -> str | None:
    """Which kind of custom derivative `eqn` is, if any: "jvp" or "vjp"."""
    kind, _ = _described(eqn.primitive, eqn.params)
    return "jvp" if kind in _JVP else "vjp" if kind in _VJP else None


def is_jaxs_own(eqn: core.JaxprEqn) -> bool:
    """Whether JAX wrote the rule too. A user may give one of JAX's functions another."""
    if eqn.primitive is not primitives.custom_jvp_call_p or not walk.calls_jax(eqn):
        return False
    body, rule = eqn.params["call_jaxpr"].jaxpr.debug_info, eqn.params["jvp_jaxpr_fun"].debug_info
    # A rule from `defjvps` shows no author. One around `relu` has JAX's own inside it.
    is_relu = body.func_name in ("relu", "relu6") and not any(map(mode_of, walk.inside(eqn)))
    return rule.func_filename == body.func_filename or is_relu


def differentiable(eqn: core.JaxprEqn) -> tuple[list[int], list[int]]:
    """The positions of the operands and the results that a custom derivative's rule concerns."""
    return [i for i in _inexact(eqn.invars) if i >= _count_consts(eqn)], _inexact(eqn.outvars)


def derivative(eqn: core.JaxprEqn) -> core.ClosedJaxpr:
    """The rule of a custom derivative, as one jaxpr.

    It takes the operands and then their tangents, or the results' cotangents. It gives the results
    and then their tangents, or the operands' cotangents.

    Raises:
        ValueError: If the function closes over a value, whose gradient JAX may have to refuse.
    """
    if _inexact(eqn.invars[: _count_consts(eqn)]):
        raise ValueError("The custom derivative closes over a float.")
    return _Rules(eqn).as_jaxpr()


def _has_rules(kind: str, params: Mapping[str, Any]) -> bool:
    if kind not in _JVP and kind not in _VJP:
        return False
    body = params["call_jaxpr"] if "call_jaxpr" in params else params["traced"].jaxpr
    return not is_from_jax_nn(body.jaxpr)


def _described(primitive: core.Primitive, params: Mapping[str, Any]) -> tuple[str, Any]:
    """The name and the parameters of an operation. A high-level one keeps both in an object."""
    high = params.get("_prim")
    return (primitive.name, params) if high is None else (type(high).__name__, high.params)


def _closed_over_within(params: dict[str, Any]) -> list[Any]:
    """The tracers that the rules in the bodies among `params` close over."""
    found: list[Any] = []
    for body in core.jaxprs_in_params(params):
        if body in _self_contained:
            continue
        count = len(found)
        for eqn in body.eqns:
            kind, inner = _described(eqn.primitive, eqn.params)
            if kind in _HOLDERS:
                found += _closed_over_within(inner)
            elif _has_rules(kind, inner):
                found += _Rules(eqn).tracers
        if len(found) == count:
            _self_contained.add(body)
    return found


def _apply(eqn: core.JaxprEqn, operands: list[Any], reachable: Reachable) -> Sequence[Any]:
    if _has_rules(*_described(eqn.primitive, eqn.params)):
        rules = _Rules(eqn)
        if values := {id(x): reachable[id(x)] for x in rules.tracers if id(x) in reachable}:
            return rules.call(operands, values)
        eqn = rules.as_traced()
    elif may_close_over(eqn.primitive, eqn.params, reachable):
        return _rebuilt(eqn, operands, reachable)
    return walk.listed(eqn, walk.bind(eqn, *operands))


def _rebuilt(eqn: core.JaxprEqn, operands: list[Any], reachable: Reachable) -> Sequence[Any]:
    """The results of a holder, whose bodies are traced anew so that they can gain operands."""
    kind, params = _described(eqn.primitive, eqn.params)

    def run(body: walk.Body, inputs: list[Any]) -> list[Any]:
        return evaluate(core.ClosedJaxpr(body.jaxpr, body.consts), inputs, reachable)

    if kind == eqn.primitive.name:
        return rebuild.rebuilt(eqn, run, operands)
    # A high-level `remat`, whose expansion has lost its options.
    return rebuild.remat(
        params, functools.partial(run, walk.body_of(params["jaxpr"], ())), operands
    )


class _Rules:
    """The rules of one call of a custom derivative, traced through `jax.jvp` or `jax.vjp`."""

    def __init__(self, eqn: core.JaxprEqn) -> None:
        self._eqn, self._is_jvp = eqn, mode_of(eqn) == "jvp"
        #: The first operands are what the function itself closes over.
        self._consts = range(_count_consts(eqn))
        self._free, self._smooth = differentiable(eqn)
        #: The tracers that the rules close over.
        self.tracers: list[Any] = []
        self._is_traced = False
        # The call may never be differentiated. If it is, a rule that fails here fails again, unless
        # it failed for an operand that an earlier staging made of a constant.
        with contextlib.suppress(Exception):
            self._trace()
            self._is_traced = True

    def _trace(self) -> None:
        types, free = list(map(walk.aval, self._eqn.invars)), self._free

        def function(operands: list[Any], *xs: Any) -> tuple[list[Any], list[Any]]:
            given = dict(zip(free, xs, strict=True))
            results = walk.bind(self._eqn, *(given.get(i, x) for i, x in enumerate(operands)))
            return [results[i] for i in self._smooth], results

        def forward(operands: list[Any], tangents: list[Any]) -> tuple[list[Any], Any]:
            fn, xs = functools.partial(function, operands), [operands[i] for i in free]
            if self._is_jvp:
                _, rest, results = jax.jvp(fn, xs, tangents, has_aux=True)
            else:
                _, rest, results = jax.vjp(fn, *xs, has_aux=True)
            return results, rest

        tangents = [types[i].to_tangent_aval() for i in free] if self._is_jvp else []
        self._forward, shapes = jax.make_jaxpr(forward, return_shape=True)(types, tangents)
        self._outputs = jax.tree.structure(shapes)
        self.tracers += filter(is_traced, self._forward.consts)
        if not self._is_jvp:
            self.tracers += filter(is_traced, self._backward().consts)

    def _backward(self) -> core.ClosedJaxpr:
        """The trace from the residuals and the results' cotangents to those of the operands."""
        results, pullback = jax.tree.unflatten(self._outputs, self._forward.out_avals)
        cotangents = [results[i].to_ct_aval() for i in self._smooth]
        return jax.make_jaxpr(lambda pullback, xs: pullback(xs))(pullback, cotangents)

    def as_jaxpr(self) -> core.ClosedJaxpr:
        if self._is_jvp:
            return self._forward

        def both(operands: list[Any], cotangents: list[Any]) -> list[Any]:
            outputs, count = evaluate(self._forward, operands, {}), len(self._eqn.outvars)
            return [
                *outputs[:count],
                *evaluate(self._backward(), [*outputs[count:], *cotangents], {}),
            ]

        cotangents = [self._forward.out_avals[i].to_ct_aval() for i in self._smooth]
        return jax.make_jaxpr(both)(self._forward.in_avals, cotangents)

    def as_traced(self) -> core.JaxprEqn:
        """The call, whose forward rule stays as it is now, whichever operands are differentiated.

        JAX would trace it anew for each choice of those, when a loop's counter has moved on.
        """
        params = self._eqn.params
        if not self._is_traced or "fwd_jaxpr_thunk" not in params or params["symbolic_zeros"]:
            return self._eqn
        thunk, own = params["fwd_jaxpr_thunk"], range(len(self._consts), len(self._eqn.invars))
        traced = functools.partial(thunk.call_wrapped, *(i in self._free for i in own))
        fixed = linear_util.wrap_init(lambda *_: traced(), debug_info=thunk.debug_info)
        return self._eqn.replace(params={**params, "fwd_jaxpr_thunk": fixed})

    def call(self, operands: list[Any], values: Reachable) -> Sequence[Any]:
        """The results of the call, with rules that get `values` as operands."""

        def function(operands: list[Any], values: Reachable) -> list[Any]:
            return walk.bind(self._eqn, *operands)

        call: Any = jax.custom_jvp(function) if self._is_jvp else jax.custom_vjp(function)
        if self._is_jvp:
            call.defjvp(self._jvp)
        else:
            call.defvjp(self._fwd, self._bwd)
        count = len(self._consts)
        return call([*self._constant(operands[:count]), *operands[count:]], values)

    def _constant(self, consts: list[Any]) -> list[Any]:
        """`consts`, which refuse to be differentiated. Their gradient would silently be zero."""
        arrays, rest = partition(consts, lambda x: not is_ref(x))

        def refuse(*_: Any) -> NoReturn:
            raise ValueError(
                f"The custom derivative at {self._line()} closes over a value that is being "
                "differentiated, for which its rule gives no gradient. Pass the value as an "
                "argument, or close over `jax.lax.stop_gradient(value)`."
            )

        same = jax.custom_jvp(lambda xs: xs)
        same.defjvp(refuse)
        return rest.fill(same(arrays)) if arrays else consts

    def _jvp(self, primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        (operands, values), (tangents, _) = primals, tangents
        inputs = [*operands, *(tangents[i] for i in self._free)]
        results, moved = jax.tree.unflatten(self._outputs, evaluate(self._forward, inputs, values))
        found = dict(zip(self._smooth, moved, strict=True))
        zeros = (np.zeros(jnp.shape(x), jax.dtypes.float0) for x in results)
        return results, [found.get(i, zero) for i, zero in enumerate(zeros)]

    def _fwd(self, operands: list[Any], values: Reachable) -> tuple[list[Any], Any]:
        outputs, count = evaluate(self._forward, operands, values), len(self._eqn.outvars)
        return outputs[:count], (outputs[count:], values)

    def _bwd(self, kept: Any, cotangents: list[Any]) -> tuple[list[Any], None]:
        # As in JAX, this rule sees Python's names as they are after the whole function has run.
        (residuals, values), backward = kept, self._backward()
        if {id(x) for x in backward.consts if is_traced(x)} - set(map(id, self.tracers)):
            raise ValueError(
                f"The backward rule of the custom derivative at {self._line()} uses a name that "
                "was given another value after the call, as in a loop. Pass the value as an "
                "argument, and return it from the forward rule as a residual."
            )
        inputs = [*residuals, *(cotangents[i] for i in self._smooth)]
        found = dict(zip(self._free, evaluate(backward, inputs, values), strict=True))
        return [found.get(i) for i in range(len(self._eqn.invars))], None

    def _line(self) -> str:
        return source_info_util.summarize(self._eqn.source_info) or "an unknown line"


def _count_consts(eqn: core.JaxprEqn) -> int:
    high = eqn.params.get("_prim")
    return eqn.params["num_consts"] if high is None else len(jax.tree.leaves(high.in_avals[0]))


def _inexact(atoms: Sequence[Any]) -> list[int]:
    """The positions of the atoms that can have a derivative."""
    return [i for i, atom in enumerate(atoms) if walk.is_inexact(atom)]

"""Keeping a replica's program safe while XLA partitions it over the model axis.

`run` maps only the replica axis by hand. XLA divides each replica's work among its devices, which
goes wrong for a few kinds of operation. This pass replaces those.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.ref import AbstractRef
from jax.sharding import NamedSharding, PartitionSpec

from jaxvars._core.specs.placement import MODEL_AXIS
from jaxvars._distribute.axis_use import names_axis
from jaxvars._distribute.uniformity import Spread, Spreading, spreads
from jaxvars._ir import walk
from jaxvars._ir.primitives import SILENT
from jaxvars._ir.rebuild import call_changed, substituted, with_bodies
from jaxvars._rewrites.order import keeping_nan
from jaxvars._support.collectives import first_replica
from jaxvars._support.convert import is_half, is_traced, widened

_REDUCING = ("psum", "psum_invariant", "pmax", "pmin", "reduce_scatter")


def run_guarded(
    fn: Callable[..., Any], inputs: Sequence[Any], given: Sequence[Spread], axis: str
) -> Any:
    """`fn(*inputs)`, whose arrays have the `given` spreads along the replica `axis`."""
    uneven: set[int] = set()

    def substitute(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
        name = eqn.primitive.name
        # XLA may put a permute of all devices into a branch that only some replicas take.
        if name == "fft" or (id(eqn) in uneven and not _calls_back(eqn)):
            return _on_each_device(functools.partial(_by_itself, eqn))
        if id(eqn) in uneven or _is_callback(eqn):  # JAX cannot partition a callback.
            return _on_each_device(functools.partial(_on_first_device, eqn))
        if name == "select_and_scatter_add":
            return functools.partial(_with_whole_windows, eqn)
        if lax.axis_size(axis) == 1 and names_axis(eqn, axis) and name not in SILENT:
            return functools.partial(_among_one, eqn, axis)  # XLA refuses to compile these.
        if name in _REDUCING and is_half(walk.aval(eqn.invars[0]).dtype):  # XLA aborts, on CPU.
            return functools.partial(_in_float32, eqn)
        return keeping_nan(eqn)

    def guarded(jaxpr: core.Jaxpr) -> core.Jaxpr:
        uneven.update(map(id, _uneven(jaxpr, given, axis)))
        return substituted(jaxpr, substitute)

    return call_changed(fn, inputs, guarded)


def _is_callback(eqn: core.JaxprEqn) -> bool:
    return "callback" in eqn.primitive.name or eqn.primitive.name == "debug_print"


def _calls_back(eqn: core.JaxprEqn) -> bool:
    return any(map(_is_callback, walk.inside(eqn)))


def _uneven(jaxpr: core.Jaxpr, inputs: Sequence[Spread], axis: str) -> Iterator[core.JaxprEqn]:
    """The outermost equations whose bodies some replicas may run more often than others."""
    (found := Spreading(axis)).propagate(jaxpr, inputs)
    for eqn in jaxpr.eqns:
        given, results = [found[x] for x in eqn.invars], [found[x] for x in eqn.outvars]
        choice = Spread.EQUAL
        bodies: list[walk.Body] = []
        match walk.opened(eqn):
            case walk.Cond(bodies):
                choice = given[0]
            case walk.Loop(body, carry, test):
                for place, result in zip(carry, results, strict=False):
                    given[place] = max(given[place], result)
                bodies = [body]
                choice = spreads(test.jaxpr, test.inputs(given), axis)[0] if test else choice
            case walk.Call(body, expanded=False) if eqn.primitive.name != "shard_map":
                bodies = [body]
            case _ if eqn.primitive.name != "shard_map":
                branches = any(e.primitive.name in ("cond", "while") for e in walk.inside(eqn))
                choice = max(given, default=choice) if branches else choice
        if choice is Spread.DIFFERENT:
            yield eqn
        else:
            for body in bodies:
                yield from _uneven(body.jaxpr, body.inputs(given), axis)


def _on_each_device(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, which each device of a replica runs by itself, on whole arrays."""
    whole: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(), "check_vma": False}
    return jax.shard_map(fn, axis_names={MODEL_AXIS}, **whole)


def _by_itself(eqn: core.JaxprEqn, *operands: Any) -> Any:
    """`eqn`, on one device of a replica."""
    if eqn.primitive.name == "fft":
        return _in_row_order(walk.bind(eqn, _in_row_order(*operands)))
    if isinstance(call := walk.opened(eqn), walk.Call) and call.expanded:
        body = _retraced(core.ClosedJaxpr(call.body.jaxpr, call.body.consts))
        return _without_derivative(eqn, core.jaxpr_as_fun(body))(*operands)
    params, mesh = with_bodies(eqn.params, _retraced), jax.sharding.get_abstract_mesh()
    placed = {key: x.update(mesh=mesh) for key, x in params.items() if isinstance(x, NamedSharding)}
    return walk.bind(eqn, *operands, **(params | placed))


def _without_derivative(eqn: core.JaxprEqn, expansion: Callable[..., Any]) -> Callable[..., Any]:
    """The expansion of a high-level primitive has lost its rule, so its derivative may be wrong."""

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(
            f"The operation at {source_info_util.summarize(eqn.source_info)} is under a condition "
            "that differs between replicas, so under tensor parallelism it cannot be "
            "differentiated from outside `run`. Take the gradient inside `run`."
        )

    call = jax.custom_jvp(lambda *operands: expansion(*operands))
    call.defjvp(refuse)
    return call


def _in_row_order(x: jax.Array) -> jax.Array:
    """`x`. XLA may give it the layout that a collective prefers, which its FFT on a CPU rejects."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _retraced(body: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """`body`, with types that say that the model axis is mapped by hand. JAX will not mix them."""
    mesh = jax.sharding.get_abstract_mesh()

    def retyped(aval: Any) -> Any:
        if isinstance(aval, AbstractRef):
            return aval.update(inner_aval=retyped(aval.inner_aval))
        return aval.update(sharding=aval.sharding.update(mesh=mesh))

    def untyped(x: Any) -> Any:
        is_typed_literal = not is_traced(x) and jax.typeof(x).sharding.mesh.manual_axes
        return np.asarray(x) if is_typed_literal else x

    def apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        with jax.sharding.use_abstract_mesh(mesh):
            return walk.listed(eqn, _by_itself(eqn, *map(untyped, operands)))

    def run(*inputs: Any) -> list[Any]:
        outputs = walk.evaluate(walk.Body(body.jaxpr, body.consts, ()), inputs, apply)
        return list(map(untyped, outputs))

    return jax.make_jaxpr(run)(*map(retyped, body.in_avals))


def _on_first_device(eqn: core.JaxprEqn, *operands: Any) -> list[jax.Array]:
    """A callback, or an equation that holds one, which is to run once for each replica."""
    results = lax.cond(
        lax.axis_index(MODEL_AXIS) == 0,
        lambda: _by_itself(eqn, *operands),
        lambda: [jnp.zeros(x.shape, x.dtype) for x in map(walk.aval, eqn.outvars)],
    )
    return [first_replica(x, MODEL_AXIS) for x in results]


def _with_whole_windows(eqn: core.JaxprEqn, *operands: jax.Array) -> jax.Array:
    """The gradient of max pooling, which XLA gets wrong along an axis that it has split."""
    sizes = eqn.params["window_dimensions"]
    spec = PartitionSpec(*(PartitionSpec.UNCONSTRAINED if size == 1 else None for size in sizes))
    result = walk.bind(eqn, *(lax.with_sharding_constraint(x, spec) for x in operands))
    return lax.with_sharding_constraint(result, spec)


def _among_one(eqn: core.JaxprEqn, axis: str, *operands: jax.Array) -> Any:
    """A collective of a single replica, as the plain operation that `vmap` makes of it."""
    mapped = jax.vmap(functools.partial(walk.bind, eqn), axis_name=axis)
    return jax.tree.map(lambda x: x[0], mapped(*(x[None] for x in operands)))


def _in_float32(eqn: core.JaxprEqn, *operands: jax.Array) -> Any:
    results = walk.bind(eqn, *map(widened, operands))
    return jax.tree.map(lambda x: x.astype(operands[0].dtype), results)

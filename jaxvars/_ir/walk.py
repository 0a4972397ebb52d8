"""Looking inside equations. Every pass over a jaxpr opens bodies through here.

JAX keeps a body in one of two ways. `jit`, `scan` and the like hold a jaxpr in their parameters.
A *high-level* primitive, such as `custom_root` on JAX 0.12, holds none, and is expanded to ordinary
primitives only when it is compiled.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.extend.core import primitives

T = TypeVar("T")

CONTROL_FLOW = frozenset([primitives.cond_p, primitives.scan_p, primitives.while_p])
#: These only call their one jaxpr. They go by name, since JAX publishes few of them.
CALLS = frozenset(
    "jit closed_call eval_jaxpr remat2 checkpoint custom_jvp_call custom_vjp_call custom_vmap_call "
    "custom_partitioning composite shard_map linear_call remat_opt jaxvars_paced".split()
)


class Body(NamedTuple):
    """A jaxpr that an equation runs."""

    jaxpr: core.Jaxpr
    consts: Sequence[Any]
    #: For each of its inputs, the position of the equation's operand that feeds it.
    operands: Sequence[int]

    def inputs(self, operands: Sequence[Any]) -> list[Any]:
        """Given something for each of the equation's operands, those of this body's inputs."""
        return [operands[position] for position in self.operands]


class Call(NamedTuple):
    """`jit`, `remat`, a custom derivative and the like: the results are the body's."""

    body: Body
    #: Whether the body is the expansion of a high-level primitive.
    expanded: bool = False


class Cond(NamedTuple):
    """The first operand chooses the branch whose results are the equation's."""

    branches: list[Body]


class Loop(NamedTuple):
    """A `while`, or a `scan`, which has no test. The results start with the carry."""

    body: Body
    #: The positions of the carry among the operands. Those after it are scanned over.
    carry: range
    test: Body | None = None


def opened(eqn: core.JaxprEqn) -> Call | Cond | Loop | None:
    """How `eqn` runs its bodies. None if it has none, or runs them in a way not known here."""
    params, count = eqn.params, len(eqn.invars)
    if eqn.primitive is primitives.cond_p:
        return Cond([body_of(branch, range(1, count)) for branch in params["branches"]])
    if eqn.primitive is primitives.scan_p:
        return Loop(body_of(params["jaxpr"], range(count)), _scan_carry(eqn))
    if eqn.primitive is primitives.while_p:
        carry, own = range(count - len(eqn.outvars), count), params["cond_nconsts"]
        test = body_of(params["cond_jaxpr"], [*range(own), *carry])
        return Loop(body_of(params["body_jaxpr"], range(own, count)), carry, test)
    expanded = _expanded(eqn)
    jaxpr: Any = expanded
    if expanded is None and eqn.primitive.name in CALLS:
        held = (x for x in params.values() if isinstance(x, core.Jaxpr | core.ClosedJaxpr))
        jaxpr = next(held, None)
    if jaxpr is None:
        return None
    body = body_of(jaxpr, range(count))
    fits = (len(body.jaxpr.invars), len(body.jaxpr.outvars)) == (count, len(eqn.outvars))
    return Call(body, expanded is not None) if fits else None


def body_of(jaxpr: Any, operands: Sequence[int]) -> Body:
    closed = isinstance(jaxpr, core.ClosedJaxpr)
    return Body(jaxpr.jaxpr, jaxpr.consts, operands) if closed else Body(jaxpr, (), operands)


def aval(atom: core.Var | core.Literal) -> Any:
    """The type of an operand or a result. For an array, it has `shape` and `dtype`."""
    return atom.aval


def is_inexact(atom: Any) -> bool:
    """Whether an operand or a result can have a derivative."""
    type_ = atom.aval
    return isinstance(type_, jax.core.ShapedArray) and jnp.issubdtype(type_.dtype, jnp.inexact)


def is_explicitly_sharded(type_: Any) -> bool:
    return isinstance(type_, jax.core.ShapedArray) and any(type_.sharding.spec)


def bodies(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    """The jaxprs that `eqn` may run, in whatever way."""
    if held := list(core.jaxprs_in_params(eqn.params)):
        return held
    expanded = _expanded(eqn)
    return [] if expanded is None else [expanded.jaxpr]


def expands(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is a high-level primitive that can be expanded."""
    return _expanded(eqn) is not None


def _expanded(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    primitive, avals = eqn.primitive, [atom.aval for atom in eqn.invars]
    if any(core.jaxprs_in_params(eqn.params)) or not primitive.is_high(*avals, **eqn.params):
        return None
    try:
        return trace_on_operands(eqn, lambda *operands: primitive.to_lojax(*operands, **eqn.params))
    except Exception:  # It stays an unknown primitive, which no pass takes for harmless.
        return None


def all_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """The equations of `jaxpr` and of every body in it."""
    for eqn in jaxpr.eqns:
        yield eqn
        yield from inside(eqn)


def inside(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """The equations in the bodies of `eqn`, at any depth."""
    for body in bodies(eqn):
        yield from all_equations(body)


def calls_jax(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is the call of a function that JAX itself defines."""
    if not isinstance(call := opened(eqn), Call):
        return False
    return (call.body.jaxpr.debug_info.func_filename or "").startswith(jax.__path__[0] + os.sep)


def may_repeat(eqn: core.JaxprEqn) -> bool:
    """Whether a gather or a scatter may address one element more than once."""
    numbers, indices = eqn.params["dimension_numbers"], aval(eqn.invars[1])
    batches = [aval(eqn.invars[0]).shape[axis] for axis in numbers.operand_batching_dims]
    return not eqn.params["unique_indices"] and math.prod(indices.shape[:-1]) > math.prod(batches)


def is_row_lookup(eqn: core.JaxprEqn) -> bool:
    """Whether a gather is `table[ids]`: whole rows, after the axes of the ids."""
    numbers, (_, *row) = eqn.params["dimension_numbers"], aval(eqn.invars[0]).shape
    start = aval(eqn.invars[1]).ndim - 1
    by_row = numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
    in_order = tuple(numbers.offset_dims) == tuple(range(start, start + len(row)))
    is_whole = list(eqn.params["slice_sizes"][1:]) == row
    return by_row and in_order and is_whole and not numbers.operand_batching_dims


def _scan_carry(eqn: core.JaxprEqn) -> range:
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


def listed(eqn: core.JaxprEqn, results: Any) -> Sequence[Any]:
    """What `bind` has returned, with an entry for each result."""
    return results if eqn.primitive.multiple_results else [results]


def fold(
    body: Body,
    inputs: Sequence[T],
    apply: Callable[[core.JaxprEqn, list[T]], Sequence[T]],
    constant: Callable[[Any, Any], T],
) -> list[T]:
    """What stands for the outputs of `body`, given what stands for its inputs.

    `apply(eqn, operands)` gives that for an equation's results. To inline a call, it folds the
    call's body. `constant(atom, value)` gives it for a literal or a constant.
    """
    jaxpr = body.jaxpr
    known = {var: constant(var, x) for var, x in zip(jaxpr.constvars, body.consts, strict=True)}
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def find(atoms: Sequence[Any]) -> list[T]:
        return [constant(x, x.val) if isinstance(x, core.Literal) else known[x] for x in atoms]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, apply(eqn, find(eqn.invars)), strict=True))
    return find(jaxpr.outvars)


def evaluate(
    body: Body, inputs: Sequence[Any], apply: Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]
) -> list[Any]:
    """The outputs of `body`, in which `apply(eqn, operands)` gives each equation's results."""

    def in_its_place(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        with as_written(eqn):
            return apply(eqn, operands)

    return fold(body, inputs, in_its_place, lambda _, value: value)


@contextlib.contextmanager
def as_written(eqn: core.JaxprEqn) -> Iterator[None]:
    """What is traced within this has the line and the settings of `eqn`."""
    source = eqn.source_info
    stack = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=stack), eqn.ctx.manager:
        yield


def trace_on_operands(eqn: core.JaxprEqn, fn: Callable[..., Any]) -> core.ClosedJaxpr:
    """Trace `fn` on the operands of `eqn`, under the mapped axes that `eqn` was traced under."""
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        return jax.make_jaxpr(fn, axis_env=axes)(*(atom.aval for atom in eqn.invars))

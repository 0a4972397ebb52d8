"""Keeping `base + a @ b` in its factors, up to the matrix product or the lookup that uses it.

LoRA marks the sum with `low_rank_p`. `factored` then evaluates the trace, and carries the three
parts through casts, rearrangements and scaling, and into `jit`, `remat` and `scan`. Any other
operation gets the sum.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._core.jaxprs import walk
from jaxvars._core.support.convert import wide

#: Stands for `LowRank(*operands, **params).whole()`. It lasts only until its trace is `factored`.
low_rank_p = core.Primitive("jaxvars_low_rank")
low_rank_p.def_abstract_eval(lambda base, a, b, observers: base)


class Use(enum.Enum):
    """What a model does with an adapted weight. It tells which axes are really the inputs."""

    #: A product in which the input meets `a` first, or `b`.
    PRODUCT = "a matrix product"
    REVERSED_PRODUCT = "a matrix product with its transpose"
    #: A lookup of the rows that `a` has, or `b`.
    LOOKUP = "a lookup"
    REVERSED_LOOKUP = "a lookup in its transpose"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """`base + (a * b).sum(-1)`. A factor has size 1 on each axis of `base` that it lacks."""

    base: jax.Array
    a: jax.Array
    b: jax.Array
    #: Each is told of the products and the lookups that use it.
    observers: tuple[Callable[[Use], None], ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )

    def report(self, use: Use) -> None:
        for observer in self.observers:
            observer(use)

    def whole(self) -> jax.Array:
        axes = list(range(self.base.ndim))
        delta = jnp.einsum(*self.terms(axes, len(axes)), axes)
        if delta.dtype != self.base.dtype:
            delta = delta.astype(jnp.promote_types(wide(self.base.dtype), wide(delta.dtype)))
        return (self.base.astype(delta.dtype) + delta).astype(self.base.dtype)

    def terms(self, labels: Sequence[int], rank: int) -> list[Any]:
        """The factors and their axes for `einsum`, given labels for the base's and for the rank."""
        terms = []
        for factor in (self.a, self.b):
            own = [i for i, size in enumerate(self.base.shape) if factor.shape[i] == size]
            shape = (*(factor.shape[i] for i in own), factor.shape[-1])
            terms += [factor.reshape(shape), [*(labels[i] for i in own), rank]]
        return terms

    def with_factors(self, base: jax.Array, change: Callable[[jax.Array], Any]) -> "LowRank | None":
        a, b = change(self.a), change(self.b)
        return None if a is None or b is None else LowRank(base, a, b, self.observers)


def factored(trace: core.ClosedJaxpr, axis_env: Any) -> core.ClosedJaxpr:
    """`trace` without `low_rank_p`."""
    if not any(eqn.primitive is low_rank_p for eqn in trace.eqns):
        return trace
    body = walk.Body(trace.jaxpr, trace.consts, ())
    run = jax.make_jaxpr(lambda *xs: list(map(_whole, _evaluate(body, xs))), axis_env=axis_env)
    with jax.numpy_dtype_promotion("standard"):  # The factors may be wider than the base.
        return run(*trace.in_avals)


def _evaluate(body: walk.Body, inputs: Sequence[Any]) -> list[Any]:
    return walk.evaluate(body, inputs, _apply)


def _apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    if eqn.primitive is low_rank_p:
        parts = _stacked(operands[0], *map(_whole, operands[1:]), **eqn.params)
        return [parts if _can_stay_apart(parts.base) else parts.whole()]
    if any(isinstance(x, LowRank) for x in operands):
        rule = _RULES.get(eqn.primitive.name) if eqn.params.get("out_sharding") is None else None
        if rule and (results := rule(eqn, *operands)) is not None:
            return results if eqn.primitive.multiple_results else [results]
    results = walk.bind(eqn, *map(_whole, operands))
    return results if eqn.primitive.multiple_results else [results]


def _stacked(base: Any, a: jax.Array, b: jax.Array, observers: tuple[Any, ...]) -> LowRank:
    """Two updates over the same axes are one, whose rank is the sum of theirs."""
    if isinstance(base, LowRank):
        pairs = [(base.a, a), (base.b, b)]
        if all(first.shape[:-1] == second.shape[:-1] for first, second in pairs):
            a, b = (jnp.concatenate(pair, -1) for pair in pairs)
            return LowRank(base.base, a, b, base.observers + observers)
    return LowRank(_whole(base), a, b, observers)


def _whole(value: Any) -> Any:
    return value.whole() if isinstance(value, LowRank) else value


def _can_stay_apart(base: jax.Array) -> bool:
    """Not if the sum's rounding matters, or if its type has a sharding that the factors lack."""
    is_precise = jnp.issubdtype(base.dtype, jnp.inexact) and base.dtype.itemsize > 1
    return is_precise and not any(jax.typeof(base).sharding.spec)


def _product(eqn: core.JaxprEqn, left: Any, right: Any) -> jax.Array:
    is_left = not isinstance(right, LowRank)
    weight, x = (left, right) if is_left else (right, _whole(left))
    base = walk.bind(eqn, *((weight.base, x) if is_left else (x, weight.base)))
    summed, batched = eqn.params["dimension_numbers"]
    ranks = [walk.aval(atom).ndim for atom in eqn.invars]
    labels = [list(range(ranks[0])), list(range(ranks[0], sum(ranks)))]
    for i, j in (*zip(*summed, strict=True), *zip(*batched, strict=True)):
        labels[1][j] = labels[0][i]
    free = [
        label
        for side, own in enumerate(labels)
        for axis, label in enumerate(own)
        if axis not in (*summed[side], *batched[side])
    ]
    of_weight, of_x = labels if is_left else labels[::-1]
    a, of_a, b, of_b = weight.terms(of_weight, sum(ranks))
    # The input meets first the factor that it has more in common with.
    sizes = dict(zip(of_x, x.shape, strict=True))
    shared = [math.prod(sizes.get(label, 1) for label in own) for own in (of_a, of_b)]
    weight.report(Use.REVERSED_PRODUCT if shared[0] < shared[1] else Use.PRODUCT)
    if shared[0] < shared[1]:
        a, of_a, b, of_b = b, of_b, a, of_a
    of_result = [*(labels[0][i] for i in batched[0]), *free]
    # The input's axes stay in front. Left to itself, `einsum` has XLA transpose the input.
    of_thin = [label for label in dict.fromkeys(of_x + of_a) if label in of_result + of_b]
    einsum = functools.partial(jnp.einsum, precision=eqn.params["precision"])
    delta = einsum(einsum(x, of_x, a, of_a, of_thin), of_thin, b, of_b, of_result)
    return base + delta.astype(base.dtype)


def _lookup(eqn: core.JaxprEqn, table: Any, ids: Any) -> jax.Array | None:
    numbers, params = eqn.params["dimension_numbers"], eqn.params
    if not isinstance(table, LowRank) or numbers.operand_batching_dims:
        return None
    (length, *row), start = table.base.shape, walk.aval(eqn.invars[1]).ndim - 1
    by_row = numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
    in_order = tuple(numbers.offset_dims) == tuple(range(start, start + len(row)))
    if not (by_row and in_order and list(params["slice_sizes"][1:]) == row):
        return None

    def rows(factor: jax.Array) -> jax.Array:
        if len(factor) != length:
            return factor.reshape(*[1] * start, *factor.shape[1:])
        own = numbers._replace(offset_dims=tuple(range(start, start + factor.ndim - 1)))
        return lax.gather(
            factor, ids, own, (1, *factor.shape[1:]), mode=params["mode"], fill_value=0
        )

    table.report(Use.LOOKUP if len(table.a) == length else Use.REVERSED_LOOKUP)
    base = walk.bind(eqn, table.base, ids)
    whole = LowRank(base, rows(table.a), rows(table.b)).whole()
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return whole
    # A filled row's gradient may be NaN. A row of zeros in one factor would pass that to the other.
    inside = lax.gather(
        jnp.ones(length, bool),
        ids,
        numbers._replace(offset_dims=()),
        (1,),
        mode="fill",
        fill_value=0,
    )
    return jnp.where(inside.reshape(*inside.shape, *[1] * len(row)), whole, base)


def _cast(eqn: core.JaxprEqn, x: LowRank) -> LowRank | None:
    base = walk.bind(eqn, x.base)
    is_kept = jnp.issubdtype(base.dtype, jnp.floating) and _can_stay_apart(base)
    return dataclasses.replace(x, base=base) if is_kept else None


def _scaled(eqn: core.JaxprEqn, *operands: Any) -> LowRank | None:
    x, *others = operands
    if eqn.primitive is primitives.mul_p and not isinstance(x, LowRank):
        others, x = [x], others[0]
    if not isinstance(x, LowRank) or any(isinstance(y, LowRank) or jnp.ndim(y) for y in others):
        return None
    b = eqn.primitive.bind(x.b, *(jnp.asarray(y, x.b.dtype) for y in others), **eqn.params)
    return LowRank(walk.bind(eqn, x.base, *others), x.a, b, x.observers)


def _transpose(eqn: core.JaxprEqn, x: LowRank) -> LowRank | None:
    order = (*eqn.params["permutation"], x.base.ndim)
    return x.with_factors(walk.bind(eqn, x.base), lambda factor: factor.transpose(order))


def _reshape(eqn: core.JaxprEqn, x: LowRank) -> LowRank | None:
    """Also `squeeze`, and a `broadcast_in_dim` that only adds axes of size 1."""
    base = walk.bind(eqn, x.base)
    is_reordered = eqn.primitive is primitives.reshape_p and eqn.params["dimensions"]
    if is_reordered or base.size != x.base.size or not base.size:
        return None

    def reshaped(factor: jax.Array) -> jax.Array | None:
        # An axis is a range of strides. A new one must lie wholly within the factor's, or outside.
        ranges = zip(_strides(x.base.shape), factor.shape, strict=False)
        own = [span for span, size in ranges if size > 1]
        shape = []
        for low, high in _strides(base.shape):
            covered = math.prod(min(high, b) / max(low, a) for a, b in own if a < high and low < b)
            if covered != 1 and not math.isclose(covered, high / low):
                return None
            shape.append(round(covered))
        fits = math.prod(shape) == factor.size // factor.shape[-1]
        return factor.reshape(*shape, factor.shape[-1]) if fits else None

    return x.with_factors(base, reshaped)


def _strides(shape: Sequence[int]) -> list[tuple[int, int]]:
    return [(math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in range(len(shape))]


def _slice(eqn: core.JaxprEqn, x: LowRank) -> LowRank | None:
    params = eqn.params
    strides = params["strides"] or [1] * x.base.ndim
    return _part(x, list(map(slice, params["start_indices"], params["limit_indices"], strides)))


def _split(eqn: core.JaxprEqn, x: LowRank) -> list[LowRank | None]:
    axis, sizes = eqn.params["axis"], eqn.params["sizes"]
    bounds = (slice(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes)))
    return [_part(x, [*[slice(None)] * axis, own]) for own in bounds]


def _unstack(eqn: core.JaxprEqn, x: LowRank) -> list[LowRank | None]:
    axis = eqn.params["axis"]
    rows = (_part(x, [*[slice(None)] * axis, slice(i, i + 1)]) for i in range(x.base.shape[axis]))
    return [jax.tree.map(lambda array: array.squeeze(axis), row) for row in rows]


def _part(x: LowRank, place: list[slice]) -> LowRank | None:
    def part(factor: jax.Array) -> jax.Array:
        sizes = zip(place, factor.shape, x.base.shape, strict=False)
        return factor[tuple(own if size == whole else slice(None) for own, size, whole in sizes)]

    return x.with_factors(x.base[tuple(place)], part)


def _dynamic_slice(eqn: core.JaxprEqn, x: Any, *starts: Any) -> LowRank | None:
    def part(factor: jax.Array) -> jax.Array:
        # On an axis that the factor lacks, the start is clamped to 0.
        sizes = (*map(min, eqn.params["slice_sizes"], factor.shape), factor.shape[-1])
        return lax.dynamic_slice(
            factor, (*starts, jnp.zeros_like(starts[0])), sizes, allow_negative_indices=False
        )

    return x.with_factors(walk.bind(eqn, x.base, *starts), part)


def _call(eqn: core.JaxprEqn, *operands: Any) -> Any:
    if not isinstance(call := walk.opened(eqn), walk.Call):
        return None
    if eqn.primitive is primitives.jit_p:
        return _evaluate(call.body, operands)
    return walk.checkpoint_like(eqn.params, lambda *xs: _evaluate(call.body, xs))(*operands)


def _scan(eqn: core.JaxprEqn, *operands: Any) -> Any:
    loop, length = walk.opened(eqn), eqn.params["length"]
    assert isinstance(loop, walk.Loop)
    start, stop, count = loop.carry.start, loop.carry.stop, len(loop.carry)

    def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = list(map(_whole, _evaluate(loop.body, [*operands[:start], *carry, *rows])))
        return outputs[:count], outputs[count:]

    def stacked_like_base(x: jax.Array) -> jax.Array:
        return x if x.shape[0] == length else jnp.broadcast_to(x, (length, *x.shape[1:]))

    rows = jax.tree.map(stacked_like_base, list(operands[stop:]))
    carry, stacked = walk.scan_like(eqn, step, list(map(_whole, operands[start:stop])), rows)
    return [*carry, *stacked]


#: Each returns an equation's result, or None if that needs the sum.
_RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _product,
    "gather": _lookup,
    "transpose": _transpose,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "dynamic_slice": _dynamic_slice,
    "scan": _scan,
    **dict.fromkeys(["convert_element_type", "copy"], _cast),
    **dict.fromkeys(["mul", "div", "neg"], _scaled),
    **dict.fromkeys(["reshape", "squeeze", "broadcast_in_dim"], _reshape),
    **dict.fromkeys([primitives.jit_p.name, primitives.remat_p.name], _call),
}

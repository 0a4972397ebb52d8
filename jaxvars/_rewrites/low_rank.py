"""Keeping `base + a @ b` in its factors, up to the matrix product or the lookup that uses it.

LoRA binds `markers.low_rank_p`, which becomes a lazy value. An operation that has no rule
gets the sum.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import lazy, walk
from jaxvars._ir.axes import dot_labels, reshaped_factor
from jaxvars._ir.interpret import apply
from jaxvars._ir.lazy import Lazy, materialized
from jaxvars._support.convert import wide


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
class LowRank(Lazy):
    """`base + (a * b).sum(-1)`. A factor has size 1 on each axis of `base` that it lacks."""

    #: An array, or another lazy value.
    base: Any
    a: jax.Array
    b: jax.Array
    name: str = dataclasses.field(default="", metadata={"static": True})
    #: Each is told of the products and the lookups that use it.
    observers: tuple[Callable[[Use], None], ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )

    @property
    def like(self) -> Any:
        return self.base

    @property
    def cost(self) -> str:
        return f"LoRA forms the whole sum of {self.name!r} and its update"

    def materialize(self) -> jax.Array:
        base, axes = materialized(self.base), list(range(len(self.shape)))
        delta = jnp.einsum(*self.terms(axes, len(axes)), axes)
        if delta.dtype != base.dtype:
            delta = delta.astype(jnp.promote_types(wide(base.dtype), wide(delta.dtype)))
        return (base.astype(delta.dtype) + delta).astype(base.dtype)

    def report(self, use: Use) -> None:
        for observer in self.observers:
            observer(use)

    def terms(self, labels: Sequence[int], rank: int) -> list[Any]:
        """The factors and their axes for `einsum`, given labels for the base's and for the rank."""
        terms = []
        for factor in (self.a, self.b):
            own = [i for i, size in enumerate(self.shape) if factor.shape[i] == size]
            shape = (*(factor.shape[i] for i in own), factor.shape[-1])
            terms += [factor.reshape(shape), [*(labels[i] for i in own), rank]]
        return terms

    def changed(self, base: Any, change: Callable[[jax.Array], Any]) -> Self | None:
        a, b = change(self.a), change(self.b)
        is_declined = base is None or a is None or b is None
        return None if is_declined else dataclasses.replace(self, base=base, a=a, b=b)

    def cast(self, dtype: Any) -> Self | None:
        is_kept = jnp.issubdtype(dtype, jnp.floating) and is_precise(dtype)
        return self.changed(lazy.cast(self.base, dtype), lambda x: x) if is_kept else None

    def transposed(self, order: Sequence[int]) -> Self | None:
        base = lazy.transposed(self.base, order)
        return self.changed(base, lambda factor: factor.transpose(*order, len(order)))

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        change = functools.partial(reshaped_factor, old=self.shape, new=shape)
        return self.changed(lazy.reshaped(self.base, shape), change)

    def sliced(self, place: Sequence[slice]) -> Self | None:
        def part(factor: jax.Array) -> jax.Array:
            sizes = zip(place, factor.shape, self.shape, strict=False)
            return factor[tuple(own if n == whole else slice(None) for own, n, whole in sizes)]

        return self.changed(lazy.sliced(self.base, place), part)

    def by_rows(self) -> Self | None:
        def stacked(factor: jax.Array) -> jax.Array:
            return jnp.broadcast_to(factor, (self.shape[0], *factor.shape[1:]))

        return self.changed(lazy.by_rows(self.base), stacked)


def is_precise(dtype: Any) -> bool:
    """Whether rounding the sum to `dtype` changes so little that it may be left out."""
    return jnp.issubdtype(dtype, jnp.inexact) and jnp.dtype(dtype).itemsize > 1


def _product(eqn: core.JaxprEqn, left: Any, right: Any) -> jax.Array | None:
    if eqn.params.get("out_sharding") is not None:
        return None
    is_left = not isinstance(right, LowRank)
    weight, x = (left, right) if is_left else (right, left)
    x = materialized(x)
    base = apply(eqn, *((weight.base, x) if is_left else (x, weight.base)))
    *labels, of_result = dot_labels(eqn)
    of_weight, of_x = labels if is_left else labels[::-1]
    a, of_a, b, of_b = weight.terms(of_weight, len(of_weight) + len(of_x))
    # The input meets first the factor that it has more in common with.
    sizes = dict(zip(of_x, x.shape, strict=True))
    shared = [math.prod(sizes.get(label, 1) for label in own) for own in (of_a, of_b)]
    weight.report(Use.REVERSED_PRODUCT if shared[0] < shared[1] else Use.PRODUCT)
    if shared[0] < shared[1]:
        a, of_a, b, of_b = b, of_b, a, of_a
    # The input's axes stay in front. Left to itself, `einsum` has XLA transpose the input.
    of_thin = [label for label in dict.fromkeys(of_x + of_a) if label in of_result + of_b]
    einsum = functools.partial(jnp.einsum, precision=eqn.params["precision"])
    delta = einsum(einsum(x, of_x, a, of_a, of_thin), of_thin, b, of_b, of_result)
    return base + delta.astype(base.dtype)


def _lookup(eqn: core.JaxprEqn, table: Any, ids: Any) -> jax.Array | None:
    numbers, params = eqn.params["dimension_numbers"], eqn.params
    if not (isinstance(table, LowRank) and walk.is_row_lookup(eqn)) or params.get("out_sharding"):
        return None
    (length, *row), start = table.shape, walk.aval(eqn.invars[1]).ndim - 1

    def rows(factor: jax.Array) -> jax.Array:
        if len(factor) != length:
            return factor.reshape(*[1] * start, *factor.shape[1:])
        own = numbers._replace(offset_dims=tuple(range(start, start + factor.ndim - 1)))
        return lax.gather(
            factor, ids, own, (1, *factor.shape[1:]), mode=params["mode"], fill_value=0
        )

    table.report(Use.LOOKUP if len(table.a) == length else Use.REVERSED_LOOKUP)
    base = materialized(apply(eqn, table.base, ids))
    whole = LowRank(base, rows(table.a), rows(table.b)).materialize()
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


def _scaled(eqn: core.JaxprEqn, *operands: Any) -> LowRank | None:
    x, *others = operands
    if eqn.primitive is primitives.mul_p and not isinstance(x, LowRank):
        others, x = [x], others[0]
    if not isinstance(x, LowRank) or any(isinstance(y, Lazy) or jnp.ndim(y) for y in others):
        return None
    b = eqn.primitive.bind(x.b, *(jnp.asarray(y, x.b.dtype) for y in others), **eqn.params)
    return dataclasses.replace(x, base=apply(eqn, x.base, *others), b=b)


def _dynamic_slice(eqn: core.JaxprEqn, x: LowRank, *starts: Any) -> LowRank | None:
    def part(factor: jax.Array) -> jax.Array:
        # On an axis that the factor lacks, the start is clamped to 0.
        sizes = (*map(min, eqn.params["slice_sizes"], factor.shape), factor.shape[-1])
        return lax.dynamic_slice(
            factor, (*starts, jnp.zeros_like(starts[0])), sizes, allow_negative_indices=False
        )

    return x.changed(apply(eqn, x.base, *starts), part)


LowRank.rules = {
    "dot_general": _product,
    "gather": _lookup,
    "dynamic_slice": _dynamic_slice,
    **dict.fromkeys(["mul", "div", "neg"], _scaled),
}

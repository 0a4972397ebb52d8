"""Shampoo (Gupta, Koren and Singer, 2018)."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxvars.optim._optimizer import Optimizer


class Shampoo(Optimizer):
    """Preconditions each axis of a tensor by the inverse root of its gradients' Gram matrix.

    For a block of `n` axes, the update is the gradient times `(sum of G Gᵀ) ** (-1 / 2n)` along
    each. Slots: `accumulator`, `momentum`, `statistics.<axis>` and `preconditioners.<axis>`.

    Args:
        learning_rate: A number, or a function of the step.
        momentum: Applies to the whole update.
        block_size: An axis is cut into blocks of this length, which are preconditioned apart.
        max_dimension: A tensor with a longer axis takes the diagonal update, that of Adagrad.
        refresh_every: The updates between computations of the inverse roots.
        warmup: Over this many updates, the diagonal update blends into the preconditioned one.
        graft: Whether a tensor's preconditioned update is scaled to the diagonal one's norm. That
            lets one learning rate suit both, and tames a stale preconditioner.
        epsilon: Added to a matrix's eigenvalues, as a share of the largest.
        **options: The keywords of `Optimizer`.

    >>> w = jv.variable(jnp.ones((2, 2)), name="w")
    >>> _ = jv.optim.Shampoo(0.5).minimize(lambda: (w**2).sum())
    >>> w.round(3).tolist()
    [[0.5, 0.5], [0.5, 0.5]]
    """

    def __init__(
        self,
        learning_rate: float | Callable[[jax.Array], Any],
        momentum: float = 0.9,
        *,
        block_size: int = 128,
        max_dimension: int = 8192,
        refresh_every: int = 10,
        warmup: int = 10,
        graft: bool = True,
        epsilon: float = 1e-6,
        **options: Any,
    ) -> None:
        if (
            min(block_size, refresh_every) < 1
            or warmup < 0
            or epsilon <= 0
            or not 0 <= momentum < 1
        ):
            raise ValueError(
                "Shampoo needs block_size and refresh_every of at least 1, warmup of at least 0, a "
                "positive epsilon, and momentum from 0 to below 1."
            )
        if options.pop("slot_bits", None) is not None:
            raise ValueError(
                "Shampoo cannot have slot_bits: rounded to 8 bits, its matrices would lose the "
                "small eigenvalues that it inverts. To save memory, use a smaller block_size."
            )
        sizes = (block_size, max_dimension, refresh_every, warmup)
        self._rule = rule = _Rule(learning_rate, momentum, *sizes, graft, epsilon)
        super().__init__(optax.GradientTransformation(rule.init, rule.update), **options)

    @property
    def learning_rate(self) -> Any:
        return self._rule.learning_rate


class _State(NamedTuple):
    steps: jax.Array
    accumulator: Any
    momentum: Any
    #: For each tensor and axis, one matrix per block.
    statistics: Any
    preconditioners: Any


@dataclasses.dataclass(frozen=True)
class _Rule:
    learning_rate: Any
    momentum: float
    block_size: int
    max_dimension: int
    refresh_every: int
    warmup: int
    graft: bool
    epsilon: float

    def init(self, weights: Any) -> _State:
        for name in (name for name, x in weights.items() if jnp.iscomplexobj(x)):
            raise TypeError(
                f"Shampoo's statistics are those of real gradients, but {name!r} is complex. "
                "Declare its real and imaginary parts as two variables, or use another rule."
            )

        def matrices(x: jax.Array) -> tuple[jax.Array, ...]:
            counts, sizes = self.grid(x)
            return tuple(jnp.zeros((math.prod(counts), n, n), x.dtype) for n in sizes)

        zeros = {name: jnp.zeros(x.shape, x.dtype) for name, x in weights.items()}
        squares = {name: matrices(x) for name, x in weights.items()}
        return _State(jnp.int32(0), zeros, zeros, squares, squares)

    def update(self, gradients: Any, old: _State, params: Any = None) -> tuple[Any, _State]:
        new = _State(old.steps + 1, {}, {}, {}, {})
        for name, g in gradients.items():
            new.accumulator[name] = old.accumulator[name] + g**2
            new.statistics[name] = tuple(
                total + _gram(self.blocks(g), axis)
                for axis, total in enumerate(old.statistics[name], 1)
            )
        due = old.steps % self.refresh_every == 0
        new.preconditioners.update(
            lax.cond(due, lambda: self.roots(new.statistics), lambda: old.preconditioners)
        )

        blend = jnp.minimum(1, old.steps / self.warmup) if self.warmup else 1
        for name, g in gradients.items():
            direction = g * _inverse(jnp.sqrt(new.accumulator[name]))
            if roots := new.preconditioners[name]:
                better = self.precondition(g, roots)
                if self.graft:
                    better *= jnp.linalg.norm(direction) * _inverse(jnp.linalg.norm(better))
                direction += blend * (better - direction)
            new.momentum[name] = self.momentum * old.momentum[name] + direction
        rate = self.learning_rate(old.steps) if callable(self.learning_rate) else self.learning_rate
        return {name: -rate * x for name, x in new.momentum.items()}, new

    def grid(self, x: jax.Array) -> tuple[list[int], list[int]]:
        """Along each axis to precondition: the number of blocks, and their length."""
        fits = x.size and max(x.shape, default=0) <= self.max_dimension
        lengths, most = [n for n in x.shape if n > 1 and fits], self.block_size
        return [-(-n // most) for n in lengths], [min(n, most) for n in lengths]

    def blocks(self, x: jax.Array) -> jax.Array:
        """`x` as a stack of blocks. Those at its edges are padded with zeros."""
        (counts, sizes), x = self.grid(x), x.squeeze()
        x = jnp.pad(x, [(0, -n % size) for n, size in zip(x.shape, sizes, strict=True)])
        x = x.reshape([n for pair in zip(counts, sizes, strict=True) for n in pair])
        return x.transpose(*range(0, x.ndim, 2), *range(1, x.ndim, 2)).reshape(-1, *sizes)

    def precondition(self, g: jax.Array, roots: tuple[jax.Array, ...]) -> jax.Array:
        x = self.blocks(g)
        for root in roots:  # Each product moves the first axis of a block to its end.
            x = jnp.einsum("bi...,bij->b...j", x, root, precision="highest")
        # Cutting into blocks only moves elements, so its transpose puts them back.
        return jax.linear_transpose(self.blocks, g)(x)[0]

    def roots(self, statistics: dict[str, Any]) -> dict[str, Any]:
        def root(matrices: jax.Array, axes: int) -> jax.Array:
            values, vectors = jnp.linalg.eigh(matrices)
            values = jnp.maximum(values, 0) + self.epsilon * values[:, -1:]
            # A block that has had no gradient yet is left as it is.
            scales = jnp.where(values > 0, values, 1) ** (-0.5 / axes)
            return jnp.einsum("bik,bk,bjk->bij", vectors, scales, vectors, precision="highest")

        return {
            n: tuple(map(functools.partial(root, axes=len(x)), x)) for n, x in statistics.items()
        }


def _gram(blocks: jax.Array, axis: int) -> jax.Array:
    rows = jnp.moveaxis(blocks, axis, 1).reshape(len(blocks), blocks.shape[axis], -1)
    return jnp.einsum("bik,bjk->bij", rows, rows, precision="highest")


def _inverse(x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, 1 / x, 0)

"""Weighted alternating least squares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxvars._api as jv
from jaxvars._support.promotion import usual_promotion
from jaxvars.recipes._base import Recipe, check_counts, quotient, total

_SIDES = ("row", "column")


class WALS(Recipe):
    """Factorises a sparse matrix `A` as `U Vᵀ`, with `U` and `V` sharded over the replicas.

    The loss is `sum(W * (A - U Vᵀ)**2) + regularization * (|U|² + |V|²)`. An observed entry has
    `W = unobserved_weight + row_weight * column_weight`, and any other `A = 0` and
    `W = unobserved_weight`.

    Args:
        shape: The numbers of rows and of columns.
        rank: The factors' width.
        regularization: As above.
        unobserved_weight: As above. With 0, only the observed entries count.
        row_weights: A number, one for each row, or None for 1.
        column_weights: Likewise.
        tolerance: For `converged`.
        name: The prefix of its variables, by default "wals".

    >>> wals = jv.recipes.WALS((2, 2), rank=1, regularization=1e-6)
    >>> sweep = jv.function(wals.step)
    >>> for _ in range(100):
    ...     loss = sweep(np.array([0, 0, 1]), np.array([0, 1, 0]), np.array([1.0, 2.0, 3.0]))
    >>> round(float(wals.predict(1, 1)), 2)
    6.0
    """

    def __init__(
        self,
        shape: tuple[int, int],
        rank: int,
        *,
        regularization: float = 0.1,
        unobserved_weight: float = 0.0,
        row_weights: Any = None,
        column_weights: Any = None,
        tolerance: float = 1e-4,
        name: str | None = None,
    ) -> None:
        super().__init__(name, "wals", tolerance)
        check_counts(rank=rank, **dict(zip(("rows", "columns"), shape, strict=True)))
        if not (regularization >= 0 and unobserved_weight >= 0):
            raise ValueError("regularization and unobserved_weight must be 0 or more.")
        self._shape, self._rank = shape, rank
        self._regularization, self._unobserved = regularization, unobserved_weight
        self._weights = list(map(_checked, _SIDES, shape, (row_weights, column_weights)))

    @usual_promotion()
    def step(self, rows: Any, columns: Any, values: Any, mask: Any = None) -> jax.Array:
        """Solve for all row factors and then all column factors, and return the loss after that.

        Together, the replicas must be given every observed entry once. Those for which `mask` is
        false are ignored, as are those whose traced index is out of range.
        """
        self._owner.claim()
        if len({jnp.shape(x) for x in (rows, columns, values)}) != 1 or jnp.ndim(rows) != 1:
            raise ValueError("rows, columns and values must be vectors of one length.")
        for side, size, given in zip(_SIDES, self._shape, (rows, columns), strict=True):
            if any(isinstance(x, jax.core.Tracer) for x in (given, mask)):
                continue
            known = np.asarray(given)
            if (((known < 0) | (known >= size)) & np.asarray(mask is None or mask, bool)).any():
                raise IndexError(f"A {side} index is outside the matrix, of shape {self._shape}.")
        indices, counts = self._inside(rows, columns)
        counts &= True if mask is None else jnp.asarray(mask, bool)
        values, extra = jnp.where(counts, jnp.asarray(values, float), 0), counts.astype(float)
        for weights, index in zip(self._weights, indices, strict=True):
            extra *= jnp.asarray(weights)[index] if weights.ndim else weights
        factors, base = self._factors(), self._unobserved

        for own, other in ((0, 1), (1, 0)):
            fixed = factors[other].read_value()
            old = factors[own].read_value()
            factors[own].assign(
                self._solve(old, indices[own], fixed, indices[other], values, extra)
            )
        u, v = (factor.read_value() for factor in factors)
        fitted = (u[indices[0]] * v[indices[1]]).sum(1)
        observed = (extra * (values - fitted) ** 2 + base * values * (values - 2 * fitted)).sum()
        penalty = self._regularization * ((u**2).sum() + (v**2).sum())
        loss = total(observed) + base * (_gram(u) * _gram(v)).sum() + penalty
        self._track(loss)
        return loss

    @usual_promotion()
    def predict(self, rows: Any, columns: Any) -> jax.Array:
        """The entries of `U Vᵀ` at these places: 0 for one outside the matrix."""
        (u, v), ((rows, columns), inside) = self._factors(), self._inside(rows, columns)
        return jnp.where(inside, (u[rows] * v[columns]).sum(-1), 0)

    def factors(self, state: jv.State | None = None) -> tuple[jax.Array, ...]:
        """`(U, V)`, in `state` or else right here."""
        return tuple(self._read(f"{side}_factors", state) for side in _SIDES)

    def _factors(self) -> list[jv.Variable]:
        start = jax.nn.initializers.uniform(self._rank**-0.5)
        return [
            self._variable(f"{side}_factors", (size, self._rank), float, start, sharded=True)
            for side, size in zip(_SIDES, self._shape, strict=True)
        ]

    def _inside(self, rows: Any, columns: Any) -> tuple[list[jax.Array], jax.Array]:
        i, j = map(_as_indices, (rows, columns), self._shape)
        inside = (i >= 0) & (i < self._shape[0]) & (j >= 0) & (j < self._shape[1])
        return [jnp.where(inside, i, 0), jnp.where(inside, j, 0)], inside

    def _solve(
        self,
        old: jax.Array,
        index: jax.Array,
        fixed: jax.Array,
        fixed_index: jax.Array,
        values: jax.Array,
        extra: jax.Array,
    ) -> jax.Array:
        """Each row's best factor, from normal equations that are applied but never formed.

        Forming them would take `rank` times the memory of the factors.
        """
        partners = fixed[fixed_index]
        shared = self._unobserved * _gram(fixed) + self._regularization * jnp.eye(self._rank)

        def by_row(amounts: jax.Array) -> jax.Array:
            return total(jax.ops.segment_sum(amounts[:, None] * partners, index, len(old)))

        def times(x: jax.Array) -> jax.Array:
            observed = by_row(extra * _dots(x[index], partners))
            return jnp.dot(x, shared, precision="highest") + observed

        target = by_row((extra + self._unobserved) * values)
        new = _conjugate_gradients(times, target)
        # If a badly conditioned row has not converged, it must at least not get worse.
        gain = _dots(old - new, times(old + new) - 2 * target)
        return jnp.where(gain[:, None] < 0, old, new)


def _conjugate_gradients(times: Callable[[jax.Array], jax.Array], target: jax.Array) -> jax.Array:
    """Solve one symmetric system for each row. From 0, a singular one gets its least solution."""
    scale = jnp.abs(target).max(1, keepdims=True)  # Products of large values would overflow.
    target = quotient(target, scale)
    enough = (10 * jnp.finfo(target.dtype).eps) ** 2 * _dots(target, target)

    def unfinished(carry: Any) -> jax.Array:
        steps, _, residual, _ = carry
        return (steps < 4 * target.shape[1] + 10) & (_dots(residual, residual) > enough).any()

    def improve(carry: Any) -> Any:
        steps, x, residual, direction = carry
        size, image = _dots(residual, residual), times(direction)
        length = jnp.where(size > enough, quotient(size, _dots(direction, image)), 0)[:, None]
        x, residual = x + length * direction, residual - length * image
        turn = jnp.where(length > 0, quotient(_dots(residual, residual), size)[:, None], 0)
        return steps + 1, x, residual, residual + turn * direction

    start = (0, jnp.zeros_like(target), target, target)
    return scale * lax.while_loop(unfinished, improve, start)[1]


def _as_indices(given: Any, size: int) -> jax.Array:
    """Clipped while on the host, where an int64 could otherwise wrap round into the matrix."""
    is_long = isinstance(given, np.ndarray) and given.dtype.kind in "iu"
    return jnp.asarray(given.astype(np.int64).clip(-1, size) if is_long else given)


def _dots(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a * b).sum(1)


def _gram(x: jax.Array) -> jax.Array:
    return jnp.dot(x.T, x, precision="highest")


def _checked(side: str, size: int, weights: Any) -> np.ndarray:
    array = np.asarray(1.0 if weights is None else weights, float)
    if array.shape not in ((), (size,)) or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{side}_weights must be None, a number or {size} numbers, none negative.")
    return array

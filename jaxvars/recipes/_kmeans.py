"""k-means."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxvars._api as jv
from jaxvars._support.promotion import usual_promotion
from jaxvars.recipes._base import (
    Recipe,
    check_choice,
    check_counts,
    checked_rows,
    gather,
    quotient,
    total,
)
from jaxvars.recipes._seeding import nearest, plus_plus, random_rows


class KMeans(Recipe):
    """k-means: Lloyd's algorithm, or with `mini_batch` that of Sculley (2010).

    Args:
        k: The number of clusters.
        init: "k-means++" or "random", which pick from the first batch; or the centres themselves.
        starts: How many starts run side by side. Results are those of the one with the least loss.
        distance: "euclidean", which is squared, or "cosine", which is 1 minus the similarity.
        mini_batch: Whether a centre is the mean of all rows ever given to it, or of this batch's.
        tolerance: For `converged`. With `mini_batch`, a smoothed loss must keep to it for 10 steps.
        name: The prefix of its variables, by default "kmeans".

    >>> kmeans, x = jv.recipes.KMeans(2), np.array([[0.0], [2.0], [10.0], [14.0]])
    >>> while not kmeans.converged():
    ...     inertia = kmeans.step(x)
    >>> float(inertia), sorted(kmeans.centres().tolist())
    (10.0, [[1.0], [12.0]])
    """

    def __init__(
        self,
        k: int,
        *,
        init: Any = "k-means++",
        starts: int = 1,
        distance: str = "euclidean",
        mini_batch: bool = False,
        tolerance: float = 1e-4,
        name: str | None = None,
    ) -> None:
        super().__init__(name, "kmeans", tolerance)
        check_counts(k=k, starts=starts)
        check_choice("distance", distance, "euclidean", "cosine")
        if isinstance(init, str):
            check_choice("init", init, "k-means++", "random")
        elif np.ndim(init) != 2 or len(init) != k or starts != 1:
            raise ValueError(f"Centres given as `init` are one start, of shape [{k}, features].")
        self._k, self._init, self._starts = k, init, starts
        self._cosine, self._mini_batch = distance == "cosine", mini_batch

    @usual_promotion()
    def step(self, x: Any, mask: Any = None) -> jax.Array:
        """Move the centres for all replicas' rows, and return the inertia from before the move.

        `mask` weighs the rows. With full batches, an empty cluster moves to the row that is
        farthest from its centre.
        """
        self._owner.claim()
        x, weights = checked_rows(x, mask)
        x, centres = self._projected(x), self._centres(x)
        counts = self._variable("counts", centres.shape[:2], x.dtype)
        if isinstance(self._init, str):
            self._at_first_step(lambda key: self._choose(key, *gather((x, weights))))

        def assigned(centres: jax.Array) -> tuple[jax.Array, ...]:
            labels, distances = self._nearest(x, centres)
            # Sums of offsets, which round less than sums of rows.
            offsets = jax.ops.segment_sum(weights[:, None] * (x - centres[labels]), labels, self._k)
            counts = jax.ops.segment_sum(weights, labels, self._k)
            return offsets, counts, labels, weights * distances

        old = centres.read_value()
        offsets, sizes, labels, errors = jax.vmap(assigned)(old)
        offsets, sizes, inertia, weight = total((offsets, sizes, errors.sum(1), weights.sum()))
        if self._mini_batch:
            sizes += counts
        else:
            errors, rows = lax.top_k(errors, min(self._k, len(x)))
            far = (errors, x[rows], weights[rows], jnp.take_along_axis(labels, rows, 1))
            offsets, sizes = jax.vmap(_refill)(old, offsets, sizes, *gather(far, axis=1))
        centres.assign(self._projected(old + quotient(offsets, sizes[..., None])))
        counts.assign(sizes)
        self._track(quotient(inertia, weight), *((0.9, 10) if self._mini_batch else ()))
        return inertia.min()

    @usual_promotion()
    def predict(self, x: Any) -> tuple[jax.Array, jax.Array]:
        """Each row's cluster, and its distance from that cluster's centre."""
        x = self._projected(checked_rows(x)[0])
        return self._nearest(x, self._best_centres(x))

    @usual_promotion()
    def scores(self, x: Any) -> jax.Array:
        """Each row's distance from every centre, with shape `[rows, k]`."""
        x = self._projected(checked_rows(x)[0])
        return lax.map(lambda centre: self._distances(x, centre), self._best_centres(x)).T

    def centres(self, state: jv.State | None = None) -> jax.Array:
        """The centres, in `state` or else right here."""
        return self._read("centres", state)[self._read("loss", state).argmin()]

    def _centres(self, x: jax.Array) -> jv.Variable:
        start: Any = 0
        if not isinstance(self._init, str):
            start = self._projected(jnp.asarray(self._init, x.dtype))[None]
        return self._variable("centres", (self._starts, self._k, x.shape[1]), x.dtype, start)

    def _best_centres(self, x: jax.Array) -> jax.Array:
        best = self._variable("loss", (self._starts,), x.dtype).argmin()
        return self._centres(x)[best]

    def _choose(self, key: jax.Array, x: jax.Array, weights: jax.Array) -> None:
        pick = random_rows if self._init == "random" else plus_plus
        keys = jax.random.split(key, self._starts)
        self._centres(x).assign(lax.map(lambda key: pick(key, x, weights, self._k), keys))

    def _projected(self, x: jax.Array) -> jax.Array:
        return quotient(x, jnp.linalg.norm(x, axis=-1, keepdims=True)) if self._cosine else x

    def _nearest(self, x: jax.Array, centres: jax.Array) -> tuple[jax.Array, jax.Array]:
        labels = nearest(x, centres)
        return labels, self._distances(x, centres[labels])

    def _distances(self, x: jax.Array, centres: jax.Array) -> jax.Array:
        if self._cosine:
            return jnp.maximum(0, 1 - (x * centres).sum(1))
        return ((x - centres) ** 2).sum(1)


def _refill(
    centres: jax.Array,
    offsets: jax.Array,
    sizes: jax.Array,
    errors: jax.Array,
    rows: jax.Array,
    weights: jax.Array,
    labels: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Give each empty cluster one of the farthest `rows`, which leaves its own cluster."""
    empty = sizes == 0
    order = jnp.argsort(-errors)
    taken = order.at[jnp.cumsum(empty) - 1].get(mode="fill", fill_value=len(order))
    weight = jnp.where(empty & (taken < len(order)) & (errors[taken] > 0), weights[taken], 0)
    row, source = rows[taken], labels[taken]
    # A product, since a GPU would scatter repeated sources in any order, and replicas could drift.
    leaves = jax.nn.one_hot(source, len(sizes), dtype=weight.dtype).T * weight
    offsets -= jnp.dot(leaves, row - centres[source], precision="highest")
    return offsets + weight[:, None] * (row - centres), sizes - leaves.sum(1) + weight

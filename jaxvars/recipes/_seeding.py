"""Choosing centres to start from. Trailing rows of weight 0 never change the choice."""

import math

import jax
import jax.numpy as jnp
from jax import lax


def nearest(x: jax.Array, centres: jax.Array) -> jax.Array:
    """The number of each row's nearest centre."""
    # About the centres' mean, or data far from 0 would lose its digits in the expansion.
    origin = centres.mean(0)
    x, centres = x - origin, centres - origin
    return ((centres**2).sum(1) - 2 * jnp.dot(x, centres.T, precision="highest")).argmin(1)


def check_enough(x: jax.Array, k: int) -> None:
    if len(x) < k:
        raise ValueError(f"Cannot start {k} clusters from a batch of {len(x)} rows. Lower k.")


def random_rows(key: jax.Array, x: jax.Array, weights: jax.Array, k: int) -> jax.Array:
    check_enough(x, k)
    chosen = lax.top_k(jax.random.gumbel(key, weights.shape) + jnp.log(weights), k)[1]
    return x[jnp.where(weights[chosen] > 0, chosen, chosen[0])]  # There may be fewer than k.


def plus_plus(key: jax.Array, x: jax.Array, weights: jax.Array, k: int) -> jax.Array:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007): each centre is the best of a few."""
    check_enough(x, k)

    def add(distances: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        odds = weights * distances
        # At first every row is infinitely far. Later none may be far, if there are duplicates.
        odds = jnp.where(jnp.isfinite(odds.sum()) & (odds.sum() > 0), odds, weights)
        tried = x[jax.random.choice(key, len(x), (2 + int(math.log(k)),), p=odds)]
        after = jnp.minimum(distances, ((x - tried[:, None]) ** 2).sum(2))
        best = jnp.where(jnp.isinf(distances[0]), 0, (weights * after).sum(1).argmin())
        return after[best], tried[best]

    return lax.scan(add, jnp.full_like(weights, jnp.inf), jax.random.split(key, k))[1]

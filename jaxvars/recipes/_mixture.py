"""Gaussian mixtures."""

from __future__ import annotations

from collections.abc import Callable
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
from jaxvars.recipes._seeding import nearest, plus_plus

_PARAMETERS = ("weights", "means", "covariances")
#: The steps of k-means that refine a start.
_LLOYD_STEPS = 10


class GaussianMixture(Recipe):
    """A mixture of Gaussians, fitted by expectation-maximisation on full batches.

    Args:
        k: The number of components.
        covariance: "full" or "diagonal".
        init: `(weights, means, covariances)` to start from. By default, the clusters of k-means.
        regularization: Added to every variance.
        tolerance: For `converged`.
        name: The prefix of its variables, by default "mixture".

    >>> mixture, x = jv.recipes.GaussianMixture(2), np.array([[0.0], [2.0], [20.0], [24.0]])
    >>> while not mixture.converged():
    ...     loss = mixture.step(x)
    >>> sorted(mixture.parameters()[2].round(3).ravel().tolist())
    [1.0, 4.0]
    """

    def __init__(
        self,
        k: int,
        *,
        covariance: str = "full",
        init: tuple[Any, Any, Any] | None = None,
        regularization: float = 1e-6,
        tolerance: float = 1e-4,
        name: str | None = None,
    ) -> None:
        super().__init__(name, "mixture", tolerance)
        check_counts(k=k)
        check_choice("covariance", covariance, "full", "diagonal")
        if not regularization > 0:
            raise ValueError(
                f"regularization must be positive, not {regularization!r}: without it, a component "
                "on one point or on a flat stretch has an infinite density."
            )
        if init is not None and (len(init) != 3 or not np.isclose(np.sum(init[0]), 1)):
            raise ValueError("init is `(weights, means, covariances)`, with weights that sum to 1.")
        self._k, self._full = k, covariance == "full"
        self._init, self._regularization = init, regularization

    @usual_promotion()
    def step(self, x: Any, mask: Any = None) -> jax.Array:
        """Iterate on all replicas' rows. Returns the mean negative log-likelihood before that."""
        self._owner.claim()
        x, weights = checked_rows(x, mask)
        variables = self._variables(x)

        def update(values: tuple[jax.Array, ...]) -> None:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

        if self._init is None:
            self._at_first_step(lambda key: update(self._start(key, *gather((x, weights)))))
        shares, log_likelihood = self.predict(x)
        update(self._maximise(x, weights[:, None] * shares, variables[1].read_value(), total))
        loss = -jv.global_mean(log_likelihood, weights)
        self._track(loss)
        return loss

    @usual_promotion()
    def predict(self, x: Any) -> tuple[jax.Array, jax.Array]:
        """For each row, the probability of each component, and the log-likelihood."""
        joint = self.scores(x)
        return jax.nn.softmax(joint), jax.nn.logsumexp(joint, 1)

    @usual_promotion()
    def scores(self, x: Any) -> jax.Array:
        """For each row and component, the log of the component's weight times its density there."""
        x = checked_rows(x)[0]
        weights, means, covariances = (variable.read_value() for variable in self._variables(x))
        return jnp.log(weights) + lax.map(lambda p: self._density(x, *p), (means, covariances)).T

    def parameters(self, state: jv.State | None = None) -> tuple[jax.Array, ...]:
        """`(weights, means, covariances)`, in `state` or else right here."""
        return tuple(self._read(name, state) for name in _PARAMETERS)

    def _variables(self, x: jax.Array) -> list[jv.Variable]:
        k, features = self._k, x.shape[1]
        shapes = [(k,), (k, features), (k, features, features) if self._full else (k, features)]
        unit = np.broadcast_to(np.eye(features) if self._full else 1.0, shapes[2])
        starts = zip(_PARAMETERS, shapes, self._init or (1 / k, 0, unit), strict=True)
        return [self._variable(name, shape, x.dtype, start) for name, shape, start in starts]

    def _start(self, key: jax.Array, x: jax.Array, weights: jax.Array) -> tuple[jax.Array, ...]:
        def shares(means: jax.Array) -> jax.Array:
            return weights[:, None] * jax.nn.one_hot(nearest(x, means), self._k, dtype=x.dtype)

        means = plus_plus(key, x, weights, self._k)
        means = lax.fori_loop(
            0, _LLOYD_STEPS, lambda _, m: _moved(x, shares(m), m, _alone)[1], means
        )
        return self._maximise(x, shares(means), means, _alone)

    def _maximise(
        self, x: jax.Array, shares: jax.Array, means: jax.Array, combine: Callable[[Any], Any]
    ) -> tuple[jax.Array, ...]:
        sizes, means = _moved(x, shares, means, combine)

        def spread(component: tuple[jax.Array, jax.Array]) -> jax.Array:
            share, offsets = component[0], x - component[1]
            formula = "n,ni,nj->ij" if self._full else "n,ni,ni->i"
            return jnp.einsum(formula, share, offsets, offsets, precision="highest")

        covariances = jax.vmap(quotient)(combine(lax.map(spread, (shares.T, means))), sizes)
        ridge = self._regularization * (jnp.eye(x.shape[1]) if self._full else 1)
        sizes += 10 * jnp.finfo(x.dtype).eps  # So that an empty component keeps a finite log.
        return sizes / sizes.sum(), means, (covariances + ridge).astype(x.dtype)

    def _density(self, x: jax.Array, mean: jax.Array, covariance: jax.Array) -> jax.Array:
        variances = jnp.diag(covariance) if self._full else covariance
        deviations = jnp.sqrt(jnp.maximum(variances, self._regularization))
        z, log_volume = (x - mean) / deviations, jnp.log(deviations).sum()
        if self._full:
            # Rounding can make a singular matrix indefinite, on which Cholesky gives NaN. The
            # eigenvalues of the correlations can be given a floor that suits any units.
            values, vectors = jnp.linalg.eigh(covariance / deviations / deviations[:, None])
            values = jnp.maximum(values, 4 * jnp.finfo(x.dtype).eps * jnp.maximum(values[-1], 1))
            z = jnp.dot(z, vectors, precision="highest") / jnp.sqrt(values)
            log_volume += jnp.log(values).sum() / 2
        return -((z**2).sum(1) + len(mean) * jnp.log(2 * jnp.pi)) / 2 - log_volume


def _alone(tree: Any) -> Any:
    return tree


def _moved(
    x: jax.Array, shares: jax.Array, means: jax.Array, combine: Callable[[Any], Any]
) -> tuple[jax.Array, jax.Array]:
    """Each component's size and new mean. An empty one stays where it is."""
    origin = means.mean(0)
    sizes, sums = combine((shares.sum(0), jnp.dot(shares.T, x - origin, precision="highest")))
    return sizes, jnp.where(sizes[:, None] > 0, origin + quotient(sums, sizes[:, None]), means)

"""Sums and means."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxvars.metrics._base import Metric, check_same_shape, ratio


class Sum(Metric):
    """The weighted sum of all values: `update(values, weights=None)`."""

    def measure(self, values: jax.Array, weights: jax.Array) -> dict[str, Any]:
        return {"total": weighted_sum(values, weights)}

    def compute(self, total: Any) -> Any:
        return total


class Averaged(Metric):
    """A weighted total over a weighted count."""

    def compute(self, total: Any, count: Any) -> Any:
        return ratio(total, count)


class Mean(Averaged):
    """The weighted mean of all values: `update(values, weights=None)`.

    >>> mean = jv.metrics.Mean(name="loss")
    >>> mean.update([1.0, 2.0]), mean.update(6.0), float(mean.result())
    (None, None, 3.0)
    """

    def measure(self, values: jax.Array, weights: jax.Array) -> dict[str, Any]:
        return averaged(values, weights)


class MeanSquaredError(Averaged):
    """The mean squared difference: `update(labels, predictions, weights=None)`."""

    def measure(
        self, labels: jax.Array, predictions: jax.Array, weights: jax.Array
    ) -> dict[str, Any]:
        check_same_shape(self, labels, predictions)
        dtype = jnp.result_type(labels, predictions, jnp.float32)
        errors = labels.astype(dtype) - predictions.astype(dtype)
        if labels.dtype == predictions.dtype and jnp.issubdtype(labels.dtype, jnp.integer):
            # Large integers that are close would round to one float. Their gap fits unsigned.
            gap = jnp.maximum(labels, predictions) - jnp.minimum(labels, predictions)
            errors = gap.astype(f"uint{8 * gap.dtype.itemsize}").astype(dtype)
        return averaged(jnp.square(errors), weights)


def averaged(values: jax.Array, weights: jax.Array) -> dict[str, Any]:
    return {"total": weighted_sum(values, weights), "count": weights.sum()}


def weighted_sum(values: jax.Array, weights: jax.Array) -> jax.Array:
    return (weights * values).sum()

"""Metrics that show what accuracy hides when one class is rare.

Their variables are not named after them, since a user's step may have an `auc` of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars._api as jv
from jaxvars import metrics
from jaxvars.metrics._totals import histogram


class _ByClass(metrics.Metric):
    def __init__(self, classes: int) -> None:
        super().__init__("jaxvars.by_class")
        self._classes = classes

    def measure(self, labels: Any, hits: Any, weights: Any) -> dict[str, Any]:
        return {
            "rows": histogram(labels, weights, self._classes),
            "hits": histogram(labels, weights * hits, self._classes),
        }

    def compute(self, rows: Any, hits: Any) -> Any:
        return (hits[rows > 0] / rows[rows > 0]).mean()


class _Private:
    name: str

    def reset(self, state: jv.State) -> jv.State:
        return state  # Training never updates it.


class BalancedAccuracy(_Private):
    """The mean, over the classes that occur, of the share of a class's rows that are found."""

    name = "balanced_accuracy"

    def __init__(self, classes: int) -> None:
        self._by_class = _ByClass(classes)

    def update(self, labels: jax.Array, outputs: jax.Array, mask: jax.Array) -> None:
        self._by_class.update(labels, outputs.argmax(-1) == labels, mask)

    def result(self, state: jv.State) -> float:
        return self._by_class.result(state)


class ExactAUC(_Private):
    """The chance that a row of the second class scores above one of the first. A tie counts half.

    It ranks the rows. Thresholds would be too coarse where one class is rare, or the model is sure.
    """

    name = "auc"

    def __init__(self, rows: int) -> None:
        self._pairs = metrics.Buffer(rows, "jaxvars.ranked")

    def update(self, labels: jax.Array, outputs: jax.Array, mask: jax.Array) -> None:
        self._pairs.update(jnp.stack([labels, outputs[:, 1] - outputs[:, 0]], 1), mask)

    def result(self, state: jv.State) -> float:
        labels, margins = self._pairs.result(state).T
        firsts, seconds = np.sort(margins[labels == 0]), margins[labels == 1]
        below, up_to = firsts.searchsorted(seconds, "left"), firsts.searchsorted(seconds, "right")
        return (below + up_to).mean() / (2 * len(firsts))

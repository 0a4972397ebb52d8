"""Metrics that count right and wrong predictions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._api import State
from jaxvars._support.convert import is_traced
from jaxvars._support.promotion import usual_promotion
from jaxvars.metrics._base import Metric, check_same_shape, ratio, refuse_outside
from jaxvars.metrics._means import Averaged, averaged, weighted_sum
from jaxvars.metrics._totals import histogram

#: How far rounding may take a probability outside 0 to 1.
_SLACK = 1e-5


class _OfPredictions(Metric):
    """Takes classes or probabilities. Scores such as logits spoil its totals."""

    @usual_promotion()
    def result(self, state: State | None = None) -> Any:
        result = super().result(state)
        if not is_traced(result) and np.isnan(result).any():
            raise ValueError(
                f"{self.name!r} needs classes or probabilities, but got other predictions, such as "
                "logits, or a weight that is not finite. Pass `logits > 0` or `logits.argmax(-1)`, "
                "and reset the metric."
            )
        return result


class Accuracy(_OfPredictions, Averaged):
    """How often predictions equal labels: `update(labels, predictions, weights=None)`.

    A prediction is a class, or the probability of class 1, which counts as 1 if it is above 0.5.
    """

    def measure(
        self, labels: jax.Array, predictions: jax.Array, weights: jax.Array
    ) -> dict[str, Any]:
        check_same_shape(self, labels, predictions)
        if not jnp.issubdtype(predictions.dtype, jnp.floating):
            return averaged(labels == predictions, weights)
        is_class = ~_is_fraction(labels)
        rounds = is_class & (predictions > -_SLACK) & (predictions < 1 + _SLACK)
        totals = averaged(labels == jnp.where(rounds, predictions > 0.5, predictions), weights)
        return _spoilt(totals, is_class & _is_score(predictions), weights)


def _is_fraction(values: jax.Array) -> jax.Array:
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return jnp.zeros(values.shape, bool)
    return jnp.isfinite(values) & (values != jnp.round(values))


def _is_score(predictions: jax.Array) -> jax.Array:
    """Which predictions are neither a class nor a probability, as logits are not."""
    return _is_fraction(predictions) & ((predictions < -_SLACK) | (predictions > 1 + _SLACK))


def _spoilt(totals: dict[str, Any], is_score: jax.Array, weights: jax.Array) -> dict[str, Any]:
    """`totals`, as NaN if a prediction was a score. A step cannot raise, so the result will."""
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        return totals  # Counts in integers only refine those in floats.
    return {field: jnp.where(is_score.any(), jnp.nan, total) for field, total in totals.items()}


class ConfusionMatrix(Metric):
    """The weight of each label (row) and prediction (column), among `num_classes` classes."""

    def __init__(self, num_classes: int, name: str | None = None) -> None:
        super().__init__(name)
        if not isinstance(num_classes, int) or num_classes < 1:
            raise ValueError(f"num_classes must be a positive integer, not {num_classes!r}.")
        self._classes = num_classes

    def measure(
        self, labels: jax.Array, predictions: jax.Array, weights: jax.Array
    ) -> dict[str, Any]:
        check_same_shape(self, labels, predictions)
        pairs = jnp.stack([labels, predictions])
        cells = pairs.astype(jnp.int32)
        valid = ((cells == pairs) & (cells >= 0) & (cells < self._classes)).all(0)
        matrix = histogram(cells[0] * self._classes + cells[1], weights * valid, self._classes**2)
        return {"matrix": matrix.reshape(self._shape_of("matrix")), "outside": (~valid).sum()}

    def compute(self, matrix: Any, outside: Any) -> Any:
        return refuse_outside(self, matrix, outside, f"classes from 0 to {self._classes - 1}")

    def _shape_of(self, field: str) -> tuple[int, ...]:
        return (self._classes, self._classes) if field == "matrix" else ()


class _Outcomes(_OfPredictions):
    """Counts those of the four outcomes of a yes-or-no prediction that `compute` takes."""

    def measure(
        self, labels: jax.Array, predictions: jax.Array, weights: jax.Array
    ) -> dict[str, Any]:
        check_same_shape(self, labels, predictions)
        # A cast would do for booleans, but would take a probability of 0.01 for true.
        actual, predicted = labels > 0.5, predictions > 0.5
        outcomes = {
            "true_positives": actual & predicted,
            "false_positives": ~actual & predicted,
            "true_negatives": ~actual & ~predicted,
            "false_negatives": actual & ~predicted,
        }
        totals = {field: weighted_sum(outcomes[field], weights) for field in self._fields()}
        return _spoilt(totals, _is_score(predictions), weights)


class TruePositives(_Outcomes):
    """The weight of true labels predicted true. Values above 0.5 are true."""

    def compute(self, true_positives: Any) -> Any:
        return true_positives


class FalsePositives(_Outcomes):
    """The weight of false labels predicted true."""

    def compute(self, false_positives: Any) -> Any:
        return false_positives


class TrueNegatives(_Outcomes):
    """The weight of false labels predicted false."""

    def compute(self, true_negatives: Any) -> Any:
        return true_negatives


class FalseNegatives(_Outcomes):
    """The weight of true labels predicted false."""

    def compute(self, false_negatives: Any) -> Any:
        return false_negatives


class Precision(_Outcomes):
    """The share of true predictions whose label is true."""

    def compute(self, true_positives: Any, false_positives: Any) -> Any:
        return ratio(true_positives, true_positives + false_positives)


class Recall(_Outcomes):
    """The share of true labels that are predicted true."""

    def compute(self, true_positives: Any, false_negatives: Any) -> Any:
        return ratio(true_positives, true_positives + false_negatives)


class F1(_Outcomes):
    """The harmonic mean of precision and recall."""

    def compute(self, true_positives: Any, false_positives: Any, false_negatives: Any) -> Any:
        return ratio(2 * true_positives, 2 * true_positives + false_positives + false_negatives)


class _Spans(Metric):
    """Counts outcomes over spans, of which only an exact match is a true positive."""

    def measure(
        self, labels: jax.Array, predictions: jax.Array, weights: jax.Array
    ) -> dict[str, Any]:
        shapes = (labels.shape, predictions.shape)
        if any(len(s) < 2 or s[-1] != 2 for s in shapes) or shapes[0][:-2] != shapes[1][:-2]:
            raise ValueError(
                f"{self.name!r} needs labels and predictions of shape (rows, spans, 2), each span "
                f"a (begin, end) pair padded with -1, but got {shapes[0]} and {shapes[1]}."
            )
        actual, predicted = _distinct(labels), _distinct(predictions)
        matched = (predicted & _equal(predictions, labels).any(-1)).sum(-1)
        outcomes = {
            "true_positives": matched,
            "false_positives": predicted.sum(-1) - matched,
            "false_negatives": actual.sum(-1) - matched,
        }
        return {field: weighted_sum(outcomes[field], weights) for field in self._fields()}

    def _weight_shape(self, first: jax.Array) -> tuple[int, ...]:
        return first.shape[:-2]


def _equal(these: jax.Array, those: jax.Array) -> jax.Array:
    return (these[..., :, None, :] == those[..., None, :, :]).all(-1)


def _distinct(spans: jax.Array) -> jax.Array:
    """Which spans are neither padding nor a repeat of an earlier one in their row."""
    return (spans >= 0).all(-1) & ~jnp.tril(_equal(spans, spans), -1).any(-1)


class SpanPrecision(_Spans, Precision):
    """The share of predicted (begin, end) spans that exactly match a labelled one.

    Labels and predictions have shape `(rows, spans, 2)`, padded with -1. A weight covers a row.

    >>> precision = jv.metrics.SpanPrecision()
    >>> precision.update([[[0, 2], [-1, -1]]], [[[0, 2], [3, 4]]])
    >>> float(precision.result())
    0.5
    """


class SpanRecall(_Spans, Recall):
    """The share of labelled spans that are predicted exactly. Inputs are as for `SpanPrecision`."""


class SpanF1(_Spans, F1):
    """The harmonic mean of `SpanPrecision` and `SpanRecall`."""

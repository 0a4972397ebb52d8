"""Streaming metrics. Each replica adds to its own totals, which are combined when read."""

from jaxvars.metrics._auc import AUC
from jaxvars.metrics._base import Metric
from jaxvars.metrics._classification import (
    F1,
    Accuracy,
    ConfusionMatrix,
    FalseNegatives,
    FalsePositives,
    Precision,
    Recall,
    SpanF1,
    SpanPrecision,
    SpanRecall,
    TrueNegatives,
    TruePositives,
)
from jaxvars.metrics._means import Mean, MeanSquaredError, Sum
from jaxvars.metrics._recorders import Buffer, Last

__all__ = [
    "AUC",
    "F1",
    "Accuracy",
    "Buffer",
    "ConfusionMatrix",
    "FalseNegatives",
    "FalsePositives",
    "Last",
    "Mean",
    "MeanSquaredError",
    "Metric",
    "Precision",
    "Recall",
    "SpanF1",
    "SpanPrecision",
    "SpanRecall",
    "Sum",
    "TrueNegatives",
    "TruePositives",
]

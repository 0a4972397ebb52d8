"""The score of a model that ignores its inputs, which a run's own score is set against."""

from collections.abc import Mapping

import numpy as np

from jaxvars._command.data.preparing import Prepared
from jaxvars._tables.encoding.labels import Classes, Quantity

#: A model that removes less than this share of the baseline's error is hardly better.
_LEAST_GAIN = 0.05


def baseline(data: Prepared) -> dict[str, float]:
    """The metrics of the training labels' mean, or of their classes' shares, as a prediction."""
    target, rows = data.preprocessing.target, data.holdout or data.train
    if data.preprocessing.features.kind == "raw" or rows.labels is None:
        return {}
    known, labels = np.asarray(data.train.labels), rows.labels
    if isinstance(target, Classes):
        shares = np.bincount(known, minlength=target.outputs) / len(known)
        hits = labels == shares.argmax()
        return {
            "accuracy": float(hits.mean()),
            "balanced_accuracy": float(hits.any() / len(np.unique(labels))),
            "auc": 0.5,
            # A class that training never saw counts as half a row, or the loss would be infinite.
            "loss": float(-np.log(np.maximum(shares, 0.5 / len(known))[labels]).mean()),
        }
    assert isinstance(target, Quantity)
    errors = labels.astype(float) - known.mean(dtype=float)
    loss, variance = float((errors**2).mean()), float(errors.var())
    return {
        "rmse": loss**0.5 * target.scale,
        "mae": float(np.abs(errors).mean()) * target.scale,
        "r2": 1 - loss / variance if variance > 1e-6 * loss else 0.0,
        **({} if data.preprocessing.features.kind == "entries" else {"loss": loss}),
    }


def describe_baseline(data: Prepared) -> str:
    if not isinstance(target := data.preprocessing.target, Classes):
        return "always the mean"
    return f"always {target.names[np.bincount(np.asarray(data.train.labels)).argmax()]!r:.40}"


def warning(metrics: Mapping[str, float], trivial: Mapping[str, float]) -> str:
    """What to tell of a model that is no better than the baseline, or hardly. Otherwise nothing."""
    name = "accuracy" if "accuracy" in trivial else "rmse"
    own, theirs = (1 - x[name] if name == "accuracy" else x[name] ** 2 for x in (metrics, trivial))
    if own < (1 - _LEAST_GAIN) * theirs:
        return ""
    verdict = "does not beat" if own >= (1 - 1e-6) * theirs else "hardly beats"
    return (
        f"Warning: the model {verdict} the baseline's {name}, which uses no input. The inputs may "
        "not tell the label, or the model may need more rows or more steps."
    )

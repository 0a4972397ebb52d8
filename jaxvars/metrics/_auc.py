"""The area under a ROC or precision-recall curve."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars.metrics._base import Metric, check_same_shape, ratio, refuse_outside
from jaxvars.metrics._totals import histogram

# TensorFlow's. It sets the precision of no predictions at 1, which shapes the curve's end.
_EPSILON = 1e-6


class AUC(Metric):
    """The area under a curve, from boolean labels and predictions between 0 and 1.

    Args:
        num_thresholds: The number of points on the curve, evenly spaced from 0 to 1.
        curve: "ROC" or "PR".
        summation_method: "trapezoidal", or "careful_interpolation", which is the same for ROC and
            interpolates true and false positives, not precision, for PR.
        name: The prefix of its variables.
    """

    def __init__(
        self,
        num_thresholds: int = 200,
        curve: str = "ROC",
        summation_method: str = "trapezoidal",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        if not isinstance(num_thresholds, int) or num_thresholds < 2:
            raise ValueError(f"num_thresholds must be at least 2, not {num_thresholds!r}.")
        if curve.upper() not in ("ROC", "PR"):
            raise ValueError(f"curve must be 'ROC' or 'PR', not {curve!r}.")
        if summation_method not in ("trapezoidal", "careful_interpolation"):
            raise ValueError(
                "summation_method must be 'trapezoidal' or 'careful_interpolation', not "
                f"{summation_method!r}."
            )
        self._curve, self._method = curve.upper(), summation_method
        self._inner = (np.arange(1, num_thresholds - 1) / (num_thresholds - 1)).astype(np.float32)

    def measure(
        self, labels: jax.Array, predictions: jax.Array, weights: jax.Array
    ) -> dict[str, Any]:
        check_same_shape(self, labels, predictions)
        # A histogram with one bin between each two thresholds, which `compute` accumulates.
        bins = jnp.searchsorted(self._inner, predictions.astype(jnp.float32), method="compare_all")
        (size,) = self._shape_of("positives")
        return {
            "positives": histogram(bins, weights * (labels > 0.5), size),
            "negatives": histogram(bins, weights * (labels <= 0.5), size),
            "outside": (~((predictions >= 0) & (predictions <= 1))).sum(),
        }

    def compute(self, positives: Any, negatives: Any, outside: Any) -> Any:
        xp: Any = jnp if isinstance(positives, jax.Array) else np
        # The true and false positives at each threshold, from the lowest to the highest.
        tp, fp = (xp.append(xp.cumsum(x[::-1])[::-1], 0) for x in (positives, negatives))
        recall = (tp + _EPSILON) / (tp[0] + _EPSILON)
        if self._curve == "ROC":
            area = -xp.trapezoid(recall, fp / (fp[0] + _EPSILON))
        elif self._method == "trapezoidal":
            area = -xp.trapezoid((tp + _EPSILON) / (tp + fp + _EPSILON), recall)
        else:
            # Between two thresholds, tp = slope * predicted + intercept. Integrate tp / predicted.
            predicted = tp + fp
            slope = ratio(positives, positives + negatives)
            intercept = tp[1:] - slope * predicted[1:]
            growth = xp.where(predicted[1:] > 0, ratio(predicted[:-1], predicted[1:]), 1)
            area = ratio((slope * (positives + intercept * xp.log(growth))).sum(), tp[0])
        return refuse_outside(self, area + 0.0, outside, "predictions between 0 and 1")

    def _shape_of(self, field: str) -> tuple[int, ...]:
        return () if field == "outside" else (len(self._inner) + 1,)

"""Replays TensorFlow's streaming metrics, with each batch split over four replicas."""

import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import table


@pytest.mark.parametrize("case", table("metrics"))
def test_metrics_match_tensorflow(case, strategy):
    kind = "AUC" if case["metric"] == "auc" else case["metric"].title().replace("_", "")
    metric = getattr(jv.metrics, kind)(**case["arguments"])

    @jv.function
    def update(batch):
        scalars = {key: batch.pop(key) for key in list(batch) if not batch[key].ndim}
        strategy.run(metric.update, kwargs={**strategy.distribute_batch(batch), **scalars})
        return metric.result()

    for batch, expected in zip(case["batches"], case["expect"], strict=True):
        traced = update({key: np.array(value) for key, value in batch.items()})
        np.testing.assert_allclose(metric.result(), expected, rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(traced, expected, rtol=1e-5, atol=1e-6)

"""Metrics, against NumPy and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.metrics

import jaxvars as jv
from tests.helpers import KEY

_numbers = np.random.default_rng(0)
LABELS = _numbers.random(400) < 0.4
SCORES = np.clip(_numbers.normal(0.35 + 0.3 * LABELS, 0.2), 0, 1).round(2) * 0.99 + 0.004
WEIGHTS = _numbers.integers(0, 4, 400)


@pytest.mark.parametrize(
    ("metric", "reference", "predictions"),
    [
        (jv.metrics.F1(), sklearn.metrics.f1_score, SCORES > 0.5),
        (jv.metrics.Accuracy(), sklearn.metrics.accuracy_score, SCORES > 0.5),
        (jv.metrics.AUC(1000), sklearn.metrics.roc_auc_score, SCORES),
    ],
)
@pytest.mark.slow_after_first
def test_results_match_scikit_learn(metric, reference, predictions, strategy, runner):
    step = runner(lambda *batch: strategy.run(metric.update, strategy.distribute_batch(batch)))
    for rows in (slice(0, 200), slice(200, 400)):
        step(LABELS[rows], predictions[rows], WEIGHTS[rows])
    expected = reference(LABELS, predictions, sample_weight=WEIGHTS)
    assert metric.result(step.state) == pytest.approx(expected, rel=1e-6)


def test_result_and_reset_with_a_state_are_pure():
    mean, other = jv.metrics.Mean(), jv.metrics.Sum(name="mean/other")
    t = jv.transform(lambda x: (mean.update(x), other.update(x)))
    state = t.apply(t.init(KEY, 3.0), 3.0)[1]
    fresh = mean.reset(state)
    assert [mean.result(state), mean.result(fresh), other.result(fresh), mean.result()] == [
        3,
        0,
        3,
        0,
    ]
    with pytest.raises(KeyError, match="no metric 'accuracy'"):
        jv.metrics.Accuracy().result(state)


def test_result_and_reset_work_inside_a_step(strategy, runner):
    total = jv.metrics.Sum()

    def step(x):
        total.reset()
        total.update(x)
        return total.result()

    call = runner(lambda: strategy.run(step, (strategy.distribute_batch(np.arange(8.0)),)))
    assert [float(part) for part in (*call().values, *call().values)] == [28] * 8


@pytest.mark.parametrize("big", [np.full(4, 2**30 + 1), np.full(4, 2.0**30)], ids=["int", "float"])
def test_counts_stay_exact_past_two_to_the_31(strategy, big):
    hits, yes = jv.metrics.TruePositives(), np.ones(4, bool)
    hits_on_replicas = jv.function(
        lambda *b: strategy.run(hits.update, strategy.distribute_batch(b))
    )
    for weights in (big, big, np.ones(4, int), np.array([1, 0, 0, 0])):
        hits_on_replicas(yes, yes, weights)
    hits.update(yes, yes, big)
    assert int(hits.result()) == 12 * int(big[0]) + 5


def test_a_sum_does_not_stall():
    total = jv.metrics.Sum()
    total.update(np.array([2**31 - 1, 2**31 - 1, -7]))
    jv.scan(lambda *_: (None, total.update(0.25)), None, length=1000)
    assert total.result() == 2**32 - 9 + 250


def test_a_weight_covers_a_row_and_zero_hides_a_nan():
    mean = jv.metrics.Mean()
    mean.update([[1.0, 3.0], [np.nan, np.inf]], weights=[2, 0])
    assert mean.result() == 2
    mean.update(np.inf)
    assert mean.result() == np.inf


def test_mistaken_inputs_are_explained():
    with pytest.raises(ValueError, match="argmax"):
        jv.metrics.Accuracy().update(np.zeros(3), np.zeros((3, 1)))
    with pytest.raises(ValueError, match=r"Weights of shape \(2,\)"):
        jv.metrics.Mean().update(np.zeros(3), np.zeros(2))
    for metric in (jv.metrics.AUC(), jv.metrics.ConfusionMatrix(2)):
        metric.update([0, 1], [1, 2])
        with pytest.raises(ValueError, match="1 of its inputs were not"):
            metric.result()
    with pytest.raises(ValueError, match="Two objects are named 'mean'"):
        jv.function(lambda: (jv.metrics.Mean().update(1), jv.metrics.Mean().update(2)))()


def test_last_keeps_the_latest_value(strategy):
    loss, step = jv.metrics.Last(name="loss"), jv.metrics.Last(name="step")
    for values in ([9, 9, 9, 9], [1, 2, 3, 6]):
        parts = strategy.distribute_values(values)
        strategy.run(lambda x: (loss.update(x * 1.0), step.update(x)), (parts,))
    assert (float(loss.result()), int(step.result())) == (3, 1)


def test_spans_match_sets(strategy):
    labels, predictions = _numbers.integers(-1, 3, (8, 4, 2)), _numbers.integers(-1, 3, (8, 6, 2))
    actual, predicted = (
        {(row, *span) for row, spans in enumerate(x.tolist()) for span in spans if min(span) >= 0}
        for x in (labels, predictions)
    )
    hits = len(actual & predicted)
    assert 0 < hits < len(actual) < len(predicted)
    for metric, expected in [
        (jv.metrics.SpanPrecision(), hits / len(predicted)),
        (jv.metrics.SpanRecall(), hits / len(actual)),
        (jv.metrics.SpanF1(), 2 * hits / (len(actual) + len(predicted))),
    ]:
        strategy.run(metric.update, strategy.distribute_batch((labels, predictions)))
        assert metric.result() == pytest.approx(expected)


def test_a_buffer_keeps_the_global_order_and_an_overflow_raises_when_read(strategy, runner):
    buffer, rows = jv.metrics.Buffer(12), np.arange(48).reshape(3, 8, 2)
    keep = np.array([1, 1, 0, 0, 1, 0, 1, 1], bool)
    step = runner(lambda x: strategy.run(buffer.update, strategy.distribute_batch((x, keep))))
    step(rows[0]), step(rows[1])
    assert buffer.result(step.state).tolist() == rows[:2, keep].reshape(-1, 2).tolist()
    step(rows[2])
    with pytest.raises(OverflowError, match="15 rows, but its capacity is 12"):
        buffer.result(step.state)
    assert buffer.result(buffer.reset(step.state)).shape == (0, 2)
    with pytest.raises(ValueError, match="not known under a trace"):
        jax.jit(buffer.result)(step.state)


def test_float16_values_are_summed_in_float32():
    mean = jv.metrics.Mean()
    mean.update(jnp.full(5000, 100, jnp.float16))
    assert mean.result() == 100


def test_a_loop_that_first_declares_a_metric_resets_it_on_every_iteration(runner):
    total = jv.metrics.Sum()

    def body(carry, x):
        before = total.result()
        total.reset(), total.update(x)
        return carry, before

    assert runner(lambda: jv.scan(body, 0, jnp.arange(1, 4))[1])().tolist() == [0, 1, 2]


def test_64_bit_weights_count_exactly_and_64_bit_values_are_refused():
    hits = jv.metrics.TruePositives()
    hits.update([1, 1], [1, 1], np.array([2**32, 5]))
    assert hits.result() == 2**32 + 5
    with pytest.raises(OverflowError, match="'sum'"):
        jv.metrics.Sum().update(np.array([2**32 + 5]))


def test_a_result_keeps_the_leading_axes_of_a_state():
    total = jv.metrics.Sum()
    t = jv.transform(total.update)
    states = jax.vmap(t.apply, (None, 0))(t.init(KEY, 0.0), jnp.arange(3.0))[1]
    assert total.result(states).tolist() == [0, 1, 2]


@pytest.mark.parametrize("labels", [LABELS, LABELS.astype(int), LABELS.astype(np.float32)])
def test_accuracy_takes_a_probability_above_a_half_for_class_one(labels):
    accuracy = jv.metrics.Accuracy()
    accuracy.update(labels, SCORES)
    assert accuracy.result() == sklearn.metrics.accuracy_score(LABELS, SCORES > 0.5)


def test_accuracy_compares_floats_that_are_classes_or_that_the_labels_hold_too():
    accuracy = jv.metrics.Accuracy()
    accuracy.update([2.0, 3.0, 0.5, 1.5, 1.0], [2.0, 1.0, 0.5, 1.5, np.nan])
    assert accuracy.result() == 3 / 5


@pytest.mark.parametrize("kind", [jv.metrics.Accuracy, jv.metrics.F1, jv.metrics.TruePositives])
def test_logits_are_refused_unless_their_weight_is_zero(kind, strategy):
    metric, labels, logits = kind(), np.array([1, 0, 0, 0]), np.float32([0.75, 0, 0, -2.5])
    strategy.run(metric.update, strategy.distribute_batch((labels, logits, logits >= 0)))
    assert metric.result() == 1
    strategy.run(metric.update, strategy.distribute_batch((labels, logits)))
    with pytest.raises(ValueError, match="needs classes or probabilities"):
        metric.result()
    assert np.isnan(jv.function(metric.result)())

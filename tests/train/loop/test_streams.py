"""`fit` and `Evaluator` on iterables, and steps that return several values, against NumPy."""

import itertools
import json
import random
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._loop import positions
from tests.helpers import compilations, mirrored
from tests.train.language import Resumable

ROWS = np.random.default_rng(0).normal(size=11).astype(np.float32)
BATCHES = [ROWS[:5], ROWS[5:10], ROWS[10:]]
SGD, MEAN = jv.optim.SGD(0.1), jv.metrics.Mean(name="loss")


def errors(x):
    return (jv.variable(3.0, name="centre") - x) ** 2


def step(x, mask):
    loss = SGD.minimize(lambda: jv.global_mean(errors(x), mask))
    return {"mean": jv.global_mean(x, mask), "loss": loss, "one": 1}


def measure(x, mask):
    MEAN.update(errors(x), mask)


def fit(data, steps, step=step, replicas=2, log_every=1, **options):
    strategy = mirrored(replicas)
    return jv.train.fit(step, data, steps, strategy=strategy, log_every=log_every, **options)


def curve(batches, steps, every=1):
    centre, values = 3.0, []
    for x in itertools.islice(itertools.cycle(batches), steps):
        values.append((((centre - x) ** 2).mean(), x.mean(), 1))
        centre -= 0.1 * 2 * (centre - x.mean())
    means = np.reshape(values, (-1, every, 3)).mean(1)
    records = [dict(zip(("loss", "mean", "one"), row, strict=True)) for row in means]
    return [
        pytest.approx({"step": every * number, **record}, rel=1e-5, abs=1e-6)
        for number, record in enumerate(records, 1)
    ]


@pytest.mark.parametrize("replicas", [1, 4])
def test_a_list_is_repeated_and_its_short_batch_is_masked_and_compiles_nothing(replicas):
    counts = []
    with compilations() as seen:
        done = fit(BATCHES, 7, replicas=replicas, hooks=[lambda now: counts.append(len(seen))])
    assert done.history == curve(BATCHES, 7)
    assert len(set(counts)) == 1


def test_a_generator_may_reuse_its_array_and_training_ends_with_it():
    def batches():
        buffer = np.empty(2)
        for buffer[:] in ROWS[:10].reshape(5, 2):
            yield buffer

    with pytest.warns(UserWarning, match="ended after 5 of 9 steps"):
        assert fit(batches(), 9).history == curve(ROWS[:10].reshape(5, 2), 5)


def test_a_stream_is_read_a_little_ahead_and_its_batches_are_let_go():
    made, held = [], []

    def batches():
        while True:
            made.append(weakref.ref(batch := np.zeros(2 * 77)))
            yield batch

    def count(now):
        on_devices = sum(x.shape == (2, 1, 77) for x in jax.live_arrays())
        held.append((len(made) - now.step, sum(x() is not None for x in made), on_devices))

    fit(batches(), 50, hooks=[count])
    assert all(0 < most <= 3 for most in np.max(held, axis=0))


class Random:
    """An endless iterator whose position is no JSON data."""

    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return self

    def __next__(self):
        return np.array([self.rng.random() for _ in range(3)])

    def state_dict(self):
        return {0: self.rng.getstate()}

    def load_state_dict(self, position):
        self.rng.setstate(position[0])


def from_grain():
    grain = pytest.importorskip("grain")
    return grain.MapDataset.source(list(ROWS)).shuffle(seed=0).batch(4).to_iter_dataset()


@pytest.mark.parametrize("make", [lambda: Resumable(BATCHES), Random, from_grain])
@pytest.mark.slow_after_first
def test_a_source_with_a_position_resumes_exactly_even_on_other_replicas(make, tmp_path):
    for steps, replicas in ((2, 2), (3, 1), (8, 2)):
        done = fit(make(), steps, replicas=replicas, log_every=4, out=tmp_path)
    assert done.history == curve(list(itertools.islice(make(), 8)), 8, every=4)


def test_a_resumed_stream_is_padded_as_it_was(tmp_path):
    def size(x, mask):
        return {"loss": step(x, mask)["loss"], "rows": len(x)}

    for steps in (4, 6):
        done = fit(Resumable([ROWS[:n] for n in (1, 1, 1, 6, 1, 1)]), steps, size, out=tmp_path)
    assert [record["rows"] for record in done.history] == [1, 1, 1, 3, 3, 3]


class Epochs:
    """Each pass has an order of its own, which depends on the passes before it."""

    def __init__(self, rows=ROWS, seed=0):
        self.rows, self.rng = rows, np.random.default_rng(seed)

    def __iter__(self):
        return iter(np.split(self.rng.permutation(self.rows), [5, 10]))


def two_epochs(source):
    return [*source, *source]


@pytest.mark.parametrize(
    "make", [lambda: BATCHES, Epochs, lambda: (x for x in two_epochs(Epochs()))]
)
@pytest.mark.slow_after_first
def test_a_source_without_a_position_goes_on_after_the_batches_that_it_gave(make, tmp_path):
    for steps, replicas in ((2, 2), (4, 1), (6, 2)):
        done = fit(make(), steps, replicas=replicas, out=tmp_path)
    assert done.history == curve(two_epochs(make()), 6)


@pytest.mark.slow
def test_one_iterator_loses_no_batch_between_two_runs(tmp_path):
    batches = iter(every := ROWS[:10].reshape(5, 2))
    fit(batches, 2, out=tmp_path)
    with pytest.warns(UserWarning, match="goes on from its next batch"):
        assert fit(batches, 5, out=tmp_path).history == curve(every, 5)


@pytest.mark.slow
def test_a_list_may_grow_while_the_run_is_in_its_first_pass(tmp_path):
    fit(BATCHES[:2], 2, out=tmp_path)
    assert fit(BATCHES, 4, out=tmp_path).history == curve(BATCHES, 4)
    with pytest.raises(jv.train.ConfigError, match="rows"):
        fit([*BATCHES, ROWS], 6, out=tmp_path)


@pytest.mark.parametrize(
    ("make", "changed"),
    [
        (list, 3),
        (Resumable, 0),
        (lambda batches: Epochs(np.concat(batches)), 0),
        (lambda batches: iter(batches * 2), 0),
        (lambda batches: iter(batches * 2), 2),
    ],
)
@pytest.mark.slow
def test_a_finished_run_on_a_stream_is_refused_other_rows(make, changed, tmp_path):
    batches, steps = [*BATCHES, ROWS[:1]], 3 if changed else 4
    first = fit(make(batches), steps, out=tmp_path)
    assert fit(make(batches), steps, out=tmp_path).history == first.history
    other = [x + (number == changed) for number, x in enumerate(batches)]
    with pytest.raises(jv.train.ConfigError, match="rows, or their order, have changed"):
        fit(make(other), steps, out=tmp_path)


@pytest.mark.slow
def test_a_source_that_shuffles_without_a_seed_resumes_but_not_with_another_model(tmp_path):
    class Unseeded(Epochs):
        rng = np.random.default_rng(0)  # Shared, so that no two passes are alike.

        def __init__(self):
            self.rows = ROWS

    assert [fit(Unseeded(), steps, out=tmp_path).step for steps in (4, 4, 5)] == [4, 4, 5]
    with pytest.raises(jv.train.ConfigError, match="model or its loss has changed"):
        fit(Unseeded(), 6, lambda x, mask: step(2 * x, mask), out=tmp_path)


@pytest.mark.slow
def test_a_position_that_cannot_be_saved_is_reported_and_found_again(tmp_path):
    source = Resumable(BATCHES)
    source.state_dict = lambda: {"seen": {1, 2}}
    with pytest.warns(UserWarning, match="cannot be saved, since it holds a set"):
        fit(source, 1, out=tmp_path)
    assert fit(Resumable(BATCHES), 3, out=tmp_path).history == curve(BATCHES, 3)


def test_a_position_keeps_its_types():
    position = {1: (b"\0", [None, 2**100, "a"]), "x": np.int8(3), "y": np.eye(2, dtype=np.uint64)}
    text = json.dumps(positions.encoded(position))
    assert repr(positions.decoded(json.loads(text))) == repr(position)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (ROWS, TypeError, "Wrap arrays"),
        ((ROWS, ROWS), TypeError, "Wrap arrays"),
        ({"x": ROWS}, TypeError, "Wrap arrays"),
        ([], ValueError, "no batch"),
        ([np.array(["a"])], TypeError, "holds numbers"),
        ([ROWS, np.array([2**40])], OverflowError, "int32"),
        ([(ROWS[:1], np.array([2**40]))], OverflowError, "int32"),
        ([ROWS, (ROWS, ROWS[:2])], ValueError, "share their first axis"),
    ],
)
def test_what_is_no_stream_of_batches_is_refused(data, error, message):
    with pytest.raises(error, match=message):
        fit(data, 2)


def test_a_generator_is_evaluated_once_and_each_row_counts_once():
    state = fit(BATCHES, 0).state
    evaluate = jv.train.Evaluator(measure, iter(BATCHES[::-1]), [MEAN], mirrored(2))
    assert evaluate(state) == {"loss": pytest.approx(((3 - ROWS) ** 2).mean())}
    with pytest.raises(ValueError, match="used up"):
        evaluate(state)
    with pytest.raises(ValueError, match="used up"):
        jv.train.Evaluation(evaluate, every=10)


@pytest.mark.parametrize("data", [BATCHES, jv.train.Dataset(ROWS[:5], 5, shuffle=False)])
@pytest.mark.slow_after_first
def test_values_and_the_first_evaluation_reach_the_files_once(data, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    evaluate = jv.train.Evaluator(measure, BATCHES, [MEAN], mirrored(2))
    options = {"evaluation": jv.train.Evaluation(evaluate, at_start=True), "out": tmp_path}
    with pytest.raises(ZeroDivisionError):  # It leaves records, but no checkpoint.
        fit(data, 2, hooks=[lambda now: 1 / (now.step - 2)], **options)
    source = (lambda: Resumable(data)) if data is BATCHES else lambda: data
    fit(source(), 1, log_every=2, **options)
    done = fit(source(), 4, log_every=2, **options)
    first = pytest.approx({"step": 0, "eval/loss": ((3 - ROWS) ** 2).mean()})
    assert done.history == [first, *curve(BATCHES if data is BATCHES else BATCHES[:1], 4, 2)]
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == done.history
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "mean", "eval/loss"):
        expected = [(x["step"], pytest.approx(x[name])) for x in done.history if name in x]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected


def test_a_value_that_is_not_finite_stops_neither_training_nor_resuming(tmp_path):
    def with_nan(x, mask):
        return {**step(x, mask), "mean": jnp.log(-1.0)}

    for steps in (1, 2):
        done = fit(Resumable(BATCHES), steps, with_nan, log_every=2, out=tmp_path)
    assert [record["mean"] for record in done.history] == [None]


@pytest.mark.parametrize("more", [{"loss": None}, {"step": 1.0}, {"x": ROWS}, {1: 1.0}])
def test_values_that_cannot_be_recorded_are_refused(more):
    with pytest.raises(TypeError, match="a dict of up to 256 scalars"):
        fit(BATCHES, 1, lambda x, mask: {**step(x, mask), **more})

"""Whatever the loop does with a state that it can train, it holds it once."""

import contextlib
import gc

import jax
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._core.state import blocks, layout, moving
from jaxvars._loop.stepper import Stepper
from jaxvars.checkpoint import _orbax
from tests.helpers import compilations, mirrored

SHAPE, LAYERS = (76, 76), 3
X = np.random.default_rng(0).normal(size=(10, 76)).astype(np.float32)
DATA = jv.train.Dataset(X, 4)
PLACEMENTS = {
    "sharded": lambda: (mirrored(2), [jv.creators.shard()]),
    "partitioned": lambda: (mirrored(2, 2), [jv.creators.partition({"w*": (None, "model")})]),
}


def errors(x):
    for layer in range(LAYERS):
        x = x @ jv.get_variable(f"w{layer}", SHAPE)
    return (x**2).mean(1) + jv.get_variable("bias", (), initializer=0.0)


def expected_loss(values):
    x = X
    for layer in range(LAYERS):
        x = x @ values[f"w{layer}"]
    return pytest.approx((x**2).mean() + values["bias"], rel=1e-4)


def held():
    """The bytes of weights, slots and averages on all devices."""
    large = (x for x in jax.live_arrays() if x.shape == SHAPE and not x.is_deleted())
    shards = (shard.data for x in large for shard in x.addressable_shards)
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in shards}.values())


@pytest.fixture
def peak(monkeypatch):
    """`peak(fn)` is the most that is held while `fn` runs, seen wherever arrays are made."""
    seen = []

    def watch(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (real(*a, **k), seen.append(held()))[0])

    for place in (
        (layout, "assemble"),
        (jv.checkpoint.Manager, "restore"),
        (_orbax, "write"),
        (jv.metrics.Mean, "result"),
        (Stepper, "start"),
    ):
        watch(*place)

    def measure(fn):
        gc.collect()
        before, seen[:] = held(), []
        fn()
        return max(seen) - before

    return measure


class Job:
    def __init__(self, strategy, creators=()):
        self.strategy, self.creators = strategy, creators
        self.average, self.adam = jv.creators.MovingAverage(0.5), jv.optim.Adam(0.01)
        self.mean = jv.metrics.Mean(name="loss")
        self.evaluate = jv.train.Evaluator(self.measure, DATA, [self.mean], strategy)

    def step(self, x, mask):
        with contextlib.ExitStack() as stack:
            for creator in (*self.creators, self.average):
                stack.enter_context(jv.variable_creator_scope(creator))
            loss = self.adam.minimize(lambda: jv.global_mean(errors(x), mask))
            self.average.update()
        return loss

    def measure(self, x, mask):  # It does not repeat the creators that place the variables.
        self.mean.update(errors(x), mask)

    def fit(self, steps, **options):
        return jv.train.fit(self.step, DATA, steps, strategy=self.strategy, **options)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.slow
@pytest.mark.optimized
def test_evaluating_saving_resuming_and_warm_starts_hold_the_state_once(placement, peak, tmp_path):
    job, records = Job(*PLACEMENTS[placement]()), []
    once = peak(lambda: job.fit(0))
    plan = jv.train.Evaluation(job.evaluate, every=1)
    options = {
        "evaluation": plan,
        "out": tmp_path,
        "hooks": [lambda now: records.append(now.metrics)],
    }
    assert peak(lambda: job.fit(1, **options)) == once
    # Of twelve large variables, one or two are copied at a time as they are placed.
    assert peak(lambda: job.fit(2, **options)) <= 1.1 * once
    assert records[-1] == {
        "loss": expected_loss(jv.checkpoint.load(tmp_path / "checkpoints/ckpt-2"))
    }
    for init in (jv.State.to_dict, lambda state: state):
        assert peak(lambda: job.fit(0, init=init)) <= 1.1 * once  # noqa: B023


def test_evaluation_sends_no_weight_through_the_host_and_compiles_once(monkeypatch):
    job = Job(mirrored(2))
    state = jv.transform(lambda: job.strategy.run(errors, (X,))).init(jax.random.key(0))
    first, fetched = job.evaluate(state), []
    for module in (blocks, moving):
        monkeypatch.setattr(module, "to_host", lambda x: fetched.append(x) or np.asarray(x))
    with compilations() as compiled:
        assert job.evaluate(state) == first
    assert (compiled, [x.shape for x in fetched if x.size > 8]) == ([], [])
    assert first == {"loss": expected_loss(state.to_dict())}


@pytest.mark.parametrize(("trains", "evaluates"), [(2, 4), (2, 0)])
@pytest.mark.slow
@pytest.mark.optimized
def test_an_evaluator_on_other_devices_leaves_the_slots_behind(trains, evaluates, peak):
    first, second = (Job(mirrored(n) if n else jv.get_strategy()) for n in (trains, evaluates))
    state, found = first.fit(1).state, []
    weights_and_averages = 2 * LAYERS * evaluates * np.zeros(SHAPE, np.float32).nbytes
    assert peak(lambda: found.append(second.evaluate(state))) <= weights_and_averages
    assert found == [{"loss": expected_loss(state.to_dict())}]


def test_what_an_evaluation_writes_carries_over_its_batches_but_not_into_the_state():
    def count():
        return jv.variable(np.full(SHAPE, 5.0), name="count", trainable=False)

    mean, state = jv.metrics.Mean(), jv.transform(count).init(jax.random.key(0))
    evaluate = jv.train.Evaluator(
        lambda x, mask: mean.update(count().assign_add(np.ones(SHAPE)).mean()), DATA, [mean]
    )
    assert evaluate(state) == evaluate(state.to_dict()) == {"mean": np.mean([6, 7, 8])}
    assert (state["count"] == 5).all()

"""What an asynchronous run computes: the serial run at staleness 0, and no lost write above it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from tests.helpers import KEY, mirrored
from tests.servers.programs import START, batch, in_pairs, launch, loss, numbers, plain_loss, tally

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLOSE = {"rtol": 1e-5, "atol": 1e-6}
SERIAL = {"workers": 2, "servers": 2, "max_staleness": 0}


def by_optax(tx, steps):
    weights, losses = dict(START), []
    slots = tx.init(weights)
    for step in range(steps):
        value, gradients = jax.value_and_grad(plain_loss)(weights, *batch(step))
        updates, slots = tx.update(gradients, slots, weights)
        weights = optax.apply_updates(weights, updates)
        losses.append(value)
    return weights, losses


def decay(step):
    return 0.1 / (1 + step)


RULES = {
    "sgd": (lambda: jv.optim.SGD(decay), optax.sgd(decay)),
    "adam": (lambda: jv.optim.Optimizer(optax.adam(0.01)), optax.adam(0.01)),
    "clipped": (
        lambda: jv.optim.SGD(0.1, 0.9, clip_norm=0.5),
        optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, 0.9)),
    ),
    "scaled": (lambda: jv.optim.SGD(0.1, loss_scale="dynamic"), optax.sgd(0.1)),
    "accumulated": (lambda: jv.optim.SGD(0.1, accumulate=3), optax.MultiSteps(optax.sgd(0.1), 3)),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow_after_first
def test_without_staleness_it_follows_plain_optax_with_the_weights_on_two_servers(rule):
    optimizer = RULES[rule][0]()
    with launch(lambda *xy: optimizer.minimize(loss, *xy), **SERIAL) as cluster:
        losses, state = cluster.run(4) + cluster.run(3), cluster.state()
        assert {cluster.placement["a"], cluster.placement["b"]} == {(0,), (1,)}
    weights, expected = by_optax(RULES[rule][1], 7)
    np.testing.assert_allclose(losses, expected, **CLOSE)
    for name, weight in weights.items():
        np.testing.assert_allclose(state[name], weight, **CLOSE)


def test_without_staleness_a_flax_model_in_half_precision_follows_the_serial_run():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(6)(nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x)))

    model, mean = jv.from_flax(Net()), jv.metrics.Mean()
    optimizer, average = jv.optim.SGD(0.1, 0.9), jv.creators.MovingAverage(0.5)

    def step(x, y):
        call = jv.with_creator(jv.with_creator(model, jv.creators.cast("float16")), average)
        mean.update(optimizer.minimize(lambda: ((call(x) - y) ** 2).mean()))
        average.update()
        return {"so far": mean.result(), "step": jv.global_step().assign_add(1)}

    serial = jv.transform(step)
    state, apply, results = serial.init(KEY, *batch(0)), jax.jit(serial.apply), []
    with launch(step, state=state, **SERIAL) as cluster:
        got, final = cluster.run(5), cluster.state()
    for number in range(5):
        result, state = apply(state, *batch(number))
        results.append(result)
    final = final.replace({"_rng": state["_rng"]})
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, **CLOSE), (got, final), (results, state))


@pytest.mark.parametrize("options", [{}, {"loss_scale": jv.optim.DynamicLossScale(4.0, 1)}])
def test_a_stale_gradient_meets_the_servers_current_weights_and_slots(options, monkeypatch):
    optimizer = jv.optim.SGD(0.1, 0.9, **options)
    same = lambda worker: lambda step: batch(0)  # noqa: E731
    with launch(lambda *xy: optimizer.minimize(loss, *xy), same, servers=2) as cluster:
        with in_pairs(monkeypatch):
            cluster.run(2)
        state = cluster.state()
    for name, g in jax.grad(plain_loss)(START, *batch(0)).items():
        np.testing.assert_allclose(state[name], START[name] - 0.1 * (g + 1.9 * g), **CLOSE)


def test_stale_micro_batches_are_all_accumulated(monkeypatch):
    optimizer = jv.optim.SGD(0.1, accumulate=2)

    def step(x, y):
        return optimizer.minimize(lambda: jv.global_mean(loss(x, y)[None], (x > 0).sum()))

    with launch(step, servers=2) as cluster, in_pairs(monkeypatch):
        cluster.run(2)
        state = cluster.state()
    weights = [(batch(n)[0] > 0).sum() for n in (0, 1)]
    for name in START:
        gradients = [jax.grad(plain_loss)(START, *batch(n))[name] for n in (0, 1)]
        expected = START[name] - 0.1 * np.average(gradients, 0, weights)
        np.testing.assert_allclose(state[name], expected, **CLOSE)


def test_no_kind_of_write_is_lost_when_every_step_is_stale(monkeypatch):
    seen, last = jv.metrics.Buffer(40), jv.metrics.Mean()

    def step(n):
        count, mean = jv.variable(0.0, name="count"), jv.variable(0.0, name="mean")
        count.assign_add(jnp.float32(n >= 0))
        mean.assign(mean * (1 - 1 / count) + n / count)
        best = jv.variable(np.zeros(2, np.int32), name="best")
        best.assign(jnp.maximum(best, jnp.stack([n, 20 - n])))
        jv.variable(np.ones(4), name="product").scatter_mul(n % 4, 2.0)
        jv.variable(0, name="sum", synchronization="on_read", aggregation="sum").assign_add(n)
        seen.update(jnp.atleast_1d(n))
        last.update(n)

    with launch(step, numbers, servers=3) as cluster, in_pairs(monkeypatch):
        cluster.run(20)
        state = cluster.state()
    assert state["mean"] == pytest.approx(9.5)
    assert (state["best"].tolist(), state["product"].tolist()) == ([19, 20], [32] * 4)
    assert (state["sum"], last.result(state)) == (190, 9.5)
    assert sorted(seen.result(state)) == list(range(20))


@pytest.mark.parametrize("bound", [0, 1, 3])
def test_steps_commit_once_in_any_order_within_the_bound_and_results_come_in_order(bound):
    def step(n):
        return tally(n), jv.variable(0, name="commits").assign_add(1) - 1

    with launch(step, numbers, workers=5, servers=2, max_staleness=bound) as cluster:
        steps, versions = np.transpose(cluster.run(150))
        state = cluster.state()
    assert steps.tolist() == list(range(150))
    assert state["left"].tolist() == state["right"].tolist() == [1] * 150 + [0] * 250
    # The first k commits are of steps that saw fewer than k, so the k-th lowest saw k - bound.
    assert (np.sort(versions) >= np.arange(150) - bound).all()


def test_each_worker_has_its_own_data_and_its_own_local_variables(monkeypatch):
    opened = []

    def data(worker):
        opened.append(worker)
        return lambda step: (10.0**worker,)

    def step(x):
        with jv.get_strategy().replica_local_scope("mean"):
            return jv.variable(0.0, name="mine").assign_add(x)

    with launch(step, data, example=(0.0,)) as cluster, in_pairs(monkeypatch):
        assert sorted(cluster.run(6)) == [1, 2, 3, 10, 20, 30]
        assert (cluster.state()["mine"], cluster.placement["mine"]) == (16.5, ())
    assert sorted(opened) == [0, 1]


def test_a_run_resumed_from_a_checkpoint_repeats_no_data_and_no_key(tmp_path):
    def step(n):
        jv.global_step().assign_add(1)
        return n, jax.random.bits(jv.next_key()), jv.next_key()

    with launch(step, numbers) as cluster:
        first = cluster.run(6)
        jv.checkpoint.save(tmp_path / "saved", cluster.state())
        uninterrupted = cluster.run(6)
    state = jv.checkpoint.restore(tmp_path / "saved", jv.transform(step).init(KEY, 0))
    with launch(step, numbers, state=state, workers=3) as cluster:
        assert cluster.run(6) == uninterrupted
    assert [n for n, *_ in first + uninterrupted] == list(range(12))
    serial = []
    for _ in range(6):
        result, state = jv.transform(step).apply(state, 0)
        serial.append(result)
    assert len({int(bits) for _, bits, _ in first + uninterrupted + serial}) == 18


@pytest.mark.slow
def test_a_state_whose_counters_miss_steps_asks_for_the_start():
    optimizer = jv.optim.SGD(0.1, accumulate=3)

    def step(*xy):
        return optimizer.minimize(loss, *xy)

    with launch(step, **SERIAL) as cluster:
        cluster.run(2)
        state, start = cluster.state(), cluster.next_step
    with pytest.raises(ValueError, match="Pass `start=`"):
        launch(step, state=state)
    with launch(step, state=state, start=start, **SERIAL) as cluster:
        np.testing.assert_allclose(
            cluster.run(5), by_optax(RULES["accumulated"][1], 7)[1][2:], 1e-5
        )


def test_training_moves_between_sharded_replicas_and_servers(tmp_path):
    optimizer, strategy = jv.optim.SGD(0.1, 0.9), mirrored(2)

    def step(*xy):
        return optimizer.minimize(loss, *xy)

    @jv.transform
    def replicated(*xy):
        strategy.run(jv.with_creator(step, jv.creators.shard()), strategy.distribute_batch(xy))

    state = replicated.init(KEY, *batch(0))
    for number in (0, 1):
        state = replicated.apply(state, *batch(number))[1]
    with launch(step, state=state, **SERIAL) as cluster:
        cluster.run(2)
        jv.checkpoint.save(tmp_path / "saved", cluster.state())
    state = replicated.apply(jv.checkpoint.restore(tmp_path / "saved", state), *batch(4))[1]
    for name, weight in by_optax(optax.sgd(0.1, 0.9), 5)[0].items():
        np.testing.assert_allclose(state[name], weight, **CLOSE)

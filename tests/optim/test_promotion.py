"""JAX's strict promotion of dtypes and ranks changes nothing about an update."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from jaxvars.optim import schedules
from tests.helpers import KEY, mirrored

IDS = np.array([0, 3, 3, 1], np.int32)
COSINE = schedules.cosine_decay(0.1, 5)
EVERYTHING = {"accumulate": 2, "loss_scale": "dynamic", "clip_norm": 1.0, "weight_decay": 0.1}


@contextlib.contextmanager
def strictly():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def loss(ids, dtype, rows=4):
    table = jv.get_variable("table", (rows, 2), dtype, 1.0)
    kernel = jv.get_variable("kernel", (2, 2), dtype, 0.5)
    return (abs(table[ids] @ kernel) ** 2).mean()


def minimizing(optimizer, rows=4, **options):
    def step(ids, dtype):
        count = jv.global_step()
        optimizer.minimize(lambda ids: loss(ids, dtype, rows), ids, global_step=count, **options)

    return step


def by_hand(ids, dtype):
    optimizer = jv.optim.RMSProp(0.1, centered=True, **EVERYTHING)
    gradients = jv.grad(lambda: optimizer.scale_loss(loss(ids, dtype)))()
    gradients["table"] = jv.IndexedSlices(ids, gradients["table"][ids])
    optimizer.apply_gradients(gradients, weight=len(ids), return_norm=True)


def playing(game, **options):
    players = (jv.optim.Adam(0.1, name=name, loss_scale=8.0) for name in "ab")
    optimizer = game(*players, **options)

    def losses(ids, dtype):
        value = loss(ids, dtype)
        return value, -value

    return lambda *args: optimizer.minimize(losses, *args, var_lists=("table", "kernel"))


def averaging(optimizer):
    return jv.with_creator(minimizing(optimizer), optimizer)


STEPS = {
    "Adam": minimizing(jv.optim.Adam(0.1, amsgrad=True, **EVERYTHING), return_norm=True),
    "rows": minimizing(jv.optim.Adagrad(0.1, loss_scale=4.0), rows=3000),
    "lazy": minimizing(jv.optim.Nadam(COSINE, lazy=True, **EVERYTHING)),
    "AdamW": minimizing(jv.optim.AdamW(0.1, decay_match="kernel", gradient_aggregation="sum")),
    "Optax": minimizing(jv.optim.Optimizer(optax.adamw(0.1), shard_slots=True), rows=3000),
    "Shampoo": minimizing(jv.optim.Shampoo(0.1)),
    "by hand": by_hand,
    "Consensus": playing(jv.optim.Consensus),
    "Symplectic": playing(jv.optim.SymplecticAdjustment, align=True),
    "GigaWolf": playing(jv.optim.GigaWolf),
    "ModelAveraging": averaging(jv.optim.ModelAveraging(jv.optim.SGD(0.1, 0.9), 2)),
    "ElasticAveraging": averaging(jv.optim.ElasticAveraging(jv.optim.SGD(COSINE), 2)),
}


def program(name, dtype, replicas):
    strategy = mirrored(replicas) if replicas else jv.get_strategy()

    def step(ids):
        strategy.run(lambda ids: STEPS[name](ids, dtype), (strategy.distribute_batch(ids),))

    return jv.transform(step)


@pytest.mark.optimized
@pytest.mark.parametrize(("dtype", "replicas"), [("float32", 0), ("bfloat16", 2)])
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.slow_after_first
def test_strict_promotion_leaves_an_update_as_it_is(name, dtype, replicas):
    def traced():
        train = program(name, dtype, replicas)
        state = jax.eval_shape(train.init, KEY, IDS)
        return jax.jit(train.apply).lower(state, IDS).as_text()

    expected = traced()
    with strictly():
        assert traced() == expected


def test_adam_takes_optaxs_steps_under_strict_promotion():
    w, optimizer = jv.variable([1.0, -2.0], name="w"), jv.optim.Adam(0.2, epsilon=0.0)
    step = jv.function(lambda: optimizer.minimize(lambda: (w**2).sum()))
    tx, expected = optax.adam(0.2, eps=0.0), jnp.array([1.0, -2.0])
    slots = tx.init(expected)
    for _ in range(2):
        with strictly():
            step()
        update, slots = tx.update(2 * expected, slots)
        expected += update
    chex.assert_trees_all_close(w.read_value(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (schedules.exponential_decay(1.0, 2, 0.5), 0.25),
        (schedules.natural_exp_decay(1.0, 3, 0.5, staircase=True), np.exp(-0.5)),
        (schedules.inverse_time_decay(1.0, 2, 0.5), 0.5),
        (schedules.polynomial_decay(1.0, 3, 0.0, cycle=True), 1 / 3),
        (schedules.piecewise_constant([2], [1, 0.5]), 0.5),
        (schedules.cosine_decay(1.0, 8), 0.5),
        (schedules.cosine_decay(0.0, 4, warmup_target=1.0, warmup_steps=2), 0.5),
        (schedules.cosine_decay_restarts(1.0, 2), 0.5),
    ],
)
def test_a_schedule_runs_under_strict_promotion(schedule, expected):
    with strictly():
        assert float(jax.jit(schedule)(jnp.int32(4))) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "expected"), [(jv.metrics.Accuracy, 0.75), (jv.metrics.AUC, 1), (jv.metrics.F1, 2 / 3)]
)
@pytest.mark.slow_after_first
def test_a_metric_runs_under_strict_promotion(kind, expected):
    def measure(*batch):
        metric.update(*batch)
        return metric.result()

    metric = kind()
    with strictly():
        found = jv.function(measure)(np.arange(4) > 1, np.float32([0.1, 0.2, 0.4, 0.9]))
    assert float(found) == pytest.approx(expected, abs=1e-5)

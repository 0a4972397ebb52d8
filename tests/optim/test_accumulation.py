"""An accumulated update is that of one batch with the rows of all its micro-batches."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxvars as jv
from tests.helpers import KEY, devices, mirrored

ROWS = 6


def tasks(optimizer, replicas=0, **declared):
    """Steps that use a table in different ways. Its gradient is always 0."""
    strategy = mirrored(replicas) if replicas else jv.get_strategy()
    with strategy.scope():
        table = jv.variable(jnp.ones((ROWS, 2)), name="table", **declared)
        head = jv.variable(1.0, name="head")

    def task(loss):
        def step(ids):
            strategy.run(optimizer.minimize, (loss, strategy.distribute_batch(ids)))

        return jv.function(step)

    return table, {
        "lookup": task(lambda ids: 0 * table[ids].mean() + head),
        "whole": task(lambda ids: 0 * table.sum() + head),
        "other": task(lambda ids: 1 * head),
    }


#: The micro-batches of successive updates, and the rows that a lazy rule changes in each.
UPDATES = [
    ("whole lookup other", range(ROWS)),
    ("lookup other other", [1, 4]),
    ("other other lookup", [1, 4]),
    ("other other other", []),
    ("other whole other", range(ROWS)),
    ("lookup other whole", range(ROWS)),
    ("other lookup other", [1, 4]),
]


@pytest.mark.parametrize(
    ("lazy", "replicas", "sharded"),
    [(True, 0, False), (False, 0, False), (True, 2, False), (True, 2, True)],
)
@pytest.mark.slow_after_first
def test_only_what_some_micro_batch_used_decays(lazy, replicas, sharded):
    optimizer = jv.optim.SGD(1.0, weight_decay=0.5, lazy=lazy, accumulate=3)
    table, steps = tasks(optimizer, replicas, sharded=sharded)
    expected = np.ones((ROWS, 2))
    for names, rows in UPDATES:
        for name in names.split():
            steps[name](np.array([1, 4]))
        expected[list(rows if lazy or not rows else range(ROWS))] /= 2
        np.testing.assert_array_equal(table, expected, names)


def test_a_variable_that_no_micro_batch_used_keeps_its_momentum():
    a, b = jv.variable(0.0, name="a"), jv.variable(0.0, name="b")
    optimizer = jv.optim.Optimizer(optax.sgd(1.0, 0.5), accumulate=2)
    for variable in (a, a, b, b):
        optimizer.apply_gradients({variable: 1.0})
    assert (a, optimizer.get_slot(a, "trace"), b) == (-1, 1, -1)


def test_a_skipped_micro_batch_uses_nothing():
    a, b = jv.variable(1.0, name="a"), jv.variable(1.0, name="b")
    optimizer = jv.optim.SGD(1.0, weight_decay=0.5, accumulate=2, loss_scale=1.0)
    for gradients in ({a: np.inf}, {b: 0.0}, {b: 0.0}):
        optimizer.apply_gradients(gradients)
    assert (a, b) == (1, 0.5)


def test_replicas_that_train_apart_weigh_their_own_micro_batches():
    strategy, optimizer = mirrored(2), jv.optim.SGD(1.0, accumulate=2).local()
    with strategy.scope():
        w = jv.variable(0.0, synchronization="on_read", aggregation="mean", trainable=True)
    step = jv.function(
        lambda *given: strategy.run(lambda x, n: optimizer.minimize(lambda: w * x, weight=n), given)
    )
    values, weights = np.array([[4.0, 8.0], [8.0, 16.0]]), np.array([[1.0, 3.0], [3.0, 1.0]])
    for given in zip(values, weights, strict=True):
        step(*(strategy.distribute_values(list(x)) for x in given))
    np.testing.assert_allclose(strategy.local_results(w), -np.average(values, 0, weights))


def under_own_axis():
    """A transformed step, and a function that takes it on so many replicas."""
    optimizer = jv.optim.SGD(1.0, accumulate=3)

    def loss(x):
        return (jv.get_variable("w", (), initializer=0.0) * x).mean()

    train = jv.transform(lambda x: optimizer.minimize(loss, x), axis_name="d")

    def step(state, replicas, x):
        options = {"mesh": Mesh(np.array(devices(replicas)), ("d",)), "out_specs": P()}
        apply = jax.shard_map(lambda *a: train.apply(*a)[1], in_specs=(P(), P("d")), **options)
        return jax.device_get(jax.jit(apply)(state, x))

    return train.init(KEY, np.zeros(2, "f4")), step


BATCHES = [np.arange(8, dtype="f4"), np.full(4, 9, "f4"), np.full(12, -1, "f4")]


def test_your_own_axis_may_change_its_size_half_way():
    state, step = under_own_axis()
    for replicas, x in zip([4, 1, 2], BATCHES, strict=True):
        state = step(state, replicas, x)
    assert state["w"] == pytest.approx(-np.concat(BATCHES).mean())


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.slow_after_first
def test_a_checkpoint_that_counts_one_replicas_rows_resumes(version, tmp_path):
    like, step = under_own_axis()
    saved = pathlib.Path(__file__).parents[1] / "data" / f"checkpoint-v{version}-own-axis"
    jv.checkpoint.save(tmp_path, step(jv.checkpoint.restore(saved, like), 4, BATCHES[1]))
    state = step(jv.checkpoint.restore(tmp_path, like), 4, BATCHES[2])
    assert state["w"] == pytest.approx(-np.concat(BATCHES).mean())
    assert step(state, 4, BATCHES[1])["optimizer/accumulated_weight"] == len(BATCHES[1])

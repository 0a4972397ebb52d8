"""An accumulated update is that of one batch with the rows of all its micro-batches."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from tests.helpers import mirrored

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

"""A maximum or a minimum of a split variable is NaN if an element is, as on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import mirrored

SPLITS = {
    "sharded": (1, jv.creators.shard("v")),
    "partitioned": (2, jv.creators.partition({"v": ("model", None)})),
}
#: The first column has a NaN in its first part, the second in its last, and the third has none.
VALUES = np.arange(24, dtype=np.float32).reshape(8, 3)
VALUES[0, 0] = VALUES[7, 1] = np.nan


@pytest.fixture(params=SPLITS)
def split(request):
    """A strategy, and a variable of which no device has all rows."""
    tensor_parallel, creator = SPLITS[request.param]
    strategy = mirrored(4 // tensor_parallel, tensor_parallel)
    with strategy.scope(), jv.variable_creator_scope(creator):
        return strategy, jv.variable(VALUES, name="v")


def extremes(v, xp=jnp):
    return xp.stack([v.max(0), xp.min(2 * v, 0), xp.max(v) + xp.zeros(3), v.argmax(0)])


def test_in_a_function(split):
    _, v = split
    np.testing.assert_array_equal(jv.function(lambda: extremes(v))(), extremes(VALUES, np))


def test_in_a_replica(split):
    strategy, v = split
    for found in strategy.run(lambda: extremes(v)).values:
        np.testing.assert_array_equal(found, extremes(VALUES, np))


@pytest.mark.parametrize("op", ["max", "min"])
def test_over_replicas(split, op):
    strategy, _ = split
    rows, right = strategy.distribute_batch(VALUES), getattr(np, op)(VALUES, 0)

    def combine(rows):
        return jv.get_replica_context().all_reduce(op, getattr(jnp, op)(rows, 0))

    np.testing.assert_array_equal(strategy.reduce(op, rows, axis=0), right)
    np.testing.assert_array_equal(strategy.run(combine, (rows,)).values[-1], right)


def test_eagerly(split):
    _, v = split
    np.testing.assert_array_equal(v.max(0), VALUES.max(0))
    np.testing.assert_array_equal(np.min(v, axis=0), VALUES.min(0))


def test_under_apply(split, store):
    _, v = split
    found, _ = jax.jit(jv.transform(lambda: extremes(v)).apply)(store.state)
    np.testing.assert_array_equal(found, extremes(VALUES, np))

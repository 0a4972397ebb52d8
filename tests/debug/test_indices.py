"""Ids out of range raise if they are known, and are reported on request if they are traced."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import mirrored

VALUES = np.arange(24.0).reshape(8, 3)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "index",
    [np.array([99]), 8, -9, np.int8(8), (0, 3), (..., [0, 3]), (None, slice(2), np.array([[4]]))],
)
def test_a_known_index_past_either_end_raises_as_in_numpy(index, sharded):
    with mirrored(2).scope():
        v = jv.variable(VALUES, name="v", sharded=sharded)
    with pytest.raises(IndexError):
        VALUES[index]
    for call in (lambda: v[index], jv.function(lambda: v[index])):
        with pytest.raises(IndexError, match=r"is outside 'v', which has (8 rows|3 elements)"):
            call()


@pytest.mark.parametrize(
    "index", [-8, np.array([7, -1]), (..., 2), (VALUES[:, 0] > 3, 2), (None, 7), slice(5, 99), ()]
)
def test_a_valid_index_reads_what_numpy_does(index):
    np.testing.assert_array_equal(jv.variable(VALUES)[index], VALUES[index])


def test_take_keeps_its_modes():
    v = jv.variable(VALUES)
    assert jnp.take(v, np.array([99]), 0, mode="clip").tolist() == [VALUES[7].tolist()]
    assert np.isnan(jnp.take(v, np.array([99]), 0)).all()


@pytest.mark.parametrize(
    "look_up",
    [
        lambda v, ids: v[ids],
        lambda v, ids: v[ids[1]],
        lambda v, ids: jnp.take(v, ids, 0) @ v.T,
        lambda v, ids: jv.remat(lambda: v[ids])(),
        lambda v, ids: jv.cond(ids[0] > 0, lambda: v[ids], lambda: v[ids * 0]),
        lambda v, ids: jv.scan(lambda _, i: (None, v[i]), None, ids)[1],
    ],
)
@pytest.mark.parametrize("bad", [2000, -2001])
@pytest.mark.slow_after_first
def test_a_traced_id_is_reported_once_with_its_replica(look_up, bad):
    strategy, optimizer, found = mirrored(2), jv.optim.SGD(0.0), []

    def step(ids):
        table = jv.get_variable("table", (2000, 3))
        optimizer.minimize(lambda: jnp.nan_to_num(look_up(table, ids)).sum())

    checked = jv.debug.check_indices(step, report=found.append)
    strategy.run(checked, (strategy.distribute_batch(np.array([1, -1, 1, bad])),))
    (message,) = found
    assert message.startswith(f"Index {bad} is outside 'table', which has 2000 rows, on replica 1")
    assert "test_indices.py" in message


def test_flax_lookups_are_reported_and_those_that_clip_are_not():
    model, v, found = jv.from_flax(nn.Embed(8, 3)), jv.variable(VALUES), []

    def call(ids):
        return model(ids), jnp.take(v, ids, 0, mode="clip")

    jv.function(jv.debug.check_indices(call, report=found.append))(np.array([8]))[
        0
    ].block_until_ready()
    assert [message.split(", which")[0] for message in found] == [
        "Index 8 is outside 'model/embedding'"
    ]

"""`run_scoped`: variables that last for one call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv

KEY, ROWS = jax.random.key(0), np.arange(12.0, dtype=np.float32).reshape(4, 3)


def horner(row):
    """The polynomial with these coefficients at the variable `x`. It counts its calls."""

    def body(total):
        x = jv.get_variable("x", (), initializer=2.0)
        jv.get_variable("calls", (), jnp.int32, aggregation="sum").assign_add(1)
        jv.scan(lambda _, term: (None, total.assign(total * x + term)), None, row)
        return total.read_value()

    return jv.run_scoped(body, total=0.0)


def test_only_the_other_variables_outlast_the_call():
    pure = jv.transform(horner)
    value, state = pure.apply(pure.init(KEY, ROWS[1]), ROWS[1])
    assert (value, state.to_dict()) == (np.polyval(ROWS[1], 2), {"calls": 1, "x": 2})


@pytest.mark.slow
def test_each_replica_has_its_own_and_gradients_pass_through(strategy):
    optimizer = jv.optim.SGD(1.0)
    step = jv.transform(lambda x: strategy.run(optimizer.minimize, (lambda x: horner(x[0]), x)))
    rows = strategy.distribute_batch(ROWS)
    state = step.apply(step.init(KEY, rows), rows)[1]
    slope = np.mean([np.polyval(np.polyder(row), 2) for row in ROWS])
    assert (state["x"], state["calls"]) == (2 - slope, 4)


@pytest.mark.slow
def test_calls_nest_and_each_lane_has_its_own():
    def outer(row, total):
        inner = jv.run_scoped(lambda total: total.assign_add(row.sum()) * 1, total=100.0)
        return total.assign_add(row[0]) + inner

    found = jv.vmap(lambda row: jv.run_scoped(lambda total: outer(row, total), total=1.0))(ROWS)
    np.testing.assert_array_equal(found, 101 + ROWS[:, 0] + ROWS.sum(1))


def test_a_handle_that_escapes_is_refused():
    kept = []
    jv.run_scoped(lambda total: kept.append(total), total=0.0)
    with pytest.raises(ValueError, match="There is no variable"):
        jv.run_scoped(lambda total: kept[0].read_value(), total=1.0)

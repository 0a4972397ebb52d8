"""`jv.function(donate=True)` updates a store in place."""

import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import mirrored


def test_the_table_stays_where_it_is_and_earlier_reads_stay_valid(store):
    table, other = jv.variable(np.zeros((5000, 2)), name="table"), jv.variable(np.ones(5000))
    add = jv.function(lambda ids: (table.scatter_add(ids, other[0]), other[:2])[1], donate=True)
    first = add(np.array([1]))
    read, state = table.read_value(), store.state
    (array,) = (x for x in store._frame.arrays.values() if x.ndim == 2)
    address = array.unsafe_buffer_pointer()
    del array
    add(np.array([1]))
    assert address in [x.unsafe_buffer_pointer() for x in store._frame.arrays.values()]
    assert [float(x[1, 0]) for x in (read, state["table"], table)] == [1, 1, 2]
    assert first.tolist() == other[:2].tolist() == [1, 1]


def test_a_variable_of_no_strategy_can_be_donated_to_replicas():
    strategy, total = mirrored(2), jv.variable(0, name="total", aggregation="sum")
    read = jv.function(lambda: strategy.reduce("sum", strategy.run(lambda: total + 0)))
    add = jv.function(lambda: strategy.run(lambda: total.assign_add(1)), donate=True)
    assert [(int(read()), add())[0] for _ in range(3)] == [0, 4, 8]


def test_a_call_that_fails_before_it_runs_leaves_the_store_as_it_was():
    v = jv.variable([1.0, 2.0], name="v")
    add = jv.function(v.assign_add, donate=True)
    add(np.ones(2))
    with pytest.raises(ValueError, match="shape"):
        add(np.ones(3))
    assert v.tolist() == [2, 3]


@pytest.mark.usefixtures("no_error_left_behind")
def test_a_call_that_fails_while_it_runs_names_what_is_lost(store, tmp_path):
    v, kept = jv.variable(np.ones(5000), name="v"), jv.variable(7.0, name="kept")
    divide = jv.function(jv.debug.check_finite(lambda x: v.assign(v * kept / x)), donate=True)
    divide(7.0)
    jv.checkpoint.save(tmp_path / "saved", store)
    with pytest.raises(Exception, match=r"lost the values of \['v'\]"):
        divide(0.0)
    for use in (v.read_value, lambda: store.state):
        with pytest.raises(RuntimeError, match=r"lost the values of \['v'\]"):
            use()
    assert float(kept) == 7
    jv.checkpoint.restore(tmp_path / "saved", store)
    jv.function(lambda: v.assign(2 * v), donate=True)()
    assert float(v[0]) == 2

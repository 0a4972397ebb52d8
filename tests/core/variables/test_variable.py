"""Handles in eager code: declaring, reading and writing."""

import copy
import operator
import pickle
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._core.specs.operations import OPERATIONS
from jaxvars._core.specs.rules import RULES

BINARY = "add sub mul matmul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge"


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_operators_match_numpy(name):
    fn, a, b = getattr(operator, name), np.array([5, 2, 3]), np.array([2, 2, 4])
    v, w = jv.variable(a), jv.variable(b)
    for left, right in [(v, b), (a, w), (v, w), (jnp.asarray(a), w), (v, jnp.asarray(b))]:
        result = fn(left, right)
        assert isinstance(result, jax.Array)
        np.testing.assert_allclose(result, fn(a, b), rtol=1e-6)


def test_a_handle_acts_as_an_array():
    a = np.array([[1.0, -2.0], [3.0, 4.0]], np.float32)
    v = jv.variable(a)
    ours = [
        -v,
        +v,
        abs(v),
        v.T,
        v[1],
        v.sum(0),
        jnp.tanh(v),
        jax.jit(jnp.sin)(v),
        jnp.stack([v, v]),
    ]
    numpy = [-a, +a, abs(a), a.T, a[1], a.sum(0), np.tanh(a), np.sin(a), np.stack([a, a])]
    chex.assert_trees_all_close(ours, numpy, rtol=1e-6)
    chex.assert_trees_all_close(jax.nn.relu(v), np.maximum(a, 0))
    chex.assert_trees_all_close(jax.tree.map(lambda x: 2 * x, {"v": v}), {"v": 2 * a})
    assert (len(v), v.ndim, v.size, [row.tolist() for row in v]) == (2, 2, 4, a.tolist())
    assert f"{jv.variable(0.126):.2f}" == "0.13"
    assert [10, 20][jv.variable(1)] == 20


def test_in_place_operators_raise_rather_than_lose_the_write():
    v = jv.variable(1.0, name="v")
    with pytest.raises(TypeError, match=r"'v' unchanged.*assign_add"):
        v += 1.0
    with pytest.raises(TypeError, match="scatter_update"):
        v[0] = 1.0


def test_initial_values_are_copied_and_may_be_callables():
    source = np.array([1.0, 2.0], np.float32)
    v = jv.variable(source)
    source[0] = 9
    assert v.tolist() == [1.0, 2.0]
    assert jv.variable(lambda: v + 1).tolist() == [2.0, 3.0]
    assert jv.variable(np.float64(1)).dtype == jnp.float32
    assert jv.variable([1, 2], dtype=jnp.bfloat16).dtype == jnp.bfloat16


def test_a_store_keeps_its_values_when_the_caller_donates_arrays():
    consume = jax.jit(lambda x: x + 1, donate_argnums=0)
    source = jnp.ones(3)
    v = jv.variable(source)
    consume(source), consume(v.read_value())
    assert v.tolist() == [1, 1, 1]


def test_modes_are_strings_in_any_case():
    v = jv.variable(0.0, synchronization="ON_READ", aggregation="Sum")
    assert v.synchronization is jv.Synchronization.ON_READ
    assert (v.aggregation, v.trainable) == ("sum", False)
    assert jv.variable(0.0).synchronization == "on_write"
    with pytest.raises(ValueError, match=r"'average' is not a valid Aggregation.*'mean'"):
        jv.variable(0.0, aggregation="average")


def test_the_rule_table_covers_every_combination():
    assert len(RULES) == (len(jv.Synchronization) - 1) * len(jv.Aggregation) * len(OPERATIONS)


@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [
        (jnp.int32, 0.9, TypeError),
        (jnp.int32, 2**33 + 5, OverflowError),
        (jnp.int32, np.int64(2**33 + 5), OverflowError),
        (jnp.uint8, -1, OverflowError),
        (jnp.int8, jnp.int32(300), OverflowError),
        (jnp.float16, jnp.int32(70000), OverflowError),
        (jnp.float16, 1e6, OverflowError),
        (jnp.float16, jnp.float32(0.1), TypeError),
        (jnp.float32, 1j, TypeError),
        (jnp.float32, "one", TypeError),
        (jnp.float32, [1.0, 2.0], ValueError),
    ],
)
def test_a_write_that_would_be_truncated_raises(dtype, value, error):
    v = jv.variable(1, name="v", dtype=dtype)
    for write in (v.assign, v.assign_add):
        with pytest.raises(error, match="'v'"):
            write(value)
    assert v == 1


@pytest.mark.parametrize(("dtype", "value"), [("int32", 0.9), ("int8", 300), ("uint32", -1)])
def test_a_traced_number_that_might_not_fit_is_refused(dtype, value):
    v = jv.variable(1, name="v", dtype=dtype)
    with pytest.raises(TypeError, match="truncated"):
        jv.function(v.assign_add)(value)


def test_an_initial_value_that_does_not_fit_raises():
    with pytest.raises(OverflowError):
        jv.variable(2**33)
    with pytest.raises(TypeError, match="truncated"):
        jv.variable(0.5, dtype=jnp.int32)


@pytest.mark.parametrize("operation", [name for name in OPERATIONS if "scatter" in name])
def test_traced_indices_out_of_range_are_dropped_and_known_ones_raise(operation):
    v = jv.variable([4.0, 4.0, 4.0])
    update = 8.0 if operation == "scatter_max" else 2.0
    jv.function(getattr(v, operation))(np.array([-1, 3, 0]), update)
    assert v[0] != 4
    assert v[1:].tolist() == [4, 4]
    with pytest.raises(IndexError, match="-1"):
        getattr(v, operation)([1, -1], update)
    assert v[1] == 4


def test_a_variable_may_hold_a_key(store):
    v = jv.variable(jax.random.key(1), name="key")
    jv.function(lambda: v.assign(jax.random.fold_in(v.read_value(), 2)))()
    expected = jax.random.fold_in(jax.random.key(1), 2)
    assert v.read_value() == expected
    assert store.state.replace(store.state.to_dict())["key"] == expected


def test_a_deep_copy_is_independent_and_keeps_the_declaration():
    v = jv.variable(1.0, name="v", aggregation="mean", constraint=abs, collections=["mine"])
    twins = copy.deepcopy([v, v])
    assert twins[0] is twins[1]
    twins[0].assign_add(1.0)
    assert (float(v), float(twins[0])) == (1.0, 2.0)
    assert (twins[0].name, twins[0].aggregation, twins[0].constraint) == ("v_1", "mean", abs)
    assert [x.name for x in jv.collection("mine")] == ["v", "v_1"]
    with pytest.raises(TypeError, match="Save a State"):
        pickle.dumps(v)


def test_collections(store):
    jv.variable(1.0, name="w")
    jv.variable(1.0, name="frozen", trainable=False)
    jv.variable(1.0, name="custom", collections="mine")
    jv.metrics.Sum().update(1.0)
    jv.global_step(), jv.eval_step(), jv.global_step()
    expected = {
        "trainable": {"w", "custom"},
        "global": {"w", "frozen", "global_step"},
        "local": {"sum/total", "eval_step"},
        "metric": {"sum/total"},
        "mine": {"custom"},
    }
    for name, members in expected.items():
        assert {v.name for v in jv.collection(name)} == set(store.state.collection(name)) == members


def test_a_handle_raises_in_another_store_and_after_clear(store):
    v = jv.variable(1.0, name="v")
    with jv.Store():
        jv.variable(2.0, name="v")
        with pytest.raises(RuntimeError, match="'v' belongs to another store"):
            v.read_value()
    store.clear()
    assert jv.variable(3.0, name="v").name == "v"
    with pytest.raises(RuntimeError, match="cleared"):
        v.assign(0.0)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.slow_after_first
def test_threads_lose_no_write(compiled, store):
    count = jv.variable(0)
    add = jv.function(count.assign_add) if compiled else count.assign_add

    def work():
        with store:
            for _ in range(2000):
                add(1)

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert int(count) == 8000


def test_a_thread_may_use_the_handles_of_an_open_store():
    v = jv.variable(0)
    thread = threading.Thread(target=v.assign, args=(5,))
    thread.start(), thread.join()
    assert int(v) == 5


def test_an_initializer_depends_on_the_seed_and_the_name_alone():
    def draw(seed, *names):
        with jv.Store(seed):
            return {name: jv.get_variable(name, (3,)).tolist() for name in names}

    assert draw(1, "a", "b") == draw(1, "b", "a")
    assert draw(1, "a")["a"] not in (draw(2, "a")["a"], draw(1, "b")["b"])
    state = jv.transform(lambda: jv.get_variable("a", (3,))).init(jax.random.key(1))
    assert state["a"].tolist() == draw(1, "a")["a"]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int32])
@pytest.mark.parametrize("ids", [np.array([1, -1, 5, -6]), np.int32(5), np.int32(-2)], ids=str)
def test_a_traced_id_outside_a_table_reads_what_take_gives(dtype, ids):
    values = np.arange(10).reshape(5, 2).astype(dtype)
    table, expected = jv.variable(values), jnp.take(values, ids, axis=0).astype(float)
    rows, column = jv.function(lambda ids: (table[ids], table[ids, 1]))(ids)
    np.testing.assert_array_equal(rows.astype(float), expected)
    np.testing.assert_array_equal(column.astype(float), expected[..., 1])


def test_a_penalty_of_a_misspelt_scope_is_refused():
    jv.get_variable("encoder/w", (), regularizer=abs)
    with pytest.raises(ValueError, match=r"under 'encodr'.*Did you mean 'encoder'"):
        jv.regularization_loss("encodr")
    assert jv.regularization_loss("encoder2") == jv.regularization_loss("head") == 0


def test_a_traced_id_outside_a_sharded_table_reads_nan_and_gets_no_gradient(strategy):
    values, ids = np.arange(8, dtype=np.float32), np.array([1, -1, 9, -20])
    with strategy.scope():
        table = jv.variable(values, sharded=True)
    rows, row = jv.function(lambda ids: (table[ids], table[ids[2]]))(ids)
    np.testing.assert_array_equal([*rows, row], [1, 7, np.nan, np.nan, np.nan])
    own = strategy.run(lambda ids: table[ids], (strategy.distribute_batch(ids),))
    np.testing.assert_array_equal(strategy.gather(own), [1, 7, np.nan, np.nan])
    (gradient,) = jv.function(jv.grad(lambda ids: jnp.nansum(table[ids])))(ids).values()
    assert gradient.tolist() == [0, 1, 0, 0, 0, 0, 0, 1]

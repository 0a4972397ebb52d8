"""`function`, and what happens to a store when a call fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxvars as jv
from tests.helpers import Runner, compilations, devices


def test_variables_may_be_created_on_the_first_call():
    made = []

    @jv.function
    def step(x):
        if not made:
            made.append(jv.variable(x))
        return made[0].assign_add(x)

    assert [float(step(x)) for x in (1.0, 2.0, 3.0)] == [2, 4, 7]
    assert step(0.0) is made[0]


def test_an_unnamed_variable_on_every_call_raises():
    step = jv.function(lambda: jv.variable(0).assign_add(1))
    step()
    with pytest.raises(ValueError, match="made anew on every call"):
        step()


def test_inline_declarations_compile_once_and_warm_calls_run_no_python():
    traces = []

    @jv.function
    def step(x):
        traces.append(x)
        return jv.get_variable("w", (3,)).assign_add(x) * jv.get_variable("b", (3,))

    x = jnp.ones(3)
    step(x)
    with compilations() as compiled:
        for _ in range(5):
            step(x)
    assert (len(compiled), len(traces)) == (0, 2)


def test_assigning_a_sharded_array_does_not_recompile():
    w = jv.variable(jnp.zeros(4))
    double = jv.function(lambda: 2 * w)
    double()
    split = NamedSharding(Mesh(np.array(devices(4)), ("x",)), PartitionSpec("x"))
    w.assign(jax.device_put(jnp.arange(4.0), split))
    with compilations() as compiled:
        out = double()
    assert (out.tolist(), compiled) == ([0, 2, 4, 6], [])


def test_each_store_and_each_handle_argument_gets_its_own_result():
    bump = jv.function(lambda v, label: (v.assign_add(1).read_value(), label))
    a, b = jv.variable(0, name="a"), jv.variable(10, name="b")
    assert [bump(v, "x") for v in (a, b, a)] == [(1, "x"), (11, "x"), (2, "x")]
    with jv.Store():
        assert bump(jv.variable(100, name="a"), "y") == (101, "y")
        with pytest.raises(RuntimeError, match="another store"):
            bump(a, "x")


def test_a_trace_that_looked_for_variables_sees_new_ones():
    total = jv.function(lambda: sum(jv.collection("trainable"), jnp.zeros(())))
    jv.variable(1.0)
    assert float(total()) == 1
    jv.variable(2.0)
    assert float(total()) == 3


def test_programs_that_differ_in_a_constant_are_not_confused():
    for offset in (np.array([1.0, 2.0]), np.array([3.0, 4.0])):
        inner = jax.jit(lambda x, offset=offset: x + offset)
        assert jv.function(inner)(0.0).tolist() == offset.tolist()


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["function", "run"])
def test_a_failed_call_leaves_the_store_as_it_was(store, strategy, error, where):
    v = jv.variable(1.0, name="v")

    def fail():
        v.assign(2.0), jv.get_variable("new", ())
        raise error

    with pytest.raises(error):
        jv.function(fail)() if where == "function" else strategy.run(fail)
    assert store.state.to_dict() == {"v": 1.0}


def test_a_call_that_fails_while_it_runs_leaves_the_store_as_it_was():
    def checked(x):
        if x < 0:
            raise ValueError("negative")
        return x

    v = jv.variable(0.0)
    step = jv.function(lambda x: v.assign(jax.pure_callback(checked, jnp.float32(0), x)))
    step(1.0)
    with pytest.raises(Exception, match="negative"):
        step(-1.0)
    assert float(v) == 1


def test_an_unhashable_argument_is_explained():
    with pytest.raises(TypeError, match="neither an array nor hashable"):
        jv.function(len)({1, 2})


@pytest.mark.parametrize("mode", ["function", "jit"])
def test_a_step_that_assigns_a_sharded_argument_compiles_once(mode, store):
    split = NamedSharding(Mesh(np.array(devices(4)), ("x",)), PartitionSpec("x"))
    x = jax.device_put(jnp.arange(4.0), split)
    step = Runner(mode, lambda x: jv.variable(np.zeros(4), name="w").assign_add(x), store)
    step(x)
    with compilations() as compiled:
        step(x), step(x)
    assert (compiled, step.state["w"].tolist()) == ([], [0, 3, 6, 9])


def test_a_compiled_initializer_draws_anew_each_time():
    draw = jv.function(lambda: jax.random.uniform(jv.next_key()))
    assert len({float(x) for x in (jv.variable(draw), jv.variable(draw), draw(), draw())}) == 4


def test_a_declaration_that_failed_is_tried_again_once_the_variable_exists():
    @jv.function
    def read():
        try:
            return jv.get_variable("w") * 1.0
        except ValueError:
            return -1.0

    first = read()
    jv.get_variable("w", initializer=5.0)
    assert (float(first), float(read())) == (-1, 5)

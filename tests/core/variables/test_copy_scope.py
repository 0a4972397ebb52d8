"""`copy_scope`, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import KEY, mirrored


def declare(scope, shape=(2, 3), dtype="float32", **modes):
    with jv.variable_scope(scope):
        return jv.get_variable("w", shape, dtype, **modes)


@pytest.mark.parametrize("replicas", [0, 2])
def test_a_target_starts_as_its_source_and_then_follows_it(replicas):
    def step(rate):
        declare("online"), declare("target", trainable=False)
        with jv.init_scope():
            jv.copy_scope("online", "target")
        jv.copy_scope("online", "target", rate)

    model = jv.transform((lambda x: mirrored(2).run(step, (x,))) if replicas else step)
    start = model.init(KEY, 0.25)
    np.testing.assert_array_equal(start["target/w"], start["online/w"])
    moved = start.replace({"online/w": np.ones((2, 3))})
    state = jax.jit(model.apply)(moved, 0.25)[1]
    np.testing.assert_allclose(state["target/w"], 0.75 * start["online/w"] + 0.25, rtol=1e-6)


def test_it_copies_stacks_and_integers_and_leaves_slots_alone():
    def lane(x):
        jv.get_variable("calls", (), "int32").assign_add(x)
        return jv.get_variable("w", (2,)).sum()

    jv.optim.Adam(name="online/adam").minimize(
        lambda: jv.vmap(lane, name="online/q")(jnp.arange(3)).sum()
    )
    jv.vmap(lane, name="target/q")(jnp.zeros(3, int))
    before = {v.name: v.numpy() for v in jv.collection("global")}
    jv.copy_scope("online", "target", 0.5)
    calls, w = jv.collection("global", "target")
    assert calls.tolist() == [0, 1, 2]
    np.testing.assert_allclose(w, (before["online/q/w"] + before["target/q/w"]) / 2, atol=1e-7)


@pytest.mark.parametrize(
    ("rate", "floats", "count"), [(0, [1e8, 1], 0), (0.5, [5e7, np.inf], 7), (1, [0.5, np.inf], 7)]
)
def test_a_traced_rate_is_exact_at_its_ends_and_keeps_a_mask(rate, floats, count):
    jv.variable([-np.inf, 0.5, np.inf], name="a/w"), jv.variable(7, name="a/n")
    w, n = jv.variable([-np.inf, 1e8, 1.0], name="b/w"), jv.variable(0, name="b/n")
    jv.function(lambda rate: jv.copy_scope("a", "b", rate))(jnp.float32(rate))
    assert (w.tolist(), int(n)) == ([-np.inf, *floats], count)


def test_each_replica_copies_its_own_copy():
    strategy, own = mirrored(2), {"synchronization": "on_read", "aggregation": "sum"}

    def step(x):
        declare("a", (1,), **own).assign(x), declare("b", (1,), **own)
        jv.copy_scope("a", "b")

    model = jv.transform(lambda x: strategy.run(step, (strategy.distribute_batch(x),)))
    state = model.apply(model.init(KEY, x := np.float32([3, 4])), x)[1]
    assert np.ravel(state.components("b/w")).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a", "wide"), r"'a/w' is \(2, 3\), but 'wide/w' is \(2, 4\)"),
        (("a", "apart"), "'apart/w' is .* on_read with aggregation 'sum'"),
        (("a", "more"), "'a/b/w' is missing"),
        (("a", "wdie"), "No variable is under 'wdie'"),
        (("more", "more/b"), "one lies within the other"),
        (("a", "half", 2), "from 0 to 1"),
        (("a", "half", 0.01), "'half/w' is bfloat16"),
    ],
)
def test_what_cannot_be_copied_is_refused_and_nothing_changes(arguments, message):
    declare("a"), declare("wide", (2, 4)), declare("half", dtype="bfloat16")
    declare("more"), declare("more/b")
    declare("apart", synchronization="on_read", aggregation="sum")
    before = {v.name: v.numpy() for v in jv.collection("global")}
    with pytest.raises((ValueError, TypeError), match=message):
        jv.copy_scope(*arguments)
    for variable in jv.collection("global"):
        np.testing.assert_array_equal(variable, before[variable.name])

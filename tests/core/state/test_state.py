"""`State`, `init`, `init_from` and `apply`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import KEY, compilations, devices


@jv.transform
def linear(x):
    w, b = jv.get_variable("w", (2, 3)), jv.get_variable("b", (3,))
    jv.get_variable("large", (5000,))
    jv.variable(0, name="calls").assign_add(1)
    return x @ w + b


X = np.array([1.0, -2.0], np.float32)


@pytest.fixture
def state():
    return linear.init(KEY, X)


def test_init_gives_initial_values_and_apply_changes_nothing(state, store):
    out, new = linear.apply(state, X)
    chex.assert_trees_all_close(out, X @ np.asarray(state["w"]) + state["b"], rtol=1e-6)
    assert (int(state["calls"]), int(new["calls"]), len(store.state)) == (0, 1, 0)


def test_a_state_is_an_immutable_mapping(state):
    assert list(state) == ["b", "calls", "large", "w"]
    assert list(state.trainable()) == ["b", "large", "w"]
    assert all(type(value) is np.ndarray for value in state.to_dict().values())
    with pytest.raises(TypeError):
        state["b"] = 0
    with pytest.raises(KeyError, match="Did you mean 'calls'"):
        state["call"]


def test_the_layout_depends_on_the_declarations_alone():
    def declare(order):
        return jv.transform(lambda: [jv.get_variable(name, (2,)) for name in order]).init(KEY)

    chex.assert_trees_all_equal(declare("abc"), declare("cab"))


def test_init_composes_with_jit_vmap_and_eval_shape(state):
    chex.assert_trees_all_close(jax.jit(linear.init)(KEY, X), state, atol=1e-7)
    assert jax.eval_shape(linear.init, KEY, X)["w"] == jax.ShapeDtypeStruct((2, 3), jnp.float32)
    chex.assert_trees_all_equal(linear.init(KEY, jax.ShapeDtypeStruct((2,), "float32")), state)
    ensemble = jax.vmap(linear.init, (0, None))(jnp.stack([jax.random.key(1), KEY]), X)
    chex.assert_trees_all_close(ensemble["w"][1], state["w"])
    assert not np.allclose(ensemble["w"][0], state["w"])
    ensemble = ensemble.replace({"b": np.ones((2, 3))})
    out, ensemble = jax.vmap(linear.apply, (0, None))(ensemble, X)
    chex.assert_trees_all_close(out, X @ ensemble["w"] + 1, rtol=1e-6)
    assert int(jax.tree.map(lambda leaf: leaf[0], ensemble)["calls"]) == 1


def test_apply_composes_with_grad_scan_checkpoint_and_export(state):
    def loss(weights):
        return jax.checkpoint(linear.apply)(state.replace(weights), X)[0].sum()

    gradients = jax.grad(loss)(state.trainable())
    assert gradients["w"].tolist() == [[1, 1, 1], [-2, -2, -2]]
    final, _ = jax.lax.scan(lambda s, x: linear.apply(s, x)[::-1], state, np.stack([X] * 3))
    assert int(final["calls"]) == 3
    exported = jax.export.export(jax.jit(linear.apply))(state, X)
    chex.assert_trees_all_close(exported.call(state, X), linear.apply(state, X), rtol=1e-6)


def test_apply_never_creates_and_passes_through_the_rest(state):
    _, new = jv.transform(lambda: jv.variable(0, name="calls").assign(5)).apply(state)
    chex.assert_trees_all_equal(new.to_dict(), {**state.to_dict(), "calls": 5})
    with pytest.raises(ValueError, match=r"no variable 'extra'.*init_from"):
        jv.transform(lambda: jv.variable(0, name="extra")).apply(state)


def test_replace_checks_names_shapes_and_dtypes(state):
    with pytest.raises(KeyError, match="'bias'"):
        state.replace({"bias": 0})
    with pytest.raises(ValueError, match=r"'b' has shape \(2,\)"):
        state.replace({"b": X})
    with pytest.raises(TypeError, match="truncated"):
        state.replace({"calls": 0.5})


def test_variables_from_one_array_survive_donation():
    source = jnp.ones(5000)

    @jv.transform
    def t(x):
        a, b = jv.variable(source, name="a"), jv.variable(source, name="b")
        b.assign(a.assign(x))

    step = jax.jit(t.apply, donate_argnums=0)
    state = step(t.init(KEY, source), source)[1]
    kept = state["a"]
    state = step(state, source)[1]
    state = step(state.replace({"b": state["a"], "a": source}), source)[1]
    assert float(source.sum()) == float(kept.sum()) == float(state["b"].sum()) == 5000


@pytest.mark.parametrize("replicas", [None, 1, 4])
@pytest.mark.slow_after_first
def test_one_compilation_through_init_replace_and_reset(replicas):
    strategy = jv.MirroredStrategy(devices(replicas)) if replicas else jv.get_strategy()
    mean = jv.metrics.Mean()

    def step(x):
        jv.variable(0.0, name="a", aggregation="mean").assign_add(x.sum())
        jv.get_variable("b", (5000,)), jv.next_key()
        mean.update(x)

    t = jv.transform(lambda x: strategy.run(step, (strategy.distribute_batch(x),)))
    x, apply = np.arange(8.0), jax.jit(t.apply, donate_argnums=0)
    state = apply(t.init(KEY, x), x)[1]
    for change in (
        lambda state: state,
        lambda state: state.replace({"a": 3.0, "b": jax.device_put(jnp.ones(5000), devices(4)[3])}),
        mean.reset,
        lambda state: t.init_from(state, KEY, x),
        lambda state: t.init_from(state.to_dict(), KEY, x),
    ):
        state = change(state)
        with compilations() as compiled:
            state = apply(state, x)[1]
        assert not compiled


def test_jitting_apply_again_reuses_the_compilation(state):
    jax.jit(linear.apply)(state, X)
    with compilations() as compiled:
        jax.jit(linear.apply)(state, X)
    assert not compiled


def test_init_adopts_a_copy_of_the_store_variables_that_it_uses():
    used, _ = jv.variable(1.0, name="used"), jv.variable(1.0, name="unused")
    used.assign(2.0)
    t = jv.transform(lambda: used.assign_add(1.0))
    state = t.init(KEY)
    used.assign(50.0)
    out, state = jax.jit(t.apply, donate_argnums=0)(state)
    assert (list(state), float(out), float(used)) == (["used"], 3, 50)


def test_init_refuses_two_variables_of_one_name():
    v = jv.variable(1.0, name="v")
    with pytest.raises(ValueError, match="Two different variables are named 'v'"):
        jv.transform(lambda: jv.variable(2.0, name="v") + v).init(KEY)


def test_a_handle_from_apply_never_reads_a_stores_namesake():
    jv.variable(100.0, name="v")
    leaked = []

    @jv.transform
    def t():
        leaked.append(jv.variable(1.0, name="v"))
        return leaked[-1]

    assert float(jax.jit(t.apply)(t.init(KEY))[0]) == float(t.apply(t.init(KEY))[0]) == 1
    with pytest.raises(RuntimeError, match="in a State, not in a store"):
        leaked[-1].read_value()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_backward_pass_never_reads_a_stores_namesake(wrap):
    v = jv.variable(100.0, name="v")

    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, None), lambda _, g: (g * v.read_value(),))
    t = jv.transform(lambda x: identity(x) * v)
    state = t.init(KEY, 1.0).replace({"v": 2.0})
    with pytest.raises(RuntimeError, match="'v' is used inside a raw JAX transformation"):
        wrap(jax.grad(lambda x: t.apply(state, x)[0]))(1.0)


def test_init_from_a_state_keeps_it_whole_and_adds_the_rest(state):
    state = linear.apply(state, X)[1]
    new = jv.transform(lambda: jv.variable(7, name="extra")).init_from(state, KEY)
    chex.assert_trees_all_equal(new.to_dict(), {**state.to_dict(), "extra": 7})


def test_init_from_a_dict_comes_before_what_derives_from_it():
    @jv.transform
    def t():
        w = jv.get_variable("w", (2,))
        with jv.init_scope():
            w.assign(jnp.zeros(2))
        jv.variable(lambda: 2 * w, name="double")

    assert t.init_from({"w": [1, 2]}, KEY)["double"].tolist() == [2, 4]
    assert jax.jit(t.init_from)({"w": X}, KEY)["double"].tolist() == [2, -4]
    with pytest.raises(ValueError, match=r"'doubel'.*never declares.*'double'"):
        t.init_from({"doubel": [1, 2]}, KEY)


def test_mistaken_arguments_are_explained(state):
    with pytest.raises(TypeError, match=r"jax\.random\.key"):
        linear.init(X)
    with pytest.raises(TypeError, match="not a dict"):
        linear.apply(state.to_dict(), X)


def test_a_stores_state_is_a_snapshot(store):
    v = jv.variable(1.0, name="v")
    before = store.state
    v.assign(2.0)
    assert (float(before["v"]), float(store.state["v"])) == (1, 2)


def test_a_variable_may_be_declared_under_one_of_tensorflows_keys():
    def declare():
        jv.variable(0, name="theirs", collections="local_variables")
        jv.variable(0, name="ours", collections="local")

    state = jv.transform(declare).init(jax.random.key(0))
    for key in ("local", "local_variables"):
        assert sorted(state.collection(key)) == ["ours", "theirs"]

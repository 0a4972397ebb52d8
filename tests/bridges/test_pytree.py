"""Any pytree's arrays as variables."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from tests.helpers import KEY, mirrored

RANDOM = np.random.default_rng(0)
TREE = {
    "mlp/~/linear_0": {"w": RANDOM.normal(size=(6, 6)).astype(np.float32)},
    "table": RANDOM.normal(size=(1201, 6)).astype(np.float32),
}
IDS = np.array([3, 3, 1200, 7, 0, 3, 7, 9])


def plain_loss(tree, ids):
    return jnp.sin(tree["table"][ids] @ tree["mlp/~/linear_0"]["w"]).mean()


@pytest.mark.parametrize("creators", [(), (jv.creators.shard(),)])
def test_it_trains_as_plain_optax_does(runner, creators):
    strategy, optimizer = mirrored(2), jv.optim.SGD(0.5)

    def step(ids):
        loss = lambda ids: plain_loss(jv.from_pytree(TREE), ids)  # noqa: E731
        return strategy.run(optimizer.minimize, (loss, strategy.distribute_batch(ids)))

    for creator in creators:
        step = jv.with_creator(step, creator)
    assert jv.debug.update_paths(step, IDS)["model/table"].path == "rows"
    run, expected = runner(step), TREE
    for _ in range(2):
        jax.block_until_ready(run(IDS))
        expected = optax.tree.add_scale(expected, -0.5, jax.grad(plain_loss)(expected, IDS))
    trained = jv.to_pytree(TREE, run.state)
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-6), trained, expected)


def test_any_keys_get_names_of_their_own(store):
    keys = ["a b", "a_b", "a>20>b", "é", "*", "", ">>", "_x", "kernel:0", "a/b", "a/b>2", "\n"]
    nested = {"a": {"b": 0}, "ints": {1: 0, -1: 0}, "pairs": {(1, "x"): 0}, "list": [0, (0,)]}
    leaves, structure = jax.tree.flatten(dict.fromkeys(keys, 0) | nested)
    tree = structure.unflatten(np.arange(len(leaves), dtype=np.float32))
    assert jv.from_pytree(tree) == jv.to_pytree(tree) == tree
    assert len(store.state) == len(leaves)
    assert {"model/a>20>b", "model/a/b", "model/a/b>2", "model/list/1/0"} < set(store.state)


def test_only_arrays_are_declared_and_only_floats_train(store):
    tree = {"w": np.ones(2), "n": jnp.arange(2), "key": KEY, "f": jnp.tanh, "p": 0.5, "no": None}
    for _ in range(2):
        found = jv.from_pytree(dict(tree), "net")
    assert (found["key"], found["f"], found["p"], found["no"]) == (KEY, jnp.tanh, 0.5, None)
    assert (list(store.state), list(store.state.trainable())) == (
        ["net/key", "net/n", "net/w"],
        ["net/w"],
    )
    assert jv.from_pytree(jnp.ones(()), "bare") == store.state["bare"] == 1


def test_a_tree_may_be_declared_again_but_another_needs_its_own_name():
    w = jnp.ones(2)
    twice = jv.transform(lambda a, b: jv.from_pytree([a])[0] + jv.from_pytree([b])[0])
    assert list(jv.transform(lambda: [jv.from_pytree([w]) for _ in "ab"]).init(KEY)) == ["model/0"]
    with pytest.raises(ValueError, match="Two objects are named 'model'"):
        twice.init(KEY, w, 2 * w)


def test_a_failed_call_declares_nothing(store):
    with pytest.raises(ValueError, match="'model/b' has only a shape"):
        jv.from_pytree({"a": jnp.ones(2), "b": jax.ShapeDtypeStruct((2,), float)})
    assert not store.state


def test_a_tree_of_shapes_takes_its_values_from_a_file(tmp_path):
    shapes = jax.eval_shape(lambda: TREE)
    state = jv.transform(lambda: jv.from_pytree(TREE)).init(KEY)
    jv.checkpoint.save(file := tmp_path / "model.safetensors", state)
    load = jv.with_creator(lambda: jv.from_pytree(shapes), jv.checkpoint.on_create(file))
    loaded = jv.to_pytree(shapes, jv.transform(load).init(KEY))
    jax.tree.map(np.testing.assert_array_equal, loaded, TREE)


def test_lora_adapts_it_and_must_be_merged_on_the_way_back():
    lora = jv.creators.LoRA(2)
    loss = jv.with_creator(lambda: plain_loss(jv.from_pytree(TREE), IDS), lora)
    t = jv.transform(lambda: jv.optim.SGD(0.1).minimize(loss))
    apply = jax.jit(t.apply)
    before, state = apply(t.init(KEY))
    after, _ = apply(state)
    with pytest.raises(ValueError, match=r"lora\.merge"):
        jv.to_pytree(TREE, state)
    assert after < before
    merged = jv.to_pytree(TREE, lora.merge(state))
    np.testing.assert_allclose(plain_loss(merged, IDS), after, atol=1e-6)


def test_each_layer_of_a_scan_starts_at_its_own_slice():
    stack = {"w": jnp.float32([2, 3, 4])}

    def layer(x, own):
        return x * jv.from_pytree(own, "layers/block")["w"], None

    t = jv.transform(jv.grad(lambda: jv.scan_layers("layers", layer, 1.0, stack)[0]))
    gradients, state = t.apply(t.init(KEY))
    assert gradients["layers/block/w"].tolist() == [12, 8, 6]
    assert jv.to_pytree(stack, state, "layers/block")["w"].tolist() == [2, 3, 4]


X, Y = RANDOM.normal(size=(2, 8, 2)).astype(np.float32)


def assert_two_steps_give(expected, tree, call):
    strategy, optimizer = mirrored(2), jv.optim.SGD(0.25)
    loss = lambda x, y: ((call(jv.from_pytree(tree), x) - y) ** 2).mean()  # noqa: E731
    batch = strategy.distribute_batch((X, Y))
    for _ in range(2):
        strategy.run(optimizer.minimize, (loss, *batch))
    for found, own in zip(*map(jax.tree.leaves, (jv.to_pytree(tree), expected)), strict=True):
        if not callable(own):
            np.testing.assert_allclose(found, own, atol=1e-6)


def test_equinox_trains_as_it_does_alone():
    eqx = pytest.importorskip("equinox")
    start = own = eqx.nn.MLP(2, 2, 4, 1, key=KEY)
    gradients = eqx.filter_jit(eqx.filter_grad(lambda m: ((jax.vmap(m)(X) - Y) ** 2).mean()))
    for _ in range(2):
        own = eqx.apply_updates(own, optax.tree.scale(-0.25, gradients(own)))
    assert_two_steps_give(own, start, lambda model, x: jax.vmap(model)(x))


def test_haiku_trains_as_it_does_alone():
    hk = pytest.importorskip("haiku")
    net = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([4, 2])(x)))
    start = own = net.init(KEY, X)
    gradients = jax.jit(jax.grad(lambda params: ((net.apply(params, X) - Y) ** 2).mean()))
    for _ in range(2):
        own = optax.tree.add_scale(own, -0.25, gradients(own))
    assert_two_steps_give(own, start, net.apply)


def test_keras_trains_as_it_does_alone(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    layers = [keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)]
    net = keras.Sequential([keras.Input((2,)), *layers])
    start = net.get_weights()
    net.compile(keras.optimizers.SGD(0.25), "mse")
    for _ in range(2):
        net.train_on_batch(X, Y)
    assert_two_steps_give(net.get_weights(), start, lambda w, x: net.stateless_call(w, [], x)[0])

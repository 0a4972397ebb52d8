"""`vmap` with a name, against `jax.vmap` over stacked arrays and against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import jaxvars as jv
from tests.helpers import KEY, Runner, mirrored

X = np.random.default_rng(0).normal(size=(3, 4, 5)).astype("f")


def critic(x):
    return jnp.tanh(x @ jv.get_variable("w", (5, 2))).sum(-1)


def plain_critic(w, x):
    return jnp.tanh(x @ w).sum(-1)


def count(amount, **modes):
    return jv.get_variable("n", (), initializer=0.0, trainable=False, **modes).assign_add(amount)


def all_differ(rows):
    return len({np.asarray(row).tobytes() for row in rows}) == len(rows)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("mode", ["jit", "function"])
def test_each_lane_starts_apart_and_gets_its_own_gradient(mode):
    optimizer = jv.optim.SGD(1.0)

    def loss(x):
        scale = jv.get_variable("scale", initializer=2.0)
        return (jv.vmap(lambda x: scale * critic(x), name="q")(x) ** 2).mean()

    loss = jv.template("net", loss)
    start = jv.transform(loss).init(KEY, X).trainable()
    with jv.Store(seed=0) as store:
        (run := Runner(mode, lambda x: optimizer.minimize(loss, x), store))(X)

    def plain(values):
        return ((values["net/scale"] * jax.vmap(plain_critic)(values["net/q/w"], X)) ** 2).mean()

    assert all_differ(start["net/q/w"])
    for name, gradient in jax.grad(plain)(start).items():
        np.testing.assert_allclose(start[name] - run.state[name], gradient, atol=1e-5)


def test_axes_and_collectives_are_as_in_jax():
    def lane(x, y, w=None):
        own = critic(x + y) if w is None else plain_critic(w, x + y)
        return {"own": own, "mean": lax.pmean(own, "lane")}

    out_axes, x = {"own": 1, "mean": None}, X.swapaxes(0, 1)
    model = jv.transform(jv.vmap(lane, (1, None), out_axes, "lane", name="q"))
    state = model.init(KEY, x, X[0])
    expected = jax.vmap(lane, (1, None, 0), out_axes, "lane")(x, X[0], state["q/w"])
    for key, value in model.apply(state, x, X[0])[0].items():
        np.testing.assert_allclose(value, expected[key], atol=1e-6)


def test_an_initial_value_comes_from_the_lanes_own_input():
    def centred(x):
        return (
            x - jv.variable(x.mean(), name="mean") - jv.variable(lax.pmax(x.max(), "i"), name="top")
        )

    state = jv.transform(jv.vmap(centred, axis_name="i", name="by")).init(KEY, X)
    np.testing.assert_allclose(state["by/mean"], X.mean((1, 2)), atol=1e-6)
    np.testing.assert_array_equal(state["by/top"], [X.max()] * 3)


def test_lanes_write_their_own_rows_under_scan_and_cond():
    def lane(x):
        seen = jv.get_variable("seen", (2,), "int32", 0)
        seen.scatter_add((x > 0).astype(int), 1)
        return jv.cond(x > 0, lambda: count(x).read_value(), lambda: -x)

    def steps(xs):
        return jv.scan(lambda _, x: (None, jv.vmap(lane, name="envs")(x)), None, xs)[1]

    xs, model = X[0], jv.transform(steps)
    out, state = jax.jit(model.apply)(model.init(KEY, xs), xs)
    totals = np.maximum(xs, 0).cumsum(0)
    np.testing.assert_allclose(out, np.where(xs > 0, totals, -xs), atol=1e-6)
    np.testing.assert_allclose(state["envs/n"], totals[-1], atol=1e-6)
    np.testing.assert_array_equal(state["envs/seen"].T, [(xs <= 0).sum(0), (xs > 0).sum(0)])


def test_keys_differ_by_lane_and_by_step():
    def draw():
        return jv.variable(jax.random.normal(jv.next_key()), name="first"), jv.next_key()

    model = jv.transform(jv.vmap(draw, axis_size=3, name="lanes"))
    (first, keys), state = model.apply(model.init(KEY))
    later = model.apply(state)[0][1]
    assert all_differ(first)
    assert all_differ(jax.random.key_data(jnp.concatenate([keys, later])))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("lanes_outside", [False, True])
def test_it_nests_with_scan_layers(lanes_outside):
    def dense(x):
        count(x.sum())
        return jnp.tanh(x @ jv.get_variable("w", (5, 5)))

    def layers(fn, x):
        return jv.scan_layers("layers", lambda x, _: (fn(x), None), x, length=2)[0]

    if lanes_outside:
        model, scope = jv.vmap(lambda x: layers(dense, x), name="lanes"), "lanes/layers"
    else:
        model, scope = lambda x: layers(jv.vmap(dense, name="lanes"), x), "layers/lanes"
    out, state = jv.transform(model).apply(jv.transform(model).init(KEY, X), X)
    ws, ns = (np.swapaxes(state[f"{scope}/{x}"], 0, int(lanes_outside)) for x in "wn")
    assert all_differ(ws.reshape(6, -1))
    x = X
    for w, n in zip(ws, ns, strict=True):
        np.testing.assert_allclose(n, x.sum((1, 2)), atol=1e-5)
        x = np.tanh(x @ w)
    np.testing.assert_allclose(out, x, atol=1e-6)


def test_named_maps_nest():
    model = jv.transform(jv.vmap(jv.vmap(lambda x: count(x.sum()), name="inner"), name="outer"))
    state = model.apply(model.init(KEY, X), X)[1]
    np.testing.assert_allclose(state["outer/inner/n"], X.sum(-1), atol=1e-6)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("creators", [[], [jv.creators.shard()]])
def test_replicas_train_the_lanes_together_and_count_apart(creators):
    strategy, optimizer = mirrored(2), jv.optim.SGD(1.0)

    def lane(x):
        count(x.sum(), synchronization="on_read", aggregation="sum")
        return critic(x)

    def loss(x):
        return (jv.vmap(lane, 1, name="q")(x) ** 2).mean()

    for creator in creators:
        loss = jv.with_creator(loss, creator)
    step = jv.transform(
        lambda x: strategy.run(optimizer.minimize, (loss, strategy.distribute_batch(x)))
    )
    start = step.init(KEY, x := X.swapaxes(0, 1))
    state = jax.jit(step.apply)(start, x)[1]
    gradient = jax.grad(lambda w: (jax.vmap(plain_critic)(w, X) ** 2).mean())(
        np.array(start["q/w"])
    )
    np.testing.assert_allclose(start["q/w"] - state["q/w"], gradient, atol=1e-6)
    halves = [half.sum((1, 2)) for half in np.split(X, 2, 1)]
    np.testing.assert_allclose(state.components("q/n"), halves, atol=1e-5)


def test_each_lane_may_have_an_optimizer():
    optimizer = jv.optim.SGD(0.5, momentum=0.9, name="q/sgd")
    model = jv.transform(jv.vmap(lambda x: optimizer.minimize(lambda: critic(x).sum()), name="q"))
    start = model.init(KEY, X)
    state = model.apply(start, X)[1]
    gradient = jax.grad(lambda w: jax.vmap(plain_critic)(w, X).sum())(start["q/w"])
    np.testing.assert_allclose(state["q/w"], start["q/w"] - 0.5 * gradient, atol=1e-6)
    assert state["q/sgd/iterations"].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_creators_see_one_lane():
    creators = jv.creators.quantize("int8"), jv.creators.LoRA(1), jv.creators.MovingAverage(0.5)
    model = jv.vmap(critic, name="q")
    for creator in creators:
        model = jv.with_creator(model, creator)
    state = jv.transform(model).init(KEY, X)
    state = state.replace({"q/w/lora_b": X[:, :1, :2]})
    assert state["ema/q/w/lora_a"].shape == (3, 5, 1)
    whole = state["q/w"] + state["q/w/lora_a"] @ state["q/w/lora_b"]
    found = jax.jit(jv.transform(model).apply)(state, X)[0]
    np.testing.assert_allclose(found, jax.vmap(plain_critic)(whole, X), atol=1e-5)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_a_flax_module_has_weights_in_each_lane(kind):
    def lane(x):
        module = (
            linen.Dense(2) if kind == "linen" else nnx.Linear(5, 2, rngs=nnx.Rngs(jv.next_key()))
        )
        return jv.from_flax(module, "q/net")(x)

    model = jv.transform(jv.vmap(lane, name="q"))
    state = model.init(KEY, X)
    assert all_differ(state["q/net/kernel"])
    np.testing.assert_allclose(model.apply(state, X)[0], X @ state["q/net/kernel"], atol=1e-5)


def test_a_checkpoint_restores_into_as_many_lanes(tmp_path):
    model = jv.transform(jv.vmap(critic, name="q"))
    jv.checkpoint.save(tmp_path / "saved", saved := model.init(KEY, X))
    restored = jv.checkpoint.restore(tmp_path / "saved", model.init(jax.random.key(1), X))
    np.testing.assert_array_equal(restored["q/w"], saved["q/w"])
    with pytest.raises(ValueError, match="misshapen: 'q/w'"):
        jv.checkpoint.restore(tmp_path / "saved", model.init(KEY, X[:2]))
    with pytest.raises(ValueError, match="stack of 2 layers or lanes, but 'q/w' has 3"):
        model.apply(saved, X[:2])


@pytest.mark.parametrize("wrap", [lambda fn: fn, jv.remat])
def test_a_write_to_a_shared_variable_is_refused_with_the_fix(wrap):
    total = jv.variable(0.0, name="total")
    with pytest.raises(ValueError, match=r"'total' at .*test_lanes.py.*write their reduction"):
        jv.vmap(wrap(lambda x: total.assign_add(count(x))), name="q")(X[0, 0])
    assert [v.name for v in jv.collection("global")] == ["total"]


def test_a_module_that_would_be_the_same_in_all_lanes_is_refused_unless_it_came_first():
    net = jv.from_flax(linen.Dense(2))
    with pytest.raises(ValueError, match="'model/bias' is first declared in a lane of 'q'"):
        jv.transform(jv.vmap(net, name="q")).init(KEY, X)
    model = jv.transform(lambda x: (net(x), jv.vmap(net, name="q")(x)))
    np.testing.assert_allclose(*model.apply(model.init(KEY, X), X)[0], atol=1e-6)


def test_an_adapter_that_would_be_the_same_in_all_lanes_is_refused():
    net = jv.template("net", critic)
    lanes = jv.vmap(jv.with_creator(net, jv.creators.LoRA(1)), name="q")
    with pytest.raises(ValueError, match="'net/w/lora_a' is first declared in a lane"):
        jv.transform(lambda x: (net(x), lanes(x))).init(KEY, X)


def test_a_module_under_two_templates_has_weights_for_each_lane_of_each():
    def lane(x):
        return jv.from_flax(linen.Dense(2), f"{jv.get_variable_scope()}/net")(x)

    nets = [jv.template(name, jv.vmap(lane, name="q")) for name in "ab"]
    state = jv.transform(lambda x: [net(x) for net in nets]).init(KEY, X)
    assert all_differ([*state["a/q/net/kernel"], *state["b/q/net/kernel"]])


@pytest.mark.parametrize("replicas", [0, 2])
def test_a_metric_in_each_lane_gives_a_row_for_each(replicas):
    mean, x = jv.metrics.Mean(name="envs/mean"), X[0, :, :3]

    def step(x):
        update = jv.vmap(mean.update, 1, name="envs")
        strategy = mirrored(replicas) if replicas else jv.get_strategy()
        strategy.run(update, (strategy.distribute_batch(x),))
        return mean.result()

    traced, state = jax.jit(jv.transform(step).apply)(jv.transform(step).init(KEY, x), x)
    for found in (traced, mean.result(state)):
        np.testing.assert_allclose(found, x.mean(0), atol=1e-6)


def test_outside_run_a_lane_sees_its_copies_combined():
    strategy, modes = mirrored(2), {"synchronization": "on_read", "aggregation": "mean"}
    lanes = jv.template("t", jv.vmap(lambda x: count(x.sum(), **modes).read_value(), 1, name="q"))

    def step(x):
        strategy.run(lanes, (strategy.distribute_batch(x),))
        with strategy.scope():
            return lanes(jnp.ones((1, 3)))

    x = X[0, :2, :3]
    found, state = jv.transform(step).apply(jv.transform(step).init(KEY, x), x)
    np.testing.assert_allclose(found, x.mean(0) + 1, atol=1e-6)
    np.testing.assert_allclose(state.components("t/q/n"), x + 1, atol=1e-6)


@pytest.mark.slow
def test_only_shared_variables_can_be_exported_for_any_number_of_lanes(tmp_path):
    shared, apart = jv.vmap(critic), jv.vmap(critic, name="q")
    state = jv.transform(lambda x: (shared(x), apart(x))).init(KEY, X)
    jv.export.save(tmp_path, state, {"f": (shared, X)})
    found = jv.export.load(tmp_path)["f"](X[:2])
    np.testing.assert_allclose(found, plain_critic(state["w"], X[:2]), atol=1e-6)
    with pytest.raises(ValueError, match="fixed number of lanes"):
        jv.export.save(tmp_path, state, {"f": (apart, X)})


def test_check_indices_sees_into_the_lanes():
    found, lane = [], lambda ids: jv.get_variable("table", (4, 2))[ids]
    checked = jv.debug.check_indices(jv.vmap(lane, name="q"), report=found.append)
    jax.block_until_ready(jv.function(checked)(jnp.array([[0, 3], [1, 9]])))
    assert [x.split(",")[0] for x in found] == ["Index 9 is outside 'q/table'"]


def test_there_must_be_lanes():
    with pytest.raises(ValueError, match="fixed number of lanes"):
        jv.vmap(critic, name="q")(X[:0])

"""`scan_layers`, against the same layers in a Python loop."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxvars as jv
from jaxvars._ir.walk import all_equations
from tests.helpers import KEY, mirrored

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def layer(x, _=None):
    w, b = jv.get_variable("w", (3, 3)), jv.variable(np.full(3, 0.5, np.float32), name="b")
    return jnp.tanh(x @ w + b), None


def stack(x, length=3):
    return jv.scan_layers("layers", layer, x, length=length)[0]


def by_hand(weights, x):
    for w, b in zip(weights["layers/w"], weights["layers/b"], strict=True):
        x = jnp.tanh(x @ w + b)
    return x


@pytest.mark.slow_after_first
def test_each_layer_trains_its_own_weights_which_start_apart(runner):
    optimizer = jv.optim.SGD(0.1)

    def step(x):
        return optimizer.minimize(lambda: stack(x).sum())

    start = jv.transform(step).init(KEY, X).trainable()
    assert len({w.tobytes() for w in np.asarray(start["layers/w"])}) == 3
    run = runner(step)
    np.testing.assert_allclose(run(X), by_hand(start, X).sum(), rtol=1e-6)
    for name, g in jax.grad(lambda weights: by_hand(weights, X).sum())(start).items():
        np.testing.assert_allclose(run.state[name], start[name] - 0.1 * g, rtol=1e-5, atol=1e-7)


def test_layers_write_their_own_variables_share_outer_ones_and_draw_their_own_keys(runner):
    def step():
        total = jv.variable(0, name="total")

        def count(carry, amount):
            noise = jv.variable(jax.random.bits(jv.next_key()), name="noise")
            seen = jv.variable(0, name="seen").assign_add(total.assign_add(amount))
            return carry, (seen, noise, jax.random.bits(jv.next_key()))

        with jv.name_scope("outer"):
            return jv.scan_layers("layers", count, None, jnp.array([1, 2, 3]))[1]

    run = runner(step)
    first, (seen, noise, second) = run()[2], run()
    assert seen.tolist() == run.state["layers/seen"].tolist() == [8, 12, 18]
    assert len({*first.tolist(), *second.tolist(), *noise.tolist()}) == 9


def test_the_program_does_not_grow_with_depth():
    def size(length):
        model = jv.transform(jv.grad(lambda: stack(X, length).sum()))
        step = jax.make_jaxpr(lambda: model.apply(model.init(KEY)))()
        return len(list(all_equations(step.jaxpr)))

    assert size(3) == size(300)


def test_creators_constraints_and_penalties_see_one_layer(store):
    shapes, optimizer, average = [], jv.optim.SGD(0.5), jv.creators.MovingAverage(0.5)

    def own(x, _):
        options = {"constraint": lambda w: w / jnp.linalg.norm(w), "regularizer": jnp.linalg.norm}
        return x * jv.get_variable("w", initializer=jnp.array([3.0, 4.0]), **options), None

    def loss():
        return (
            0 * jv.scan_layers("layers", own, jnp.ones(2), length=4)[0].sum()
            + jv.regularization_loss()
        )

    def look(next_creator, **kwargs):
        shapes.append(kwargs["shape"])
        return next_creator(**kwargs)

    step = jv.function(
        lambda: optimizer.minimize(jv.with_creator(jv.with_creator(loss, look), average))
    )
    assert (step(), step()) == pytest.approx((20, 4))
    assert set(shapes) == {(2,)}
    average.update()
    np.testing.assert_allclose(store.state["ema/layers/w"], [[1.8, 2.4]] * 4, rtol=1e-6)


def test_an_initial_value_from_the_data_sees_each_layers_own_input():
    def normalise(x, _):
        scale = jv.variable(1.0, name="scale")
        with jv.init_scope():
            scale.assign(x)
        return x * scale, None

    model = jv.transform(lambda x: jv.scan_layers("layers", normalise, x, length=3)[0])
    assert model.init(KEY, 2.0)["layers/scale"].tolist() == [2, 4, 16]


def test_stacks_nest_and_hold_flax_modules_and_per_replica_copies():
    dense, strategy = jv.from_flax(nn.Dense(3), name="outer/inner/dense"), mirrored(2)

    def inner(x, _):
        jv.variable(0.0, name="sum", synchronization="on_read", aggregation="sum").assign_add(
            x.sum()
        )
        return dense(x), None

    def model(x):
        return jv.scan_layers(
            "outer", lambda x, _: jv.scan_layers("inner", inner, x, length=3), x, length=4
        )[0]

    run = jv.transform(
        lambda x: strategy.gather(strategy.run(model, (strategy.distribute_batch(x),)))
    )
    out, state = run.apply(run.init(KEY, X), X)
    kernels, x, sums = np.reshape(state["outer/inner/dense/kernel"], (12, 3, 3)), X, []
    assert len({kernel.tobytes() for kernel in kernels}) == 12
    for kernel in kernels:
        sums.append(x.sum())
        x = x @ kernel
    np.testing.assert_allclose(out, x, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(state["outer/inner/sum"].ravel(), sums, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("form", ["layers/{}", "layers_{}"])
def test_training_moves_between_a_stack_and_separate_layers_through_checkpoints(form, tmp_path):
    optimizer = jv.optim.SGD(0.1, 0.9)

    def apart(x):
        for number in range(3):
            with jv.variable_scope(form.format(number)):
                x = layer(x)[0]
        return x

    loop, scanned = (
        jv.transform(lambda model=model: optimizer.minimize(lambda: model(X).sum()))
        for model in (apart, stack)
    )
    state = expected = loop.apply(loop.init(KEY))[1]
    for other in (scanned, loop):
        jv.checkpoint.save(tmp_path / "saved", state)
        state = other.apply(jv.checkpoint.restore(tmp_path / "saved", other.init(KEY)))[1]
        expected = loop.apply(expected)[1]
    for name in expected:
        np.testing.assert_allclose(state[name], expected[name], rtol=1e-5, atol=1e-7)


def test_a_stack_is_restored_when_it_is_declared(tmp_path, store):
    saved = jv.transform(stack).init(jax.random.key(7), X)
    jv.checkpoint.save(tmp_path / "saved", saved)
    jv.checkpoint.restore(tmp_path / "saved", store)
    average = jv.creators.MovingAverage(0.5)
    np.testing.assert_allclose(jv.with_creator(stack, average)(X), by_hand(saved, X), rtol=1e-6)
    assert store.state["ema/layers/w"].tolist() == saved["layers/w"].tolist()


def save_apart(path, form="layers/{}/{}"):
    """Save three layers with a variable for each, and return their stacks."""
    stacks = jv.transform(stack).init(jax.random.key(7), X)
    apart = {form.format(i, x): stacks[f"layers/{x}"][i] for i in range(3) for x in "wb"}
    with jv.Store() as store:
        for name, value in apart.items():
            jv.variable(value, name=name)
    jv.checkpoint.save(path, store)
    return stacks


def restored(into, path, length=3):
    model = functools.partial(stack, X, length)
    if into == "state":
        return jv.checkpoint.restore(path, jv.transform(model).init(KEY))
    if into == "on_create":
        return jv.transform(jv.with_creator(model, jv.checkpoint.on_create(path))).init(KEY)
    with jv.Store() as store:
        deferred = jv.checkpoint.restore(path, store)
        model()
        deferred.assert_consumed()
        jv.checkpoint.save(path, store)
    return jv.checkpoint.load(path)


@pytest.mark.parametrize("form", ["layers/{}/{}", "layers.{}.{}"])
@pytest.mark.parametrize("into", ["state", "store", "on_create"])
def test_separate_layers_restore_into_a_stack_of_as_many(into, form, tmp_path):
    stacks = save_apart(tmp_path / "saved", form)
    with pytest.raises(ValueError, match="3 layers are saved, and the stack has 4"):
        restored(into, tmp_path / "saved", 4)
    state = restored(into, tmp_path / "saved")
    assert {x: state[x].tolist() for x in state} == {x: stacks[x].tolist() for x in stacks}


def test_an_nnx_module_differs_by_layer_if_built_in_the_body_and_warns_if_not():
    def dense(key):
        return jv.from_flax(nnx.Linear(3, 3, rngs=nnx.Rngs(key)), name="layers/dense")

    def kernels(module):
        def model():
            return jv.scan_layers("layers", lambda x, _: (module()(x), None), X, length=3)

        return np.asarray(jv.transform(model).init(KEY)["layers/dense/kernel"])

    assert len({x.tobytes() for x in kernels(lambda: dense(jv.next_key()))}) == 3
    outside = dense(0)
    with pytest.warns(UserWarning, match="or lanes of 'layers/dense' start with the same"):
        kernels(lambda: outside)


def test_a_layers_handle_is_refused_after_the_scan():
    seen = []
    jv.with_creator(stack, jv.creators.observe(seen.append))(X)
    with pytest.raises(ValueError, match="one row in the body of `scan_layers`"):
        seen[0].read_value()


def test_a_pattern_in_var_list_must_match_and_only_its_star_is_special():
    for pattern in ("lyers/*", "*/?", "*/[wb]"):
        with pytest.raises(ValueError, match="matches no variable"):
            jv.grad(lambda: stack(X).sum(), ["*/w", pattern])()
    assert list(jv.grad(lambda: stack(X).sum(), ["*/w"])()) == ["layers/w"]


def test_mistakes_are_named():
    state = jv.transform(stack).init(KEY, X)
    with pytest.raises(ValueError, match="2 layers or lanes, but 'layers/b' has 3"):
        jv.transform(stack).apply(state, X, 2)
    tied = jv.creators.share({"again/w": "layers/w"})
    twice = jv.with_creator(lambda x: jv.scan_layers("again", layer, stack(x), length=3), tied)
    with pytest.raises(ValueError, match="scan or map under the name 'layers'"):
        jv.transform(twice).init(KEY, X)
    with pytest.raises(ValueError, match="one number of layers"):
        jv.scan_layers("layers", layer, X, np.zeros(2), length=3)
    with pytest.raises(TypeError, match="must return a pair"):
        jv.scan_layers("layers", lambda x, _: x, X, length=3)
    jv.get_variable("layers/w", (3, 3, 3))
    with pytest.raises(ValueError, match="'layers/w' was declared outside it"):
        stack(X)


def test_what_is_kept_for_a_shared_variable_is_not_stacked_whatever_its_name():
    averaging, strategy = jv.optim.ModelAveraging(jv.optim.SGD(0.5), 1), mirrored(2)
    head = jv.from_flax(nn.Dense(3), name="head/layers/0")

    def loss(x):
        return jv.scan_layers("layers", lambda x, _: layer(head(x)), x, length=2)[0].sum()

    step = jv.transform(
        lambda: strategy.run(averaging.minimize, (jv.with_creator(loss, averaging), X))
    )
    state = step.init(KEY)
    assert state["averaging/head/layers/0/kernel/centre"].shape == (3, 3)
    assert state["averaging/layers/w/centre"].shape == (2, 3, 3)

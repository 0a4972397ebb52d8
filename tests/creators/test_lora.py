"""LoRA in its factored form, against plain JAX on `w + scale * a @ b`."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import jaxvars as jv
from jaxvars._core.state.state import layout_of
from jaxvars._export.tracing import export_function
from jaxvars._ir import walk
from tests.helpers import KEY, devices, mirrored

X, IDS = jax.random.normal(KEY, (4, 12)), np.array([3, 0, 11, 3])
#: Ways to use a weight of shape (12, 20).
FACTORED = {
    "@": lambda w, x: x @ w,
    "from the left": lambda w, x: (w.T @ x.T).T,
    "einsum": lambda w, x: jnp.einsum("bi,io->ob", x, w).T,
    "tied": lambda w, x: jnp.tanh(x @ w) @ w.T,
    "heads out": lambda w, x: jnp.einsum("bi,ihd->bhd", x, w.reshape(12, 4, 5)),
    "heads in": lambda w, x: jnp.einsum("bhd,hdo->bho", x.reshape(-1, 3, 4), w.reshape(3, 4, 20)),
    "split": lambda w, x: sum(n * x @ part for n, part in enumerate(jnp.split(w, 2, 1), 1)),
    "unstacked": lambda w, x: x[:, :4] @ jnp.unstack(w.reshape(3, 4, 20))[1],
    "sliced": lambda w, x: x[:, 2:8] @ w[2:8, :7],
    "scaled": lambda w, x: x @ (-w * 3 / 7),
    "jit": lambda w, x: jax.jit(jnp.dot)(x, w),
    "remat": lambda w, x: jax.checkpoint(lambda w: jnp.tanh(x @ w))(w),
    "vmap": lambda w, x: jax.vmap(lambda row: row @ w)(x),
    "captured by scan": lambda w, x: lax.scan(lambda _, row: (None, row @ w), None, x)[1],
    "scanned": lambda w, x: lax.scan(
        lambda _, part: (None, x[:, :4] @ part), None, w.reshape(3, 4, 20)
    )[1],
    "cond": lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w, lambda: -x @ w),
    "lookup": lambda w, x: w[IDS] * x[:, :1],
}
SUMMED = {
    "elementwise": lambda w, x: x @ jnp.tanh(w),
    "rounded": lambda w, x: x @ (w + lax.stop_gradient(w.astype("float8_e4m3fn").astype(float))),
    "mixed axes": lambda w, x: x[:, :8] @ w.reshape(8, 30),
    "with itself": lambda w, x: x @ (w @ w.T),
}


def with_random_factors(transformed, *args):
    state = transformed.init(KEY, *args)
    factors = {
        name: 0.3 * jax.random.normal(jax.random.key(n), x.shape)
        for n, (name, x) in enumerate(state.trainable().items())
    }
    return transformed.init_from({**state, **factors}, KEY, *args)


def sums_of_size(size, fn, *args):
    equations = walk.all_equations(jax.make_jaxpr(fn)(*args).jaxpr)
    computed = (eqn for eqn in equations if eqn.primitive.name in ("add", "dot_general"))
    return [eqn for eqn in computed if eqn.outvars[0].aval.size == size]


@pytest.mark.parametrize("name", FACTORED | SUMMED)
def test_a_use_has_the_value_and_the_gradients_of_the_sum(name):
    use = (FACTORED | SUMMED)[name]

    def loss(x):
        return jnp.sin(use(jnp.asarray(jv.get_variable("w", (12, 20))), x)).sum()

    step = jv.transform(jv.value_and_grad(jv.with_creator(loss, jv.creators.LoRA(2, alpha=3))))
    state = with_random_factors(step, X)
    (value, gradients), _ = jax.jit(step.apply)(state, X)

    def plain(f):
        return jnp.sin(use(state["w"] + 1.5 * f["w/lora_a"] @ f["w/lora_b"], X)).sum()

    expected, wanted = jax.jit(jax.value_and_grad(plain))(dict(state.trainable()))
    np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-4)
    for key in wanted:
        np.testing.assert_allclose(gradients[key], wanted[key], rtol=1e-4, atol=1e-3)
    if name != "heads in":  # Its result happens to have the weight's size.
        assert bool(sums_of_size(240, step.apply, state, X)) == (name in SUMMED)


@pytest.mark.parametrize(
    ("make", "axes", "shapes"),
    [
        (lambda: nn.Dense(20), None, [(12, 2), (2, 20)]),
        (lambda: nnx.Linear(12, 20, rngs=nnx.Rngs(0)), None, [(12, 2), (2, 20)]),
        (lambda: nn.DenseGeneral((4, 5)), {"*/kernel": "ioo", "*/bias": "oo"}, [(12, 2), (2, 20)]),
        (
            lambda: nn.DenseGeneral((4, 5)),
            {"*/kernel": "iso", "*/bias": "oo"},
            [(4, 12, 2), (4, 2, 5)],
        ),
    ],
)
def test_a_flax_layer_is_factored_in_inference_under_remat_and_merges(make, axes, shapes):
    layer, lora = jv.from_flax(make()), jv.creators.LoRA(2, axes=axes)
    adapted = jv.transform(jv.remat(jv.with_creator(layer, lora)))
    state = with_random_factors(adapted, X)
    assert [x.shape for _, x in sorted(state.trainable().items())] == shapes
    assert sums_of_size(240, adapted.apply, state, X) == []
    expected = np.tensordot(X, lora.merge(state)["model/kernel"], 1)
    assert np.abs(expected - np.tensordot(X, state["model/kernel"], 1)).max() > 0.1
    np.testing.assert_allclose(jax.jit(adapted.apply)(state, X)[0], expected, atol=1e-5)


def test_on_a_half_precision_base_the_factors_are_float32_and_the_rest_is_not():
    lora, x = jv.creators.LoRA(2), X.astype(jnp.bfloat16)
    model = jv.with_creator(lambda: x @ jv.get_variable("w", (12, 20), jnp.bfloat16), lora)
    optimizer = jv.optim.SGD(1e-3)
    step = jv.transform(lambda: optimizer.minimize(lambda: model().astype(float).sum()))
    state = with_random_factors(step)
    after = jax.jit(step.apply)(state)[1]
    for name in ("w/lora_a", "w/lora_b"):
        assert after[name].dtype == jnp.float32
        assert (after[name] != state[name]).all()
    for infer in (model, jv.remat(model)):
        assert jax.jit(jv.transform(infer).apply)(state)[0].dtype == jnp.bfloat16
    assert lora.merge(after)["w"].dtype == jnp.float32
    assert lora.merge(after, jnp.bfloat16)["w"].dtype == jnp.bfloat16


@pytest.mark.parametrize("placed", ["mirrored", "sharded", "tensor parallel"])
def test_each_scanned_layer_trains_its_own_factors(placed):
    strategy, optimizer = mirrored(2, 1 + (placed == "tensor parallel")), jv.optim.SGD(0.1)
    lora = jv.creators.LoRA(2)

    def layer(x, _):
        return jnp.tanh(x @ jv.get_variable("w", (12, 12))), None

    def loss(x):
        return (jv.scan_layers("layers", jv.remat(layer), x, length=3)[0] ** 2).mean()

    loss = jv.with_creator(
        jv.with_creator(loss, lora), jv.creators.partition({"*/w": (None, "model")})
    )
    loss = jv.with_creator(loss, jv.creators.shard()) if placed == "sharded" else loss
    step = jv.transform(lambda x: strategy.run(optimizer.minimize, (loss, x)))
    state = with_random_factors(step, batch := strategy.distribute_batch(X))
    start = {name: np.asarray(x) for name, x in state.items() if name.startswith("layers")}

    def weights(values):
        return values["layers/w"] + values["layers/w/lora_a"] @ values["layers/w/lora_b"]

    def plain(values):
        return (lax.scan(lambda x, w: (jnp.tanh(x @ w), None), X, weights(values))[0] ** 2).mean()

    after, gradients = jax.jit(step.apply)(state, batch)[1], jax.grad(plain)(start)
    gradients["layers/w"] *= 0
    expected = {name: start[name] - 0.1 * gradients[name] for name in start}
    for name, value in expected.items():
        np.testing.assert_allclose(after[name], value, atol=1e-6)
    np.testing.assert_allclose(lora.merge(after)["layers/w"], weights(expected), atol=1e-6)


def test_axes_that_do_not_fit_are_refused_by_name():
    declare = jv.with_creator(jv.get_variable, jv.creators.LoRA(2, axes="sio"))
    with pytest.raises(ValueError, match="'sio' do not fit 'w', which has 2 axes"):
        declare("w", (3, 3))


@pytest.mark.parametrize("wrap", [jv.remat, lambda fn: fn], ids=["staged", "plain"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_narrow_base_needs_no_implicit_promotion(dtype, wrap):
    def model():
        w = jnp.asarray(jv.variable(X.astype(dtype), name="w"))
        return lax.dot(w, w.T.astype(dtype), preferred_element_type=jnp.float32), X.astype(
            dtype
        ) @ w.T

    with jax.numpy_dtype_promotion("strict"):
        step = jv.transform(wrap(jv.with_creator(model, jv.creators.LoRA(2))))
        state = step.init(KEY)
        got, wanted = jax.jit(step.apply)(state)[0], X.astype(dtype).astype(float)
    np.testing.assert_allclose(got[0], wanted @ wanted.T, rtol=1e-5)


def test_a_product_keeps_the_sharding_that_it_asks_for():
    mesh = jax.sharding.Mesh(devices(2), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))

    def model(x):
        return jnp.dot(x, jnp.asarray(jv.get_variable("w", (12, 20))), out_sharding=jax.P())

    step = jv.transform(jv.remat(jv.with_creator(model, jv.creators.LoRA(2))))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.asarray(X), jax.P("d"))
        assert jax.jit(step.apply)(step.init(KEY, x), x)[0].is_fully_replicated


def dense(x):
    return x @ jv.get_variable("w", (12, 20))


def plain_dense(state, x):
    return x @ (state["w"] + state["w/lora_a"] @ state["w/lora_b"])


@pytest.mark.parametrize(
    "call",
    [
        lambda fn, x: fn(x),
        lambda fn, x: jv.function(fn)(x),
        lambda fn, x: jv.get_strategy().run(fn, (x,)),
    ],
    ids=["directly", "function", "default strategy"],
)
def test_compiled_inference_may_append_activations_to_an_outer_list(call):
    seen = []

    def model(x):
        seen.append(dense(x))
        return jnp.tanh(seen[-1])

    step = jv.transform(jv.with_creator(lambda x: call(model, x), jv.creators.LoRA(2)))
    state = with_random_factors(step, X)
    seen.clear()
    y, (hidden,) = jax.jit(lambda state, x: (step.apply(state, x)[0], seen))(state, X)
    np.testing.assert_allclose(hidden, plain_dense(state, X), atol=1e-5)
    np.testing.assert_allclose(y, jnp.tanh(plain_dense(state, X)), atol=1e-5)


def test_inference_is_factored_under_remat_and_in_an_export():
    model = jv.with_creator(dense, jv.creators.LoRA(2))
    plain, staged = jv.transform(model), jv.transform(jv.remat(model))
    state = with_random_factors(plain, X)
    assert sums_of_size(240, plain.apply, state, X)
    assert not sums_of_size(240, staged.apply, state, X)
    np.testing.assert_allclose(jax.jit(staged.apply)(state, X)[0], plain_dense(state, X), atol=1e-5)

    program, _ = export_function(model, (X,), list(layout_of(state).specs.values()), (), ["cpu"])
    lines = jax.export.deserialize(bytearray(program)).mlir_module().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert not any("-> tensor<12x20x" in line for line in products)


def test_compiled_inference_may_return_an_object_that_is_no_pytree():
    calls = []

    def model(x):
        calls.append(None)
        jv.variable(1, name="calls").assign_add(1)
        return types.SimpleNamespace(y=x @ jv.get_variable("w", (12, 20)))

    step = jv.transform(jv.with_creator(model, jv.creators.LoRA(2)))
    state = with_random_factors(step, X)
    expected = X @ (state["w"] + state["w/lora_a"] @ state["w/lora_b"])

    def boxed(state):
        out, state = step.apply(state, X)
        return out.y, state

    calls.clear()
    y, after = jax.jit(boxed)(state)
    assert len(calls) == 1
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert after["calls"] == 2

"""What a model computes with quantised weights, against NumPy's rounding and plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxvars as jv
from jaxvars._ir import reasons
from tests.checkpoint.coded import LEVELS
from tests.helpers import KEY, Runner, devices

quantize = jv.creators.quantize
GRIDS = {"nf4": LEVELS, "int8": np.float32(np.arange(-127, 128) / 127)}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def rounded(weight, kind="nf4", axes="io"):
    """Each value at its nearest level, in blocks of 64 of each `(out, in)` matrix."""
    order = sorted(range(weight.ndim), key=lambda axis: "soi".index(axes[axis]))
    moved = np.float32(weight).transpose(order)
    flat = moved.reshape(*moved.shape[: axes.count("s")], -1)
    widths = [(0, 0)] * axes.count("s") + [(0, -flat.shape[-1] % 64)]
    blocks = np.pad(flat, widths).reshape(*flat.shape[:-1], -1, 64)
    scales = np.abs(blocks).max(-1, keepdims=True)
    ratios = blocks / np.where(scales, scales, 1)
    values = GRIDS[kind][np.abs(ratios[..., None] - GRIDS[kind]).argmin(-1)] * scales
    values = values.reshape(*flat.shape[:-1], -1)[..., : flat.shape[-1]]
    return values.reshape(moved.shape).transpose(np.argsort(order))


def using(use, weight, kind="nf4", axes=None):
    def model(*args):
        return use(jv.get_variable("w", initializer=weight), *args)

    return jv.transform(jv.with_creator(model, quantize(kind, axes=axes)))


@pytest.mark.parametrize("kind", GRIDS)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((128, 5), "io"),
        ((5, 128), "oi"),
        ((7, 9), "io"),
        ((3, 2, 5, 4), "iiio"),
        ((9, 2, 70), "osi"),
    ],
)
def test_each_weight_goes_to_its_nearest_level(kind, shape, axes):
    weight = normal(*shape)
    model = using(lambda w: w.read_value(), weight, kind, axes)
    state = model.init(KEY)
    for found in (state["w"], state.to_dict()["w"], jax.jit(model.apply)(state)[0]):
        np.testing.assert_allclose(found, rounded(weight, kind, axes), rtol=1e-6)
    assert not state.trainable()


@pytest.mark.parametrize(("kind", "bits"), [("nf4", 4.5), ("int8", 8.5)])
def test_the_state_holds_only_codes_and_scales(kind, bits):
    state = using(jnp.sum, normal(128, 96), kind).init(KEY)
    assert 8 * sum(leaf.nbytes for leaf in jax.tree.leaves(state)) == bits * 128 * 96
    assert f"[128, 96]  float32 as {kind}" in repr(state)


@pytest.mark.parametrize("kind", GRIDS)
def test_zeros_stay_zeros_and_an_outlier_spoils_only_its_block(kind):
    weight = normal(4, 128)
    weight[0, :64], weight[1, 3], weight[2, 0], weight[3, :64] = 0, 0, -3e38, 1e-30
    found = np.asarray(using(jnp.sum, weight, kind, "oi").init(KEY)["w"])
    np.testing.assert_allclose(found, rounded(weight, kind, "oi"), rtol=1e-6)
    assert (found[0, :64] == 0).all()
    assert found[1, 3] == 0
    assert found[2, 0] == weight[2, 0]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", GRIDS)
def test_quantising_its_own_floats_again_changes_nothing(kind):
    model = using(jnp.sum, normal(70, 33), kind)
    state = model.init(KEY)
    for again in (model.init_from(state.to_dict(), KEY), state.replace({"w": state["w"]})):
        np.testing.assert_array_equal(*map(jax.tree.leaves, (again, state)))


IDS = np.array([[3, 0], [-1, 3]])
#: Each keeps the weight in its codes. The weight has the axes "sio", and `x` is `(4, 128)`.
USES = {
    "product": lambda w, x: x @ w[1],
    "from the left": lambda w, x: w[0].T @ x.T,
    "twice": lambda w, x: jnp.tanh(x @ w[2]) @ w[2].T,
    "with itself": lambda w, x: (x @ w[0]) @ (w[0].T @ w[1]),
    "batched": lambda w, x: jnp.einsum("bi,sio->sbo", x, w),
    "by heads": lambda w, x: jnp.einsum("bhd,hdo->bo", x.reshape(4, 2, 64), w[0].reshape(2, 64, 6)),
    "split": lambda w, x: sum(x @ part for part in jnp.split(w[1], 2, 1)),
    "strided": lambda w, x: x[:, 1::2] @ w[::2][1, 1::2],
    "stopped": lambda w, x: x @ lax.stop_gradient(w[0]),
    "scanned": lambda w, x: lax.scan(lambda x, w: (jnp.tanh(x @ w) @ w.T, None), x, w)[0],
    "looped": lambda w, x: lax.fori_loop(0, 3, lambda i, y: y + x @ w[i], jnp.zeros((4, 6))),
    "mapped": lambda w, x: jax.vmap(jnp.dot, (0, None))(x, w[0]),
    "convolved": lambda w, x: lax.conv_general_dilated(
        x[None], w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
    "rows of inputs": lambda w, x: w[0][IDS] * x[0, :6],
    "rows of outputs": lambda w, x: w[1].T[IDS] * x[0],
    "one row": lambda w, x: w[1][x.argmax() % 128] * x[0, :6],
    "experts": lambda w, x: jnp.einsum("bi,bio->bo", x, w[x.argmax(-1) % 3]),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", USES)
def test_a_use_gives_the_values_and_derivatives_of_the_rounded_weight(name):
    weight, x = normal(3, 128, 6) / 8, normal(4, 128, seed=1)

    def derivatives(w, x):
        def total(x):
            return jnp.sin(USES[name](w, x)).sum()

        return total(x), jax.jvp(jax.grad(total), (x,), (jnp.cos(x),))

    model = using(lambda w, x: USES[name](w.read_value(), x), weight, axes="sio")
    state = model.init(KEY, x)

    def of_model(state, x):
        def total(x):
            return jnp.sin(model.apply(state, x)[0]).sum()

        return total(x), jax.jvp(jax.grad(total), (x,), (jnp.cos(x),))

    with reasons.listening() as heard:
        found = jax.jit(of_model)(state, x)
    assert not heard
    expected = jax.jit(derivatives)(rounded(weight, axes="sio"), x)
    for own, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(own, wanted, atol=2e-5 * np.abs(wanted).max())


@pytest.mark.slow_after_first
@pytest.mark.parametrize("dtype", ["int32", "uint8"])
@pytest.mark.parametrize(("shape", "axes"), [((300, 64), "oi"), ((200, 7), "oi"), ((128, 5), "io")])
def test_a_lookup_out_of_range_acts_as_it_does_on_floats(shape, axes, dtype):
    weight, ids = normal(*shape), np.array([0, -1, 127, 255, 300, -301]).astype(dtype)

    def use(w, ids):
        return w[ids], *(w.at[ids].get(mode=mode) for mode in ("clip", "fill"))

    model = using(use, weight, axes=axes)
    found = jax.jit(model.apply)(model.init(KEY, 0 * ids), ids)[0]
    table = jnp.asarray(rounded(weight, axes=axes))
    for own, mode in zip(found, ("fill", "clip", "fill"), strict=True):
        np.testing.assert_allclose(own, table.at[ids].get(mode=mode), rtol=1e-6)


def test_an_operation_without_a_rule_gets_the_floats_and_the_plan_says_so():
    weight = normal(64, 8)
    model = using(jnp.tanh, weight)
    found = jax.jit(model.apply)(model.init(KEY))[0]
    np.testing.assert_allclose(found, np.tanh(rounded(weight)), rtol=1e-5)
    plan = jv.debug.plan(model)
    assert "quantised 'w' is expanded" in str(plan)
    assert plan.weights == 64 * 8 * 4.5 / 8


@pytest.mark.slow_after_first
@pytest.mark.parametrize("mode", ["eager", "jit", "function"])
def test_only_matching_matrices_are_quantised_and_the_rest_trains(mode):
    weight, x, optimizer = normal(64, 8), normal(4, 64, seed=1), jv.optim.SGD(0.5)

    def loss(x):
        start = {"base/w": weight, "base/bias": np.zeros(8, "f"), "head": np.ones((8, 1), "f")}
        w, bias, head = (jv.get_variable(name, initializer=x) for name, x in start.items())
        return (jnp.tanh(x @ w + bias) @ head).mean()

    loss = jv.with_creator(jv.template("net", loss), quantize("nf4", "net/base"))
    run = Runner(mode, lambda x: optimizer.minimize(loss, x), jv.Store())
    with run._store:
        run(x)
    values = {name.split("/", 1)[1]: value for name, value in run.state.trainable().items()}
    assert values.keys() == {"base/bias", "head"}
    hidden = np.tanh(x @ rounded(weight)).mean(0)
    np.testing.assert_allclose(values["head"][:, 0], 1 - 0.5 * hidden, atol=1e-6)


def test_a_state_moves_between_floats_and_codes_with_init_from():
    weight = normal(64, 8)
    plain = jv.transform(lambda: jv.get_variable("w", initializer=weight).sum())
    coded = using(jnp.sum, np.zeros_like(weight)).init_from(plain.init(KEY), KEY)
    back = plain.init_from(coded, KEY)
    np.testing.assert_array_equal(back.trainable()["w"], rounded(weight))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_refused_by_name(bad):
    weight = normal(64, 8)
    model, state = using(jnp.sum, weight), using(jnp.sum, weight).init(KEY)
    weight[5, 2] = bad
    computed = using(jnp.sum, np.zeros((64, 8), "f"))
    drawn = lambda: jv.get_variable("w", (64, 8), initializer=jax.nn.initializers.normal(bad))  # noqa: E731
    for attempt in (
        lambda: model.init(KEY),
        lambda: computed.init_from({"w": weight}, KEY),
        lambda: state.replace({"w": weight}),
        lambda: jv.transform(jv.with_creator(drawn, quantize("int8"))).init(KEY),
    ):
        with pytest.raises(ValueError, match="Cannot quantise 'w': it has a NaN"):
            attempt()


@pytest.mark.parametrize("write", [lambda w: w.assign(w + 1), lambda w: w.scatter_add(0, w[0])])
def test_a_write_is_refused_by_name(write):
    with pytest.raises(ValueError, match="Cannot write 'w': it is quantised as nf4"):
        using(write, normal(64, 8)).init(KEY)


def test_a_state_that_was_stored_otherwise_than_declared_is_refused():
    weight = normal(64, 64)
    total = lambda: jv.get_variable("w", initializer=weight).sum()  # noqa: E731
    state = using(jnp.sum, weight).init(KEY)
    with pytest.raises(ValueError, match=r"'w' is declared as nf4.* stored as floats"):
        using(jnp.sum, weight).apply(jv.transform(total).init(KEY))
    for other in (using(jnp.sum, weight, "int8"), using(jnp.sum, weight, axes="oi")):
        with pytest.raises(ValueError, match="'w' was quantised as nf4 with the axes 'io'"):
            other.init_from(state, KEY)
    with pytest.raises(ValueError, match="'w' is declared as trainable, but is quantised"):
        jv.transform(jv.grad(total)).apply(state)


def test_a_bias_with_an_axis_of_heads_stays_in_floats():
    model = jv.with_creator(lambda: jv.get_variable("query/bias", (4, 16)), quantize("nf4"))
    assert list(jv.transform(model).init(KEY).trainable()) == ["query/bias"]


def test_a_batch_may_be_sharded_explicitly():
    weight, x = normal(64, 8), normal(4, 64)

    def use(w, x):
        return x @ w + w.at[x.argmax(-1)].get(out_sharding=jax.P("rows"))

    model, expected = using(use, weight), x @ rounded(weight) + rounded(weight)[x.argmax(-1)]
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), devices=devices(2))):
        placed = jax.device_put(x, jax.P("rows"))
        found = jax.jit(model.apply)(model.init(KEY, placed), placed)[0]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="'nf4' or 'int8', not as 'fp4'"):
        quantize("fp4")
    with pytest.raises(ValueError, match="quantize's axes 'sio' do not fit 'w'"):
        using(jnp.sum, normal(64, 8), axes="sio").init(KEY)
    misspelt = jv.with_creator(lambda: jv.get_variable("kernel", (4, 4)), quantize("nf4", "kernal"))
    with pytest.raises(ValueError, match="does nothing for 'kernal'"):
        jv.transform(misspelt).init(KEY)

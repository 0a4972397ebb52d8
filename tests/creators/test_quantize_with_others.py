"""A quantised base under LoRA: with other creators, on any devices, and in little memory."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxvars as jv
from tests.creators.test_quantize import normal, rounded
from tests.helpers import KEY, mirrored

quantize, LoRA = jv.creators.quantize, jv.creators.LoRA
SHAPES = {"table": (130, 128), "layers/up": (2, 128, 192), "layers/down": (2, 192, 128)}
BASE = {name: normal(*shape, seed=len(name)) / 8 for name, shape in SHAPES.items()}
ROUNDED = {name: rounded(x, axes="sio"[-x.ndim :]) for name, x in BASE.items()}
FACTORS = {
    f"{name}/lora_{x}": normal(*shape[:-2], *own, seed=ord(x)) / 8
    for name, shape in SHAPES.items()
    for x, own in {"a": (shape[-2], 2), "b": (2, shape[-1])}.items()
}
IDS = np.random.default_rng(0).integers(130, size=(4, 6))


def score(x, table, ids):
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ table.T), ids[..., None], -1).mean()


def loss(ids):
    def layer(x, _):
        up, down = (jv.get_variable(name, SHAPES[f"layers/{name}"][1:]) for name in ("up", "down"))
        return x + jnp.tanh(x @ up) @ down, None

    table = jv.get_variable("table", SHAPES["table"])
    return score(jv.scan_layers("layers", layer, table[ids], length=2)[0], table, ids[:, ::-1])


def plain_loss(factors, ids):
    table, ups, downs = (
        base + factors[f"{name}/lora_a"] @ factors[f"{name}/lora_b"]
        for name, base in ROUNDED.items()
    )
    x = table[ids]
    for up, down in zip(ups, downs, strict=True):
        x = x + jnp.tanh(x @ up) @ down
    return score(x, table, ids[:, ::-1])


def wrapped(fn, *creators):
    for creator in creators:
        fn = jv.with_creator(fn, creator)
    return fn


def assert_took_one_step(state, tolerance=1e-5):
    for name, gradient in jax.jit(jax.grad(plain_loss))(FACTORS, IDS).items():
        moved = FACTORS[name] - np.asarray(state[name])
        np.testing.assert_allclose(moved, gradient, atol=tolerance * np.abs(gradient).max() + 1e-7)
    assert state.trainable().keys() == FACTORS.keys()
    for name, value in ROUNDED.items():
        np.testing.assert_array_equal(state[name], value)


def after_one_step(step):
    step = jv.transform(step)
    return jax.jit(step.apply)(step.init_from(BASE | FACTORS, KEY, IDS), IDS)[1]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("order", list(itertools.permutations(["quantize", "lora", "cast"])))
def test_the_order_of_the_creators_does_not_matter(order):
    lora, optimizer = LoRA(2), jv.optim.SGD(1.0)
    creators = {"quantize": quantize("nf4"), "lora": lora, "cast": jv.creators.cast("float32")}
    model = wrapped(loss, *map(creators.get, order))
    state = after_one_step(lambda ids: optimizer.minimize(model, ids))
    assert_took_one_step(state)
    assert not jv.debug.plan(jv.transform(jv.grad(model)), IDS).reasons
    merged = lora.merge(state)
    assert merged.keys() == BASE.keys()
    found = jv.transform(loss).apply(jv.transform(loss).init_from(merged, KEY, IDS), IDS)[0]
    np.testing.assert_allclose(found, plain_loss(state.trainable(), IDS), rtol=1e-5)


PLACES = {
    "sharded": (2, 1, [jv.creators.shard()]),
    "mirrored": (2, 1, []),
    "partitioned": (
        1,
        2,
        [jv.creators.partition({"*up": (None, "model"), "*down": ("model", None)})],
    ),
    "both": (2, 2, [jv.creators.shard(), jv.creators.partition({"table": (None, "model")})]),
}


@pytest.mark.slow
@pytest.mark.parametrize("limit", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_step_is_the_same_on_any_devices(place, limit):
    replicas, parts, creators = PLACES[place]
    strategy, optimizer = mirrored(replicas, parts), jv.optim.SGD(1.0)
    model = wrapped(loss, quantize("nf4"), LoRA(2), *creators)
    model = jv.limit_memory(model, 0) if limit else model
    state = after_one_step(
        lambda ids: strategy.run(optimizer.minimize, (model, strategy.distribute_batch(ids)))
    )
    assert_took_one_step(state)
    words = [x for x in jax.tree.leaves(state) if x.dtype == "uint32" and x.ndim > 2]
    assert not creators or any(x.addressable_data(0).size < x.size for x in words)


@pytest.mark.slow
def test_half_precision_and_accumulation():
    optimizer = jv.optim.SGD(1.0, accumulate=2)
    model = wrapped(loss, quantize("nf4"), LoRA(2), jv.creators.cast("bfloat16"))

    def step(ids):
        return jv.scan(
            lambda _, x: (None, optimizer.minimize(model, x)), None, ids.reshape(2, 2, 6)
        )

    assert_took_one_step(after_one_step(step), tolerance=5e-2)


@pytest.mark.slow
def test_parameter_servers():
    model, optimizer = wrapped(loss, quantize("nf4"), LoRA(2)), jv.optim.SGD(1.0)
    step = lambda ids: optimizer.minimize(model, ids)  # noqa: E731
    state = jv.transform(step).init_from(BASE | FACTORS, KEY, IDS)
    with jv.ParameterServers(
        step, state, lambda worker: lambda number: (IDS,), workers=1, servers=1
    ) as cluster:
        cluster.run(1)
        assert_took_one_step(cluster.state())


@pytest.mark.slow_after_first
@pytest.mark.parametrize("lora_first", [False, True])
def test_what_lora_trains_whole_stays_in_floats_and_codes_get_no_average(lora_first):
    creators = [quantize("int8"), LoRA(2, train="table")][:: -1 if lora_first else 1]
    model = wrapped(loss, *creators, jv.creators.MovingAverage(0.9))
    state = jv.transform(model).init_from(BASE, KEY, IDS)
    np.testing.assert_array_equal(state.trainable()["table"], BASE["table"])
    assert "ema/table" in state
    assert "ema/layers/up" not in state


@pytest.mark.slow
def test_an_adapter_moves_between_a_quantised_base_and_a_float_one(tmp_path):
    lora = LoRA(2)
    state = jv.transform(wrapped(loss, lora, quantize("nf4"))).init_from(BASE | FACTORS, KEY, IDS)
    lora.save(tmp_path / "adapter.safetensors", state)
    assert jv.checkpoint.load(tmp_path / "adapter.safetensors").keys() == FACTORS.keys()
    for base, creators in ((ROUNDED, []), (BASE, [quantize("nf4")])):
        model = jv.transform(wrapped(loss, *creators, LoRA.load(tmp_path / "adapter.safetensors")))
        found = model.apply(model.init_from(base, KEY, IDS), IDS)[0]
        np.testing.assert_allclose(found, plain_loss(FACTORS, IDS), rtol=1e-5)


@pytest.mark.slow
def test_a_stack_starts_from_the_values_that_its_floats_would_have():
    floats, codes = (jv.transform(x).init(KEY, IDS) for x in (loss, wrapped(loss, quantize("nf4"))))
    expected = rounded(np.asarray(floats["layers/up"]), axes="sio")
    np.testing.assert_allclose(codes["layers/up"], expected, rtol=1e-6)


class Layer(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return jnp.tanh(linen.Dense(64)(x)), None


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
def test_linen_layers_that_are_scanned_are_quantised_apart(axis):
    scanned = linen.scan(Layer, {"params": axis}, split_rngs={"params": True}, length=3)()
    bridge, x = jv.from_flax(scanned, name="net"), normal(4, 64)
    floats = jv.transform(lambda x: bridge(x, None)[0]).init(KEY, x)
    model = jv.transform(wrapped(lambda x: bridge(x, None)[0], quantize("nf4"), LoRA(2)))
    found = jax.jit(model.apply)(model.init_from(floats.to_dict(), KEY, x), x)[0]
    for kernel in np.moveaxis(floats["net/Dense_0/kernel"], axis, 0):
        x = np.tanh(x @ rounded(kernel))
    np.testing.assert_allclose(found, x, atol=1e-5)
    assert not jv.debug.plan(model, x).reasons


def test_an_nnx_module_in_a_store():
    module, x = nnx.Linear(64, 3, rngs=nnx.Rngs(0)), normal(4, 64)
    expected = x @ rounded(np.asarray(module.kernel[...]))
    with jv.Store(), jv.variable_creator_scope(quantize("nf4")):
        np.testing.assert_allclose(jv.from_flax(module)(x), expected, atol=1e-5)


WIDTH, DEPTH = 1024, 8
ONE_WEIGHT = 4 * WIDTH * WIDTH


def deep(x, scanned, remat):
    def layer(x, _):
        return x + jnp.tanh(x @ jv.get_variable("w", (WIDTH, WIDTH))), None

    layer = jv.remat(layer) if remat else layer
    if scanned:
        return jv.scan_layers("layers", layer, x, length=DEPTH)[0].sum()
    for number in range(DEPTH):
        with jv.variable_scope(f"layer_{number}"):
            x = layer(x, None)[0]
    return x.sum()


@pytest.mark.optimized
@pytest.mark.slow_after_first
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("scanned", [False, True])
def test_one_weight_is_expanded_at_a_time(scanned, remat):
    model = wrapped(lambda x: deep(x, scanned, remat), quantize("nf4"), LoRA(2))
    for fn in (jv.grad(model), model):
        plan = jv.debug.plan(jv.transform(fn), jax.ShapeDtypeStruct((8, WIDTH), "float32"))
        assert plan.temporaries < 2.5 * ONE_WEIGHT


@pytest.mark.optimized
@pytest.mark.slow
def test_codes_stay_codes_when_jit_closes_over_the_state():
    model = jv.transform(wrapped(lambda x: deep(x, False, False), quantize("nf4"), LoRA(2)))
    state = model.init(KEY, x := normal(8, WIDTH))
    gradient = jax.grad(lambda factors, x: model.apply(state.replace(factors), x)[0])
    compiled = jax.jit(gradient).lower(state.trainable(), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2.5 * ONE_WEIGHT
    assert f"f32[{WIDTH},{WIDTH}]{{1,0}} constant" not in compiled.as_text()


@pytest.mark.parametrize("axes", ["io", "oi"])
def test_check_indices_sees_a_lookup_in_codes(axes):
    found = []
    model = wrapped(lambda ids: jv.get_variable("w", (100, 64))[ids], quantize("nf4", axes=axes))
    checked = jv.function(jv.debug.check_indices(model, report=found.append))
    jax.block_until_ready(checked(jnp.array([3, 105])))
    assert [x.split(", on")[0] for x in found] == ["Index 105 is outside 'w', which has 100 rows"]


@pytest.mark.optimized
@pytest.mark.parametrize("axes", ["io", "oi"])
def test_a_lookup_expands_only_its_rows(axes):
    model = wrapped(lambda ids: jv.get_variable("w", (4096, 256))[ids], quantize("nf4", axes=axes))
    assert jv.debug.plan(jv.transform(model), IDS).temporaries < 4096 * 256 / 8


@pytest.mark.optimized
@pytest.mark.slow
def test_logits_of_a_quantised_head_go_into_blocks():
    def head(x, ids):
        return score(x * jv.get_variable("scale", (64,)), jv.get_variable("w", (4096, 64)), ids)

    x, ids = normal(2048, 64), np.arange(2048)
    models = [
        jv.transform(jv.grad(wrap(wrapped(head, quantize("nf4", axes="oi")))))
        for wrap in (lambda f: f, lambda f: jv.limit_memory(f, 0))
    ]
    whole, limited = (jv.debug.plan(model, x, ids).temporaries for model in models)
    assert limited < whole / 4
    expected, found = (jax.jit(m.apply)(m.init(KEY, x, ids), x, ids)[0]["scale"] for m in models)
    np.testing.assert_allclose(found, expected, atol=1e-6)

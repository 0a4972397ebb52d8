"""Each kind of variable, as the state of an export."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxvars as jv
from tests.helpers import KEY

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(5, 2, 8)).astype(np.float32)
FIXED = jax.ShapeDtypeStruct((2, 8), jnp.float32)


@pytest.fixture
def serve(tmp_path):
    def serve(state, mutable, **functions):
        jv.export.save(tmp_path / "model", state, functions, mutable=mutable)
        return jv.export.load(tmp_path / "model").instance()

    return serve


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_a_metric_goes_on_from_the_sum_of_its_replicas(strategy, serve):
    mean, seen = jv.metrics.Mean(name="mean"), np.arange(8, dtype=np.float32) ** 2
    t = jv.transform(lambda: strategy.run(mean.update, (strategy.distribute_batch(seen),)))
    state = jax.jit(t.apply)(t.init(KEY))[1]

    def update(x):
        mean.update(x)
        return mean.result()

    served = serve(state, "mean", update=(update, seen), reset=(mean.reset,))
    close(served["update"]([1, 2, 3]), np.mean([*seen, 1, 2, 3]))
    served["reset"]()
    close(served["update"]([5, 7]), 6)


def test_a_variable_of_keys(serve, tmp_path):
    def draw():
        key = jv.variable(jax.random.key(3), name="key", trainable=False)
        kept, used = jax.random.split(key.read_value())
        key.assign(kept)
        return jax.random.bits(used)

    served, key = serve(jv.transform(draw).init(KEY), "key", draw=(draw,)), jax.random.key(3)
    for _ in range(3):
        key, used = jax.random.split(key)
        assert served["draw"]() == jax.random.bits(used)
        jv.checkpoint.save(tmp_path / "saved", served.state)
        served = served.instance()
        served.state = jv.checkpoint.restore(tmp_path / "saved", served.state)
    assert served.state["key"] == key


def test_a_cache_for_each_scanned_layer_beside_a_free_batch(serve, tmp_path):
    def layer(x, _):
        cache = jv.variable(lambda: jnp.zeros(x.shape), name="cache", trainable=False)
        cache.assign_add(x @ jv.get_variable("w", (8, 8)))
        return jnp.tanh(cache.read_value()), None

    def step(x):
        return jv.scan_layers("layers", layer, x, length=3)[0]

    def read(x):
        return x @ jv.get_variable("layers/cache", (3, 2, 8))[-1].T

    state = jv.transform(step).init(KEY, X[0])
    with pytest.raises((TypeError, ValueError), match=r"give a `jax\.ShapeDtypeStruct`"):
        serve(state, "*/cache", step=(step, X[0]))
    served = serve(state, "*/cache", step=(step, FIXED), read=(read, X[0]))
    caches = np.zeros((3, 2, 8))
    for x in X:
        found = served["step"](x)
        for cache, w in zip(caches, state["layers/w"], strict=True):
            cache += x @ np.asarray(w)
            x = np.tanh(cache)
        close(found, x)
    close(served["read"](X[:, 0]), X[:, 0] @ caches[-1].T)
    jv.checkpoint.save(tmp_path / "saved", served.state)
    close(jv.checkpoint.restore(tmp_path / "saved", served.state)["layers/cache"], caches)


def test_a_cache_that_is_reset_within_a_call_and_the_value_before_the_call(store, serve):
    cache = jv.variable(7.0, name="cache")

    def total(xs):
        cache.assign(0.0)
        jv.scan(lambda _, x: (None, cache.assign_add(x)), None, xs)
        return cache.initialized_value(), cache.read_value()

    served = serve(store, "cache", total=(total, np.ones(1)))
    assert served["total"]([1, 2, 3]) == (7, 6)
    assert served["total"]([4]) == (6, 4)


def test_flax_decodes_with_its_cache(serve):
    attention, x = nn.MultiHeadDotProductAttention(2), X.swapaxes(0, 1)
    decoder = attention.clone(decode=True)
    variables = decoder.init(KEY, x)
    model = jv.from_flax(decoder, variables=variables)
    state = jv.transform(model).init(KEY, x[:, :1])
    like = jax.ShapeDtypeStruct((2, 1, 8), jnp.float32)
    with pytest.raises(ValueError, match=r"pass `state\.collection\('flax/cache'\)"):
        serve(state, "cache", step=(model, like))
    served = serve(state, state.collection("flax/cache"), step=(model, like))
    found = np.concat([served["step"](x[:, [n]]) for n in range(5)], 1)
    mask = nn.make_causal_mask(x[..., 0])
    close(found, attention.apply({"params": variables["params"]}, x, mask=mask))


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_batch_statistics_change_only_if_they_are_mutable(serve, library):
    options = {"use_running_average": False, "momentum": 0.5}
    is_linen = library == "linen"
    norm = nn.BatchNorm(**options) if is_linen else nnx.BatchNorm(8, rngs=nnx.Rngs(0), **options)
    model = jv.from_flax(norm)
    state = jv.transform(model).init(KEY, X[0])
    with pytest.raises(ValueError, match="training mode"):
        serve(state, None, norm=(model, X[0]))
    served = serve(state, ["*/mean", "*/var"], norm=(model, X[0]))
    served["norm"](X[0]), served["norm"](X[:, 1])
    close(served.state["model/mean"], X[0].mean(0) / 4 + X[:, 1].mean(0) / 2)


def test_a_recurrent_state_over_quantised_weights_with_lora(serve):
    def cell(x):
        h = jv.variable(lambda: jnp.zeros((2, 64)), name="h", trainable=False)
        return h.assign(jnp.tanh((h + jnp.tile(x, 8)) @ jv.get_variable("w", (64, 64))))

    step = jv.with_creator(cell, jv.creators.quantize("int8", "w"))
    step = jv.with_creator(step, jv.creators.LoRA(2, match="w"))
    state = jv.transform(step).init(KEY, X[0])
    state = state.replace({"w/lora_b": np.full(state["w/lora_b"].shape, 0.1)})
    served, h = serve(state, "h", step=(step, FIXED)), 0
    w = np.asarray(state["w"] + state["w/lora_a"] @ state["w/lora_b"])
    for x in X:
        h = np.tanh((h + np.tile(x, 8)) @ w)
        close(served["step"](x), h)
    assert list(served.state) == ["h"]

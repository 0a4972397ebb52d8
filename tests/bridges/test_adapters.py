"""LoRA on bridged models, against plain Flax with weights that are merged by hand."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

import jaxvars as jv
from tests.helpers import KEY, mirrored

X, Y = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
LAYERS, RANK, SCALE, RATE = 3, 2, 1.5, 0.1


def new_lora(**options):
    return jv.creators.LoRA(RANK, SCALE * RANK, **options)


def with_random_factors(fn, *args):
    """The initial state of `fn`, but with no factor at zero."""
    t, random = jv.transform(fn), np.random.default_rng(1)
    shapes = jax.eval_shape(t.init, KEY, *args).trainable()
    factors = {x: 0.3 * random.normal(size=shapes[x].shape).astype(np.float32) for x in shapes}
    return t.init_from(factors, KEY, *args)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + jnp.tanh(nn.Dense(4, name="dense")(nn.LayerNorm()(x))), None


def scanned(block, axis=0):
    return nn.scan(
        block, variable_axes={"params": axis}, split_rngs={"params": True}, length=LAYERS
    )


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.dense = nnx.LayerNorm(4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        over_layers = nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return over_layers(lambda own, x: x + jnp.tanh(own.dense(own.norm(x))))(self, x), None


def linen_stack(axis):
    """The model, its stacked axis and kernel, and Flax's output for a kernel and for an export."""
    module = scanned(Block, axis)()
    params = module.init(KEY, X)["params"]

    def plain(kernel):
        return module.apply({"params": params | {"dense": params["dense"] | {"kernel": kernel}}}, X)

    model = jv.from_flax(module, variables={"params": params})
    return model, axis, params["dense"]["kernel"], plain, lambda own: module.apply(own, X)


def nnx_stack():
    module = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(KEY, LAYERS))

    def plain(kernel):
        own = nnx.clone(module)
        own.dense.kernel = nnx.Param(kernel)
        return own(X)

    return jv.from_flax(module), 0, module.dense.kernel[...], plain, lambda own: own(X)


STACKS = {"Linen": lambda: linen_stack(0), "axis 1": lambda: linen_stack(1), "NNX": nnx_stack}


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_each_layer_of_a_stack_trains_its_own_factors_on_replicas(stack):
    (model, axis, kernel, plain, run_export), lora = stack(), new_lora()
    adapted, strategy, optimizer = jv.with_creator(model, lora), mirrored(2), jv.optim.SGD(RATE)

    def step():
        loss = lambda x, y: ((adapted(x)[0] - y) ** 2).mean()  # noqa: E731
        strategy.run(optimizer.minimize, (loss, *strategy.distribute_batch((X, Y))))

    def output(a, b):
        return plain(kernel + SCALE * jnp.stack([a[i] @ b[i] for i in range(LAYERS)], axis))[0]

    names = [f"model/dense/kernel/lora_{x}" for x in "ab"]
    state = with_random_factors(step)
    assert list(state.trainable()) == names
    factors = [np.asarray(state[name]) for name in names]
    assert [x.shape for x in factors] == [(LAYERS, 4, RANK), (LAYERS, RANK, 4)]

    gradients = jax.grad(lambda factors: ((output(*factors) - Y) ** 2).mean())(factors)
    factors = [x - RATE * gradient for x, gradient in zip(factors, gradients, strict=True)]
    _, state = jax.jit(jv.transform(step).apply)(state)
    chex.assert_trees_all_close([np.asarray(state[x]) for x in names], factors, atol=1e-6)
    found, _ = jv.transform(adapted).apply(state, X)
    np.testing.assert_allclose(found[0], output(*factors), atol=1e-5)
    exported = model.to_flax(lora.merge(state))
    np.testing.assert_allclose(run_export(exported)[0], output(*factors), atol=1e-5)


def factor_shapes(fn, *args):
    state = jax.eval_shape(jv.transform(fn).init, KEY, *args)
    return {name: x.shape for name, x in state.trainable().items()}


def test_a_scanned_kernel_has_factors_for_each_layer_and_its_bias_has_none():
    adapted = jv.with_creator(jv.from_flax(scanned(Block)()), new_lora())
    assert factor_shapes(adapted, X) == {
        "model/dense/kernel/lora_a": (LAYERS, 4, RANK),
        "model/dense/kernel/lora_b": (LAYERS, RANK, 4),
    }


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.MultiHeadDotProductAttention(2, name="attention")(x), None


@pytest.mark.slow
@pytest.mark.parametrize("axes", [None, {"*/query/kernel": "ioo", "*/bias": "oo"}])
def test_stacked_attention_is_adapted_as_each_layer_alone_would_be(axes):
    def shapes(module):
        return factor_shapes(jv.with_creator(jv.from_flax(module), new_lora(axes=axes)), X)

    expected = {name: (LAYERS, *shape) for name, shape in shapes(Attention()).items()}
    assert shapes(scanned(Attention, 1)()) == expected


class Translator(nn.Module):
    def setup(self):
        self.encoder, self.decoder = scanned(Block)(), scanned(Block)()

    def encode(self, x):
        return self.encoder(x)[0]

    @nn.jit
    def decode(self, x):
        return self.decoder(x)[0]

    def __call__(self, x):
        return self.decode(self.encode(x))


@pytest.mark.slow
def test_a_method_that_uses_some_of_the_given_variables_agrees_with_the_others():
    module, lora = Translator(), new_lora()
    variables = module.init(KEY, X)

    def in_turn():
        adapted = jv.with_creator(jv.from_flax(module, variables=variables), lora)
        return adapted(adapted(X, method="encode"), method="decode")

    state = with_random_factors(in_turn)
    merged = flatten_dict(variables)
    for part in ("encoder", "decoder"):
        a, b = (state[f"model/{part}/dense/kernel/lora_{x}"] for x in "ab")
        merged["params", part, "dense", "kernel"] += SCALE * a @ b
    assert len(state.trainable()) == 4
    for method in ("encode", "decode"):
        model = jv.from_flax(module, variables=variables)
        found, _ = jv.transform(jv.with_creator(model, lora)).apply(state, X, method=method)
        expected = module.apply(unflatten_dict(merged), X, method=method)
        np.testing.assert_allclose(found, expected, atol=1e-5)
        exported = model.to_flax(lora.merge(state))
        chex.assert_trees_all_close(exported, unflatten_dict(merged), atol=1e-6)


class LinenDecoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, name="norm")(x)
        return nn.MultiHeadDotProductAttention(2, decode=True, name="attention")(x)


class NnxDecoder(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=True, rngs=rngs)
        self.attention.init_cache((8, 3, 4))

    def __call__(self, x):
        return self.attention(self.norm(x))


DECODERS = {
    "Linen": lambda: jv.from_flax(
        LinenDecoder(), variables=LinenDecoder().init(KEY, jnp.ones((8, 3, 4)))
    ),
    "NNX": lambda: jv.from_flax(NnxDecoder(nnx.Rngs(0))),
}


@pytest.mark.slow
@pytest.mark.parametrize("decoder", DECODERS.values(), ids=DECODERS)
def test_batch_statistics_are_frozen_but_a_cache_is_written(decoder, runner):
    adapted = jv.with_creator(decoder(), new_lora())
    step = runner(adapted)
    for token in (X, Y):
        step(token[:, None] + 1)
    assert step.state["model/norm/mean"].tolist() == [0] * 4
    assert step.state["model/norm/var"].tolist() == [1] * 4
    assert step.state["model/attention/cache_index"] == 2
    assert np.abs(step.state["model/attention/cached_key"]).any((0, 2, 3)).tolist() == [1, 1, 0]


class LinenPolicy(nn.Module):
    @nn.compact
    def __call__(self, x):
        return scanned(Block)(name="layers")(nn.BatchNorm(False, name="norm")(x))[0]


class NnxPolicy(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        self.layers = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(KEY, LAYERS))

    def __call__(self, x):
        return self.layers(self.norm(x))[0]


@pytest.mark.slow
@pytest.mark.parametrize("policy", [LinenPolicy, NnxPolicy])
@pytest.mark.parametrize("order", [1, -1], ids=["reference first", "reference last"])
def test_the_plain_model_as_a_reference_leaves_the_base_alone(policy, order):
    model, strategy, optimizer = jv.from_flax(policy()), mirrored(2), jv.optim.SGD(RATE)
    calls = [model, jv.with_creator(model, new_lora())]

    def loss(x, y):
        reference, own = [call(x) for call in calls[::order]][::order]
        return -jax.nn.log_sigmoid(((own - 2 * reference) * y).sum(1)).mean()

    t = jv.transform(
        lambda: strategy.run(optimizer.minimize, (loss, *strategy.distribute_batch((X, Y))))
    )
    before = t.init(KEY)
    _, after = jax.jit(t.apply)(before)
    names = [name for name in before if name.startswith("model/")]
    moved = [name for name in names if not np.array_equal(before[name], after[name])]
    assert moved == ["model/layers/dense/kernel/lora_b"]


def linen_dense():
    model = jv.from_flax(nn.Dense(2))
    return model, model.to_flax


def nnx_dense():
    model = jv.from_flax(nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    return model, model.to_flax


def pytree_dense():
    tree = {"kernel": Y[:4]}
    return lambda x: x @ jv.from_pytree(tree)["kernel"], lambda state: jv.to_pytree(tree, state)


@pytest.mark.parametrize("bridged", [pytree_dense, linen_dense, nnx_dense])
@pytest.mark.slow_after_first
def test_an_export_refuses_the_unmerged_factors_of_any_adapter(bridged, store):
    (model, export), first, second = bridged(), new_lora(), new_lora(name="style")
    jv.with_creator(jv.with_creator(model, first), second)(X)
    partly = first.merge(store.state)
    for state in (None, store.state, partly, {str(name): x for name, x in partly.items()}):
        with pytest.raises(ValueError, match=r"'model/kernel' has the LoRA update.*lora\.merge"):
            export(state)
    export(second.merge(partly))


def test_arrays_that_are_only_named_like_factors_are_exported(store):
    tree = {"w": X, "w/lora_a": X, "w/lora_b": Y}
    jv.from_pytree(tree)
    chex.assert_trees_all_equal(jv.to_pytree(tree), tree)


@pytest.mark.slow
def test_equinox_layers_under_vmap_each_have_their_own_factors():
    eqx = pytest.importorskip("equinox")
    stack = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 4, key=key))(jax.random.split(KEY, LAYERS))

    def run(layers):
        return jax.lax.scan(lambda x, layer: (jax.vmap(layer)(x), None), X, layers)[0]

    adapted = jv.with_creator(lambda: run(jv.from_pytree(stack)), new_lora())
    state = with_random_factors(adapted)
    a, b = (state[name] for name in state.trainable())
    merged = eqx.tree_at(lambda own: own.weight, stack, stack.weight + SCALE * a @ b)
    assert a.shape == (LAYERS, 4, RANK)
    np.testing.assert_allclose(jv.transform(adapted).apply(state)[0], run(merged), atol=1e-5)


@pytest.mark.optimized
def test_a_frozen_module_counts_as_weights_in_a_plan():
    net = jv.with_creator(jv.from_flax(nn.Dense(8, use_bias=False)), jv.creators.freeze())
    assert jv.debug.plan(jv.transform(net), jnp.ones((1, 4))).weights == 4 * 8 * 4

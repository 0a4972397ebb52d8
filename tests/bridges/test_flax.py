"""`from_flax`, against plain Flax."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jaxvars as jv
from tests.helpers import KEY, mirrored

_numbers = np.random.default_rng(0)
LABELS = np.arange(16) % 2
IMAGES = (_numbers.normal(size=(16, 6, 6, 1)) + LABELS[:, None, None, None]).astype(np.float32)


class LinenNet(nn.Module):
    rate: float = 0.0
    axis: str | None = None

    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(not train, momentum=0.5, axis_name=self.axis)(nn.Conv(4, (3, 3))(x))
        return nn.Dense(2)(nn.Dropout(self.rate, deterministic=not train)(nn.tanh(x)).mean((1, 2)))


class NnxNet(nnx.Module):
    def __init__(self, rate=0.0, axis=None):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(1, 4, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, axis_name=axis, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x, train=True):
        x = jnp.tanh(self.norm(self.conv(x), use_running_average=not train))
        return self.head(self.dropout(x, deterministic=not train).mean((1, 2)))


class LinenLstm(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.RNN(nn.LSTMCell(8))(x[..., 0])[:, -1])


class NnxLstm(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.rnn = nnx.RNN(nnx.LSTMCell(6, 8, rngs=rngs))
        self.head = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.rnn(x[..., 0])[:, -1])


both = pytest.mark.parametrize("net", [LinenNet, NnxNet])


def train(model, replicas, steps):
    strategy, optimizer = mirrored(replicas), jv.optim.SGD(0.2, momentum=0.5)

    def loss(x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    @jv.transform
    def step():
        batch = strategy.distribute_batch((IMAGES, LABELS))
        return strategy.reduce("mean", strategy.run(optimizer.minimize, (loss, *batch)))

    state, apply, losses = step.init(KEY), jax.jit(step.apply, donate_argnums=0), []
    for _ in range(steps):
        value, state = apply(state)
        losses.append(float(value))
    return losses, state


def plain(module, exported, *args):
    return module.apply(exported, *args) if isinstance(module, nn.Module) else exported(*args)


@both
@pytest.mark.slow_after_first
def test_a_conv_net_trains_on_four_replicas_and_goes_back_to_flax(net, strategy):
    module = net(rate=0.2)
    model = jv.from_flax(module)
    losses, state = train(model, 4, 25)
    assert losses[-1] < 0.5 * losses[0]
    evaluate = jv.transform(lambda x: strategy.run(model, (strategy.distribute_batch(x), False)))
    # Equal to plain Flax for every row, so all replicas evaluate with one set of statistics.
    logits = np.concatenate(jax.jit(evaluate.apply)(state, IMAGES)[0].values)
    exported = jv.from_flax(module).to_flax(state)
    np.testing.assert_allclose(logits, plain(module, exported, IMAGES, False), atol=1e-5)


@pytest.mark.parametrize(
    "make", [lambda: LinenNet(axis="replica"), lambda: NnxNet(axis="replica"), LinenLstm, NnxLstm]
)
@pytest.mark.slow_after_first
def test_four_replicas_match_one(make):
    (one_losses, one), (four_losses, four) = (train(jv.from_flax(make()), n, 5) for n in (1, 4))
    assert four_losses[-1] < four_losses[0]
    np.testing.assert_allclose(four_losses, one_losses, rtol=1e-4)
    chex.assert_trees_all_close(four.to_dict(), one.to_dict(), rtol=1e-3, atol=1e-5)


def test_linen_statistics_are_the_replicas_mean(strategy, store):
    module = nn.BatchNorm(False, momentum=0.5)
    model = jv.from_flax(module, name="norm")
    strategy.run(model, (strategy.distribute_batch(IMAGES),))
    assert sorted(store.state.trainable()) == ["norm/bias", "norm/scale"]
    np.testing.assert_allclose(store.state["norm/mean"], IMAGES.mean() / 2, rtol=1e-5)
    variance = IMAGES.reshape(4, -1).var(1).mean()
    np.testing.assert_allclose(model.to_flax()["batch_stats"]["var"], (1 + variance) / 2, rtol=1e-5)


@pytest.mark.parametrize(
    "module", [nn.Dropout(0.5, deterministic=False), nnx.Dropout(0.5, rngs=nnx.Rngs(0))]
)
@pytest.mark.slow_after_first
def test_dropout_differs_by_replica_and_step(module, strategy, runner):
    model = jv.from_flax(module)
    step = runner(lambda: strategy.run(model, (jnp.ones(64),)))
    assert len({tuple(mask.tolist()) for mask in (*step().values, *step().values)}) == 8


@pytest.mark.parametrize(("net", "head"), [(LinenNet, "model/Dense_0"), (NnxNet, "model/head")])
@pytest.mark.slow_after_first
def test_parameters_pass_through_creators_under_their_flax_paths(net, head):
    module, lora = net(), jv.creators.LoRA(1, match=head)
    model = jv.from_flax(module)
    adapted = jv.with_creator(model, lora)
    _, state = train(adapted, 2, 3)
    assert list(state.trainable()) == [f"{head}/kernel/lora_a", f"{head}/kernel/lora_b"]
    expected = jv.transform(adapted).apply(state, IMAGES, False)[0]
    with pytest.raises(ValueError, match=r"lora\.merge"):
        model.to_flax(state)
    exported = model.to_flax(lora.merge(state))
    np.testing.assert_allclose(plain(module, exported, IMAGES, False), expected, atol=1e-5)


def test_an_nnx_module_gives_the_initial_values_and_is_not_changed():
    module = NnxNet()
    before = jax.device_get(nnx.state(module, (nnx.Param, nnx.BatchStat)))
    np.testing.assert_allclose(jv.from_flax(module)(IMAGES), nnx.clone(module)(IMAGES), atol=1e-6)
    chex.assert_trees_all_equal(
        jax.device_get(nnx.state(module, (nnx.Param, nnx.BatchStat))), before
    )


def test_calls_and_methods_share_variables(runner):
    model = jv.from_flax(nn.Embed(3, 2))
    step = runner(lambda: model(model(jnp.arange(3)), method="attend"))
    scores = step()
    table = step.state["model/embedding"]
    np.testing.assert_allclose(scores, table @ table.T, atol=1e-6)


def test_mistakes_are_explained():
    with pytest.raises(TypeError, match="an instance of a Linen or NNX module"):
        jv.from_flax(LinenNet)
    first, second = jv.from_flax(nn.Dense(1)), jv.from_flax(nn.Dense(1))
    with pytest.raises(ValueError, match="Two objects are named 'model'"):
        jv.function(lambda x: second(first(x)))(jnp.ones(1))


def test_linen_dropout_differs_between_the_steps_of_a_scan():
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, carry, x):
            return carry, nn.Dropout(0.5, deterministic=False)(x)

    scanned = nn.scan(
        Cell, variable_broadcast="params", split_rngs={"params": False, "dropout": True}
    )
    _, masks = jv.from_flax(scanned())(0.0, jnp.ones((3, 64)))
    assert len(np.unique(masks, axis=0)) == 3


def test_linen_returns_sown_values_on_request_and_ignores_partitioning(strategy, store):
    class Sowing(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("losses", "size", x.sum())
            return x * self.param("w", nn.with_partitioning(nn.initializers.ones, ("model",)), (2,))

    model = jv.from_flax(Sowing())
    assert strategy.run(model, (jnp.ones(2),)).values[0].tolist() == [1, 1]
    assert model(jnp.ones(2), mutable="losses")[1] == {"losses": {"size": (2,)}}
    assert [name for name in store.state if name.startswith("model")] == ["model/w"]


def test_linen_decodes_from_given_variables():
    module, x = nn.MultiHeadDotProductAttention(1, decode=True), IMAGES[:1, :3, :, 0]
    variables = module.init(KEY, x)
    model = jv.from_flax(module, variables=variables)
    for token in np.split(x, 3, axis=1):
        expected, cache = module.apply(variables, token, mutable="cache")
        variables = {**variables, **cache}
        np.testing.assert_allclose(model(token), expected, atol=1e-5)


@pytest.mark.parametrize(
    "module",
    [
        nn.SpectralNorm(nn.Dense(2)),
        nnx.SpectralNorm(nnx.Linear(1, 2, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0)),
    ],
)
def test_unusual_keys_survive_the_way_back(module):
    t = jv.transform(lambda: jv.from_flax(module)(IMAGES, update_stats=False))
    state = t.init(KEY)
    exported = jv.from_flax(module).to_flax(state)
    call = functools.partial(module.apply, exported) if isinstance(exported, dict) else exported
    np.testing.assert_allclose(call(IMAGES, update_stats=False), t.apply(state)[0], atol=1e-6)


def test_no_change_to_an_nnx_module_is_lost():
    class Counter(nnx.Module):
        def __init__(self):
            self.n, self.bare = nnx.BatchStat(jnp.zeros(())), jnp.zeros(())

        def __call__(self):
            self.n = nnx.BatchStat(self.n[...] + 1)
            self.sow(nnx.Intermediate, "seen", 1.0)
            return self.n[...]

        def bump_bare(self):
            self.bare += 1

    model = jv.from_flax(Counter())
    assert [float(model()) for _ in range(3)] == [1, 2, 3]
    for changing, method in [(model, "bump_bare"), (jv.from_flax(NnxNet(), "net"), "eval")]:
        with pytest.raises(ValueError, match="would be lost"):
            changing(method=method)


def test_nnx_streams_given_to_a_call_draw_from_next_key(strategy):
    model, rngs = jv.from_flax(nnx.Dropout(0.5)), nnx.Rngs(0)
    masks = strategy.run(lambda: model(jnp.ones(64), rngs=rngs))
    assert len(np.unique(masks.values, axis=0)) == 4

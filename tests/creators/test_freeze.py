"""`freeze` with `statistics=True` holds what a layer keeps for itself."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxvars as jv
from tests.helpers import KEY, mirrored

X = np.arange(16, dtype=np.float32).reshape(8, 2)


def norm(name, x):
    with jv.variable_scope(name):
        mean = jv.get_variable("mean", (2,), initializer=1.0, trainable=False, aggregation="mean")
        jv.get_variable("calls", (), int, 0, aggregation="only_first_replica").assign_add(1)
        mean.assign(value=x.mean(0)).scatter_add(indices=0, updates=1.0)
        return (x - mean.read_aggregated()) * jv.get_variable("scale", (), initializer=1.0)


@pytest.mark.parametrize(
    ("statistics", "others"),
    [
        (False, ()),
        (True, ()),
        (True, (jv.creators.shard(), jv.creators.cast(jnp.bfloat16))),
        (True, (jv.creators.freeze("held"),)),
    ],
)
@pytest.mark.slow_after_first
def test_matching_statistics_are_held_but_not_counters_or_metrics(runner, statistics, others):
    strategy, seen = mirrored(2), jv.metrics.Sum(name="held/seen")
    optimizer = jv.optim.SGD(0.1, loss_scale="dynamic")

    def loss(x):
        seen.update(x)
        return (norm("held", x) + norm("free", x)).mean()

    for creator in (*others, jv.creators.freeze("held", statistics=statistics)):
        loss = jv.with_creator(loss, creator)
    run = runner(lambda x: strategy.run(optimizer.minimize, (loss, strategy.distribute_batch(x))))
    run(X)
    state = run.state
    assert state["held/mean"].tolist() == ([1, 1] if statistics else [8, 8])
    assert (state["free/mean"].tolist(), state["held/scale"]) == ([8, 8], 1)
    assert (state["held/calls"], seen.result(state)) == (1, X.sum())


def test_it_holds_each_layers_statistics_in_an_existing_state():
    def stack():
        return jv.scan_layers("layers", lambda x, _: (norm("norm", x), None), X, length=2)[0]

    state = jv.transform(stack).init(KEY)
    held = jv.transform(jv.with_creator(stack, jv.creators.freeze(statistics=True)))
    out, state = held.apply(state)
    np.testing.assert_array_equal(out, X - 2)
    assert state["layers/norm/mean"].tolist() == [[1, 1], [1, 1]]


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return sum(nn.BatchNorm(False, momentum=0.5, name=name)(x) for name in ("held", "free"))


class NNX(nnx.Module):
    def __init__(self):
        self.held, self.free = (nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)) for _ in "ab")

    def __call__(self, x):
        return self.held(x) + self.free(x)


@pytest.mark.parametrize("module", [Linen, NNX])
def test_flaxs_batch_norm_is_held(module):
    strategy, model = mirrored(2), jv.from_flax(module())
    loss = jv.with_creator(
        lambda x: model(x).mean(), jv.creators.freeze("*/held/*", statistics=True)
    )
    optimizer = jv.optim.SGD(0.5)
    t = jv.transform(lambda: strategy.run(optimizer.minimize, (loss, strategy.distribute_batch(X))))
    _, state = jax.jit(t.apply)(t.init(KEY))
    found = {"/".join(name.split("/")[-2:]): x.tolist() for name, x in state.to_dict().items()}
    assert [found[f"held/{x}"] for x in ("mean", "var", "bias")] == [[0, 0], [1, 1], [0, 0]]
    assert (found["free/mean"], found["free/bias"]) == ([3.5, 4], [-0.25, -0.25])

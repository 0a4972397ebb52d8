"""An update means the same under accumulation, loss scaling and any number of replicas."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import reduce_on_plateau

import jaxvars as jv
from tests.helpers import KEY, mirrored

X, MASK = np.arange(8.0), np.arange(8) < 5


def weight():
    return jv.get_variable("w", initializer=1.0)


def run(replicas, step, *batch):
    strategy = mirrored(replicas)
    return strategy.run(step, strategy.distribute_batch(batch))


def total(x):
    return jv.get_replica_context().all_reduce("sum", x)


@pytest.mark.parametrize("where", ["twice", "scan", "run"])
def test_a_skipped_step_undoes_what_any_of_its_gradients_spoilt(strategy, runner, where):
    optimizer = jv.optim.SGD(0.1, loss_scale=8.0)

    def gradient(x):
        def loss():
            with jv.variable_scope("", reuse="auto"):
                level = jv.get_variable("level", (), "f4", 5.0, trainable=False, aggregation="mean")
                level.assign(level + x.mean())
                return (weight() * x).mean()

        return jv.grad(loss)()

    def step(x):
        if where == "twice":
            optimizer.apply_gradients([gradient(x), gradient(x)][0])
        elif where == "scan":
            stacked = jv.scan(lambda _, row: (None, gradient(row)), None, x)[1]
            optimizer.apply_gradients({"w": stacked["w"].mean()})
        else:
            with strategy.scope():
                optimizer.apply_gradients(strategy.run(gradient, (strategy.distribute_batch(x),)))

    step = runner(step)
    step(np.where(X == 5, np.inf, X))
    assert (step.state["level"], step.state["w"]) == (5, 1)


def test_rules_for_real_weights_refuse_complex_ones():
    z, w = jv.variable(1j, name="z"), weight()
    with pytest.raises(TypeError, match="'z' is complex"):
        jv.optim.Shampoo(0.1).minimize(lambda: abs(z))
    game = jv.optim.GigaWolf(jv.optim.SGD(1.0, name="a"), jv.optim.SGD(1.0, name="b"))
    with pytest.raises(TypeError, match="'z' is complex"):
        game.minimize(lambda: (abs(z), w), var_lists=(z, w))


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("replicas", [0, 4])
def test_a_skipped_step_leaves_batch_statistics_finite(store, replicas, by_hand):
    strategy = mirrored(replicas) if replicas else jv.get_strategy()
    model = jv.from_flax(nn.BatchNorm(use_running_average=False, momentum=0.5))
    optimizer, seen = jv.optim.SGD(0.1, loss_scale=8.0), jv.metrics.Sum()

    def loss(x):
        seen.update(1)
        return (model(x) ** 2).mean()

    def step(x):
        if by_hand:
            optimizer.apply_gradients(jv.grad(lambda: optimizer.scale_loss(loss(x)))())
        else:
            optimizer.minimize(loss, x)

    for x in (X, np.where(X == 5, np.inf, X), X):
        strategy.run(step, (strategy.distribute_batch(x[:, None]),))
    assert store.state["model/mean"] == 0.75 * X.mean()
    assert np.isfinite(store.state["model/var"])
    assert (optimizer.iterations, seen.result()) == (2, 3 * max(replicas, 1))


@pytest.mark.parametrize("later", [0, 2])
def test_an_accumulation_may_change_its_replicas_half_way(later):
    optimizer = jv.optim.SGD(1.0, accumulate=2)

    def on(strategy):
        def loss(x):
            return (weight() * x).mean()

        return jv.transform(
            lambda x: strategy.run(optimizer.minimize, (loss, strategy.distribute_batch(x)))
        )

    first, second = on(mirrored(4)), on(mirrored(later) if later else jv.get_strategy())
    state = first.apply(first.init(KEY, X), X)[1]
    state = second.apply(second.init_from(state, KEY, X), 3 * X)[1]
    assert state["w"] == 1 - np.mean([X, 3 * X])


def plateau():
    return optax.chain(optax.sgd(1.0), reduce_on_plateau(factor=0.5, patience=1))


PLATEAUS = {
    "accumulate": lambda: jv.optim.Optimizer(plateau(), accumulate=2),
    "MultiSteps": lambda: jv.optim.Optimizer(optax.MultiSteps(plateau(), 2)),
}


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("name", PLATEAUS)
@pytest.mark.slow_after_first
def test_a_rule_that_watches_the_loss_runs_over_micro_batches(strategy, store, name, by_hand):
    optimizer, losses = PLATEAUS[name](), np.array([[8, 4], [1, 5], [9, 3], [2, 2]], np.float32)

    def step(x):
        def loss():  # Its value is the mean of x, and its gradient is 1.
            w = weight()
            return x.mean() + w - jax.lax.stop_gradient(w.read_value())

        if not by_hand:
            return optimizer.minimize(loss)
        value, gradients = jv.value_and_grad(loss)()
        return optimizer.apply_gradients(gradients, value=total(value) / 4)

    train = jv.function(lambda x: run(4, step, x))
    for value in losses.ravel():
        train(value + X - X.mean())

    # Only `accumulate` under `minimize` knows every micro-batch's loss. The others get the last.
    values = losses.mean(1) if (name, by_hand) == ("accumulate", False) else losses[:, 1]
    w, slots = jnp.float32(1), plateau().init(jnp.float32(1))
    for value in values:
        update, slots = plateau().update(jnp.float32(1), slots, w, value=value)
        w += update
    assert store.state["w"] == w


def test_a_line_search_under_accumulation_is_explained():
    w = weight()
    with pytest.raises(ValueError, match=r"line search.*`accumulate` at 1"):
        jv.optim.Optimizer(optax.lbfgs(), accumulate=2).minimize(lambda: w**2)

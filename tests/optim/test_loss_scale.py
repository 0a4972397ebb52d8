"""Loss scaling, and a transformer that uses everything at once."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from tests.helpers import KEY, mirrored


def next_scale(scale, good, bad, finite, n=3, m=2, up=2, down=0.8):
    if finite:
        return (scale * up, 0, 0) if good + 1 >= n else (scale, good + 1, bad)
    return (max(1, scale * down), 0, 0) if bad + 1 >= m else (scale, 0, bad + 1)


def test_an_overflow_on_one_replica_skips_all_and_the_scale_follows_its_rule(strategy, store):
    rule = jv.optim.DynamicLossScale(1.5, growth_interval=3)
    optimizer = jv.optim.SGD(1.0, momentum=0.5, loss_scale=rule)

    def loss(x):
        jv.variable(0, name="calls").assign_add(1)
        return x * jv.variable(0.0, name="w")

    step = jv.function(lambda x: strategy.run(optimizer.minimize, (loss, x)))
    scale, w, momentum = (1.5, 0, 0), 0.0, 0.0
    pattern = [flag == "+" for flag in "-+-+++--+-+++------++++"]
    for finite in pattern:
        step(strategy.distribute_values([1.0, 2.0, 3.0 if finite else np.inf, 6.0]))
        scale = next_scale(*scale, finite)
        if finite:
            momentum = 0.5 * momentum + 3
            w -= momentum
        names = ["loss_scale", "good_steps", "bad_steps", "w/momentum"]
        state = store.state.to_dict()
        actual = [state["w"], *(state[f"optimizer/{name}"] for name in names)]
        np.testing.assert_allclose(actual, [w, *scale, momentum], rtol=1e-5)
    assert (state["calls"], state["optimizer/iterations"]) == (len(pattern), sum(pattern))


def test_the_scale_is_float32_and_stops_growing_before_it_overflows(store):
    optimizer = jv.optim.SGD(1.0, loss_scale=jv.optim.DynamicLossScale(2.0**126, 1))
    jv.variable(0.0, name="w", dtype=jnp.float16)
    for _ in range(3):
        optimizer.apply_gradients({"w": 0.0})
    assert store.state["optimizer/loss_scale"] == 2.0**127


@pytest.mark.parametrize(("loss_scale", "expected"), [(None, 0), (2.0**15, -1)])
def test_scaling_saves_a_gradient_that_float16_would_flush(loss_scale, expected):
    w, tiny = jv.variable(0.0), jnp.float16(2.0**-14)

    def loss():
        return (w.astype(jnp.float16) * tiny).astype(jnp.float32) * 2.0**-14

    optimizer = jv.optim.SGD(2.0**28, loss_scale=loss_scale)
    assert optimizer.minimize(loss) == 0
    assert float(w) == expected
    optimizer.apply_gradients(jv.grad(lambda: optimizer.scale_loss(loss()))())
    assert float(w) == 2 * expected


def test_a_skipped_micro_batch_does_not_count():
    w, optimizer = jv.variable(0.0), jv.optim.SGD(1.0, accumulate=2, loss_scale=8.0)
    for x in (1.0, np.nan, 3.0):
        optimizer.minimize(lambda x: x * w, x)
    assert float(w) == -2


def transformer(tokens, mask, width=16, vocabulary=11):
    def dense(name, x, size=width):
        return x @ jv.get_variable(name, (x.shape[-1], size))

    def normalised(x):
        return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)

    length = tokens.shape[1]
    x = jv.get_variable("embedding", (vocabulary, width))[tokens]
    x = x + jv.get_variable("position", (length, width))
    query, key, value = (dense(name, normalised(x)) for name in ("query", "key", "value"))
    visible = jnp.tri(length, dtype=bool) & mask[:, None, :]
    scores = jnp.where(visible, query @ key.mT / 4, -1e4)
    x = x + dense("merge", jax.nn.softmax(scores) @ value)
    x = x + dense("down", jax.nn.gelu(dense("up", normalised(x), 2 * width)))
    return dense("logits", x, vocabulary)


@pytest.mark.slow
def test_a_float16_transformer_trains_to_the_same_weights_on_one_and_four_replicas():
    numbers = np.random.default_rng(0)
    tokens = (numbers.integers(0, 11, (12, 8, 1)) + np.arange(7)) % 11
    masks = np.arange(6) < numbers.integers(0, 7, (12, 8, 1))
    model = jv.with_creator(transformer, jv.creators.cast(jnp.float16))

    def loss(tokens, mask):
        logits = model(tokens[:, :-1], mask)
        assert logits.dtype == jnp.float16
        logits = logits.astype(jnp.float32)
        return jv.global_mean(
            optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]), mask
        )

    def run(replicas):
        strategy, scale = mirrored(replicas), jv.optim.DynamicLossScale(256.0, growth_interval=4)
        optimizer = jv.optim.SGD(0.2, momentum=0.5, accumulate=2, loss_scale=scale)
        t = jv.transform(
            lambda: strategy.run_steps(lambda *b: optimizer.minimize(loss, *b), (tokens, masks))
        )
        first = t.init(KEY)
        losses, last = jax.jit(t.apply)(first)
        assert losses.values[0][-1] < 0.7 * losses.values[0][0]
        assert (last["optimizer/iterations"], last["optimizer/loss_scale"]) == (6, 2048)
        return {name: np.asarray(last[name] - first[name]) for name in first.trainable()}

    one, four = run(1), run(4)
    assert min(abs(change).max() for change in one.values()) > 0.01
    chex.assert_trees_all_close(four, one, atol=1e-3, rtol=0)  # float16 has three digits.

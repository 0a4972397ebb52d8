"""Oversized values are computed in blocks, however they were written, with the same numbers."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxvars as jv
from jaxvars._ir.reasons import Reason
from jaxvars._rewrites.memory.cutting import draws
from tests.helpers import KEY
from tests.rewrites.memory.cases import (
    BATCH,
    LAYERS,
    LENGTH,
    LOSSES,
    WORDS,
    H,
    W,
    Y,
    attention,
    blocks_in,
    check,
    entropy,
    limited,
)

LOGITS, SCORES = BATCH * LENGTH * WORDS, BATCH * 4 * LENGTH**2


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", LOSSES)
def test_logits_are_never_whole(name):
    _, largest = check(lambda h, w: LOSSES[name](h @ w))
    assert largest < LOGITS / 3


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_largest_value_is_never_whole(name):
    _, largest = check(lambda h: jnp.sin(LAYERS[name](h)).sum(), values={"h": H})
    assert largest < SCORES / 3


@pytest.mark.slow_after_first
@pytest.mark.parametrize("is_scanned", [True, False])
def test_a_mask_that_all_layers_share_is_made_in_blocks_too(is_scanned):
    def loss(h):
        mask = jnp.tril(jnp.ones((BATCH, 4, LENGTH, LENGTH), bool)) & (Y > 20)[:, None, None]

        def layer(h, _=None):
            return h + attention(h, lambda x: jax.nn.softmax(jnp.where(mask, x, -9))), None

        return (lax.scan(layer, h, length=2) if is_scanned else layer(layer(h)[0]))[0].var()

    assert check(loss, values={"h": H})[1] < SCORES / 3


@pytest.mark.slow
def test_a_conv_net_runs_on_blocks_of_its_batch():
    def loss(x, kernel):
        maps = jax.nn.relu(lax.conv(x, kernel, (1,), "SAME"))
        return (
            lax.reduce_window(maps, -np.inf, lax.max, (1, 1, 2), (1, 1, 2), "VALID").mean(2).var()
        )

    values = {"x": H.reshape(31, 1, 32), "kernel": W[:3, :16].T[:, None]}
    assert check(loss, values=values)[1] < 31 * 16 * 32 / 3


clipping = jax.custom_vjp(lambda x: x)
clipping.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g, axis=-1, keepdims=True),))
pushing = jax.custom_vjp(lambda x: x)
pushing.defvjp(lambda x: (x, x), lambda x, g: (g + 0.01 * x,))
centring = jax.custom_jvp(lambda x: x)
centring.defjvp(lambda xs, ts: (xs[0], ts[0] - ts[0].mean()))
RBG = jax.random.key(0, impl="rbg")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        (lambda x: x - x.mean(), "reduce_sum"),
        (lambda x: jnp.fft.fft(x).real / 9, "fft"),
        (lambda x: x + jax.random.normal(RBG, x.shape), "random_bits"),
        (clipping, "custom_vjp"),  # A row that is computed twice, or never, would show in these.
        (pushing, "custom_vjp"),
        (centring, "custom_jvp"),
    ],
)
def test_what_needs_all_rows_stays_whole_and_is_named(change, culprit):
    def loss(h, w):
        return entropy(change(h @ w), Y).mean()

    heard, largest = check(loss)
    (reason,) = (x for x in heard if isinstance(x, Reason))
    assert largest == LOGITS
    assert f"[{BATCH}, {LENGTH}, {WORDS}] whole" in reason.cost
    assert culprit in reason.why
    assert "test_blocks.py" in reason.line


@pytest.mark.slow
def test_a_backward_rule_on_a_weight_sees_its_whole_cotangent():
    check(lambda h, w: entropy(jax.checkpoint(lambda h, w: h @ clipping(w))(h, w), Y).mean())


@pytest.mark.slow
def test_bits_that_are_ored_are_not_summed():
    check(lambda h, w: lax.reduce_or((h @ w > 3).astype(int), (0, 1, 2)) * (h @ w).mean())


@pytest.mark.slow
def test_a_bias_by_buckets_of_distance_ties_no_layers_together():
    def loss(h, w):
        distance = jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)
        for _ in range(6):  # A long expression that uses its own steps several times, as T5's does.
            distance = jnp.where(distance > 9, distance // 2, jnp.abs(distance))
        bias = w.T[distance % WORDS, :4].transpose(2, 0, 1)
        for _ in range(3):
            h += attention(h, lambda x: jax.nn.softmax(x + bias))
        return h.var()

    assert check(loss)[1] < 4 * LENGTH**2


def test_a_budget_that_cannot_be_kept_warns_with_the_value_its_line_and_the_reason():
    def loss(h, w):
        logits = h @ w
        return (logits - logits.mean()).var()

    line = inspect.getsourcelines(loss)[1] + 1
    t, state = limited(loss, "10kB")
    said = rf"budget is 10 kB.*float32\[2, 62, 190\] whole, because `reduce_sum`.*blocks.py:{line}:"
    with pytest.warns(UserWarning, match=said):
        jax.eval_shape(t.apply, state)


@pytest.mark.slow
@pytest.mark.parametrize("by_operand", [False, True])
@pytest.mark.parametrize("function", [lambda x: jnp.round(x), jnp.floor, jax.nn.relu])
def test_a_custom_rule_also_holds_in_second_derivatives(function, by_operand):
    rounded = jax.custom_jvp(function)
    if by_operand:
        rounded.defjvps(lambda t, _, x: jnp.cos(x) * t)
    else:
        rounded.defjvp(lambda xs, ts: (rounded(*xs), jnp.cos(xs[0]) * ts[0]))

    def loss(w):
        return jnp.sin(rounded(H @ w)).mean(-1).var()

    def product(fn):
        return jax.jit(lambda w: jax.jvp(jax.grad(fn), (w,), (W[::-1],))[1])(W)

    t = jv.transform(jv.limit_memory(loss, 0))
    found, right = product(lambda w: t.apply(t.init(KEY, W), w)[0]), product(loss)
    np.testing.assert_allclose(found, right, atol=1e-5 * np.abs(right).max())


@pytest.mark.slow
def test_layers_that_differ_only_in_a_custom_rule_keep_their_own():
    def loss(h):
        for factor in (1.0, 3.0, 0.5):
            relu = jax.custom_jvp(jax.nn.relu)
            relu.defjvp(lambda xs, ts, factor=factor: (jax.nn.relu(*xs), factor * ts[0]))
            h = h + relu(h @ W) @ W.T / 200
        return h.var()

    assert blocks_in(check(loss, values={"h": H})[0])


@pytest.mark.slow
def test_layers_that_differ_only_in_a_rule_within_a_rule_keep_their_own():
    def activation(factor):
        slope, sine = jax.custom_jvp(lambda x: jnp.cos(x)), jax.custom_jvp(lambda x: jnp.sin(x))
        slope.defjvp(lambda xs, ts: (jnp.cos(xs[0]), factor * ts[0]))
        sine.defjvp(lambda xs, ts: (jnp.sin(xs[0]), slope(xs[0]) * ts[0]))
        return sine

    def loss(scale):
        h = scale * H
        for factor in range(6):
            h = activation(factor)(jnp.tanh(h @ W)) @ W.T / 99
        return h.var()

    t = jv.transform(jv.limit_memory(loss, 0))
    found = jax.jit(jax.grad(jax.grad(lambda x: t.apply(t.init(KEY, x), x)[0])))(0.5)
    np.testing.assert_allclose(found, jax.jit(jax.grad(jax.grad(loss)))(0.5), 1e-4)


def test_a_weak_type_stays_weak():
    t = jv.transform(jv.limit_memory(lambda h: jnp.where(jnp.dot(h, W) > 0, 1.0, 0.0)[..., 0], 0))
    assert jax.eval_shape(t.apply, t.init(KEY, H), H)[0].weak_type


def test_half_precision_gradients_are_summed_over_blocks_in_float32():
    """In bfloat16, each of the small blocks would be lost beside the large first one."""
    h = np.full((4, 1), 3 * 2**-10, jnp.bfloat16)
    h[-1] = 1
    t = jv.transform(jv.limit_memory(lambda w: jnp.maximum(h * w, 0).cumsum(1)[:, -1].sum(), 0))
    w = jnp.ones((1, 64), jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda w: t.apply(t.init(KEY, w), w)[0]))
    assert "while" in gradient.lower(w).as_text()
    np.testing.assert_array_equal(gradient(w), jnp.full_like(w, 1 + 9 * 2**-10))


def test_a_draw_past_four_billion_elements_is_that_of_the_whole_array():
    shape, rows, columns = (2**17, 2**16 + 3), [5, 65533, 2**17 - 1], [0, 65538]
    found = draws._bits(KEY, shape, [jnp.array(rows), jnp.array(columns)])
    flat = np.array(rows, np.uint64)[:, None] * shape[1] + np.array(columns, np.uint64)
    counts = np.stack([flat >> 32, flat]).astype(np.uint32)
    first, second = jax.extend.random.threefry_2x32(jax.random.key_data(KEY), counts)
    np.testing.assert_array_equal(found, first ^ second)

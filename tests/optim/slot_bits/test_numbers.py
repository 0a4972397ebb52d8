"""What a rule computes with 8-bit slots, beside what it computes in NumPy's float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars.optim import _coded
from tests.helpers import KEY
from tests.optim.slot_bits import references
from tests.optim.slot_bits.references import (
    RATE,
    adam,
    by_jaxvars,
    by_numpy,
    error,
    in_codes,
    noisy,
    same_bits,
    stepping,
)

Adam = functools.partial(jv.optim.Adam, RATE, slot_bits=8)
RULES = {
    "adam": (Adam, adam),
    "amsgrad": (functools.partial(Adam, amsgrad=True), functools.partial(adam, amsgrad=True)),
    "nadam": (lambda: jv.optim.Nadam(RATE, slot_bits=8), references.nadam),
    "sgd": (lambda: jv.optim.SGD(RATE, 0.9, slot_bits=8), references.momentum),
    "adagrad": (lambda: jv.optim.Adagrad(RATE, slot_bits=8), references.adagrad),
    "rmsprop": (lambda: jv.optim.RMSProp(RATE, momentum=0.9, slot_bits=8), references.rmsprop),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow_after_first
def test_each_rule_follows_its_floats_with_a_byte_for_each_value_of_a_slot(rule):
    gradients = noisy(60, 20, 256)
    state = by_jaxvars(RULES[rule][0](), gradients)
    weights, slots = by_numpy(RULES[rule][1], gradients)
    assert in_codes(state) == len(slots) * 20 * (256 // 4 + 1)
    assert error(state["w"], weights) < 0.05
    for name, slot in slots.items():
        assert error(state[f"optimizer/w/{name}"], slot) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        *[(7, 1024), (5000,), (300, 17), (5, 70, 70), (3, 3, 32, 16), (23, 4, 64), (1, 4099)],
        *[(80, 96), (2, 71, 71), (2, 23, 256), (2, 5, 512)],
        *[(9, 1001), (2, 2501), (2, 2, 2501)],
    ],
)
def test_any_shape_gives_the_same_numbers_whole_and_in_pieces(shape, monkeypatch):
    gradients = noisy(5, *shape)
    whole = by_jaxvars(Adam(), gradients)
    monkeypatch.setattr(_coded, "_PIECE", gradients[0].size // 3 + 1)
    pieces = by_jaxvars(Adam(), gradients)
    assert 0 < in_codes(whole) < 2 * 0.27 * gradients[0].size
    assert error(whole["w"], by_numpy(adam, gradients)[0]) < 0.05
    assert all(error(pieces[name], whole[name]) < 1e-3 for name in whole)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(71, 71), (2, 71, 71), (9, 576), (2, 2501)])
def test_each_weight_decays_once_where_pieces_overlap_and_a_block_is_not_full(shape, monkeypatch):
    monkeypatch.setattr(_coded, "_PIECE", 2000)
    weights, gradient = noisy(2, *shape)
    step = stepping(jv.optim.SGD(0.5, 0.9, weight_decay=0.2, slot_bits=8))
    state = step.apply(step.init(KEY, gradient).replace({"w": weights}), gradient)[1]
    np.testing.assert_allclose(state["w"], 0.9 * weights - 0.5 * gradient, atol=1e-5)


@pytest.mark.slow
def test_a_slow_moment_decays_and_grows_though_its_block_has_a_steady_largest_value():
    gradients = np.full((3000, 17, 256), 0.1, np.float32)
    gradients[:, :, 0], gradients[1000:, :, 1:128], gradients[1000:, :, 128:] = 1, 0, 0.3
    state, (_, slots) = by_jaxvars(Adam(), gradients), by_numpy(adam, gradients)
    np.testing.assert_allclose(state["optimizer/w/v"], slots["v"], rtol=0.25)
    assert not state["optimizer/w/m"][:, 1:128].any()


@pytest.mark.slow
def test_adagrads_sums_keep_growing_when_each_term_is_far_less_than_a_codes_step():
    gradients = np.ones((3000, 17, 256), np.float32)
    gradients[0, :, 0], gradients[1:, :, 0] = 100, 0
    state = by_jaxvars(RULES["adagrad"][0](), gradients)
    np.testing.assert_allclose(state["optimizer/w/accumulator"][:, 1:], 3000, rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e4, 1e8, 1e17])
def test_an_outlier_never_lengthens_its_neighbours_steps(size):
    gradients = noisy(50, 20, 256)
    gradients[10, :, 0] = size
    actual, expected = by_jaxvars(Adam(), gradients)["w"], by_numpy(adam, gradients)[0]
    assert np.abs(actual).max() < 1.2 * np.abs(expected).max()
    assert size > 1e4 or error(actual, expected) < 0.2


@pytest.mark.slow
def test_steps_stay_short_where_gradients_span_many_decades_and_mostly_vanish():
    numbers, shape = np.random.default_rng(1), (20, 256)
    gradients = noisy(200, *shape) * 10 ** numbers.uniform(-8, 4, shape).astype(np.float32)
    gradients *= numbers.random(gradients.shape) < 0.05
    gradients[:, :3] = 0
    actual, expected = by_jaxvars(Adam(), gradients)["w"], by_numpy(adam, gradients)[0]
    assert not actual[:3].any()
    assert np.abs(actual).max() < 1.5 * np.abs(expected).max()


@pytest.mark.slow
def test_a_moment_that_overflows_stops_its_own_weight_and_no_other():
    gradients = noisy(20, 20, 256)
    expected = by_numpy(adam, gradients)[0]
    gradients[3, 0, 0] = np.inf
    weights = np.ravel(by_jaxvars(Adam(), gradients)["w"])
    assert np.isnan(weights[0])
    assert error(weights[1:256], expected[0, 1:]) < 0.05


@pytest.mark.slow
def test_slots_that_no_gradient_changes_keep_their_bits():
    optimizer, gradients = RULES["adagrad"][0](), noisy(300, 20, 256)
    before = by_jaxvars(optimizer, gradients)
    after = by_jaxvars(optimizer, 0 * gradients, before)
    assert same_bits(after["optimizer/w/accumulator"], before["optimizer/w/accumulator"])


@pytest.mark.parametrize("piece", [2048, 2**22])
@pytest.mark.slow
def test_a_skipped_step_leaves_no_trace(piece, monkeypatch):
    monkeypatch.setattr(_coded, "_PIECE", piece)
    gradients, optimizer = noisy(4, 20, 256), Adam(loss_scale=1.0)
    spoilt = np.insert(gradients, 2, gradients[0], axis=0)
    spoilt[2, -1, -1] = np.nan
    assert same_bits(by_jaxvars(optimizer, spoilt), by_jaxvars(optimizer, gradients))


@pytest.mark.slow
def test_accumulated_gradients_stay_floats():
    gradients = noisy(7, 20, 256)
    state = by_jaxvars(Adam(accumulate=3), gradients)
    assert state["optimizer/w/accumulated_gradient"].tolist() == gradients[-1].tolist()
    means = gradients[:6].reshape(2, 3, 20, 256).mean(1)
    assert error(state["w"], by_numpy(adam, means)[0]) < 0.05


@pytest.mark.slow
def test_clipping_decay_a_constraint_and_a_rate_in_a_variable_hold_in_pieces(monkeypatch, store):
    monkeypatch.setattr(_coded, "_PIECE", 2048)
    gradient = noisy(1, 20, 256)[0]
    rate = jv.variable(0.5, name="rate", trainable=False)
    jv.variable(np.ones((20, 256), np.float32), name="w", constraint=lambda w: w / w.max())
    jv.variable(np.ones((20, 256), np.float32), name="plain")
    jv.variable(np.ones(3, np.float32), name="small")
    options = {"clip_norm": 2.0, "weight_decay": 0.2, "decay_match": "w", "slot_bits": 8}
    gradients = {"w": gradient, "plain": gradient, "small": np.full(3, 100, np.float32)}
    jv.optim.SGD(lambda _: rate * 1, 0.9, **options).apply_gradients(gradients)
    change = 0.5 * 2 / np.sqrt(sum((x**2).sum() for x in gradients.values()))
    w = 0.9 - change * gradient
    np.testing.assert_allclose(store.state["w"], w / w.max(), rtol=1e-5)
    np.testing.assert_allclose(store.state["plain"], 1 - change * gradient, rtol=1e-5)
    np.testing.assert_allclose(store.state["small"], 1 - change * 100, rtol=1e-5)


@pytest.mark.slow
def test_half_precision_weights_are_rounded_once():
    gradients = noisy(1, 20, 256)
    state = by_jaxvars(Adam(), gradients, dtype=jnp.bfloat16)
    assert in_codes(state)
    assert state["w"].dtype == jnp.bfloat16
    assert error(state["w"], by_numpy(adam, gradients)[0]) < 2**-8


@pytest.mark.slow
def test_states_that_jax_maps_over_are_updated_apart(monkeypatch):
    monkeypatch.setattr(_coded, "_PIECE", 2048)
    gradients, step = noisy(2, 20, 256), stepping(Adam())
    states = jax.vmap(step.init)(jax.random.split(KEY), gradients)
    states = jax.vmap(step.apply)(states, gradients)[1]
    assert error(states["optimizer/w/m"], 0.1 * gradients) < 0.05

"""8-bit slots on several devices, and the memory that their update takes."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from jaxvars.optim import _coded
from tests.helpers import KEY, compilations, mirrored
from tests.optim.slot_bits.references import error, in_codes, noisy, stepping

pytestmark = pytest.mark.slow

LAYERS = 4
SGD = functools.partial(jv.optim.SGD, 0.05, 0.9)
RULES = {"*/up": (None, "model"), "*/down": ("model", None)}
#: For each placement: the replicas, the devices in each, whether to shard, and to shard the slots.
PLACEMENTS = {
    "mirrored": (4, 1, False, False),
    "sharded": (4, 1, True, False),
    "padded": (3, 1, True, False),
    "slots": (4, 1, False, True),
    "padded slots": (3, 1, False, True),
    "tensor": (2, 2, False, False),
    "both": (2, 2, True, False),
}


def block(x, up, down):
    return x + jnp.tanh(x @ up) @ down


def scanned(x, hidden=512):
    width = x.shape[-1]

    def layer(x, _):
        up, down = jv.get_variable("up", (width, hidden)), jv.get_variable("down", (hidden, width))
        return block(x, up, down), None

    x = jv.scan_layers("layers", jv.remat(layer), x, length=LAYERS)[0]
    return ((x @ jv.get_variable("head", (width, 101))) ** 2).mean()


def plain(weights, x):
    for layer in zip(weights["layers/up"], weights["layers/down"], strict=True):
        x = block(x, *layer)
    return ((x @ weights["head"]) ** 2).mean()


def training(placement, loss=scanned, rule=SGD, bits=8):
    replicas, size, sharded, slots = PLACEMENTS.get(placement, (1, 1, False, False))
    strategy, optimizer = mirrored(replicas, size), rule(shard_slots=slots, slot_bits=bits)
    placing = [jv.creators.partition(RULES)] * (size > 1) + [jv.creators.shard()] * sharded
    step = functools.reduce(jv.with_creator, placing, optimizer.minimize)
    return jv.transform(
        lambda x: strategy.reduce("mean", strategy.run(step, (loss, strategy.distribute_batch(x))))
    )


X = np.random.default_rng(0).normal(size=(12, 64)).astype(np.float32)


@functools.cache
def trained(placement):
    train = training(placement)
    state, step = train.init(KEY, X), jax.jit(train.apply, donate_argnums=0)
    start = state.trainable()
    start = {name: np.array(start[name]) for name in start}
    with compilations() as compiled:
        for _ in range(3):
            state = jax.block_until_ready(step(state, X))[1]
    assert len(compiled) == 1
    assert in_codes(state)
    return start, state.to_dict()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_every_placement_rounds_as_one_device_does_and_follows_optax(placement, monkeypatch):
    monkeypatch.setattr(_coded, "_PIECE", 2**15)
    (start, state), (_, alone) = trained(placement), trained("single")
    weights, tx = start, optax.sgd(0.05, 0.9)
    slots = tx.init(weights)
    for _ in range(3):
        updates, slots = tx.update(jax.grad(plain)(weights, X), slots)
        weights = optax.apply_updates(weights, updates)
    for name, first in start.items():
        assert error(state[name] - first, weights[name] - first) < 0.05
        assert error(state[slot := f"optimizer/{name}/momentum"], alone[slot]) < 0.005


@pytest.mark.parametrize("piece", [2**12, 2**22])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_padded_rows_round_as_on_one_device_and_follow_numpy(placement, piece, monkeypatch):
    monkeypatch.setattr(_coded, "_PIECE", piece)
    x, pull = X[:, :20], noisy(1, 12, 600)[0]

    def loss(batch):
        up = jv.get_variable("net/up", (20, 600), initializer=0.0)
        down = jv.get_variable("net/down", (20, 600), initializer=0.0)
        return (batch[:, :20] @ (up - down) * batch[:, 20:]).sum(1).mean()

    def after_three_steps(placement):
        train, batch = training(placement, loss), np.hstack([x, pull])
        state, step = train.init(KEY, batch), jax.jit(train.apply)
        for _ in range(3):
            state = jax.block_until_ready(step(state, batch))[1]
        return state.to_dict()

    state, alone = after_three_steps(placement), after_three_steps("single")
    for name, gradient in {"net/up": x.T @ pull / 12, "net/down": -x.T @ pull / 12}.items():
        assert error(state[name], -0.05 * (1 + 1.9 + 2.71) * gradient) < 0.02
        assert error(state[slot := f"optimizer/{name}/momentum"], alone[slot]) < 0.005


def planned(placement, bits, loss=lambda x: scanned(x, hidden=4096)):
    train = training(placement, loss, jv.optim.Adam, bits)
    return jv.debug.plan(train, jax.ShapeDtypeStruct((12, 1024), jnp.float32))


def moved(plan):
    return sum(x.bytes for x in plan.traffic)


@pytest.mark.optimized
@pytest.mark.parametrize("placement", ["single", "sharded", "padded", "slots", "tensor", "both"])
def test_slots_are_neither_gathered_nor_expanded_whole(placement):
    floats, codes = planned(placement, None), planned(placement, 8)
    assert codes.slots == pytest.approx(floats.slots * 65 / 256, rel=0.01)
    assert not codes.reasons
    assert moved(codes) <= 1.02 * moved(floats)
    assert codes.total < floats.total - 0.5 * floats.slots


@pytest.mark.optimized
@pytest.mark.parametrize(
    "shape",
    [
        *[(128, 2048, 2048), (250_007, 2048), (2, 16384, 16384)],
        *[(12288, 50257), (1_000_000, 576), (500_001, 1600), (2, 25001, 25001)],
    ],
)
def test_slots_are_made_and_updated_with_room_for_a_piece_and_no_copy(shape):
    step, gradient = stepping(jv.optim.Adam(slot_bits=8)), jax.ShapeDtypeStruct(shape, jnp.float32)
    plan = jv.debug.plan(step, gradient)
    making = jax.jit(step.init).lower(KEY, gradient).compile().memory_analysis()
    assert max(plan.temporaries, making.temp_size_in_bytes) < plan.slots / 8


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("placement", "shape"),
    [
        *[("single", (768, 50257)), ("single", (49152, 576)), ("single", (50257, 1600))],
        *itertools.product(["sharded", "slots"], [(50257, 768), (768, 50257)]),
        *itertools.product(["sharded", "slots"], [(49152, 576), (50257, 1600)]),
    ],
)
def test_a_language_models_table_takes_less_memory_than_with_floats(placement, shape):
    def loss(x):
        return (x[:, :1] * jnp.ones(shape[0]) @ jv.get_variable("w", shape)).mean()

    floats, codes = (planned(placement, bits, loss) for bits in (None, 8))
    # The pieces of a mirrored weight are gathered with their padding.
    padding = -shape[1] % 256 / shape[1] if placement == "slots" else 0
    assert moved(codes) <= (1.02 + padding) * moved(floats)
    assert codes.total < floats.total - 0.4 * floats.slots


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(x.shape[-1])(jnp.tanh(nn.Dense(4096)(x))), None


@pytest.mark.optimized
@pytest.mark.parametrize("placement", ["single", "sharded", "slots"])
def test_a_stack_of_flax_is_updated_a_layer_at_a_time_too(placement):
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": LAYERS}
    model = jv.from_flax(nn.scan(nn.remat(Layer), **axes)())
    floats, codes = (
        planned(placement, bits, lambda x: model(x, None)[0].mean()) for bits in (None, 8)
    )
    assert moved(codes) <= 1.02 * moved(floats)
    assert codes.total < floats.total - 0.5 * floats.slots

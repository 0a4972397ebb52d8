"""Random training programs give what plain JAX gives on one device.

`--programs N` draws N of them. A failure shows its seed, and the program that the seed draws.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.differential import plain
from tests.differential.programs import (
    as_float32,
    batches,
    draw,
    initial_weights,
    layer,
    optax_rule,
    rate,
    row_losses,
)
from tests.helpers import KEY, mirrored


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--programs")))


def make_optimizer(program):
    scale = program.loss_scale
    options = {
        "gradient_aggregation": program.aggregation,
        "accumulate": program.accumulate,
        "clip_norm": program.clip,
        "shard_slots": program.shard_slots,
        "loss_scale": jv.optim.DynamicLossScale(32.0, 2, 1) if scale == "dynamic" else scale,
    }
    if program.rule.startswith("optax"):
        return jv.optim.Optimizer(optax_rule(program), **options)
    options["lazy"] = program.lazy
    if program.rule == "adagrad":
        return jv.optim.Adagrad(rate(program), **options)
    return jv.optim.SGD(rate(program), 0.5 * (program.rule == "momentum"), **options)


def make_step(program):
    """One replica's step."""
    optimizer, average = make_optimizer(program), jv.creators.MovingAverage(plain.DECAY)
    weights = initial_weights(program)
    rules = {name: (*[None] * (weights[name].ndim - 1), "model") for name in program.partitioned}
    rules = {name: axes[name == "layers/w" :] for name, axes in rules.items()}
    stack = weights.pop("layers/w")

    def one_layer(hidden, start):
        return layer(hidden, jv.get_variable("w", initializer=start)), None

    def scanned(hidden):
        return jv.scan_layers("layers", one_layer, hidden, stack)[0]

    def loss(ids, x, y, mask):
        level = jv.get_variable("level", initializer=0.0, trainable=False, aggregation="mean")
        level.assign(0.9 * level + 0.1 * y.mean())
        handles = {name: jv.get_variable(name, initializer=x) for name, x in weights.items()}
        losses = row_losses(handles, ids, x, y, scanned)
        if program.loss == "masked":
            return jv.global_mean(losses, mask)
        return losses.sum() if program.loss == "sum" else losses.mean()

    def step(*batch):
        loss_fn = jv.remat(loss) if program.remat else loss
        weighs = (
            program.accumulate > 1 and program.loss == "masked" and program.aggregation != "sum"
        )
        options = (
            {"weight": batch[3].sum()} if weighs and (program.by_hand or program.remat) else {}
        )
        with jv.variable_scope("", reuse="auto"):
            if program.by_hand:
                gradients = jv.grad(lambda: optimizer.scale_loss(loss_fn(*batch)))()
                optimizer.apply_gradients(gradients, **options)
            else:
                optimizer.minimize(loss_fn, *batch, **options)
        if program.average:
            average.update()

    cast = program.cast and jv.creators.cast(program.half_dtype)
    lora = jv.creators.LoRA(2, 2 * plain.LORA_SCALE, "dense/w", freeze_rest=False)
    innermost_first = [
        program.cast_inside and cast,
        program.frozen and jv.creators.freeze(program.frozen),
        program.lora and lora,
        program.average and average,
        not program.cast_inside and cast,
        program.sharded and jv.creators.shard(program.sharded),
        rules and jv.creators.partition(rules),
    ]
    for creator in filter(callable, innermost_first):
        step = jv.with_creator(step, creator)
    return step


def run(program, store):
    """The initial values, and the state after all calls."""
    strategy = jv.get_strategy()
    if program.replicas:
        strategy = mirrored(program.replicas, program.tensor_parallel)
    step, stacks = make_step(program), batches(program)
    calls = list(zip(*stacks, strict=True))

    def train(*batch):
        strategy.run(step, strategy.distribute_batch(batch))

    if program.way == "run_steps":
        t, calls = jv.transform(lambda *stacks: strategy.run_steps(step, stacks)), [stacks]
    else:
        t = jv.transform(train)
    state = t.init(KEY, *calls[0])
    start = state.to_dict()
    if program.way in ("eager", "function"):
        call = jv.function(train, donate=program.donate) if program.way == "function" else train
        for batch in calls:
            call(*batch)
        return start, store.state
    apply = t.apply if program.way == "apply" else jax.jit(t.apply, donate_argnums=0)
    for batch in calls:
        state = jax.block_until_ready(apply(state, *batch)[1])
    return start, state


@pytest.mark.filterwarnings("ignore:`LoRA` does nothing")  # Its weight may be frozen already.
@pytest.mark.slow_after_first
def test_a_random_program_matches_plain_jax(seed, store):
    program = draw(seed)
    start, state = run(program, store)
    factors = {name: x for name, x in start.items() if name.startswith("dense/w/lora")}
    first = {**initial_weights(program), **factors}
    assert bool(factors) == (program.lora and "dense/w" not in program.frozen), program
    expected, found = as_float32(plain.train(program, first)), as_float32(state.to_dict())

    # Each replica rounds its own share of a half-precision gradient, so the allowance is a few
    # roundings of the largest step, and one of each stored weight. A factor of N exceeds it.
    moved = max(abs(expected[name] - x).max() for name, x in as_float32(first).items())
    rounding = float(jnp.finfo(program.half_dtype).eps) if program.is_half else 4e-6
    for name, value in expected.items():
        is_half = name.removeprefix("ema/").startswith(program.half_stored)
        atol = 4 * rounding * moved + 1e-6
        rtol = 2 * rounding if is_half else 1e-6
        np.testing.assert_allclose(found[name], value, rtol, atol, err_msg=f"{name} in {program}")

    for leaf in jax.tree.leaves(state):
        copies = {np.asarray(shard.data).tobytes() for shard in leaf.addressable_shards}
        assert len(copies) == 1 or not leaf.is_fully_replicated, program
    if seed % 50 == 49:
        jax.clear_caches()  # Or a long run keeps every program that it has compiled.

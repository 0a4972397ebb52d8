"""Full sharding, sharded slots and tensor parallelism: the same weights, in less memory."""

import contextlib
import functools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jaxvars as jv
from tests.helpers import KEY, compilations, mirrored

LAYERS, WIDTH, HIDDEN = 3, 64, 256
NUMBERS = np.random.default_rng(0)
BATCH = NUMBERS.integers(0, 200, 8), NUMBERS.normal(size=(8, WIDTH)).astype(np.float32)
RULES = {"*/up": (None, "model"), "*/down": ("model", None), "table": ("model", None)}
#: For each placement: the replicas, the devices in each, whether to shard, and to shard the slots.
PLACEMENTS = {
    "sharded": (4, 1, True, False),
    "padded": (3, 1, True, False),
    "slots": (4, 1, False, True),
    "tensor": (2, 2, False, False),
    "tensor alone": (1, 4, True, False),
    "tensor and slots": (2, 2, False, True),
    "both": (2, 2, True, False),
}


def block(x, up, down, gain):
    return x + (jnp.tanh((x * gain) @ up) @ down).astype(x.dtype)


def plain_loss(weights, ids, y):
    x = weights["table"][ids]
    for layer in zip(*(weights[f"layers/{name}"] for name in ("up", "down", "gain")), strict=True):
        x = block(x, *layer) @ weights["mix"]
    return ((x - y) ** 2).mean()


def loss(ids, y, form="scanned"):
    table, mix = jv.get_variable("table", (200, WIDTH)), jv.get_variable("mix", (WIDTH, WIDTH))

    def layer(x, _=None):
        up, down = jv.get_variable("up", (WIDTH, HIDDEN)), jv.get_variable("down", (HIDDEN, WIDTH))
        return block(x, up, down, jv.get_variable("gain", WIDTH, initializer=1.0)) @ mix, None

    x, layer = table[ids], layer if "kept" in form else jv.remat(layer)
    for number in range(LAYERS if "unrolled" in form else 0):
        with jv.variable_scope(f"layers/{number}"):
            x = layer(x)[0]
    if "scanned" in form:
        x = jv.scan_layers("layers", layer, x, length=LAYERS)[0]
    return ((x - y) ** 2).mean()


def training(
    placement, loss=loss, creators=(), rule=lambda **x: jv.optim.SGD(0.05, 0.9, **x), **options
):
    replicas, size, sharded, slots = PLACEMENTS.get(placement, (4, 1, False, False))
    strategy, optimizer = mirrored(replicas, size), rule(shard_slots=slots, **options)
    placing = [jv.creators.partition(RULES)] * (size > 1) + [jv.creators.shard()] * sharded
    step = functools.reduce(jv.with_creator, [*creators, *placing], optimizer.minimize)

    def train(*batch):
        return strategy.reduce(
            "mean", strategy.run(step, (loss, *strategy.distribute_batch(batch)))
        )

    return train


def by_optax(start, tx, batch, steps=3, loss=plain_loss):
    weights = jax.device_get(start)
    slots = tx.init(weights)
    for _ in range(steps):
        updates, slots = tx.update(jax.grad(loss)(weights, *batch), slots)
        weights = optax.apply_updates(weights, updates)
    return weights


def assert_close(state, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(state[name], value, rtol=1e-4, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("clip", [None, pytest.param(0.1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.slow_after_first
def test_every_placement_gives_one_devices_weights_and_compiles_once(placement, clip):
    batch = tuple(x[: 6 if placement == "padded" else 8] for x in BATCH)
    train = jv.transform(training(placement, clip_norm=clip))
    state, step = train.init(KEY, *batch), jax.jit(train.apply, donate_argnums=0)
    start = jax.device_get(state.trainable())
    with compilations() as compiled:
        for _ in range(3):
            state = jax.block_until_ready(step(state, *batch))[1]
    assert len(compiled) == 1
    tx = optax.chain(optax.clip_by_global_norm(clip or np.inf), optax.sgd(0.05, 0.9))
    assert_close(state, by_optax(start, tx, batch))
    assert start["layers/up"].tolist() == jv.transform(loss).init(KEY, *batch)["layers/up"].tolist()


@pytest.mark.slow
def test_training_moves_through_all_placements_in_a_store_and_ends_in_an_export(tmp_path):
    start = jv.transform(training("mirrored")).init(KEY, *BATCH)
    jv.checkpoint.save(tmp_path / "saved", start)
    for placement in ["both", "slots", "tensor", "sharded", "tensor and slots"]:
        with jv.Store() as store:
            jv.checkpoint.restore(tmp_path / "saved", store)
            training(placement)(*BATCH)
            jv.checkpoint.save(tmp_path / "saved", store)
    expected = by_optax(start.trainable(), optax.sgd(0.05, 0.9), BATCH, 5)
    assert_close(jv.checkpoint.load(tmp_path / "saved"), expected)
    state = jv.checkpoint.restore(
        tmp_path / "saved", jv.transform(training("both")).init(KEY, *BATCH)
    )
    assert_close(state, expected)
    jv.export.save(tmp_path / "export", state, {"loss": (loss, *BATCH)})
    exported = jv.export.load(tmp_path / "export")["loss"]
    np.testing.assert_allclose(exported(*BATCH), plain_loss(expected, *BATCH), rtol=1e-4)


def temporaries_per_layer(placement, make_loss, **options):
    """How the temporaries grow with depth, as a share of one layer's weights."""
    plans = [
        jv.debug.plan(jv.transform(training(placement, make_loss(layers), **options)), *BATCH)
        for layers in (8, 16)
    ]
    return (plans[1].temporaries - plans[0].temporaries) / (8 * 2 * WIDTH * 4096 * 4)


class Wide(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.Dense(WIDTH, use_bias=False)(nn.Dense(4096, use_bias=False)(x)), None


def wide_loss(form, layers):
    def layer(x, _=None):
        up, down = jv.get_variable("up", (WIDTH, 4096)), jv.get_variable("down", (4096, WIDTH))
        return block(x, up, down, 1), None

    def model(x):
        if form != "unrolled":
            return jv.scan_layers(
                "layers", layer if form == "kept" else jv.remat(layer), x, length=layers
            )
        for number in range(layers):
            with jv.variable_scope(f"layers/{number}"):
                x = jv.remat(layer)(x)[0]
        return x, None

    if form == "flax":
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        model = jv.from_flax(nn.scan(nn.remat(Wide), length=layers, **options)())
    return lambda ids, y: model(y)[0].sum()


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("scanned", {}),
        ("kept", {}),
        ("unrolled", {}),
        ("flax", {}),
        ("flax", {"creators": [jv.creators.cast("bfloat16")]}),
        ("scanned", {"clip_norm": 1.0, "loss_scale": "dynamic"}),
        ("scanned", {"accumulate": 2, "creators": [jv.creators.cast("float16")]}),
    ],
)
@pytest.mark.slow_after_first
def test_no_device_holds_all_layers_of_a_sharded_model_or_all_their_gradients(form, options):
    # Each of four devices has a quarter of a layer's gradient, and perhaps a clipped or cast copy.
    # Holding all layers' weights or gradients would add 1.
    assert temporaries_per_layer("sharded", functools.partial(wide_loss, form), **options) < 0.75


@pytest.mark.slow
@pytest.mark.parametrize("form", ["unrolled", "scanned kept", "unrolled kept"])
def test_other_forms_of_the_model_give_the_mirrored_weights(form):
    states = []
    for placement in ("mirrored", "both"):
        options = {"accumulate": 2, "loss_scale": 8.0}
        train = jv.transform(training(placement, functools.partial(loss, form=form), **options))
        state, step = train.init(KEY, *BATCH), jax.jit(train.apply)
        for _ in range(2):
            state = jax.block_until_ready(step(state, *BATCH))[1]
        states.append(state)
    assert_close(states[1], states[0].trainable())


@pytest.mark.optimized
def test_a_stack_that_was_cut_along_its_layers_is_cut_anew_and_not_gathered():
    strategy, optimizer = mirrored(4), jv.optim.SGD(0.1)
    start = NUMBERS.normal(size=(8, 30, 30)).astype(np.float32) / 6
    with strategy.scope():
        w = jv.variable(start, name="w", sharded=True)

    def total(w, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, jnp.asarray(w))[0].mean()

    def train(x):
        strategy.run(
            optimizer.minimize, (functools.partial(total, w), strategy.distribute_batch(x))
        )

    x = BATCH[1][:, :30]
    assert "all-to-all" in [row.kind for row in jv.debug.plan(jv.transform(train), x).traffic]
    train(x)
    np.testing.assert_allclose(w, start - 0.1 * jax.grad(total)(start, x), rtol=1e-5, atol=1e-7)


@pytest.mark.optimized
def test_sharded_slots_take_a_share_and_sharding_them_by_name_points_there(monkeypatch):
    monkeypatch.setattr("jaxvars._core.state.blocks.LIMIT", 4096)  # Even with --no-packing.
    plans = [jv.debug.plan(jv.transform(training(x)), *BATCH) for x in ("mirrored", "slots")]
    assert plans[1].weights == plans[0].weights
    # The slots of `mix` and of the gains are small, so they stay mirrored, as the step count does.
    small, large = 4 * (WIDTH + LAYERS) * WIDTH + 4, 4 * (200 + 2 * LAYERS * HIDDEN) * WIDTH
    assert [plan.slots for plan in plans] == [small + large, small + large // 4]
    with pytest.warns(UserWarning, match="pass `shard_slots=True`"):
        jv.transform(training("mirrored", creators=[jv.creators.shard("optimizer")])).init(
            KEY, *BATCH
        )


def test_a_predicate_that_leaves_a_weight_out_does_not_warn_of_its_slots():
    creators = [jv.creators.shard(lambda name: not name.startswith("table"))]
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(jv.transform(training("mirrored", creators=creators)).init, KEY, *BATCH)


def test_slots_are_sharded_for_weights_that_were_made_outside_the_strategy(store):
    start = NUMBERS.normal(size=(128, 64)).astype(np.float32)
    strategy, optimizer = mirrored(4), jv.optim.SGD(0.1, 0.9, shard_slots=True)
    w = jv.variable(start, name="w")
    for _ in range(2):
        strategy.run(optimizer.minimize, (lambda: (w**2).sum(),))
    assert store.state["optimizer/w/momentum"].addressable_shards[0].data.shape == (32, 64)
    tx = optax.sgd(0.1, 0.9)
    assert_close(store.state, by_optax({"w": start}, tx, (), 2, lambda x: (x["w"] ** 2).sum()))


def test_a_scanned_variable_with_no_other_axis_to_cut_is_cut_along_its_rows():
    def total(ids, y):
        w = jnp.asarray(jv.get_variable("w", (4096, 1)))
        return lax.scan(lambda x, row: (x * row, None), jnp.ones(1), w)[0].sum()

    state = jv.transform(training("sharded", total)).init(KEY, *BATCH)
    for name in ("w", "optimizer/w/momentum"):
        assert state[name].addressable_shards[0].data.shape == (1024, 1)


@pytest.mark.optimized
def test_an_initial_value_from_the_data_does_not_make_other_stacks_whole():
    def layer(x, _):
        scale = jv.variable(1.0, name="scale")
        with jv.init_scope():
            scale.assign(1 / x.std())
        return x * scale @ jv.get_variable("w", (WIDTH, WIDTH)), None

    def model(ids, y):
        return jv.scan_layers("layers", layer, y, length=5)[0].sum()

    init = jax.jit(jv.transform(training("sharded", model)).init)
    assert f"f32[5,{WIDTH},{WIDTH}]" not in init.lower(KEY, *BATCH).compile().as_text()


@pytest.mark.optimized
def test_a_plan_counts_a_collective_in_the_condition_of_a_loop():
    strategy = mirrored(2)

    def double(x):
        return lax.while_loop(lambda x: lax.psum(x.sum(), "replica") < 100, lambda x: 2 * x, x)

    step = jv.transform(lambda x: strategy.run(double, (strategy.distribute_batch(x),)))
    assert [row.kind for row in jv.debug.plan(step, BATCH[1]).traffic] == ["all-reduce"]


def test_slots_and_averages_follow_their_variable_and_no_part_is_whole():
    average = jv.creators.MovingAverage(0.9, match="*/up")
    state = jv.transform(training("both", creators=[average])).init(KEY, *BATCH)
    for name in ("layers/up", "optimizer/layers/up/momentum", "ema/layers/up"):
        assert state[name].addressable_shards[0].data.shape == (LAYERS, WIDTH // 2, HIDDEN // 2)
    assert "sharded /2, partitioned /2" in repr(state)


@pytest.mark.parametrize(
    ("partition", "message"),
    [
        (("model", None), r"Cannot partition 'w' of shape \(3, 4\): its axis 0 does not divide"),
        (("model",), "does not fit 'w'"),
        (("data", None), "The partition of 'w' must be"),
    ],
)
def test_a_partition_that_cannot_work_is_refused_by_name(partition, message):
    with mirrored(1, 2).scope(), pytest.raises(ValueError, match=message):
        jv.get_variable("w", (3, 4), partition=partition)


@pytest.mark.parametrize("library", ["linen", "logical", "own rules", "nnx"])
@pytest.mark.slow_after_first
def test_flaxs_metadata_counts_only_where_there_is_a_model_axis(library):
    def module():
        normal = nn.initializers.normal()
        if library == "nnx":
            options = {"out_sharding": (None, "model"), "eager_sharding": False}
            return nnx.Linear(4, 6, kernel_metadata=options, rngs=nnx.Rngs(0))
        if library == "logical":
            return nn.Dense(6, kernel_init=nn.with_logical_partitioning(normal, ("embed", "mlp")))
        if library == "own rules":
            init = nn.with_logical_partitioning(normal, ("embed", "mlp"), rules=[("mlp", "model")])
            return nn.Dense(6, kernel_init=init)
        return nn.Dense(6, kernel_init=nn.with_partitioning(normal, ("data", "model")))

    results = []
    for strategy, part in [(mirrored(2), (4, 6)), (mirrored(2, 2), (4, 3))]:
        with (
            jv.Store() as store,
            nn.logical_axis_rules([("mlp", "model")] * (library == "logical")),
        ):
            out = strategy.run(
                jv.from_flax(module()), (strategy.distribute_batch(BATCH[1][:, :4]),)
            )
        assert store.state["model/kernel"].addressable_shards[0].data.shape == part
        results.append(strategy.gather(out))
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-7)


def test_logical_names_are_not_resolved_without_a_model_axis():
    init = nn.with_logical_partitioning(nn.initializers.normal(), ("embed", "embed"))
    with nn.logical_axis_rules([("mlp", "model")]):
        assert jv.from_flax(nn.Dense(4, kernel_init=init))(jnp.ones(4)).shape == (4,)


def roll(x, w):
    return jnp.roll(x @ w, 3, axis=1)  # XLA does this with a permute.


HAZARDS = {
    "cond": lambda x, w: jv.cond(x[0, 0] > 0, lambda: roll(x, w), lambda: x @ w),
    "cond with the replica's number": lambda x, w: jv.cond(
        x[0, 0] > 0, lambda: roll(x, w) + lax.axis_index("replica"), lambda: x @ w
    ),
    "while": lambda x, w: jv.while_loop(
        lambda c: c[0] < 2 + (x[0, 0] > 0), lambda c: (c[0] + 1, roll(c[1], w)), (0, x)
    )[1],
    "cond in a scan": lambda x, w: jv.scan(
        lambda c, _: (jv.cond(x[0, 0] > 0, lambda: roll(c, w), lambda: c), None), x, length=2
    )[0],
    "psum": lambda x, w: lax.psum((x @ w).astype("bfloat16"), "replica"),
    "pmax": lambda x, w: lax.pmax((x @ w).astype("bfloat16"), "replica"),
    "psum_scatter": lambda x, w: lax.psum_scatter(
        (x @ w).astype("bfloat16"), "replica", tiled=True
    ),
    "ppermute": lambda x, w: lax.ppermute(x @ w, "replica", [(0, 1), (1, 0)]),
    "all_to_all": lambda x, w: lax.all_to_all(x @ w, "replica", 0, 1, tiled=True),
    "fft": lambda x, w: jax.grad(lambda h: jnp.fft.fft(h).real.var())(x @ w).round(2),
    "pure_callback": lambda x, w: jax.pure_callback(np.negative, x, x @ w),
    "callback in a cond": lambda x, w: jv.cond(
        x[0, 0] > 0, lambda: jax.pure_callback(np.negative, x, x @ w), lambda: x
    ),
    "psum in a custom derivative": lambda x, w: jax.nn.relu(
        lax.psum((x @ w).astype("float16"), "replica")
    ),
}


@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.slow_after_first
@pytest.mark.optimized
def test_what_xla_would_hang_or_abort_on_gives_the_mirrored_result(hazard):
    x, start = NUMBERS.integers(1, 4, (2, 8, 8)).astype(np.float32)
    x[4:] *= -1

    def step(x):
        return HAZARDS[hazard](x, jv.variable(start, name="w", partition=(None, "model")))

    results = []
    for strategy in (mirrored(2), mirrored(2, 2)):
        with jv.Store():
            results.append(
                strategy.gather(strategy.run(step, (strategy.distribute_batch(x),))).tolist()
            )
    assert results[0] == results[1]


def test_a_callback_runs_once_for_each_replica():
    strategy, seen = mirrored(2, 2), []

    def step(x):
        y = x * jv.variable(np.arange(4.0), name="w", partition=("model",))
        jax.debug.callback(lambda y: seen.append(float(y.sum())), y)
        jax.experimental.io_callback(lambda y: seen.append(-float(y.sum())), None, y)
        return y

    strategy.run(step, (strategy.distribute_values([1.0, 2.0]),))
    jax.effects_barrier()
    assert sorted(seen) == [-12, -6, 6, 12]


def test_a_callback_in_a_branch_runs_once_for_each_replica_that_takes_it():
    strategy, seen = mirrored(2, 2), []

    def step(x):
        def taken():
            jax.debug.callback(lambda x: seen.append(float(x)), x)
            return 2 * x, x > 0, jax.random.key(1)

        y, flag, key = jv.cond(x > 0, taken, lambda: (x, x > 0, jax.random.key(2)))
        return jnp.stack([y, flag, jax.random.key_data(key)[1]])[None]

    out = strategy.run(step, (strategy.distribute_values([1.0, -1.0]),))
    assert strategy.gather(out).tolist() == [[2, 1, 1], [-1, 0, 2]]
    jax.effects_barrier()
    assert seen == [1]


@pytest.mark.optimized
@pytest.mark.parametrize("placement", ["slots", "tensor", "both"])
@pytest.mark.slow_after_first
def test_row_updates_stay_on_rows(placement):
    def lookups(ids, y):
        return ((jv.get_variable("table", (20_000, WIDTH))[ids * 97] - y) ** 2).sum(1).mean()

    with (
        pytest.warns(UserWarning, match="does nothing")
        if placement != "slots"
        else contextlib.nullcontext()
    ):
        train = jv.transform(
            training(placement, lookups, rule=functools.partial(jv.optim.Adagrad, 0.1))
        )
        state, plan = train.init(KEY, *BATCH), jv.debug.plan(train, *BATCH)
    assert plan.temporaries + sum(row.bytes for row in plan.traffic) < 100_000

    def plain(weights, ids, y):
        return ((weights["table"][ids * 97] - y) ** 2).sum(1).mean()

    expected = by_optax(state.trainable(), optax.adagrad(0.1, eps=0), BATCH, 1, plain)
    assert_close(train.apply(state, *BATCH)[1], expected)

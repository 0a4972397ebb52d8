"""Sharded variables compute what mirrored ones do, and each device holds only its part."""

import collections
import contextlib
import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from tests.helpers import KEY, compilations, mirrored

RNG = np.random.default_rng(0)
IDS = RNG.integers(0, 101, (8, 3)).astype(np.int32)
TARGETS = RNG.normal(size=(8, 5)).astype(np.float32)
SHARD = jv.creators.shard()


def loss_fn(ids, y, constraint=None):
    table = jv.get_variable("table", (101, 6), constraint=constraint)
    kernel = jv.get_variable("kernel", (3, 6, 5))  # Cut along its second axis.
    penalty = 0.01 * (table**2).sum()
    logits = jnp.einsum("bij,ijk->bk", table[ids], kernel) + jv.get_variable("bias", (5,))
    return ((logits - y) ** 2).mean() + penalty


def transformed(step, strategy, *creators):
    def train(*batch):
        return strategy.reduce("mean", strategy.run(step, strategy.distribute_batch(batch)))

    for creator in creators:
        train = jv.with_creator(train, creator)
    return jv.transform(train)


def trained(t, steps=4):
    state, apply = t.init(KEY, IDS, TARGETS), jax.jit(t.apply, donate_argnums=0)
    for _ in range(steps):
        _, state = jax.block_until_ready(apply(state, IDS, TARGETS))
    return state


def assert_same(state, expected):
    values, expected = state.to_dict(), expected.to_dict()
    assert values.keys() == expected.keys()
    for name, value in values.items():
        np.testing.assert_allclose(value, expected[name], rtol=2e-4, atol=1e-6, err_msg=name)


def bytes_per_device(arrays):
    total = collections.Counter()
    for array in arrays:
        for shard in array.addressable_shards:
            total[shard.device] += shard.data.nbytes
    return max(total.values())


def largest_array(compiled):
    """The most elements of any float array in the program that one device runs."""
    shapes = re.findall(r"f32\[([\d,]+)\]", compiled.as_text())
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


OPTIMIZERS = {
    "adam": lambda: jv.optim.Adam(0.01),
    "clipped": lambda: jv.optim.Optimizer(
        optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1))
    ),
    "lamb": lambda: jv.optim.Optimizer(optax.lamb(0.01)),
    "adafactor": lambda: jv.optim.Optimizer(optax.adafactor(0.01, min_dim_size_to_factor=4)),
    "scaled": lambda: jv.optim.SGD(0.1, 0.9, accumulate=2, loss_scale="dynamic"),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow_after_first
def test_training_matches_one_replica(strategy, name):
    optimizer, average = OPTIMIZERS[name](), jv.creators.MovingAverage(0.5)

    def unit_rows(table):
        return table / jnp.maximum(1, 4 * jnp.linalg.norm(table, axis=1, keepdims=True))

    def step(ids, y):
        loss = optimizer.minimize(loss_fn, ids, y, unit_rows)
        average.update()
        return loss

    state = trained(transformed(step, strategy, average, SHARD))
    assert_same(state, trained(transformed(step, mirrored(1), average)))


def test_gradients_are_the_replicas_own_and_control_flow_works(strategy):
    def step(ids, y):
        def micro_step(_, __):
            gradients = jv.grad(jv.remat(loss_fn))(ids, y)
            norms.assign_add(optax.tree.norm(gradients))
            optimizer.apply_gradients(gradients)
            return None, None

        norms = jv.variable(0.0, name="norms", synchronization="on_read", aggregation="sum")
        jv.scan(micro_step, None, length=2)
        return y.sum()

    optimizer = jv.optim.SGD(0.1, 0.5)
    assert_same(trained(transformed(step, strategy, SHARD)), trained(transformed(step, strategy)))


def test_jax_differentiates_through_a_sharded_step(strategy):
    def gradient(*creators):
        t = transformed(loss_fn, strategy, *creators)
        return jax.jit(jax.grad(lambda s: t.apply(s, IDS, TARGETS)[0]))(t.init(KEY, IDS, TARGETS))

    assert_same(gradient(SHARD), gradient())


@pytest.mark.optimized
@pytest.mark.parametrize("rows", [4000, 4001])
@pytest.mark.parametrize("flax", [False, True])
@pytest.mark.slow_after_first
def test_no_device_ever_holds_a_whole_embedding_table(strategy, rows, flax):
    optimizer = jv.optim.Optimizer(optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1)))
    embed = jv.from_flax(nn.Embed(rows, 16)) if flax else None

    def loss(ids):
        if flax:
            return (embed(ids) ** 2).mean()
        table = jv.get_variable("table", (rows, 16))
        return (table[ids] ** 2).mean() + table[ids[0, 0]].sum() + 1e-4 * (table**2).sum()

    def train(batches):
        return strategy.run_steps(lambda ids: optimizer.minimize(loss, ids), (batches,))

    batches, t = np.stack([IDS, 7 * IDS]), jv.transform(jv.with_creator(train, SHARD))
    state = t.init(KEY, batches)
    whole = jv.transform(train).init(KEY, batches)
    assert_same(state, whole)
    assert bytes_per_device(jax.tree.leaves(state)) <= 0.3 * bytes_per_device(
        jax.tree.leaves(whole)
    )
    assert largest_array(jax.jit(t.apply).lower(state, batches).compile()) <= 0.3 * rows * 16


@contextlib.contextmanager
def peak_arrays():
    """Yields a list that gains the largest part of any live array, whenever XLA compiles."""
    before, peaks = set(map(id, known := jax.live_arrays())), []

    def measure(*_, **__):
        new = [array for array in jax.live_arrays() if id(array) not in before]
        peaks.extend(math.prod(array.sharding.shard_shape(array.shape)) for array in new)

    jax.monitoring.register_event_duration_secs_listener(measure)
    try:
        yield peaks
        measure()
    finally:
        jax.monitoring.unregister_event_duration_listener(measure)
        del known


@pytest.mark.optimized
@pytest.mark.parametrize("way", ["init", "init_from", "state", "function", "eager", "numpy"])
@pytest.mark.slow_after_first
def test_creation_never_puts_the_whole_on_one_device(strategy, store, way):
    rows = 5001 + 4 * len(way)  # A new shape each time, so that every step is compiled.
    values, optimizer = RNG.normal(size=(rows, 8)).astype(np.float32), jv.optim.Adam()

    def table():
        return jv.variable(values, name="t") if way == "numpy" else jv.get_variable("t", (rows, 8))

    def train():
        strategy.run(optimizer.minimize, (lambda: table()[IDS].sum(),))

    t = jv.transform(jv.with_creator(train, SHARD))
    with peak_arrays() as peaks:
        if way == "eager":
            with strategy.scope(), jv.variable_creator_scope(SHARD):
                table().scatter_add([3], 1.0)[IDS]
        elif way == "function":
            jv.function(jv.with_creator(train, SHARD))()
        else:
            state = t.init_from({"t": values} if way == "init_from" else {}, KEY)
            state = t.init_from(state, KEY) if way == "state" else state
        state = store.state if way in ("eager", "function") else state
    assert 0.2 * values.size < max(peaks) <= 0.3 * values.size
    if way in ("init_from", "numpy"):
        np.testing.assert_array_equal(state["t"], values)


@pytest.mark.optimized
@pytest.mark.parametrize("operation", "add sub mul div min max update".split())
def test_a_scatter_touches_only_its_rows(strategy, operation):
    start = RNG.uniform(1, 2, (1001, 4)).astype(np.float32)
    ids, updates = np.array([1000, 3, 3, -1, 1001, 700]), RNG.uniform(1, 2, (6, 4)).astype("f4")

    def step(ids, updates):
        getattr(jv.variable(start, name="v"), f"scatter_{operation}")(ids, updates)

    t = jv.transform(jv.with_creator(lambda *args: strategy.run(step, args), SHARD))
    state = t.init(KEY, ids, updates)
    compiled = jax.jit(t.apply).lower(state, ids, updates).compile()
    apply = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
    apply.update(min=np.minimum, max=np.maximum, update=lambda old, new: new)
    expected = start.copy()
    for row, update in zip(ids, updates, strict=True):
        if 0 <= row < len(start):
            expected[row] = apply[operation](expected[row], update)
    np.testing.assert_allclose(compiled(state, ids, updates)[1]["v"], expected, rtol=1e-6)
    assert largest_array(compiled) <= 0.3 * start.size


@pytest.mark.parametrize(
    "read",
    [
        lambda v, ids: jnp.asarray(v)[ids],
        lambda v, ids: jnp.take(v, ids, axis=0),
        lambda v, ids: jnp.asarray(v)[ids[0]],
        lambda v, ids: jnp.stack([v.max(), v.min(), v.sum(), (v < 0).all(), (v > 0).any()]),
        lambda v, ids: v.max(0) + v.sum(1)[:2],
        lambda v, ids: (v * ids[0]).T,
    ],
)
@pytest.mark.slow_after_first
def test_reads_give_what_jax_gives_for_the_whole(strategy, read):
    values = -1 - jnp.arange(22.0).reshape(11, 2)
    ids = jnp.array([[0, 10], [-1, 11], [5, 5], [-12, 3]])
    with strategy.scope(), jv.variable_creator_scope(SHARD):
        v = jv.variable(values)
    results = strategy.run(read, (v, strategy.distribute_values(list(ids))))
    for result, own in zip(results.values, ids, strict=True):
        np.testing.assert_array_equal(result, read(values, own))


def test_writes_follow_the_rules_of_mirrored_variables(strategy):
    with strategy.scope(), jv.variable_creator_scope(SHARD):
        total = jv.variable(np.zeros(7, np.int32), name="total", aggregation="sum")
        plain = jv.variable(np.zeros(7, np.int32), name="plain")
    ids = strategy.distribute_values([[0], [6], [6], [2]])
    strategy.run(lambda ids: total.scatter_add(ids, 1).assign_add(jnp.arange(7) == ids), (ids,))
    assert total.tolist() == [2, 0, 2, 0, 0, 0, 4]
    assert plain.assign(np.arange(7)).assign_add(total).tolist() == [2, 1, 4, 3, 4, 5, 10]
    with pytest.raises(ValueError, match=r"'plain'.*may differ"):
        strategy.run(lambda ids: plain.scatter_add(ids, 1), (ids,))
    with pytest.raises(ValueError, match="cannot be sharded"):
        jv.variable([0.0], synchronization="on_read", sharded=True)


def test_slots_and_colocated_variables_follow(strategy):
    with strategy.scope(), jv.variable_creator_scope(jv.creators.shard("table")):
        table, bias = jv.get_variable("table", (8, 2)), jv.get_variable("bias", (8,))
    with strategy.colocate_vars_with(table):
        counts = jv.get_variable("counts", (8,), jnp.int32)
    with jv.variable_creator_scope(SHARD), strategy.colocate_vars_with(bias):
        other = jv.get_variable("other", (8,))
    optimizer = jv.optim.Adam()
    optimizer.minimize(lambda: table.sum() + bias.sum())
    variables = [optimizer.get_slot(table, "m"), counts, optimizer.get_slot(bias, "m"), other]
    assert [len(v.read_value().addressable_shards[0].data) for v in variables] == [2, 2, 8, 8]
    assert [v.sharded for v in variables] == [True, True, False, False]


def test_a_state_moves_between_placements_and_compiles_once(strategy):
    def step(ids, y):
        return optimizer.minimize(loss_fn, ids, y)

    optimizer = jv.optim.Adam(0.01)
    t = transformed(step, strategy, SHARD)
    state = moved = trained(t)

    def mirror(next_creator, **kwargs):
        return next_creator(**kwargs, sharded=False)

    for replicas, creators, rows in [(2, [], 51), (4, [mirror], 101), (4, [SHARD], 26)]:
        moved = transformed(step, mirrored(replicas), *creators).init_from(moved, KEY, IDS, TARGETS)
        assert_same(moved, state)
        shapes = [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(moved)]
        assert (shapes.count((rows, 6)) == 3) or (rows == 101 and (26, 6) not in shapes)
    apply = jax.jit(t.apply, donate_argnums=0)
    _, state = jax.block_until_ready(apply(state, IDS, TARGETS))
    states = [state, moved, state.replace({"table": np.ones((101, 6))})]
    states[0] = jax.tree.map(jnp.copy, state)
    with compilations() as seen:
        for state in states:
            jax.block_until_ready(apply(state, IDS, TARGETS))
    assert seen == []


def test_padding_never_reaches_a_gradient(strategy):
    values = np.arange(1, 23, dtype=np.float32).reshape(11, 2)
    with strategy.scope():
        v, scale = jv.variable(values, sharded=True), jv.variable(1.0, name="scale")
    total = lambda: strategy.reduce("mean", strategy.run(lambda: (scale * jnp.log(v)).sum()))  # noqa: E731
    assert jv.grad(total)()["scale"] == pytest.approx(np.log(values).sum())


def test_eager_use_takes_any_operand_and_compiles_once(strategy):
    with strategy.scope():
        v = jv.variable(np.zeros(7, np.uint8), sharded=True)
    v.assign(jax.device_put(jnp.arange(7), jax.devices()[1]))[0]
    with compilations() as seen:
        rows = [v[row] for row in (1, 5, -1)]
    assert (seen, [int(row) for row in rows]) == ([], [1, 5, 6])


ROWS = jnp.array([1, 6, 6, 99])
ON_ROWS = {
    "apply": lambda x: x.at[ROWS[:2]].apply(jnp.sqrt),
    "power": lambda x: x.at[ROWS[:2]].power(2),
    "clipped set": lambda x: x.at[ROWS[3:]].set(-1, mode="clip"),
    "clipped subtract": lambda x: x.at[ROWS].subtract(1, mode="clip"),
    "filled lookup": lambda x: x + x.at[ROWS].get(mode="fill", fill_value=7).sum(0),
    "relu": lambda x: jax.nn.relu(x - 9),
    "checkpoint": jax.checkpoint(lambda x: x / x.sum()),
}


@pytest.mark.parametrize("name", ON_ROWS)
@pytest.mark.slow_after_first
def test_every_parameter_of_an_operation_is_honoured(strategy, name):
    start = jnp.arange(1.0, 23).reshape(11, 2)
    with strategy.scope():
        v = jv.variable(start, name="v", sharded=True)
    strategy.run(lambda: v.assign(ON_ROWS[name](v.read_value())))
    np.testing.assert_allclose(v, ON_ROWS[name](start), rtol=1e-6)

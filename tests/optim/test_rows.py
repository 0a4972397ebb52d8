"""Tables are updated by rows, with the numbers that plain JAX and NumPy give."""

import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxvars as jv
from tests.helpers import KEY, devices, mirrored

ROWS, WIDTH = 1201, 6
TABLE = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)
#: Three batches. Ids repeat within a replica, between replicas and between steps.
IDS = np.array(
    [[3, 3, 1200, 7, 0, 3, 7, 9], [5, 3, 5, 8, 8, 600, 601, 0], [9, 1, 1, 1, 2, 3, 4, 7]]
)
BAD = np.array([[3, ROWS, -1, 7, -ROWS - 5, 3, 2 * ROWS, 9]] * 2)


def trainer(optimizer, loss, replicas=0, creators=(), table=TABLE, **declared):
    strategy = mirrored(replicas) if replicas else jv.get_strategy()

    def with_table(ids):
        return loss(jv.get_variable("table", initializer=table, **declared), ids)

    for creator in creators:
        with_table = jv.with_creator(with_table, creator)
    return lambda ids: strategy.run(
        optimizer.minimize, (with_table, strategy.distribute_batch(ids))
    )


def train(step, batches=IDS):
    t = jv.transform(step)
    state, apply = t.init(KEY, batches[0]), jax.jit(t.apply, donate_argnums=0)
    for ids in batches:
        state = jax.block_until_ready(apply(state, ids)[1])
    return state


def plain(tx, loss, batches=IDS):
    @jax.jit
    def step(table, slots, ids):
        updates, slots = tx.update(jax.grad(loss)(table, ids), slots, table)
        return table + updates, slots

    table, slots = TABLE, tx.init(TABLE)
    for ids in batches:
        table, slots = step(table, slots, ids)
    return table


def path(step, ids=IDS[0]):
    return jv.debug.update_paths(step, ids)["table"]


def waves(table, ids):
    return jnp.sin(table[ids] * jnp.arange(1, WIDTH + 1)).sum(-1).mean()


def scanned(scan, table, ids):
    return scan(lambda total, i: (total + jnp.sin(table[i]).sum(), None), 0.0, ids)[0] / len(ids)


#: Each takes `jv` or `jax`, for its transformations.
LOOKUPS = {
    "several": lambda _, t, ids: (t[ids] * jnp.take(t, ids // 2, axis=0)).mean(),
    "a grid of ids": lambda _, t, ids: jnp.sin(t[jnp.stack([ids, ids // 3], 1)[:, None]]).mean(),
    "narrow ids": lambda _, t, ids: waves(t, ids.astype(jnp.uint8)),
    "part of a row": lambda _, t, ids: jnp.sin(t[ids, 1:4]).mean() + t[ids, ids % WIDTH].mean(),
    "a constant": lambda _, t, ids: (t[ids] @ t[4]).mean() + (t[-2, 1] * ids).mean(),
    "a constant target": lambda _, t, ids: (t[ids] @ jax.lax.stop_gradient(t[...]).T).mean(),
    "vmap": lambda m, t, ids: m.vmap(lambda i: jnp.sin(t[i]).sum())(ids).mean(),
    "remat": lambda m, t, ids: m.remat(lambda i: m.remat(lambda: waves(t, i // 2))() * 3)(ids),
    "ids from rows": lambda m, t, ids: m.remat(lambda: waves(t, t[ids].argmax(1)))(),
    "scan": lambda m, t, ids: scanned(getattr(m, "lax", m).scan, t, ids),
    "scan in remat": lambda m, t, ids: m.remat(
        lambda: scanned(getattr(m, "lax", m).scan, t, ids)
    )(),
}


@pytest.mark.parametrize("case", LOOKUPS)
@pytest.mark.slow_after_first
def test_each_way_to_look_up_takes_the_row_path(case):
    step = trainer(jv.optim.SGD(0.5), lambda t, ids: LOOKUPS[case](jv, t, ids), replicas=2)
    assert path(step).path == "rows"
    expected = plain(optax.sgd(0.5), lambda t, ids: LOOKUPS[case](jax, t, ids))
    np.testing.assert_allclose(train(step)["table"], expected, atol=2e-5)


@pytest.mark.parametrize(
    "take",
    [
        lambda t, ids: jnp.asarray(t)[ids],
        lambda t, ids: jnp.asarray(t)[ids, 2:],
        lambda t, ids: jnp.nan_to_num(jnp.take(t, ids, 0), nan=7.0),
        lambda t, ids: jnp.take(t, ids, 0, mode="clip"),
        lambda t, ids: jnp.take(t, ids, 0, mode="wrap"),
        lambda t, ids: t.at[ids, 1].get(mode="fill", fill_value=2.0),
        lambda t, ids: jax.vmap(jnp.asarray(t).__getitem__)(ids),
        lambda t, ids: jnp.asarray(t)[ids[1]],
    ],
)
@pytest.mark.slow_after_first
def test_bad_ids_do_what_they_do_in_plain_jax(take):
    def loss(table, ids):
        return jnp.sin(take(table, ids)).sum()

    step = trainer(jv.optim.Adagrad(0.5, clip_norm=1.0), loss)
    assert path(step).path == "rows"
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.5, eps=0.0))
    np.testing.assert_allclose(train(step, BAD)["table"], plain(tx, loss, BAD), atol=1e-5)
    np.testing.assert_allclose(jv.function(step)(BAD[0]), jax.jit(loss)(TABLE, BAD[0]), rtol=1e-5)


def compiled(step):
    t = jv.transform(step)
    return jax.jit(t.apply, donate_argnums=0).lower(t.init(KEY, IDS[0]), IDS[0]).compile()


def largest_exchange(step):
    lines = re.findall(
        r"= (.*?) (?:all-\w+|reduce-scatter|collective-permute)", compiled(step).as_text()
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(lines))
    return max(np.prod(list(map(int, shape.split(",")))) for shape in shapes)


@pytest.mark.optimized
@pytest.mark.parametrize(("replicas", "shard"), [(0, False), (4, False), (4, True)])
@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.slow_after_first
def test_a_step_makes_no_temporary_of_the_tables_size(replicas, shard, hard):
    large = np.zeros((40_000, WIDTH), np.float32)
    options = {"clip_norm": 1.0, "loss_scale": "dynamic", "lazy": True}
    optimizer = jv.optim.Adam(**options) if hard else jv.optim.SGD(0.1)
    creators = [*[jv.creators.shard()] * shard, *[jv.creators.cast(jnp.float16)] * hard]

    def loss(table, ids):
        return jv.remat(lambda: waves(table, ids))() if hard else table[ids].sum()

    step = trainer(optimizer, loss, replicas, creators, large)
    assert compiled(step).memory_analysis().temp_size_in_bytes < large.nbytes / 20
    assert not replicas or largest_exchange(step) < 40 * WIDTH


@pytest.mark.optimized
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize(
    ("make", "tx", "declared", "reason"),
    [
        (lambda: jv.optim.SGD(0.5, 0.9), optax.sgd(0.5, 0.9), {}, "may change rows"),
        (lambda: jv.optim.Optimizer(optax.lars(0.5)), optax.lars(0.5), {}, "may change rows"),
        (
            lambda: jv.optim.SGD(0.5, accumulate=3),
            optax.MultiSteps(optax.sgd(0.5), 3),
            {},
            "accumulated",
        ),
        (
            lambda: jv.optim.SGD(0.5),
            optax.chain(optax.sgd(0.5), optax.keep_params_nonnegative()),
            {"constraint": lambda table: jnp.maximum(table, 0)},
            "constraint",
        ),
    ],
)
@pytest.mark.slow_after_first
def test_a_dense_update_still_exchanges_only_rows(make, tx, declared, reason, shard):
    step = trainer(make(), waves, 4, [jv.creators.shard()] * shard, **declared)
    assert path(step).path == "dense"
    assert reason in path(step).reason
    assert largest_exchange(step) < 40 * WIDTH
    np.testing.assert_allclose(train(step)["table"], plain(tx, waves), atol=1e-5)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda t, ids: jnp.sin(t[ids] @ t.T).mean(), "whole, for the `transpose` at .*test_rows"),
        (lambda t, ids: waves(t, jnp.repeat(ids, 200)), "1,600 lookups .* 1,201 rows"),
        (lambda t, ids: jnp.sin(t * ids.mean()).mean(), "does not look up"),
    ],
)
def test_a_table_that_rows_do_not_suit_is_dense_and_says_why(loss, reason):
    step = trainer(jv.optim.SGD(0.5), loss)
    assert path(step).path == "dense"
    assert re.search(reason, path(step).reason)
    np.testing.assert_allclose(train(step)["table"], plain(optax.sgd(0.5), loss), atol=1e-5)


def by_hand(rule, table, groups):
    """Updates one row at a time, and only those that a group of micro-batches names."""
    table, slots = table.astype(np.float64), {}
    for t, group in enumerate(groups, 1):
        factors = np.arange(1, WIDTH + 1)
        for row, count in zip(*np.unique(group, return_counts=True), strict=True):
            g = count * np.cos(table[row] * factors) * factors / np.size(group)
            a, b = slots.get(row, (0.0, float(rule == "rmsprop")))
            if rule == "momentum":
                a = 0.9 * a + g
                table[row] -= 0.1 * a
            elif rule == "rmsprop":
                b = 0.9 * b + 0.1 * g * g
                a = 0.5 * a + 0.1 * g / np.sqrt(b + 1e-10)
                table[row] -= a
            else:
                a, b = 0.9 * a + 0.1 * g, 0.999 * b + 0.001 * g * g
                table[row] -= 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * a / (np.sqrt(b) + 1e-8)
            slots[row] = a, b
    return table


LAZY = {
    "momentum": lambda **options: jv.optim.SGD(0.1, 0.9, lazy=True, **options),
    "rmsprop": lambda **options: jv.optim.RMSProp(0.1, momentum=0.5, lazy=True, **options),
    "adam": lambda **options: jv.optim.Adam(0.1, lazy=True, **options),
}


@pytest.mark.parametrize("rule", LAZY)
@pytest.mark.parametrize(("replicas", "shard"), [(0, False), (4, False), (4, True)])
@pytest.mark.slow_after_first
def test_a_lazy_rule_changes_only_the_rows_looked_up(rule, replicas, shard):
    step = trainer(LAZY[rule](), waves, replicas, [jv.creators.shard()] * shard)
    assert path(step).path == "rows"
    np.testing.assert_allclose(train(step)["table"], by_hand(rule, TABLE, IDS), atol=2e-5)


@pytest.mark.parametrize(("rows", "accumulate"), [(7, 1), (50, 1), (50, 2), (ROWS, 2)])
def test_a_lazy_rule_is_lazy_on_the_dense_path_too(rows, accumulate):
    batches = np.concat([IDS, IDS[:1] + 1]) % rows
    step = trainer(LAZY["momentum"](accumulate=accumulate), waves, 2, table=TABLE[:rows])
    expected = by_hand("momentum", TABLE[:rows], batches.reshape(-1, 8 * accumulate))
    np.testing.assert_allclose(train(step, batches)["table"], expected, atol=2e-5)


@pytest.mark.parametrize("shard", [False, True])
def test_a_skipped_step_changes_no_row_and_clipping_counts_all_variables(shard):
    def loss(table, ids, gain=None):
        gain = jv.get_variable("gain", initializer=2.0) if gain is None else gain
        return waves(table, ids) * gain * jnp.where((ids == 601).any(), jnp.inf, 1)

    optimizer = jv.optim.SGD(0.5, clip_norm=0.25, loss_scale=128.0)
    state = train(trainer(optimizer, loss, 4, [jv.creators.shard()] * shard))
    table, gain = TABLE, 2.0
    for ids in IDS[::2]:
        gradients = jax.grad(loss, (0, 2))(table, ids, gain)
        factor = 0.5 * 0.25 / optax.tree.norm(gradients)
        table, gain = table - factor * gradients[0], gain - factor * gradients[1]
    chex.assert_trees_all_close(state.trainable(), {"table": table, "gain": gain}, atol=1e-5)
    assert state["optimizer/iterations"] == 2


@pytest.mark.optimized
@pytest.mark.parametrize("aggregation", ["mean", "sum"])
def test_indexed_slices_of_replicas_take_the_row_path(aggregation):
    strategy, optimizer = mirrored(4), jv.optim.SGD(1.0, 0.5, gradient_aggregation=aggregation)

    def step(ids):
        def replica(ids):
            jv.get_variable("table", initializer=TABLE)
            values = jnp.ones((len(ids), WIDTH)) * ids[:, None]
            optimizer.apply_gradients({"table": jv.IndexedSlices(ids, values)})

        strategy.run(replica, (strategy.distribute_batch(ids),))

    expected, momentum = TABLE.copy(), np.zeros(ROWS)
    for ids in IDS:
        rows, counts = np.unique(ids, return_counts=True)
        momentum[rows] = 0.5 * momentum[rows] + rows * counts / (4 if aggregation == "mean" else 1)
        expected[rows] -= momentum[rows, None]
    assert path(step).path == "rows"
    assert largest_exchange(step) < 40 * WIDTH
    np.testing.assert_allclose(train(step)["table"], expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "embed",
    [
        lambda: nn.Embed(ROWS, WIDTH),
        lambda: nn.remat(nn.Embed)(ROWS, WIDTH, dtype=jnp.bfloat16),
        lambda: nnx.Embed(ROWS, WIDTH, rngs=nnx.Rngs(0)),
    ],
)
@pytest.mark.slow_after_first
def test_flax_embeddings_take_the_row_path(embed):
    model, optimizer = jv.from_flax(embed()), jv.optim.SGD(1.0)

    def step(ids):
        return optimizer.minimize(lambda: model(ids).astype(float).sum())

    assert jv.debug.update_paths(step, IDS[0])["model/embedding"].path == "rows"
    start = jv.transform(step).init(KEY, IDS[0])["model/embedding"]
    counts = np.bincount(IDS.ravel(), minlength=ROWS)[:, None]
    np.testing.assert_allclose(train(step)["model/embedding"], start - counts, atol=1e-5)


def test_a_frequent_id_counts_in_full_in_half_precision():
    ids = np.zeros((1, 1000), int)
    step = trainer(
        jv.optim.SGD(1.0), lambda t, i: t[i].sum(), table=jnp.zeros_like(TABLE, "bfloat16")
    )
    assert train(step, ids)["table"][:2, 0].tolist() == [-1000, 0]


def test_a_step_on_the_row_path_can_be_differentiated():
    t = jv.transform(trainer(jv.optim.SGD(0.5), waves))
    state = t.init(KEY, IDS[0])

    def after_a_step(table):
        return waves(t.apply(state.replace({"table": table}), IDS[0])[1]["table"], IDS[2])

    def expected(table):
        return waves(table - 0.5 * jax.grad(waves)(table, IDS[0]), IDS[2])

    gradients = (jax.jit(jax.grad(fn))(TABLE) for fn in (after_a_step, expected))
    np.testing.assert_allclose(*gradients, atol=1e-4)


@pytest.mark.parametrize("check_vma", [False, True])
def test_the_row_path_works_under_the_callers_own_axis(check_vma):
    optimizer = jv.optim.Adagrad(0.5)

    def replica(ids):
        optimizer.minimize(lambda: waves(jv.get_variable("table", initializer=TABLE), ids))

    t, P = jv.transform(replica, axis_name="data"), jax.sharding.PartitionSpec
    mesh = jax.sharding.Mesh(np.array(devices(2)), ("data",))
    apply = jax.shard_map(
        t.apply, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma
    )
    state = jax.jit(apply)(t.init(KEY, IDS[0, :4]), IDS[0])[1]
    expected = plain(optax.adagrad(0.5, eps=0.0), waves, IDS[:1])
    np.testing.assert_allclose(state["table"], expected, atol=1e-5)


def test_a_lazy_rule_stays_lazy_when_the_whole_table_is_only_reported():
    table, optimizer = jv.variable(np.zeros((5000, 1)), name="t"), jv.optim.SGD(1.0, 0.9, lazy=True)
    for row in (0, 1):
        optimizer.minimize(lambda row=row: (table[row][0], (table**2).sum()), has_aux=True)
    assert table[:3, 0].tolist() == [-1, -1, 0]


def test_a_traced_scalar_past_the_end_of_a_sharded_table_trains_no_row(strategy):
    with strategy.scope():
        table = jv.variable(np.zeros((5000, 1)), name="t", sharded=True)
    ids = strategy.distribute_values([1, 2, 3, 9000])
    strategy.run(jv.optim.SGD(1.0).minimize, (lambda i: table[i][0], ids))
    assert np.asarray(table)[:, 0].tolist() == [0, -0.25, -0.25, -0.25] + [0] * 4996

"""Nothing is narrowed before it is summed, scaled or looked up."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import confusion_matrix

import jaxvars as jv
from tests.helpers import KEY, mirrored

HALVES = [jnp.float16, jnp.bfloat16]
CLIPPING = {
    "clip_norm": lambda: jv.optim.Optimizer(optax.sgd(1.0), clip_norm=1),
    "chain": lambda: jv.optim.Optimizer(optax.chain(optax.clip_by_global_norm(1), optax.sgd(1.0))),
    "named": lambda: jv.optim.SGD(1.0, clip_norm=1),
}


@pytest.mark.parametrize("name", CLIPPING)
def test_a_norm_that_float16_cannot_square_still_clips(name):
    w = jv.variable(jnp.zeros(4, jnp.float16), name="w")
    CLIPPING[name]().minimize(lambda: (200 * w).sum())
    assert w.tolist() == [-0.5] * 4


def test_the_slots_of_an_optax_rule_keep_growing_beside_half_weights():
    w, optimizer = jv.variable(jnp.bfloat16(0), name="w"), jv.optim.Optimizer(optax.adagrad(1, 0))
    jv.scan(lambda *_: (None, optimizer.minimize(lambda: 1 * w)), None, length=1000)
    assert optimizer.get_slot(w, "sum_of_squares") == 1000


@pytest.mark.parametrize("form", ["dense", "sparse", "per replica"])
def test_a_given_gradient_is_unscaled_before_it_meets_a_float16_weight(strategy, form):
    w, big = jv.variable(jnp.zeros(1, jnp.float16), name="w"), jnp.float16([2**15])
    given = {
        "dense": jnp.float32([2**17]),
        "sparse": jv.IndexedSlices(jnp.zeros(4, int), jnp.tile(big, 4)),
        "per replica": strategy.distribute_values([big] * 4),
    }
    optimizer = jv.optim.SGD(1.0, loss_scale=2**16, gradient_aggregation="sum")
    optimizer.apply_gradients({"w": given[form]})
    assert w.tolist() == [-2]


LOOKUPS = {
    "index": lambda ids: jv.get_variable("table", (5000, 2), initializer=0.0)[ids],
    "flax": jv.from_flax(nn.Embed(5000, 2, embedding_init=nn.initializers.zeros)),
    "remat": jv.from_flax(nn.remat(nn.Embed)(5000, 2, embedding_init=nn.initializers.zeros)),
    "scan": lambda ids: jv.scan(lambda _, x: (None, LOOKUPS["index"](x)), None, ids[None])[1],
}


@pytest.mark.parametrize(("replicas", "sharded"), [(1, False), (4, False), (4, True)])
@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.slow_after_first
def test_a_frequent_id_gets_its_whole_gradient_under_cast(store, lookup, replicas, sharded):
    strategy, optimizer = mirrored(replicas), jv.optim.SGD(1.0)

    def loss(ids):
        return LOOKUPS[lookup](ids)[..., 0].astype(jnp.float32).mean()

    for creator in [jv.creators.cast("bfloat16"), *[jv.creators.shard()] * sharded]:
        loss = jv.with_creator(loss, creator)
    strategy.run(optimizer.minimize, (loss, strategy.distribute_batch(np.full(4096, 3))))
    (table,) = store.state.trainable().values()
    assert (table[3].tolist(), abs(table).sum()) == ([-1, 0], 1)


@pytest.mark.optimized
def test_a_cast_lookup_still_exchanges_only_rows_of_a_sharded_table(strategy):
    def train(ids):
        step = (lambda ids: LOOKUPS["index"](ids).sum(), strategy.distribute_batch(ids))
        strategy.run(jv.optim.SGD(1.0).minimize, step)

    train = jv.with_creator(
        jv.with_creator(train, jv.creators.cast("bfloat16")), jv.creators.shard()
    )
    t, ids = jv.transform(train), np.arange(8)
    assert "[5000,2]" not in jax.jit(t.apply).lower(t.init(KEY, ids), ids).compile().as_text()


@pytest.mark.parametrize("dtype", HALVES)
def test_a_bias_gets_its_whole_gradient_under_cast(dtype):
    def loss():
        return (jnp.zeros((4096, 2), dtype) + jv.get_variable("b", (2,))).astype("float32").mean()

    assert jv.grad(jv.with_creator(loss, jv.creators.cast(dtype)))()["b"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("dtype", HALVES)
def test_a_scatter_sums_a_rows_updates_before_it_rounds(dtype):
    v = jv.variable(jnp.zeros(3, dtype), name="v")
    assert v.scatter_add(np.arange(8192) % 2, 1).tolist() == [4096, 4096, 0]


def test_a_scatters_total_may_exceed_float16_where_its_result_does_not():
    v = jv.variable(jnp.float16([-60000]), name="v")
    assert v.scatter_add([0, 0], 40000).tolist() == [20000]


class Cell(nn.Module):
    @nn.compact
    def __call__(self, carry, index):
        return carry, nn.Embed(4, 1)(index)


SCANNED_EMBED = jv.from_flax(
    nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False})()
)


def through_scans(w):
    def twice(total, _):
        return total + w.astype("float32") + jax.lax.scan(once, 0.0, length=2047)[0], None

    def once(total, _):
        return total + w.astype("float32"), None

    return jax.lax.scan(twice, 0.0, length=2)[0] / 4096


SCANS = {
    "flax": lambda: SCANNED_EMBED(None, jnp.zeros(4096, int))[1].astype("float32").mean(),
    "nested": lambda: through_scans(jv.get_variable("w", ()).read_value()),
}


@pytest.mark.parametrize("name", SCANS)
def test_every_iteration_of_a_scan_counts_in_a_cast_weights_gradient(strategy, name):
    gradients = strategy.run(jv.grad(jv.with_creator(SCANS[name], jv.creators.cast("bfloat16"))))
    assert [x.sum() for x in strategy.local_results(gradients)[3].values()] == [1]


REPEATED = {**SCANS, "lookup": lambda: LOOKUPS["index"](np.full(2048, 3)).astype("float32").mean()}


@pytest.mark.parametrize("name", REPEATED)
def test_your_own_gradient_of_a_recording_counts_every_use(name):
    def step():
        call = jv.record(jv.with_creator(REPEATED[name], jv.creators.cast("bfloat16")))
        return jax.grad(call)(call.weights())

    assert [x.sum() for x in jv.function(step)().values()] == [1]


def test_replicas_sum_half_floats_before_they_round(strategy):
    parts = strategy.distribute_values(list(jnp.float16([60000, 60000, -60000, -59008])))
    assert strategy.reduce("sum", parts) == 992
    inside = strategy.run(lambda x: jv.get_replica_context().all_reduce("sum", x), (parts,))
    assert (inside.values[3], inside.values[3].dtype) == (992, jnp.float16)
    rows = strategy.distribute_batch(jnp.float16([40000, -39968] * 4))
    assert strategy.reduce("sum", rows, axis=0) == 128


def test_a_mean_scatter_divides_after_it_is_widened(strategy):
    with strategy.scope():
        v = jv.variable(jnp.zeros(1, jnp.float16), name="v", aggregation="mean")
    strategy.run(lambda: v.scatter_add([0], 2**-24))  # The least float16.
    assert v.tolist() == [2**-24]


@pytest.mark.parametrize("weight", [1001, 2**30, 1001.0, 0.1])
@pytest.mark.slow_after_first
def test_a_confusion_matrix_of_many_weighted_rows_is_right(weight):
    labels, weights = np.arange(1000 if weight == 2**30 else 200_000) % 100 == 0, weight
    matrix = jv.metrics.ConfusionMatrix(2)
    matrix.update(labels, 0 * labels, weights)
    expected = confusion_matrix(labels, 0 * labels, sample_weight=np.full(len(labels), weights))
    np.testing.assert_allclose(matrix.result(), expected, rtol=1e-6 * isinstance(weight, float))


def test_an_auc_of_many_weighted_rows_is_right():
    scores = np.repeat([0.9, 0.1, 0.5], [300_000, 100_000, 10])
    auc = jv.metrics.AUC()
    auc.update(scores != 0.5, scores, 0.1)
    assert auc.result() == pytest.approx(0.75, abs=1e-5)


def test_metrics_compare_and_subtract_their_inputs_at_full_width():
    class Gap(jv.metrics.Sum):
        def measure(self, labels, predictions, weights):
            return {"total": (weights * abs(labels - predictions)).sum()}

    gap, accuracy, error = Gap(), jv.metrics.Accuracy(), jv.metrics.MeanSquaredError()
    gap.update(np.uint8([1]), np.uint8([3]))
    accuracy.update([257, 256], jnp.bfloat16([256, 256]))
    error.update([2**30 + 3, -(2**31)], [2**30, 2**31 - 1], [1, 0])
    assert (gap.result(), accuracy.result(), error.result()) == (2, 0.5, 9)


@pytest.mark.slow
def test_weights_and_values_beyond_int32_are_taken_as_floats():
    assert jv.global_mean(np.array([2**33, 0]), np.array([2**32, 2**32])) == 2.0**32
    rows = jv.metrics.Buffer(2)
    rows.update([5, 6], np.array([2**32, 0]))
    assert rows.result().tolist() == [5]
    kmeans = jv.recipes.KMeans(1)
    kmeans.step(np.array([[2**33], [2**34]]))
    assert kmeans.centres() == 3 * 2.0**32


LONG = np.array([2**32 + 7] * 4)
WAYS_IN = {
    "function": lambda v, s: jv.function(v.assign)(LONG),
    "function, a scalar": lambda v, s: jv.function(lambda x: v + x)(LONG[0]),
    "warm function": lambda v, s: list(map(jv.function(v.assign), [0 * LONG, LONG])),
    "initial value": lambda v, s: jv.function(lambda x: jv.variable(x, name="x").name)(LONG),
    "operator": lambda v, s: v + LONG,
    "index": lambda v, s: v[LONG - 6],
    "scan": lambda v, s: jv.scan(lambda _, x: (None, x), None, LONG),
    "while_loop": lambda v, s: jv.while_loop(lambda x: False, v.assign, LONG),
    "cond": lambda v, s: jv.cond(True, v.assign, v.assign, LONG),
    "vmap": lambda v, s: jv.vmap(abs)(LONG),
    "run": lambda v, s: s.run(v.assign, (LONG,)),
    "run_steps": lambda v, s: s.run_steps(abs, (LONG[None],)),
    "distribute_batch": lambda v, s: s.distribute_batch(LONG),
    "distribute_values": lambda v, s: s.distribute_values(list(LONG)),
    "reduce": lambda v, s: s.reduce("max", LONG, axis=0),
    "all_reduce": lambda v, s: jv.get_replica_context().all_reduce("max", LONG),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_an_int64_that_would_wrap_is_refused_on_every_way_in(strategy, way):
    v = jv.variable(np.zeros(4, np.int32), name="v")
    with pytest.raises(OverflowError, match=r"42949673\d\d|4294967297"):
        WAYS_IN[way](v, strategy)
    assert v.tolist() == [0] * 4


def test_an_int64_that_the_function_does_not_use_may_be_of_any_size():
    assert jv.function(lambda x, ids: x + 1)(1, LONG) == 2


def test_long_ids_in_a_batch_are_refused_unless_the_step_is_known_to_ignore_them(strategy):
    def total(batch):
        return strategy.reduce("sum", strategy.run(lambda rows: rows["x"], (batch,)), axis=0)

    batch = {"x": np.arange(4), "id": LONG}
    assert jv.function(lambda batch: total(strategy.distribute_batch(batch)))(batch) == 6
    for convert in (
        strategy.distribute_batch,
        lambda batch: jv.train.Dataset(batch, 4),
        lambda batch: jv.scan(lambda _, row: (None, row), None, batch),
    ):
        with pytest.raises(OverflowError, match="4294967303 does not fit"):
            convert(batch)

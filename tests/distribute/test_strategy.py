"""Strategies, contexts and per-replica values. The replicas always hold different data."""

import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxvars as jv
from tests.helpers import KEY, as_lists, compilations, mirrored

X = np.array([[1.0, 8.0], [2.0, 4.0], [7.0, 3.0], [5.0, 6.0]], np.float32)


def test_run_splits_per_replica_arguments_and_passes_others_whole(strategy, runner):
    def step(batch, whole, *, label):
        assert (batch["x"].shape, whole.shape, label) == ((1, 2), (4, 2), "text")
        return {"y": batch["x"].sum() + whole.sum()}

    def fn(x):
        return strategy.run(step, (strategy.distribute_batch({"x": x}), x), {"label": "text"})

    for out in (fn(X), runner(fn)(X)):
        assert isinstance(out["y"], jv.PerReplica)
        assert [part["y"] for part in strategy.local_results(out)] == list(X.sum(1) + X.sum())


def test_run_traces_once_as_one_shard_map(strategy):
    traces = []
    t = jv.transform(lambda: strategy.run(lambda: traces.append(1) or jv.get_variable("w", ()) + 1))
    text = str(jax.make_jaxpr(t.apply)(t.init(KEY)))
    assert (len(traces), text.count("shard_map[")) == (2, 1)


@pytest.mark.parametrize("op", ["sum", "mean", "min", "MAX"])
def test_reductions_match_numpy(strategy, op):
    reference, parts = getattr(np, op.lower()), strategy.distribute_values(list(X))
    chex.assert_trees_all_close(strategy.reduce(op, parts), reference(X, 0))
    chex.assert_trees_all_close(strategy.reduce(op, parts, axis=0), reference(X))
    everywhere = strategy.run(lambda x: jv.get_replica_context().all_reduce(op, x), (parts,))
    assert as_lists(everywhere.values) == [reference(X, 0).tolist()] * 4


def test_all_gather_and_the_replica_id(strategy):
    def step(x):
        context = jv.get_replica_context()
        return context.all_gather((x, context.replica_id_in_sync_group))

    for rows, ids in strategy.local_results(strategy.run(step, (strategy.distribute_batch(X),))):
        assert (rows.tolist(), ids.tolist()) == (X.tolist(), [0, 1, 2, 3])


def test_contexts(strategy):
    def describe():
        context = jv.get_replica_context()
        return jv.get_strategy(), context and context.num_replicas_in_sync

    seen, default = [], jv.get_strategy()
    with strategy.scope(), strategy.scope():
        seen.append(describe())
    strategy.run(lambda: seen.append(describe()))
    strategy.run(lambda: jv.get_replica_context().merge_call(lambda _: seen.append(describe())))
    assert seen == [(strategy, None), (strategy, 4), (strategy, None)]
    assert describe() == (default, 1)


def test_misplaced_calls_raise(strategy):
    with strategy.scope(), pytest.raises(RuntimeError, match="another strategy"):
        mirrored(2).run(lambda: None)
    with pytest.raises(RuntimeError, match="cannot be nested"):
        strategy.run(lambda: strategy.run(lambda: None))
    with pytest.raises(RuntimeError, match="all_reduce"):
        strategy.run(lambda: strategy.reduce("sum", 1.0))
    with pytest.raises(ValueError, match="not a PerReplica"):
        strategy.reduce("sum", 1.0)
    with pytest.raises(ValueError, match="with 2 replica"):
        mirrored(2).run(jnp.sum, (strategy.distribute_batch(X),))
    with pytest.raises(TypeError, match=r"args=\(x,\)"):
        strategy.run(jnp.sum, X)
    with pytest.raises(ValueError, match="pad_batch"):
        strategy.distribute_batch(X[:3])
    with pytest.raises(ValueError, match="share their first axis"):
        strategy.distribute_batch((X, np.zeros(8)))
    with pytest.raises(ValueError, match="list of JAX devices"):
        jv.MirroredStrategy(2)


@pytest.mark.parametrize("replicas", [None, 1, 4])
def test_merge_call_writes_once_and_hands_back_parts(replicas, runner):
    strategy = mirrored(replicas) if replicas else jv.get_strategy()

    def merge(strategy, total, count, x):
        total.assign_add(strategy.reduce("sum", x, axis=0))
        count.assign_add(10)
        return 1 * count, strategy.distribute_values(strategy.local_results(x)[::-1])

    def step(x):
        total = jv.variable([0.0, 0.0], name="total", aggregation="sum")
        count = jv.variable(0, name="count", synchronization="on_read", aggregation="sum")
        return jv.get_replica_context().merge_call(merge, (total, count.assign_add(len(x)), x))

    call = runner(lambda: strategy.run(step, (strategy.distribute_batch(X),)))
    counts, flipped = zip(*strategy.local_results(call()), strict=True)
    assert set(as_lists(counts)) == {14}
    assert np.concatenate(flipped[::-1]).tolist() == X.tolist()
    assert call.state["total"].tolist() == X.sum(0).tolist()


def test_update_applies_to_each_copy(strategy):
    with strategy.scope():
        shared = jv.variable(1.0, name="shared", aggregation="sum")
    with strategy.replica_local_scope("sum"):
        local = jv.variable(1.0, name="local")
    parts = strategy.distribute_values([1.0, 2.0, 3.0, 4.0])
    strategy.update(shared, jv.Variable.assign_add, (2.0,))
    strategy.update(local, jv.Variable.assign_add, (parts,))

    def in_merge(x):
        merge = jv.get_replica_context().merge_call
        merge(lambda strategy, x: strategy.update(local, jv.Variable.assign_add, (x,)), (x,))

    strategy.run(in_merge, (parts,))
    assert (float(shared), as_lists(strategy.local_results(local))) == (3, [3, 5, 7, 9])
    assert as_lists(strategy.local_results(copy.deepcopy(local))) == [3, 5, 7, 9]
    assert as_lists(strategy.run(local.read_aggregated).values) == [24] * 4
    with pytest.raises(ValueError, match=r"'shared'.*reduce"):
        strategy.update(shared, jv.Variable.assign, (parts,))


def test_all_copies_start_from_replica_zero(strategy, runner):
    def step(x):
        jv.variable(x, name="mirrored")
        jv.variable(lambda: 2 * x, name="local", synchronization="on_read")
        with jv.init_scope():
            jv.variable(0.0, name="scoped").assign(x.sum())

    call = runner(lambda: strategy.run(step, (strategy.distribute_values(list(X)),)))
    call()
    assert as_lists(call.state.components("mirrored")) == [[1, 8]] * 4
    assert as_lists(call.state.components("local")) == [[2, 16]] * 4
    assert call.state["scoped"] == 9


def test_random_initial_values_are_the_same_with_and_without_replicas(strategy):
    def model():
        return jv.get_variable("w", (3, 3)) + jv.variable(jnp.ones(3), name="b")

    plain, spread = (jv.transform(f).init(KEY) for f in (model, lambda: strategy.run(model)))
    chex.assert_trees_all_equal(plain.to_dict(), spread.to_dict())


def test_only_first_replica_keeps_bools_and_ignores_nans(strategy):
    with strategy.scope():
        flag = jv.variable(False, aggregation="only_first_replica")
        value = jv.variable(0.0, aggregation="only_first_replica")
    strategy.run(flag.assign, (strategy.distribute_values([True, False, False, False]),))
    strategy.run(value.assign, (strategy.distribute_values([2.0, np.nan, np.inf, 1.0]),))
    assert (flag.read_value().dtype, bool(flag), float(value)) == (bool, True, 2)


def test_the_global_step_advances_once_for_all_replicas(strategy):
    strategy.run(lambda: jv.global_step().assign_add(1))
    assert int(jv.global_step()) == 1


def test_an_on_read_variable_of_no_strategy_cannot_be_written_by_replicas(strategy):
    v = jv.variable(0, name="v", synchronization="on_read", aggregation="sum")
    with pytest.raises(ValueError, match=r"'v'.*strategy\.scope"):
        strategy.run(v.assign_add, (1,))


def counter(strategy, aggregation="sum"):
    def step(x):
        jv.get_variable("w", (2,))
        rows = jv.variable(0, name="rows", synchronization="on_read", aggregation=aggregation)
        rows.assign_add(len(x))

    return jv.transform(lambda x: strategy.run(step, (strategy.distribute_batch(x),)))


@pytest.mark.parametrize("replicas", [None, 1, 3])
def test_state_for_another_replica_count_is_refused_and_init_from_moves_it(strategy, replicas):
    source = counter(mirrored(replicas) if replicas else jv.get_strategy())
    target, x = counter(strategy), np.zeros(12)
    state = source.apply(source.init(KEY, x), x)[1]
    with pytest.raises(ValueError, match=r"'w' was made .* has 4 replica.*init_from"):
        target.apply(state, x)
    moved = jax.jit(target.apply)(target.init_from(state, KEY, x), x)[1]
    assert as_lists(moved.components("rows")) == [15, 3, 3, 3]
    back = jax.jit(source.apply)(source.init_from(moved, KEY, x), x)[1]
    assert (int(back["rows"]), back["w"].tolist()) == (36, state["w"].tolist())


def test_copies_without_an_aggregation_move_only_to_the_same_count(strategy):
    t = counter(strategy, "none")
    state = t.init(KEY, X).replace({"rows": [1, 2, 3, 4]})
    assert as_lists(t.init_from(state.to_dict(), KEY, X).components("rows")) == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="Cannot move 'rows' from 4"):
        counter(mirrored(2), "none").init_from(state, KEY, X)


def test_a_mirrored_function_composes_with_jax(strategy):
    def step(x):
        return jv.global_mean(x * jv.get_variable("w", ()))

    @jv.transform
    def t(x):
        return strategy.reduce("mean", strategy.run(step, (strategy.distribute_batch(x),)))

    state = jax.jit(t.init)(KEY, X)
    gradient = jax.grad(lambda w: t.apply(state.replace({"w": w}), X)[0])(1.0)
    chex.assert_trees_all_close(gradient, X.mean())
    states = jax.vmap(t.init, (0, None))(jax.random.split(KEY, 3), X)
    out, _ = jax.jit(jax.vmap(t.apply, (0, None)))(states, X)
    chex.assert_trees_all_close(out, states["w"] * X.mean(), rtol=1e-6)
    assert jax.eval_shape(t.init, KEY, X)["w"].shape == ()


@pytest.mark.parametrize("scoped", [True, False])
def test_eager_run_compiles_once(strategy, scoped):
    optimizer = jv.optim.Adam()
    with (strategy if scoped else jv.get_strategy()).scope():
        w = jv.variable([1.0, 2.0])

    def call(x):
        strategy.run(lambda x: optimizer.minimize(lambda: jax.nn.relu(x @ w).sum()), (x,))

    batches = [strategy.distribute_batch(X + i) for i in range(10)]
    call(batches[0])
    with compilations() as compiled:
        for batch in batches:
            call(batch)
    assert (compiled, int(optimizer.iterations)) == ([], 11)


def test_gradients_are_the_replicas_own(strategy):
    gradient = jv.grad(lambda x: (x * jv.get_variable("w", (2,))).sum())
    out = strategy.run(gradient, (strategy.distribute_batch(X),))
    assert as_lists(out["w"].values) == X.tolist()


@pytest.mark.parametrize("counts", [(32, 16, 8, 4), (5, 0, 32, 1), (0, 0, 0, 0)])
def test_a_global_mean_trains_as_one_replica_does(strategy, counts):
    x = np.random.default_rng(0).normal(size=(4, 32)).astype(np.float32)
    mask = np.arange(32) < np.array(counts)[:, None]
    w = jv.variable(0.5, name="w")

    def step(x, mask):
        return jv.optim.SGD(1.0).minimize(lambda: jv.global_mean((x - w) ** 2, mask))

    losses = strategy.run(step, strategy.distribute_batch((x, mask)))
    errors = x[mask] - 0.5 if mask.any() else np.zeros(1)
    np.testing.assert_allclose(losses.values, np.mean(errors**2), rtol=1e-5)
    np.testing.assert_allclose(w, 0.5 + 2 * errors.mean(), rtol=1e-5)


def test_each_row_of_a_prime_sized_set_counts_once(strategy):
    rows, mean = np.arange(37.0) ** 2, jv.metrics.Mean()
    for start in range(0, 37, 16):
        batch, mask = strategy.pad_batch({"x": rows[start : start + 16]}, size=16)
        strategy.run(mean.update, strategy.distribute_batch((batch["x"], mask)))
    assert mean.result() == rows.mean()
    assert jax.jit(strategy.pad_batch)(rows)[1].tolist() == [True] * 37 + [False] * 3
    with pytest.raises(ValueError, match="Cannot pad 37 rows"):
        strategy.pad_batch(rows, size=38)


def test_keys_differ_by_replica_and_step(strategy, runner):
    def draw():
        return jax.random.uniform(jv.next_key())

    call = runner(lambda: (draw(), strategy.run(draw), draw()))
    assert len(set(np.hstack(jax.tree.leaves([call(), call()])))) == 12


def test_plain_jax_runs_unchanged_inside_run(strategy):
    @jax.custom_vjp
    def reverse_gradient(x):
        return x

    reverse_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))

    def loss(x):
        w = jv.get_variable("w", (), initializer=1.0).read_value()
        total = lax.scan(lambda c, row: (c + w * row, None), 0.0, x)[0]
        return reverse_gradient(total), lax.pmean(total, strategy.axis_name)

    gradients, mean = strategy.run(
        jv.grad(loss, has_aux=True), (strategy.distribute_values(list(X)),)
    )
    assert as_lists(gradients["w"].values) == (-X.sum(1)).tolist()
    assert as_lists(mean.values) == [X.sum(1).mean()] * 4


@pytest.mark.parametrize("replicas", [None, 4])
def test_run_steps_equals_run_in_a_loop(replicas, runner):
    strategy = mirrored(replicas) if replicas else jv.get_strategy()
    batches = np.stack([X, 2 * X, 3 * X])

    def step(x, *, scale):
        total = jv.variable(0.0, name="total", aggregation="sum")
        return total.assign_add(scale * x.sum()).read_value()

    call = runner(lambda: strategy.run_steps(step, (batches,), {"scale": 2.0}))
    for totals in strategy.local_results(call()):
        assert totals.tolist() == (2 * np.cumsum(batches.sum((1, 2)))).tolist()


def test_a_key_drawn_in_merge_call_is_the_same_for_all(strategy):
    noise = jv.variable(0.0)

    def draw(_):
        return noise.assign(jax.random.uniform(jv.next_key())).read_value()

    draws = [strategy.run(lambda: jv.get_replica_context().merge_call(draw)) for _ in range(2)]
    assert len(set(np.hstack(jax.tree.leaves(draws)))) == 2


def test_eager_run_does_not_recompile_for_a_new_python_float(strategy):
    with strategy.scope():
        total = jv.variable(0.0)
    strategy.run(total.assign_add, (0.5,))
    with compilations() as compiled:
        for rate in (0.25, 0.125):
            strategy.run(total.assign_add, (rate,))
    assert (compiled, float(total)) == ([], 0.875)


def test_a_float16_mean_does_not_overflow(strategy):
    v = jv.variable(0.0, dtype=jnp.float16, aggregation="mean")
    strategy.run(v.assign, (strategy.distribute_values(list(np.float16([2, 4, 6, 4]) * 8192)),))
    assert float(v) == 32768


def test_reading_a_variable_of_no_strategy_leaves_it_where_it_was(strategy):
    v = jv.variable(1.0)
    strategy.run(v.read_value)
    assert v + jax.device_put(1.0, jax.devices()[1]) == 2


@pytest.mark.optimized
def test_a_step_on_cpu_replicas_has_finished_when_function_returns(strategy):
    """XLA can deadlock if many steps with collectives are queued on CPU devices."""
    step = jv.function(lambda x: strategy.run(lambda: jv.global_mean(jnp.tanh(x @ x))))
    x = jnp.ones((500, 500))
    assert all(jax.tree.leaves(step(x))[0].is_ready() for _ in range(3))


@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("replica", [0, 2])
def test_an_extreme_keeps_a_nan_from_any_replica(strategy, op, replica):
    rows = np.arange(8.0).reshape(4, 2)
    rows[replica, 0] = np.nan
    parts, expected = strategy.distribute_batch(rows), getattr(np, op)(rows, 0)
    np.testing.assert_array_equal(strategy.reduce(op, parts, axis=0), expected)
    inside = strategy.run(lambda x: jv.get_replica_context().all_reduce(op, x[0]), (parts,))
    np.testing.assert_array_equal(inside.values, [expected] * 4)


@pytest.mark.parametrize("use", [bool, float, np.asarray, np.mean, lambda x: x == 0])
def test_a_per_replica_value_does_not_pass_for_one_value(strategy, use):
    with pytest.raises(TypeError, match=r"strategy\.reduce"):
        use(strategy.distribute_values([0.0, 0.0, 0.0, 1.0]))

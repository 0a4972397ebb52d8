"""Where variables lie, and what moves between workers and servers."""

import cProfile
import pstats

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from jaxvars._servers.server import Server
from tests.helpers import KEY
from tests.servers.programs import START, batch, in_pairs, launch, loss, numbers, plain_loss


@pytest.fixture
def moved(monkeypatch):
    """Gains the bytes of each pull and each push."""
    sizes, pull, push = [], Server.pull, Server.push

    def count(tree):
        sizes.append(sum(x.nbytes for x in jax.tree.leaves(tree)))
        return tree

    monkeypatch.setattr(Server, "pull", lambda *args: count(pull(*args)))
    monkeypatch.setattr(Server, "push", lambda self, key, sent: push(self, key, count(sent)))
    return sizes


def table_of(rows):
    return np.random.default_rng(0).normal(size=(rows, 8)).astype(np.float32)


def lookups(rows):
    def arguments(step):
        ids = np.random.default_rng(step).choice([0, 1, rows // 3, rows // 2, rows - 1], (2, 6))
        return tuple(ids.astype(np.int32))

    return arguments


def table_loss(table, users, items):
    return ((jnp.sum(table[users] * jnp.take(table, items, axis=0), -1) - 1) ** 2).mean()


RULES = {
    "sgd": (lambda: jv.optim.SGD(0.05), optax.sgd(0.05), True),
    "adagrad": (lambda: jv.optim.Adagrad(0.1), optax.adagrad(0.1, eps=0), True),
    "clipped": (
        lambda: jv.optim.SGD(0.1, clip_norm=0.5, loss_scale=8),
        optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1)),
        True,
    ),
    "momentum": (lambda: jv.optim.SGD(0.05, 0.9), optax.sgd(0.05, 0.9), False),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow_after_first
def test_a_table_moves_only_its_rows_and_is_split_if_its_rule_touches_only_those(rule, moved):
    make, tx, is_split = RULES[rule]
    optimizer, totals = make(), []
    for rows in (1000, 10_000):
        start, data = table_of(rows), lookups(rows)

        def step(*ids, start=start):
            return optimizer.minimize(lambda: table_loss(jv.variable(start, name="table"), *ids))

        options = {"servers": 3, "max_staleness": 0, "timeout": 600}  # A retry would move more.
        with launch(step, lambda _, data=data: data, **options) as cluster:
            moved.clear()
            cluster.run(4)
            totals.append(sum(moved))
            state = cluster.state()
            assert len(cluster.placement["table"]) == (3 if is_split else 1)
    assert totals[0] == totals[1] < 4 * 2000
    table, slots = jnp.array(start), tx.init(start)
    for number in range(4):
        update, slots = tx.update(jax.grad(table_loss)(table, *data(number)), slots)
        table += update
    np.testing.assert_allclose(state["table"], table, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("take", [lambda t, ids: t[ids], lambda t, ids: jnp.take(t, ids, axis=0)])
@pytest.mark.slow_after_first
def test_an_id_outside_a_table_gives_what_take_gives_and_only_rows_move(take, moved):
    start, optimizer = table_of(1000), jv.optim.SGD(0.5)
    ids = np.array([3, -2, 1000, -1001, 2**31 - 1, 500], np.int32)

    def step(ids):
        table = jv.variable(start, name="table")
        rows = take(table, ids)
        optimizer.minimize(lambda: jnp.nansum(take(table, ids)))
        return rows

    with launch(step, lambda _: lambda n: (ids,), workers=1, servers=2) as cluster:
        (rows,) = cluster.run(1)
        assert sum(moved) < 2000
        table = cluster.state()["table"]
    np.testing.assert_array_equal(rows, jnp.take(start, ids, axis=0))
    gradient = jax.grad(lambda t: jnp.nansum(jnp.take(t, ids, axis=0)))(start)
    np.testing.assert_array_equal(table, start - 0.5 * gradient)


@pytest.mark.parametrize(("rows", "options"), [(600, {}), (4, {"accumulate": 2, "clip_norm": 1.0})])
@pytest.mark.slow
def test_the_work_of_starting_grows_in_step_with_the_number_of_variables(rows, options):
    def calls(count):
        optimizer, profile = jv.optim.SGD(0.1, **options), cProfile.Profile()

        def total(n):
            return sum(
                jv.get_variable(f"t{i}", (rows, 8), initializer=0.0)[n] for i in range(count)
            )

        def step(n):
            optimizer.minimize(lambda: total(n).sum())

        state = jv.transform(step).init(KEY, 0)
        profile.runcall(launch, step, numbers, state=state, workers=1, servers=2).close()
        return pstats.Stats(profile).total_calls

    calls(2)
    assert calls(50) < 11 * calls(5)


def test_stale_lazy_updates_of_one_row_of_a_split_table_both_count(monkeypatch):
    optimizer = jv.optim.SGD(1.0, 0.5, lazy=True)

    def step(n):
        return optimizer.minimize(
            lambda: jv.variable(np.zeros((5000, 2)), name="t")[n * 0 + 4000][0]
        )

    with launch(step, numbers, servers=2) as cluster, in_pairs(monkeypatch):
        cluster.run(2)
        assert cluster.placement["t"] == cluster.placement["optimizer/t/momentum"] == (0, 1)
        table = cluster.state()["t"]
    assert (table[4000, 0], np.count_nonzero(table)) == (-2.5, 1)


def test_a_table_is_split_for_scatters_but_not_if_one_row_is_made_from_another():
    def step(n):
        counts, chain = (jv.variable(np.zeros(9000, np.int32), name=x) for x in ("counts", "chain"))
        counts.scatter_add(jnp.array([0, 8999, 9000, -1]) + 0 * n, n)
        chain.scatter_update(8999 * (n % 2), chain[8999 * (1 - n % 2)] + 1)

    with launch(step, numbers, servers=3, max_staleness=0) as cluster:
        cluster.run(5)
        state, placement = cluster.state(), cluster.placement
    assert (len(placement["counts"]), len(placement["chain"])) == (3, 1)
    assert (state["counts"][0], state["counts"][-1], state["counts"].sum()) == (10, 10, 20)
    assert (state["chain"][0], state["chain"][-1]) == (5, 4)


def test_servers_get_even_shares_and_slots_and_colocated_variables_stay_together():
    optimizer, sizes = jv.optim.Adam(), {"w0": 900, "w1": 10, "w2": 800, "w3": 90}

    def step(n):
        weights = [jv.get_variable(name, (size,)) for name, size in sizes.items()]
        with jv.get_strategy().colocate_vars_with(weights[2]):
            jv.variable(0, name="friend").assign_add(n)
        optimizer.minimize(lambda: sum((n * w).sum() for w in weights))

    with launch(step, numbers, servers=2) as cluster:
        homes = cluster.placement
    assert [homes[name] for name in sizes] == [(0,), (1,), (1,), (1,)]
    assert all(homes[f"optimizer/{name}/v"] == homes[name] for name in sizes)
    assert (homes["friend"], homes["optimizer/iterations"]) == (homes["w2"], (0, 1))


def test_a_worker_pushes_each_gradient_once_and_pulls_no_slot_and_a_frozen_weight_once(moved):
    optimizer = jv.optim.Adam(clip_norm=1.0)
    frozen = jv.with_creator(loss, jv.creators.freeze("b"))
    with launch(lambda *xy: optimizer.minimize(frozen, *xy), workers=1) as cluster:
        cluster.run(3)
    size = START["a"].nbytes
    assert moved[::2] == [2 * size, size, size]
    assert all(size <= sent <= size + 8 for sent in moved[1::2])


def test_elastic_averaging_exchanges_with_the_centre_only_after_its_own_steps(moved):
    averaging = jv.optim.ElasticAveraging(jv.optim.SGD(0.1), tau=3, alpha=0.25, rho=0.5)

    def step(*xy):
        return averaging.minimize(jv.with_creator(loss, averaging), *xy)

    with launch(step, workers=1, servers=2) as cluster:
        cluster.run(6)
        traffic, state = np.reshape(moved[:8], (2, 4)), cluster.state()
        assert cluster.placement["averaging/a/centre"] != cluster.placement["averaging/b/centre"]
    assert traffic.max() <= 4
    own, centre, cached = (dict(START) for _ in range(3))
    for number in range(6):
        for name, g in jax.grad(plain_loss)(own, *batch(number)).items():
            own[name] = own[name] - 0.1 * (g + 0.5 * (own[name] - cached[name]))
            if number % 3 == 2:
                move, cached[name] = 0.25 * (own[name] - centre[name]), centre[name]
                own[name], centre[name] = own[name] - move, centre[name] + move
    for name in START:
        np.testing.assert_allclose(state[name], own[name], rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(state[f"averaging/{name}/centre"], centre[name], 1e-5, 1e-6)


def test_each_elastic_worker_counts_its_own_steps(monkeypatch):
    averaging = jv.optim.ElasticAveraging(jv.optim.SGD(1.0), tau=2, alpha=0.5, rho=0.0)

    def step(n):
        w = jv.with_creator(lambda: jv.variable(0.0, name="w"), averaging)()
        averaging.minimize(lambda: -w)

    with launch(step, numbers) as cluster, in_pairs(monkeypatch):
        cluster.run(2)
        assert cluster.state()["averaging/w/centre"] == 0
        cluster.run(2)
        assert cluster.state()["averaging/w/centre"] == 1.5  # Half of the way to 2, twice.


def test_work_that_falls_to_a_server_or_a_whole_table_that_moves_gets_a_warning():
    def in_a_loop(x, y):
        mean, w = jv.variable(np.zeros(5), name="mean"), jv.variable(START["a"], name="w")
        jv.scan(lambda _, row: (None, mean.assign(0.5 * mean + row @ w)), None, x)

    def read_after(n):
        return jv.variable(table_of(1000), name="table").scatter_add(n, 1.0)[n]

    with pytest.warns(UserWarning, match="'mean' depends on its old one through the `scan`"):
        launch(in_a_loop).close()
    with pytest.warns(UserWarning, match="reads 'table' after writing it"):
        jv.ParameterServers(read_after, jv.transform(read_after).init(KEY, 0), numbers).close()


def test_a_table_that_is_looked_up_and_also_returned_is_pulled_whole():
    def step(n):
        table = jv.variable(table_of(1000), name="table")
        return table[n], table.read_value()

    with launch(step, numbers) as cluster:
        row, whole = cluster.run(2)[1]
    assert (row.tolist(), whole.tolist()) == (table_of(1000)[1].tolist(), table_of(1000).tolist())


def test_lookups_in_a_loop_move_only_their_rows(moved):
    start, optimizer = table_of(1000), jv.optim.SGD(0.5)

    def recurrent(table, ids, scan=jax.lax.scan):
        return scan(lambda h, i: (jnp.tanh(h + table[i]), None), jnp.zeros(8), ids)[0].sum()

    def step(ids, _):
        optimizer.minimize(lambda: recurrent(jv.variable(start, name="table"), ids, jv.scan))

    with launch(step, lambda _: lookups(1000), workers=1) as cluster:
        cluster.run(1)
        assert sum(moved) < 500
        table = cluster.state()["table"]
    expected = start - 0.5 * jax.grad(recurrent)(jnp.array(start), lookups(1000)(0)[0])
    np.testing.assert_allclose(table, expected, rtol=1e-5, atol=1e-6)

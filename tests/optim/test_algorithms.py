"""Averaging, Shampoo and the two-player optimizers, against NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg

import jaxvars as jv
from jaxvars import optim
from tests.helpers import KEY

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 3)).astype("f4"), RNG.normal(size=8).astype("f4")
START = np.array([1.0, -2.0, 0.5], "f4")


def close(found, expected, rtol=1e-4):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=rtol, atol=1e-5)


def squared_error(x, y):
    return ((x @ jv.get_variable("w", initializer=START) - y) ** 2).mean()


def local_gradients(copies):
    shares = zip(np.split(X, len(copies)), np.split(Y, len(copies)), copies, strict=True)
    return np.array([2 * x.T @ (x @ w - y) / len(y) for x, y, w in shares])


@pytest.mark.parametrize(("every", "momentum"), [(1, 0.0), (3, 0.5)])
def test_model_averaging(run, every, momentum):
    averaging = optim.ModelAveraging(optim.SGD(0.1, momentum), every)
    _, states = run(lambda *b: averaging.minimize(squared_error, *b), (X, Y), 7, averaging)
    copies, centre, velocity = np.tile(START, (run.replicas, 1)), START, 0
    for step, state in enumerate(states, 1):
        velocity = momentum * velocity + local_gradients(copies)
        copies = copies - 0.1 * velocity
        if step % every == 0:
            copies[:] = centre = copies.mean(0)
        close(state.components("w"), copies)
        close(state["averaging/w/centre"], centre)
    if momentum:
        close(state.components("optimizer/w/momentum"), velocity)
    else:
        mirrored = optim.SGD(0.1)
        close(run(lambda *b: mirrored.minimize(squared_error, *b), (X, Y), 7)[1][-1]["w"], centre)
    evaluate = jv.transform(jv.with_creator(squared_error, averaging.centre))
    close(evaluate.apply(state, X, Y)[0], np.mean((X @ centre - Y) ** 2))


@pytest.mark.optimized
@pytest.mark.parametrize("kind", [optim.ModelAveraging, optim.ElasticAveraging])
def test_the_steps_between_exchanges_have_no_collective(strategy, kind):
    averaging = kind(optim.Adam(0.1), 5)

    def loss(x, y):
        jv.variable(0.0, name="mean", trainable=False, aggregation="mean").assign(x.mean())
        return squared_error(x, y)

    def train(*batch):
        strategy.run(averaging.minimize, (loss, *batch))

    t, batch = jv.transform(jv.with_creator(train, averaging)), strategy.distribute_batch((X, Y))
    text = jax.jit(t.apply).lower(t.init(KEY, *batch), *batch).compile().as_text()
    entry = text[text.index("\nENTRY") :]
    assert " all-reduce(" in text
    assert " conditional(" in entry
    assert not re.search(r" (all-\w+|collective-\w+|reduce-scatter)\(", entry)


@pytest.mark.parametrize("options", [{}, {"tau": 3, "alpha": 0.2, "rho": 0.5}])
def test_elastic_averaging(run, options):
    elastic = optim.ElasticAveraging(optim.SGD(0.1), **options)
    losses, states = run(lambda *b: elastic.minimize(squared_error, *b), (X, Y), 22, elastic)
    tau = options.get("tau", 10)
    alpha = options.get("alpha", 0.9 / (tau * run.replicas))
    rho = options.get("rho", alpha / 0.1)
    copies, centre, cached, rows = (
        np.tile(START, (run.replicas, 1)),
        START,
        START,
        8 // run.replicas,
    )
    for step, (loss, state) in enumerate(zip(losses, states, strict=True), 1):
        close(loss, np.mean((X[:rows] @ copies[0] - Y[:rows]) ** 2))
        copies = copies - 0.1 * (local_gradients(copies) + rho * (copies - cached))
        if step % tau == 0:
            cached, d = centre, copies - centre
            copies, centre = copies - alpha * d, centre + alpha * d.sum(0)
        close(state.components("w"), copies)
        close(state["averaging/w/centre"], centre)


def test_averaging_says_what_it_lacks():
    with pytest.raises(ValueError, match="pass `rho`"):
        optim.ElasticAveraging(optim.Optimizer(optax.sgd(0.1)))
    with pytest.raises(ValueError, match="as their creator"):
        optim.ModelAveraging(optim.SGD(0.1), 2).minimize(squared_error, X, Y)


def shampoo_in_numpy(gradients, block, refresh, warmup, graft, fallback):
    """The updates, at a learning rate of 1 and a momentum of 0.5."""
    shape, squares, velocity, sums, roots = gradients[0].shape, 0, 0, {}, {}
    for step, g in enumerate(gradients):
        squares = squares + g**2
        diagonal, better = g / np.sqrt(squares), np.zeros(shape)
        for corner in np.ndindex(*(-(-n // block) for n in shape)):
            where = tuple(slice(i * block, (i + 1) * block) for i in corner)
            part = g[where]
            for axis in range(len(shape)):
                flat = np.moveaxis(g[where], axis, 0).reshape(g[where].shape[axis], -1)
                gram = sums[corner, axis] = sums.get((corner, axis), 0) + flat @ flat.T
                if step % refresh == 0:
                    ridge = 1e-3 * np.linalg.norm(gram, 2) * np.eye(len(gram))
                    power = -1 / (2 * len(shape))
                    roots[corner, axis] = scipy.linalg.fractional_matrix_power(
                        gram + ridge, power
                    ).real
                part = np.moveaxis(np.tensordot(roots[corner, axis], part, (1, axis)), 0, axis)
            better[where] = part
        better *= np.linalg.norm(diagonal) / np.linalg.norm(better) if graft else 1
        blend = 0 if fallback else min(1, step / warmup) if warmup else 1
        velocity = 0.5 * velocity + (1 - blend) * diagonal + blend * better
        yield -velocity


@pytest.mark.parametrize(("refresh", "warmup", "graft"), [(1, 0, False), (2, 3, True)])
@pytest.mark.slow_after_first
def test_shampoo(run, refresh, warmup, graft):
    shapes = {"matrix": (5, 3), "tensor": (2, 5, 3), "vector": (6,), "oversized": (9, 2), "one": ()}
    own = {name: RNG.normal(size=(4, 6, *shape)).astype("f4") for name, shape in shapes.items()}
    options = {"refresh_every": refresh, "warmup": warmup, "graft": graft, "epsilon": 1e-3}
    shampoo = optim.Shampoo(1.0, 0.5, block_size=4, max_dimension=8, **options)

    def step(own):
        for name, shape in shapes.items():
            jv.get_variable(name, shape, initializer=0.0)
        shampoo.apply_gradients(
            {n: g.mean(0)[shampoo.iterations.read_value()] for n, g in own.items()}
        )

    _, states = run(step, (own,), 6)
    for name, g in own.items():
        settings = (4, refresh, warmup, graft, name in ("oversized", "one"))
        expected = np.cumsum(list(shampoo_in_numpy(g.mean(0, dtype=float), *settings)), 0)
        np.testing.assert_allclose([state[name] for state in states], expected, atol=2e-3)


@pytest.mark.slow
def test_shampoo_needs_fewer_steps_than_adagrad_when_ill_conditioned():
    rng = np.random.default_rng(1)
    left, right = (np.linalg.qr(rng.normal(size=(8, 8)))[0] * np.logspace(0, -1, 8) for _ in "lr")
    target = rng.normal(size=(8, 8))

    def loss():
        return (
            (left.T @ (jv.get_variable("w", (8, 8), initializer=0.0) - target) @ right) ** 2
        ).sum()

    def steps_needed(kind, rate):
        optimizer = kind(rate)
        t = jv.transform(
            lambda: jv.scan(lambda *_: (None, optimizer.minimize(loss)), None, length=3000)[1]
        )
        losses = t.apply(t.init(KEY))[0]
        return (losses > 1e-4 * losses[0]).sum()

    rates = jnp.logspace(-2, 1, 10)
    kinds = [lambda r: optim.Shampoo(r, 0.0), optim.Adagrad]
    shampoo, adagrad = (jax.vmap(lambda r, k=k: steps_needed(k, r))(rates).min() for k in kinds)
    assert shampoo < adagrad


def players(kind, rate=0.1, **options):
    return kind(optim.SGD(rate, name="first"), optim.SGD(rate, name="second"), **options)


@pytest.mark.parametrize("kind", [optim.Consensus, optim.SymplecticAdjustment])
def test_min_max_xy_converges_where_plain_descent_spirals_out(kind):
    def distance(game):
        with jv.Store():
            x, y = jv.variable(1.0, name="x"), jv.variable(1.0, name="y")
            step = lambda *_: (None, game.minimize(lambda: (x * y, -x * y), var_lists=("x", "y")))  # noqa: E731
            jv.scan(step, None, length=100)
            return np.hypot(x, y)

    assert distance(players(kind)) < 1e-3
    assert distance(players(optim.Consensus, gamma=0.0)) == pytest.approx(2**0.5 * 1.01**50, 1e-4)


#: Each row is a quadratic game: player `p` minimises `w @ GAMES[row, p] @ w / 2`.
GAMES = RNG.normal(size=(4, 2, 3, 3)).astype("f4")
GAMES += GAMES.swapaxes(2, 3)
JACOBIAN = np.concat([GAMES.mean(0)[0, :2], GAMES.mean(0)[1, 2:]])


def play(run, game, steps, constraint=None):
    def losses(games):
        jv.variable(0, name="calls").assign_add(1)
        a = jv.variable(START[:2], name="a", constraint=constraint, aggregation="sum")
        w = jnp.concat([a, jv.variable(START[2:], name="b", constraint=constraint)])
        return jv.global_mean(games[:, 0] @ w @ w / 2), (games[:, 1] @ w @ w / 2).mean()

    _, states = run(
        lambda games: game.minimize(losses, games, var_lists="a b".split()), (GAMES,), steps
    )
    assert states[-1]["calls"] == steps
    return [np.concat([state["a"], state["b"]]) for state in states]


@pytest.mark.parametrize("rule", ["consensus", "symplectic", "aligned"])
@pytest.mark.slow_after_first
def test_adjusted_gradients_are_those_of_the_whole_batch(run, rule):
    game = players(optim.SymplecticAdjustment, strength=0.7, align=rule == "aligned")
    w, antisymmetric = START, (JACOBIAN - JACOBIAN.T) / 2
    for found in play(run, players(optim.Consensus, gamma=0.7) if rule == "consensus" else game, 6):
        v = JACOBIAN @ w
        descent, turn = JACOBIAN.T @ v, antisymmetric.T @ v
        sign = np.sign((v @ descent) * (turn @ descent) / 3 + 0.1) if rule == "aligned" else 1
        w = w - 0.1 * (v + 0.7 * (descent if rule == "consensus" else sign * turn))
        close(found, w)


def test_giga_wolf(run):
    x, z, shares = START, START, []
    for found in play(run, players(optim.GigaWolf, 0.3), 12, lambda w: jnp.clip(w, -2, 1.2)):
        step = -0.3 * JACOBIAN @ x
        x, new = np.clip(x + step, -2, 1.2), np.clip(z + step / 3, -2, 1.2)
        for own in (slice(2), slice(2, 3)):
            gap = np.linalg.norm(new[own] - x[own])
            shares.append(min(1, np.linalg.norm(new[own] - z[own]) / gap) if gap else 1)
            x[own] += shares[-1] * (new[own] - x[own])
        z = new
        close(found, x)
    assert any(0 < share < 1 for share in shares)


def test_a_recording_repeats_its_draws_and_writes_nothing():
    w, count = jv.variable(2.0, name="w"), jv.variable(0)
    call = jv.record(lambda: count.assign_add(1) * w * jax.random.uniform(jv.next_key()))
    assert (call({"w": 4.0}), int(count)) == (2 * call.result, 1)
    with pytest.raises(KeyError, match="did not read 'v'"):
        call({"v": 1.0})
    with pytest.raises(ValueError, match=r"Both players would move \['w'\]"):
        players(optim.Consensus).minimize(lambda: (w, -w), var_lists=(None, "w"))

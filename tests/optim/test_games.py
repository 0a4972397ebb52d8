"""The two-player optimizers keep their numbers in half precision, and however replicas combine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxvars as jv
from jaxvars.optim import SGD, Consensus, GigaWolf, SymplecticAdjustment
from tests.helpers import KEY, devices, mirrored


def direction(kind, losses, at):
    """What a game of two scalars gives its optimizers, from the whole Jacobian."""

    def field(at):
        return jnp.diag(jax.jacobian(lambda at: jnp.stack(losses(*at)))(at))

    v, jacobian = field(at), jax.jacobian(field)(at)
    matrix = {Consensus: jacobian, SymplecticAdjustment: (jacobian - jacobian.T) / 2}
    return v + matrix[kind].T @ v


@pytest.mark.parametrize("how", ["sum sum", "sum mean", "mean sum"])
@pytest.mark.parametrize("kind", [Consensus, SymplecticAdjustment])
@pytest.mark.slow_after_first
def test_a_game_is_the_same_on_four_replicas(store, kind, how):
    how, rows, strategy = how.split(), np.arange(8, dtype="f4") / 14, mirrored(4)
    game = kind(*(SGD(1.0, name=n, gradient_aggregation=x) for n, x in zip("ab", how, strict=True)))

    def losses(x, y, rows=rows, mean=jnp.mean):
        first, second = getattr(rows * x**2 * y, how[0])(), getattr(rows * x * y, how[1])()
        return first, mean(rows * x * y**2) - second

    def declared(rows):
        return losses(jv.variable(1.0, name="x"), jv.variable(2.0, name="y"), rows, jv.global_mean)

    batch = strategy.distribute_batch(rows)
    strategy.run(game.minimize, (declared, batch), {"var_lists": ("x", "y")})
    start = jnp.array([1.0, 2.0])
    found = [store.state["x"], store.state["y"]]
    np.testing.assert_allclose(found, start - direction(kind, losses, start), atol=1e-5)


@pytest.mark.slow
def test_a_game_runs_under_your_own_shard_map():
    game, rows = SymplecticAdjustment(SGD(1.0, name="a"), SGD(1.0, name="b")), jnp.arange(4.0)

    def losses(x, y, rows=rows, mean=jnp.mean):
        return (rows * x**2 * y).mean(), -mean(rows * x * y)

    def declared(rows):
        return losses(jv.variable(1.0, name="x"), jv.variable(2.0, name="y"), rows, jv.global_mean)

    t = jv.transform(lambda x: game.minimize(declared, x, var_lists=("x", "y")), axis_name="d")
    options = {"mesh": Mesh(np.array(devices(2)), ("d",)), "in_specs": (P(), P("d"))}
    step = jax.jit(jax.shard_map(lambda *args: t.apply(*args)[1], out_specs=P(), **options))
    state, start = step(t.init(KEY, rows[:2]), rows), jnp.array([1.0, 2.0])
    expected = start - direction(SymplecticAdjustment, losses, start)
    np.testing.assert_allclose([state["x"], state["y"]], expected, atol=1e-5)


def test_replicas_that_keep_their_own_gradients_play_their_own_games():
    strategy, factors = mirrored(2), [1.0, 3.0]
    game = Consensus(*(SGD(1.0, name=name, gradient_aggregation="none") for name in "ab"))
    with strategy.scope():
        x, y = (
            jv.variable(
                1.0, name=name, synchronization="on_read", aggregation="mean", trainable=True
            )
            for name in "xy"
        )
    given = (lambda c: (c * x * y, -c * x * y), strategy.distribute_values(factors))
    strategy.run(game.minimize, given, {"var_lists": (x, y)})
    assert list(strategy.local_results(x)) == [1 - c - c**2 for c in factors]


def looked_up():
    return jv.get_variable("x", (1,), initializer=1.0)[jnp.zeros(2048, int)].astype("f4").mean()


def scanned():
    x = jv.get_variable("x", (1,), initializer=1.0).read_value()
    return (
        jax.lax.scan(lambda total, _: (total + x.astype("f4")[0], None), 0.0, length=2048)[0] / 2048
    )


@pytest.mark.parametrize("read", [looked_up, scanned])
@pytest.mark.parametrize("kind", [Consensus, SymplecticAdjustment])
@pytest.mark.slow_after_first
def test_every_use_of_a_cast_weight_counts(store, kind, read):
    def losses(x, y):
        return x * y, -x * y

    model = jv.with_creator(read, jv.creators.cast(jnp.bfloat16))
    game, y = kind(SGD(1.0, name="a"), SGD(1.0, name="b")), jv.variable(2.0, name="y")
    jv.function(lambda: game.minimize(lambda: losses(model(), y), var_lists=("x", "y")))()
    start = jnp.array([1.0, 2.0])
    np.testing.assert_allclose([store.state["x"][0], y], start - direction(kind, losses, start))


TINY = 2.0**-26  # It is 0 in float16.


def tiny_losses(x, y, dtype="f4"):
    product = (x.astype(dtype) * y.astype(dtype)).astype("f4")
    return TINY * product, -TINY * product


@pytest.mark.parametrize("kind", [Consensus, SymplecticAdjustment, GigaWolf])
@pytest.mark.slow_after_first
def test_loss_scaling_keeps_small_float16_gradients(kind):
    def played(dtype, *scales):
        with jv.Store():
            x, y = jv.variable(1.0, name="x"), jv.variable(2.0, name="y")
            players = [
                SGD(1 / TINY, name=n, loss_scale=s) for n, s in zip("ab", scales, strict=True)
            ]
            game = kind(*players) if kind is GigaWolf else kind(*players, 1 / TINY)
            jv.function(lambda: game.minimize(lambda: tiny_losses(x, y, dtype), var_lists=(x, y)))()
            return float(x), float(y)

    assert played("f2", None, None) == (1, 2)
    assert played("f2", 2.0**20, "dynamic") == played("f4", None, None) != (1, 2)


def test_both_players_skip_a_step_in_which_one_gradient_overflows():
    x, y = jv.variable(1.0, name="x"), jv.variable(2.0, name="y")
    first, second = SGD(1.0, name="a", loss_scale=2.0**50), SGD(1.0, name="b", loss_scale=2.0**20)
    game = Consensus(first, second)
    jv.function(lambda: game.minimize(lambda: tiny_losses(x, y, "f2"), var_lists=(x, y)))()
    assert (x, y, first.iterations, second.iterations) == (1, 2, 0, 0)


@pytest.mark.parametrize(
    ("options", "message"), [({"accumulate": 2}, "`accumulate` at 1"), ({"loss_scale": 8}, "both")]
)
def test_options_that_an_adjustment_cannot_honour_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Consensus(SGD(1.0, name="a"), SGD(1.0, name="b", **options))

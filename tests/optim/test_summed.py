"""With summed gradients, N replicas take the step that one device would, or none."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxvars as jv
from tests.helpers import KEY, devices, mirrored

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(8.0, dtype="f4")


def weight():
    return jv.get_variable("w", initializer=1.0)


def run(replicas, step, *batch):
    strategy = mirrored(replicas)
    return strategy.run(step, strategy.distribute_batch(batch))


def summing(**options):
    return jv.optim.SGD(1.0, gradient_aggregation="sum", **options)


def total(x):
    return jv.get_replica_context().all_reduce("sum", x)


def mixed(w, x, mean=jv.global_mean):
    return mean(w * x) + (w * x).sum()


def centred_one_by_one(w, x, mean):
    centre = mean(w * x)
    return jax.lax.map(lambda row: (w * row - centre) ** 2, x).sum()


#: Each is given a way to average over the whole batch.
LOSSES = {
    "mixed": mixed,
    "mean": lambda w, x, mean: mean(w * x),
    "with a penalty": lambda w, x, mean: 3 * mean(w * x) + w**2 / 2,
    "mixed and scaled": lambda w, x, mean: -w * ((w * x).sum() + w**2 - mean(w * x) ** 2 + 1) / 3,
    "in remat": lambda w, x, mean: jax.checkpoint(mean)(w * x) - (w * x).sum(),
    "selected": lambda w, x, mean: jnp.minimum(mean(w * x), 9),
    "a share": lambda w, x, mean: (w * x).sum() / mean(x),
    "a scaled share": lambda w, x, mean: jnp.where(
        mean(w * x) > 0, (w**3 * x).sum() / mean(w * x), 0
    ),
    "centred rows": lambda w, x, mean: ((w * x - mean(w * x)) ** 2).sum(),
    "centred one by one": centred_one_by_one,
    "in a loop": lambda w, x, mean: jax.lax.fori_loop(0, 2, lambda _, y: y + mean(w * x), 0.0),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("rows", [8, pytest.param(4, marks=pytest.mark.slow)])
def test_each_part_of_a_loss_counts_once(store, name, rows):
    loss, x, optimizer = LOSSES[name], X[:rows], summing()
    run(4, lambda x: optimizer.minimize(lambda: loss(weight().read_value(), x, jv.global_mean)), x)
    np.testing.assert_allclose(store.state["w"], 1 - jax.grad(loss)(1.0, x, jnp.mean), 1e-5, 1e-6)


def test_a_mixed_loss_keeps_its_value_its_aux_and_its_writes(store):
    def loss(x):
        jv.variable(0, name="calls").assign_add(jax.random.randint(KEY, (), 1, 2))
        return total((weight() * x).sum()) + (jv.variable(2.0, name="v") * x).sum(), "aux"

    strategy, optimizer = mirrored(2), summing(accumulate=2, loss_scale=8.0)
    with jv.variable_scope("", reuse="auto"):
        value, aux = run(2, lambda x: optimizer.minimize(loss, x, has_aux=True), X)
    assert (list(strategy.local_results(value)), aux) == ([28 + 12, 28 + 44], "aux")
    sums = [store.state[f"optimizer/{name}/accumulated_gradient"] for name in "wv"]
    assert (sums, store.state["calls"]) == ([28, 28], 1)


def test_a_rule_that_watches_the_loss_gets_the_whole_of_a_mixed_one(store):
    def update(gradients, state, weights, *, value, **_):
        return {"w": value - weights["w"]}, state

    tx = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    optimizer = jv.optim.Optimizer(tx, gradient_aggregation="sum")
    run(4, lambda x: optimizer.minimize(lambda: mixed(weight(), x)), X)
    assert store.state["w"] == X.mean() + X.sum()


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_mixed_loss_counts_once_under_your_own_axis(check_vma):
    optimizer, mesh = summing(), Mesh(np.array(devices(4)), ("d",))
    t = jv.transform(lambda x: optimizer.minimize(lambda: mixed(weight(), x)), axis_name="d")
    options = {"mesh": mesh, "in_specs": (P(), P("d")), "out_specs": P(), "check_vma": check_vma}
    step = jax.jit(jax.shard_map(lambda state, x: t.apply(state, x)[1], **options))
    assert step(t.init(KEY, X[:2]), X)["w"] == 1 - X.mean() - X.sum()


def test_a_summed_table_keeps_the_row_path():
    def step(ids):
        def loss(ids):
            return mixed(1.0, jv.get_variable("table", (5000,), initializer=0.0)[ids])

        run(2, lambda ids: summing().minimize(loss, ids), ids)

    t, ids = jv.transform(step), np.array([3, 3, 3, 9])
    assert jv.debug.update_paths(step, ids)["table"].path == "rows"
    table = jax.jit(t.apply)(t.init(KEY, ids), ids)[1]["table"]
    assert table[ids].tolist() == [-3.75, -3.75, -3.75, -1.25]


def test_a_value_that_was_read_before_a_summed_loss_is_still_refused():
    def step(x):
        w, v = weight().read_value(), jv.variable(1.0, name="v")
        summing().minimize(lambda: mixed(w * v, x))

    with pytest.raises(ValueError, match="'w' was read before"):
        run(4, step, X)


def test_a_summed_global_mean_may_be_scaled_by_a_shared_argument_or_be_only_a_metric(store):
    strategy, optimizer = mirrored(4), jv.optim.SGD(1.0, gradient_aggregation="sum")
    with strategy.scope():
        w = weight()

    def step(x, shared, captured):
        optimizer.minimize(lambda: shared * captured() * jv.global_mean(w * x))
        own = jv.grad(lambda: ((w * x).sum(), jv.global_mean(w * x)), has_aux=True)()[0]
        optimizer.apply_gradients(own)

    jv.function(lambda a, b: strategy.run(step, (strategy.distribute_batch(X), a, lambda: b)))(
        2.0, 3.0
    )
    assert w == 1 - 6 * X.mean() - X.sum()


UNCLEAR = {
    "divided": (lambda w, x: jv.global_mean(w * x) / 4, "divided by 4"),
    "multiplied": (lambda w, x: 0.25 * jv.global_mean(w * x) + (w * x).sum(), "divided by 4"),
    "divided penalty": (lambda w, x: jv.global_mean(w * x) + w**2 / 4, "divided by 4"),
    "divided sum": (lambda w, x: mixed(w, x) / 4, "divided by 4"),
    "divided share and penalty": (lambda w, x: jv.global_mean(w * x) + (x.sum() + w) / 4, "by 4"),
    "squared": (lambda w, x: mixed(w, x) ** 2, "no telling"),
    "stacked": (lambda w, x: jnp.stack([jv.global_mean(w * x), x.sum()]).prod(), "no telling"),
    "in remat": (jv.remat(mixed), "no telling"),
    "in a loop": (
        lambda w, x: jax.lax.fori_loop(0, 2, lambda _, y: y + jv.global_mean(w * x), x.sum()),
        "no telling",
    ),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_a_loss_whose_share_is_unclear_is_refused(store, name):
    loss, message = UNCLEAR[name]
    with pytest.raises(ValueError, match=f"{message}.*gradient_aggregation='mean'"):
        run(4, lambda x: summing().minimize(lambda: loss(weight().read_value(), x)), X)
    assert not store.state


def test_a_factor_that_may_or_may_not_be_the_replicas_own_is_refused():
    def step(x):
        factor = x.sum()
        summing().minimize(lambda: factor * jv.global_mean(weight() * x))

    with pytest.raises(ValueError, match=r"no telling.*`all_reduce`"):
        run(4, step, X)


@pytest.mark.parametrize("name", ["mean", "mixed"])
def test_gradients_of_a_combined_loss_are_not_summed(name):
    def step(x):
        w = weight()
        gradients = jv.grad(lambda: LOSSES[name](w, x, jv.global_mean))()
        jv.grad(lambda: (w * x).sum())()
        changed = jax.tree.map(lambda g: g / 4, gradients)
        summing().apply_gradients(changed if name == "mean" else gradients)

    with pytest.raises(ValueError, match=r"once for each replica\. Give the loss to `minimize`"):
        run(4, step, X)


@pytest.mark.parametrize(("applied", "expected"), [(0, X.mean()), (1, X.sum())])
def test_gradients_that_are_applied_as_they_were_taken_count_once(store, applied, expected):
    def step(x):
        w = weight()
        gradients = [jv.grad(lambda f=f: f(w * x))() for f in (jv.global_mean, jnp.sum)]
        summing().apply_gradients(gradients[applied])

    run(4, step, X)
    assert store.state["w"] == 1 - expected

"""Slots and averages that start from a weight follow it when it arrives without them."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from jaxvars import checkpoint
from tests.helpers import KEY, as_lists, mirrored

WEIGHTS = {"a": np.float32([5, -3]), "b": np.arange(15, dtype=np.float32).reshape(5, 3)}
SHARD = jv.creators.shard()


def loss():
    return sum(((jv.get_variable(k, x.shape) - 1) ** 2).sum() for k, x in WEIGHTS.items())


def computed():
    """A rule whose state is a copy of each weight, a function of each, and one of all."""

    def init(weights):
        doubled = jax.tree.map(lambda w: 2 * w + np.arange(w.shape[-1], dtype="f4"), weights)
        zeros, norm = jax.tree.map(jnp.zeros_like, weights), optax.tree.norm(weights)
        return {"copy": weights, "doubled": doubled, "zeros": zeros, "norm": norm}

    return optax.GradientTransformation(init, lambda g, state, _: (optax.tree.zeros_like(g), state))


def assert_started_from(state, weights):
    for name, w in weights.items():
        np.testing.assert_array_equal(state[name], w)
        np.testing.assert_array_equal(state[f"optimizer/{name}/copy"], w)
        doubled = 2 * w + np.arange(w.shape[-1])
        np.testing.assert_allclose(state[f"optimizer/{name}/doubled"], doubled, rtol=1e-6)
        np.testing.assert_array_equal(state[f"ema/{name}"], w)
    norm = np.sqrt(sum((np.asarray(state[name]) ** 2).sum() for name in WEIGHTS))
    np.testing.assert_allclose(state["optimizer/norm"], norm, rtol=1e-6)


def training(tx=None, strategy=None, *creators, **options):
    optimizer = jv.optim.Optimizer(tx or computed(), **options)

    def step():
        return (strategy or jv.get_strategy()).run(lambda: optimizer.minimize(loss))

    for creator in (jv.creators.MovingAverage(0.5), *creators):
        step = jv.with_creator(step, creator)
    return step


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    checkpoint.save(path := tmp_path_factory.mktemp("starts") / "base.safetensors", WEIGHTS)
    return path


@pytest.fixture(scope="module")
def fresh():
    return jv.transform(training()).init(KEY)


def quietly(skipped):
    pass


WAYS = {
    "weights only": lambda file, state: checkpoint.restore(file, state, weights_only=True),
    "partial": lambda file, state: checkpoint.restore(file, state, partial=quietly),
    "replace": lambda file, state: state.replace(checkpoint.load(file)),
    "traced replace": lambda file, state: jax.jit(lambda x: x.replace(WEIGHTS))(state),
    "a copy": lambda file, state: copy.deepcopy(state).replace(WEIGHTS),
}


@pytest.mark.parametrize("way", WAYS)
def test_slots_and_averages_follow_the_weights(file, fresh, way):
    assert_started_from(WAYS[way](file, fresh), WEIGHTS)


@pytest.mark.parametrize("way", ["weights only", "replace"])
@pytest.mark.parametrize("placement", ["sharded", "sharded slots", "partitioned"])
@pytest.mark.slow
def test_they_follow_in_every_placement(file, way, placement, monkeypatch):
    monkeypatch.setattr("jaxvars._core.state.blocks.LIMIT", -1)
    step = {
        "sharded": training(None, mirrored(2), SHARD),
        "sharded slots": training(None, mirrored(2), shard_slots=True),
        "partitioned": training(None, mirrored(2, 2), jv.creators.partition({"a": ("model",)})),
    }[placement]
    like = jax.jit(jv.transform(step).init)(KEY)
    state = WAYS[way](file, like)
    assert_started_from(state, WEIGHTS)
    for new, old in zip(jax.tree.leaves(state), jax.tree.leaves(like), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


def test_only_what_starts_from_a_restored_weight_changes(file, fresh):
    like = fresh.replace({name: fresh[name] + 1 for name in fresh})
    state = checkpoint.restore(file, like, rename={"b": None}, partial=quietly)
    assert_started_from(state, {"a": WEIGHTS["a"]})
    for name in ("b", "ema/b", "optimizer/b/copy", "optimizer/a/zeros", "optimizer/iterations"):
        np.testing.assert_array_equal(state[name], like[name])


def test_replace_is_only_an_assignment_once_training_has_begun(fresh):
    trained = fresh.replace({"optimizer/iterations": 1})
    both = jax.tree.map(lambda *x: jnp.stack(x), fresh, trained)
    both = both.replace({"a": np.stack([WEIGHTS["a"]] * 2)})
    for name in ("ema/a", "optimizer/a/copy"):
        np.testing.assert_array_equal(trained.replace(WEIGHTS)[name], fresh["a"])
        np.testing.assert_array_equal(both[name], [WEIGHTS["a"], fresh["a"]])
    without_optimizer = fresh.select(["a", "ema/a"]).replace({"a": WEIGHTS["a"]})
    np.testing.assert_array_equal(without_optimizer["ema/a"], fresh["a"])


def test_they_follow_in_a_store_and_in_a_state_that_moved(file, store):
    training()()
    moved = jv.transform(training()).init_from(store.state, KEY)
    assert_started_from(checkpoint.restore(file, moved, weights_only=True), WEIGHTS)
    checkpoint.restore(file, store, weights_only=True)
    assert_started_from(store.state, WEIGHTS)


def test_slots_that_wait_in_a_store_give_way_to_later_weights(file, fresh, store):
    checkpoint.save(whole := file.with_name("whole.safetensors"), fresh)
    checkpoint.restore(whole, store)
    checkpoint.restore(file, store, partial=quietly)
    training()()
    assert_started_from(store.state, WEIGHTS)


@pytest.mark.parametrize(
    "tx",
    [
        optax.contrib.schedule_free_adamw(0.1, warmup_steps=1),
        optax.contrib.dog(),
        optax.contrib.prodigy(),
        optax.contrib.cocob(),
        optax.contrib.mechanize(optax.sgd(0.1)),
    ],
    ids=["schedule-free", "dog", "prodigy", "cocob", "mechanize"],
)
@pytest.mark.slow
def test_training_goes_on_as_in_optax(file, tx):
    t, weights, slots = jv.transform(training(tx)), WEIGHTS, tx.init(WEIGHTS)
    state, apply = checkpoint.restore(file, t.init(KEY), weights_only=True), jax.jit(t.apply)
    for _ in range(3):
        state, gradients = apply(state)[1], jax.tree.map(lambda w: 2 * (w - 1), weights)
        updates, slots = jax.jit(tx.update)(gradients, slots, weights)
        weights = optax.apply_updates(weights, updates)
    for name, weight in weights.items():
        np.testing.assert_allclose(state[name], weight, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("way", ["restore", "on_create"])
@pytest.mark.slow_after_first
def test_replicas_copies_and_their_centre_start_at_the_mean_of_the_saved_copies(tmp_path, way):
    strategy, optimizer = mirrored(2), jv.optim.Optimizer(optax.contrib.schedule_free_sgd(0.1))
    elastic = jv.optim.ElasticAveraging(optimizer, rho=0.1)
    with jv.Store() as saved, strategy.scope():
        w = jv.variable(0.0, name="w", synchronization="on_read", aggregation="mean")
        strategy.run(w.assign, (strategy.distribute_values([2.0, 8.0]),))
    checkpoint.save(tmp_path, saved)

    def step():
        strategy.run(lambda: elastic.minimize(lambda: jv.get_variable("w", ()) ** 2))

    step = jv.with_creator(step, elastic)
    if way == "restore":
        state = checkpoint.restore(tmp_path, jv.transform(step).init(KEY), weights_only=True)
    else:
        creator = checkpoint.on_create(tmp_path, weights_only=True)
        state = jv.transform(jv.with_creator(step, creator)).init(KEY)
    for name in ("w", "optimizer/w/z", "averaging/w/centre", "averaging/w/cached"):
        assert as_lists(state.components(name)) == [5, 5]


def test_a_users_own_slots_follow_in_each_layer_and_through_each_other(tmp_path):
    options = {"trainable": False, "collections": "optimizer"}

    def layer(x, _):
        w = jv.get_variable("w", (2,))
        total = jv.get_variable("total", (), None, lambda *_: w.sum(), **options)
        return x + jv.variable(lambda: total * scale, name="scaled", **options), None

    def model():
        nonlocal scale
        scale = jv.variable(1.0, name="scale")
        jv.scan_layers("h", layer, 0.0, length=3)

    scale, w = None, np.arange(6, dtype=np.float32).reshape(3, 2)
    checkpoint.save(file := tmp_path / "h.safetensors", {"h/w": w, "scale": np.float32(10)})
    state = checkpoint.restore(file, jv.transform(model).init(KEY), weights_only=True)
    assert as_lists([state["h/total"], state["h/scaled"]]) == [[1, 5, 9], [10, 50, 90]]


def test_a_pickled_state_follows_with_copies_and_refuses_the_rest(file, fresh):
    state = pickle.loads(pickle.dumps(fresh))
    with pytest.raises(ValueError, match=r"'optimizer/a/doubled' starts from 'a'.*on_create"):
        checkpoint.restore(file, state, weights_only=True)
    copies = checkpoint.restore(file, state.select(["a", "b", "ema"]), weights_only=True)
    np.testing.assert_array_equal(copies["ema/b"], WEIGHTS["b"])


@pytest.mark.parametrize("way", ["state", "store", "later in a store", "on_create"])
def test_a_restore_that_matches_no_weight_is_refused(tmp_path, fresh, store, way):
    checkpoint.save(file := tmp_path / "all.safetensors", fresh)
    step = jv.with_creator(lambda: jv.optim.SGD(0.1).minimize(loss), jv.creators.MovingAverage(0))
    options = {"partial": quietly, "rename": {"a": "net/a", "b": "net/b"}}

    def restore():
        if way == "state":
            return checkpoint.restore(file, fresh, **options)  # The count of updates matches.
        if way == "on_create":
            creator = checkpoint.on_create(file, **options)
            return jv.transform(jv.with_creator(loss, creator)).init(KEY)
        if way == "store":
            jv.get_variable("a", (7,))
            return checkpoint.restore(file, store, partial=quietly, rename={"a": "a"}.get)
        return checkpoint.restore(file, store, rename=options["rename"]), step()

    with pytest.raises(ValueError, match=r"(?s)None of the weights.*'a'.*rename="):
        restore()


@pytest.mark.parametrize("as_dict", [False, True])
def test_slots_may_be_restored_by_themselves(tmp_path, fresh, store, as_dict):
    slots = fresh.select("optimizer").replace({"optimizer/iterations": 4})
    checkpoint.save(file := tmp_path / "slots.safetensors", slots.to_dict() if as_dict else slots)
    assert checkpoint.restore(file, fresh, partial=quietly)["optimizer/iterations"] == 4
    checkpoint.restore(file, store)
    jv.optim.SGD(0.1).minimize(loss)
    assert store.state["optimizer/iterations"] == 5


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.slow_after_first
def test_averages_work_under_strict_dtype_promotion(dtype):
    strategy, average = mirrored(2), jv.creators.MovingAverage(0.5)
    elastic = jv.optim.ElasticAveraging(jv.optim.SGD(lambda step: jnp.float32(0.25)), tau=1)

    def step(y):
        elastic.minimize(lambda: (jv.variable(dtype(4), name="w").astype("float32") - y) ** 2)
        average.update(jnp.int32(1000))

    def train():
        strategy.run(step, (strategy.distribute_values([0.0, 4.0]),))

    t = jv.transform(jv.with_creator(jv.with_creator(train, elastic), average))
    with jax.numpy_dtype_promotion("strict"):
        state = jax.jit(t.apply)(t.init(KEY))[1]
    # The first replica goes from 4 to 2, and the exchange takes it 0.45 of the way back.
    found = [*state.components("w"), state["averaging/w/centre"], *state.components("ema/w")]
    np.testing.assert_allclose(np.float32(found), [2.9, 4, 3.1, 3.45, 4], rtol=0.01)

"""What a checkpoint gives back."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars import checkpoint
from tests.checkpoint.programs import ODD, ROWS, assert_identical, odd, training
from tests.helpers import KEY, as_lists, compilations, mirrored

SHARD = jv.creators.shard()


def steps(t, state, count):
    apply = jax.jit(t.apply, donate_argnums=0)
    for _ in range(count):
        _, state = jax.block_until_ready(apply(state, ROWS))
    return state


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A checkpoint after three steps on four replicas, and the values after six."""
    t, path = jv.transform(training(mirrored(4))), tmp_path_factory.mktemp("run")
    state = steps(t, t.init(KEY, ROWS), 3)
    checkpoint.save(path, state)
    return path, steps(t, state, 3).to_dict()


@pytest.mark.parametrize("replicas", [None, 4])
def test_odd_types_and_names_round_trip(tmp_path, replicas):
    strategy = mirrored(replicas) if replicas else jv.get_strategy()
    t = jv.transform(jv.with_creator(lambda scale: strategy.run(odd, (scale,)), SHARD))
    saved = t.init(KEY, 1)
    checkpoint.save(tmp_path, saved, metadata={"note": ["é", 1]})
    state = checkpoint.restore(tmp_path, t.init(KEY, 0))
    assert_identical({name: np.asarray(state[name]) for name in ODD}, ODD)
    assert state["key"] == jax.random.key(7)
    assert (state["keys"] == jax.random.split(jax.random.key(1, impl="rbg"), 2)).all()
    assert_identical(checkpoint.load(tmp_path), saved.to_dict())
    assert checkpoint.metadata(tmp_path) == {"note": ["é", 1]}


@pytest.mark.parametrize("abstract", [False, True])
def test_training_continues_bit_for_bit_without_compiling_again(run, strategy, abstract):
    t = jv.transform(training(strategy))
    fresh = steps(t, t.init(jax.random.key(1), ROWS), 1)
    state = checkpoint.restore(run[0], jax.eval_shape(t.init, KEY, ROWS) if abstract else fresh)
    with compilations() as seen:
        state = steps(t, state, 3)
    assert seen == []
    assert_identical(state.to_dict(), run[1])


@pytest.mark.parametrize("way", ["store", "creator in a store", "creator in init"])
def test_variables_declared_after_a_restore_take_their_values(run, strategy, store, way):
    deferred = checkpoint.restore(run[0], store) if way == "store" else checkpoint.on_create(run[0])
    assert "optimizer/net/w/m" in deferred.pending
    with pytest.raises(ValueError, match="'optimizer/net/w/m'"):
        deferred.assert_consumed()
    train = training(strategy) if way == "store" else training(strategy, deferred)
    if way == "creator in init":
        t = jv.transform(train)
        state = steps(t, t.init(jax.random.key(1), ROWS), 3)
    else:
        train = jv.function(train)
        for _ in range(3):
            train(ROWS)
        state = store.state
    deferred.assert_consumed()
    assert_identical(state.to_dict(), run[1])


def test_a_store_keeps_waiting_values_through_another_save(run, store, tmp_path):
    w = jv.get_variable("net/w", (7, 3))
    checkpoint.restore(run[0], store)
    checkpoint.save(tmp_path, store)
    assert_identical(checkpoint.load(tmp_path), checkpoint.load(run[0]))
    np.testing.assert_array_equal(w, checkpoint.load(run[0])["net/w"])
    assert int(jv.global_step()) == 1
    with pytest.raises(ValueError, match=r"'ema/net/w' is float32\[2\], but was saved as"):
        jv.get_variable("ema/net/w", (2,))


def test_a_creator_is_strict_unless_told_otherwise(run):
    with pytest.raises(ValueError, match="missing from the checkpoint: 'head'"):
        jv.with_creator(jv.variable, checkpoint.on_create(run[0]))(1.0, name="head")
    reports = []
    with jv.variable_creator_scope(checkpoint.on_create(run[0], partial=reports.append)):
        assert jv.get_variable("net/w", initializer=[2.0]).tolist() == [2.0]
    assert [list(report.misshapen) for report in reports] == [["net/w"]]


@pytest.mark.parametrize(
    "placements",
    [[(1, False)], [(2, True), (4, True), (4, False)], [(4, True), (2, True), (1, True)]],
)
@pytest.mark.slow_after_first
def test_a_checkpoint_moves_between_replica_counts_and_placements(run, tmp_path, placements):
    path, expected = run[0], checkpoint.load(run[0])
    for replicas, sharded in placements:
        t = jv.transform(training(mirrored(replicas), *[SHARD] * sharded))
        like = t.init(jax.random.key(1), ROWS)
        state = checkpoint.restore(path, like)
        assert jax.tree.map(lambda x: x.sharding, state).tree_flatten()[0] == tuple(
            x.sharding for x in jax.tree.leaves(like)
        )
        assert_identical(state.to_dict(), expected)
        assert jv.metrics.Sum(name="seen").result(state) == 3 * ROWS[:, 0].sum()
        checkpoint.save(path := tmp_path, state)


def test_a_stack_of_states_round_trips(strategy, tmp_path):
    def counts(start):
        v = jv.variable(0, name="v", synchronization="on_read", aggregation="sum")
        v.assign_add(start + jv.get_replica_context().replica_id_in_sync_group)

    def stack(strategy, starts):
        t = jv.transform(lambda start: strategy.run(counts, (start,)))
        return jax.vmap(lambda start: t.apply(t.init(KEY, start), start)[1])(jnp.array(starts))

    checkpoint.save(tmp_path, stack(strategy, [0, 10]))
    state = checkpoint.restore(tmp_path, stack(mirrored(2), [0, 0]))
    assert as_lists(state.components("v")) == [[6, 46], [0, 0]]
    with pytest.raises(ValueError, match=r"int32\[3\], but was saved as int32\[2\]"):
        checkpoint.restore(tmp_path, stack(strategy, [0, 0, 0]))


def model(**values):
    return jv.transform(lambda: [jv.variable(v, name=n) for n, v in values.items()]).init(KEY)


def test_a_mismatch_lists_every_name_and_changes_nothing(store, tmp_path):
    checkpoint.save(tmp_path, model(same=1.0, gone=2.0, gone2=2.0, wide=[3.0], kind=4))
    values = {"same": 0.0, "new": 0.0, "wide": [0.0, 0.0], "kind": 0.0}
    with pytest.raises(ValueError, match="nothing was restored") as error:
        checkpoint.restore(tmp_path, model(**values))
    assert str(error.value).splitlines()[1:-1] == [
        "  missing from the checkpoint: 'new'",
        "  only in the checkpoint: 'gone'",
        "  only in the checkpoint: 'gone2'",
        "  misshapen: 'kind' is float32[], but was saved as int32[]",
        "  misshapen: 'wide' is float32[2], but was saved as float32[1]",
    ]
    same, *_ = [jv.variable(value, name=name) for name, value in values.items()]
    with pytest.raises(ValueError, match="'new'"):
        checkpoint.restore(tmp_path, store)
    assert (float(same), float(jv.variable(0.0, name="gone"))) == (0, 0)

    with pytest.warns(UserWarning, match=r"(?s)skipped.*'new'.*'gone'.*'wide'") as caught:
        state = checkpoint.restore(tmp_path, model(**values), partial=True)
    assert caught[0].filename == __file__
    assert {name: x.tolist() for name, x in state.items()} == {**values, "same": 1.0}


def test_restores_into_a_store_add_up_and_new_variables_are_reported(store, tmp_path):
    checkpoint.save(tmp_path / "a", model(a=1.0))
    checkpoint.save(tmp_path / "b", model(b=2.0))
    checkpoint.restore(tmp_path / "a", store)
    with pytest.raises(ValueError, match="missing from the checkpoint: 'a'"):
        checkpoint.restore(tmp_path / "b", store)
    deferred = checkpoint.restore(tmp_path / "b", store, partial=lambda skipped: None)
    assert [float(jv.variable(0.0, name=name)) for name in "ab"] == [1, 2]
    jv.metrics.Mean().update(1.0)
    deferred.assert_consumed()
    jv.variable(0.0, name="c")
    with pytest.raises(ValueError, match="missing from the checkpoint: 'c'"):
        deferred.assert_consumed()


def test_renaming_a_scope_takes_slots_and_averages_along(run, store):
    checkpoint.restore(run[0], store, rename={"net": "encoder/net"})
    saved = checkpoint.load(run[0])
    for name in ("net/w", "ema/net/w", "optimizer/net/w/m"):
        variable = jv.get_variable(name.replace("net", "encoder/net"), (7, 3))
        np.testing.assert_array_equal(variable, saved[name])
    with pytest.raises(ValueError, match="names 'nte'"):
        checkpoint.restore(run[0], store, rename={"nte": "x"})
    with pytest.raises(ValueError, match="gives both"):
        checkpoint.restore(run[0], store, rename=lambda name: "x")


def test_the_first_format_still_opens():
    """The fixture was saved from four replicas by format version 1. Never regenerate it."""
    path = pathlib.Path(__file__).parents[1] / "data" / "checkpoint-v1"
    table = np.arange(22, dtype=np.float32).reshape(11, 2)
    with jv.Store() as store, mirrored(2).scope():
        odd(0)
        jv.variable(0 * table, name="table", sharded=True)
        jv.variable(0, name="count", synchronization="on_read", aggregation="sum")
    state = checkpoint.restore(path, store.state)
    expected = {**ODD, "table": table, "count": np.int32(10)}
    assert_identical({name: np.asarray(state[name]) for name in expected}, expected)
    assert state["key"] == jax.random.key(7)
    assert_identical(checkpoint.load(path), state.to_dict())
    assert checkpoint.metadata(path) == {"step": 3}


def test_a_managers_counter_steps_over_a_number_that_was_given(tmp_path):
    manager = checkpoint.Manager(tmp_path, None)
    paths = [manager.save(model(w=7.0), 2), manager.save(model(w=1.0))]
    assert {path.name: checkpoint.load(path)["w"] for path in paths} == {"ckpt-2": 7, "ckpt-3": 1}

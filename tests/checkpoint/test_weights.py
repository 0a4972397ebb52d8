"""Restoring a model's weights alone, widening them, leaving some out, and saving a few."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxvars as jv
from jaxvars import checkpoint
from tests.checkpoint.programs import ROWS, assert_identical, odd, training
from tests.helpers import KEY, as_lists, mirrored

DATA = pathlib.Path(__file__).parents[1] / "data"
W = np.arange(21, dtype=np.float32).reshape(7, 3)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def state_of(**values):
    return jv.transform(lambda: [jv.variable(x, name=k) + 0 for k, x in values.items()]).init(KEY)


@pytest.fixture(scope="module")
def trained():
    t = jv.transform(training(jv.get_strategy()))
    apply = jax.jit(t.apply)
    return apply(apply(t.init(KEY, ROWS), ROWS)[1], ROWS)[1]


@pytest.mark.parametrize(
    ("saved_as", "way"),
    [
        ("folder", "state"),
        ("folder", "on_create"),
        ("file", "state"),
        ("file", "store"),
        ("dict", "state"),
        ("dict", "on_create"),
    ],
)
@pytest.mark.slow_after_first
def test_only_the_weights_are_restored_and_averages_start_at_them(
    file, trained, store, saved_as, way
):
    path = file.with_suffix("") if saved_as == "folder" else file
    checkpoint.save(path, trained.to_dict() if saved_as == "dict" else trained)
    step = training(mirrored(2), jv.creators.shard())
    fresh = jv.transform(step).init(jax.random.key(1), ROWS)
    if way == "state":
        state = checkpoint.restore(path, fresh, weights_only=True)
    elif way == "on_create":
        step = jv.with_creator(step, checkpoint.on_create(path, weights_only=True))
        state = jv.transform(step).init(jax.random.key(1), ROWS)
    else:
        deferred = checkpoint.restore(path, store, weights_only=True)
        step(ROWS), deferred.assert_consumed()  # One micro-batch makes no update yet.
        assert store.state["optimizer/iterations"] == 0
        np.testing.assert_array_equal(store.state["ema/net/w"], trained["net/w"])
        return
    weight = np.asarray(trained["net/w"])
    assert_identical(state.to_dict(), fresh.to_dict() | {"net/w": weight, "ema/net/w": weight})


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("creators", [(), (jv.creators.shard(),)])
def test_a_weight_and_its_average_are_separate_arrays(tmp_path, dtype, creators):
    strategy, value = mirrored(2), (np.arange(5001) % 9).astype(dtype)

    def declare():
        with strategy.scope():
            jv.variable(value, name="w").assign_add(value)

    for creator in creators:
        declare = jv.with_creator(declare, creator)
    checkpoint.save(tmp_path, jv.transform(declare).init(KEY))
    t = jv.transform(jv.with_creator(declare, jv.creators.MovingAverage(0.5)))
    like = jax.tree.map(lambda x: x * 0, t.init(KEY))
    state = checkpoint.restore(tmp_path, like, weights_only=True)
    _, state = jax.jit(t.apply, donate_argnums=0)(state)
    np.testing.assert_array_equal(state["w"], 2 * value)
    np.testing.assert_array_equal(state["ema/w"], value.astype(np.float32))


def adapted():
    def loss():
        mean = jv.variable(0.0, name="mean", trainable=False)
        return (jv.get_variable("w", W.shape) - mean).sum()

    return jv.optim.Adam().minimize(jv.with_creator(loss, jv.creators.LoRA(2)))


@pytest.mark.parametrize("way", ["restore", "on_create"])
def test_adapters_start_new_but_a_forgotten_weight_or_statistic_raises(file, way):
    def restored(**saved):
        save_file({k: np.asarray(x, np.float32) for k, x in saved.items()}, file)
        if way == "restore":
            return checkpoint.restore(file, jv.transform(adapted).init(KEY), weights_only=True)
        creator = checkpoint.on_create(file, weights_only=True)
        return jv.transform(jv.with_creator(adapted, creator)).init(KEY)

    state = restored(w=W, mean=2)
    assert as_lists([state["w"], state["mean"], state["w/lora_b"].any()]) == [W.tolist(), 2, False]
    half_an_adapter = {"w": W, "mean": 2, "w/lora_a": W[:, :2]}
    for name, saved in {"w": {"mean": 2}, "mean": {"w": W}, "w/lora_b": half_an_adapter}.items():
        with pytest.raises(ValueError, match=f"missing from the checkpoint: '{name}'"):
            restored(**saved)


def test_a_weight_whose_saved_name_starts_with_an_underscore_is_one(file):
    save_file({"_orig_mod.w": W}, file)
    options = {"rename": {"_orig_mod.w": "w"}, "weights_only": True}
    np.testing.assert_array_equal(checkpoint.restore(file, state_of(w=0 * W), **options)["w"], W)


def test_tensorflows_slots_and_counters_are_left_out():
    folder = DATA / "tensorflow-checkpoints/v1_adam"
    expected = json.loads((folder / "expected.json").read_text())
    weights = {k: x for k, x in expected.items() if k.endswith(("bias", "kernel"))}
    like = state_of(**{k: jnp.zeros(x["shape"]) for k, x in weights.items()})
    state = checkpoint.restore(folder, like, weights_only=True)
    for name, weight in weights.items():
        np.testing.assert_array_equal(state[name].ravel(), np.float32(weight["values"]).ravel())


@pytest.mark.parametrize(
    ("saved", "declared", "fits"),
    [
        ("bfloat16", "float32", True),
        ("float16", "float32", True),
        ("uint8", "int16", True),
        ("float32", "bfloat16", False),
        ("float16", "bfloat16", False),
        ("bfloat16", "float16", False),
        ("int8", "uint32", False),
        ("uint32", "int32", False),
        ("int8", "float32", False),
    ],
)
def test_a_dtype_may_only_widen_without_loss(file, saved, declared, fits):
    limits = (jnp.finfo if "float" in saved else jnp.iinfo)(saved)
    save_file({"w": (value := np.array([limits.min, limits.max], saved))}, file)
    like = state_of(w=jnp.zeros(2, declared))
    if fits:
        assert_identical(checkpoint.restore(file, like).to_dict(), {"w": value.astype(declared)})
    else:
        with pytest.raises(ValueError, match=f"saved as {saved}"):
            checkpoint.restore(file, like)


def test_a_new_name_of_none_leaves_out_a_scope_or_a_pattern_with_its_slots(file, store):
    weights = [jv.variable(1.0, name=name) for name in ("head/w", "head/keep", "a/mask", "a/w")]
    jv.optim.SGD(0.1, 0.9).minimize(lambda: sum(weights))
    checkpoint.save(file, store)
    rename = {"head": None, "head/keep": "kept", "*/mask": None, "absent": None}
    assert sorted(checkpoint.on_create(file, rename=rename).pending) == [
        "a/w",
        "kept",
        "optimizer/a/w/momentum",
        "optimizer/iterations",
        "optimizer/kept/momentum",
    ]


def test_adapters_are_saved_alone_and_put_back(file):
    t = jv.transform(adapted)
    fresh = t.init(KEY)
    state = t.apply(fresh)[1]
    with_slots = state.select(["*/lora_*", "optimizer/*/lora_*"])
    assert len(with_slots) == sum("/lora_" in name for name in state) > 2
    checkpoint.save(file, state.select("*/lora_*"))
    assert sorted(load_file(file)) == ["w/lora_a", "w/lora_b"]
    assert state["w/lora_b"].any()
    back = fresh.replace(checkpoint.load(file))
    np.testing.assert_array_equal(back["w/lora_b"], state["w/lora_b"])
    with pytest.raises(ValueError, match="'lora' selects no variable"):
        state.select("lora")


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_a_selection_keeps_its_placement_and_outlives_a_donated_state(tensor_parallel):
    strategy = mirrored(2, tensor_parallel)

    def declare():
        odd()
        jv.variable(W[:, :2], name="split", partition=(None, "model"))
        own = jv.variable(0, name="own", synchronization="on_read")
        own.assign(jv.get_replica_context().replica_id_in_sync_group)

    t = jv.transform(jv.with_creator(lambda: strategy.run(declare), jv.creators.shard("half")))
    state = t.apply(t.init(KEY))[1]
    expected = {name: x for name, x in state.to_dict().items() if name != "A"}
    whole, some = state.select(None), state.select(lambda name: name != "A")
    for new, old in zip(jax.tree.leaves(whole), jax.tree.leaves(state), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
        old.delete()
    assert_identical(some.to_dict(), expected)


def test_a_selection_works_with_leading_axes_under_a_trace_and_without_values():
    states = jax.vmap(lambda x: state_of(a=x, b=2 * x, c=3 * x))(jnp.arange(3.0))
    for select in (lambda x: x.select(["a", "c"]), jax.jit(lambda x: x.select(["a", "c"]))):
        assert as_lists(select(states).values()) == [[0, 1, 2], [0, 3, 6]]
    assert jax.eval_shape(lambda: states).select("b")["b"].shape == (3,)

"""Safetensors files, checked against what their own library writes and reads."""

import json
import pathlib
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import jaxvars as jv
from jaxvars import checkpoint
from jaxvars.checkpoint import _safetensors
from tests.checkpoint.programs import ODD, ROWS, assert_identical, odd, training
from tests.helpers import KEY, as_lists, mirrored

DATA = pathlib.Path(__file__).parents[1] / "data"
WEIGHTS = {
    "h.0.w": np.arange(15, dtype=np.float32).reshape(5, 3),
    "h.1.w": -np.arange(15, dtype=np.float32).reshape(5, 3),
    "wte": np.linspace(-2, 2, 5010).reshape(835, 6).astype(jnp.bfloat16),
}


def model():
    for name, value in WEIGHTS.items():
        jv.get_variable(name, value.shape)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def write_shards(folder):
    files = {name: f"model-0000{i % 2}.safetensors" for i, name in enumerate(WEIGHTS)}
    for shard in set(files.values()):
        save_file({k: x for k, x in WEIGHTS.items() if files[k] == shard}, folder / shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    return index


@pytest.mark.parametrize("way", ["file", "file's folder", "index", "index's folder"])
def test_it_loads_what_the_library_wrote(file, way):
    path = write_shards(file.parent) if "index" in way else file
    if path == file:
        save_file(WEIGHTS, file, {"format": "pt"})
        (file.parent / ".draft-0123456789ab.safetensors").touch()
    path = path.parent if "folder" in way else path
    assert_identical(checkpoint.load(path), WEIGHTS)
    assert checkpoint.metadata(path) == ({} if "index" in way else {"format": "pt"})


@pytest.mark.parametrize("way", ["state", "abstract", "store", "on_create"])
def test_it_restores_widened_and_sharded(tmp_path, strategy, store, way):
    write_shards(tmp_path)
    declare = jv.with_creator(lambda: strategy.run(model), jv.creators.shard())
    t = jv.transform(declare)
    if way == "store":
        deferred = checkpoint.restore(tmp_path, store)
        declare(), deferred.assert_consumed()
        state = store.state
    elif way == "on_create":
        state = jv.transform(jv.with_creator(declare, checkpoint.on_create(tmp_path))).init(KEY)
    else:
        like = t.init(KEY) if way == "state" else jax.eval_shape(t.init, KEY)
        state = checkpoint.restore(tmp_path, like)
    assert_identical(state.to_dict(), {k: x.astype(np.float32) for k, x in WEIGHTS.items()})
    assert not any(leaf.is_fully_replicated for leaf in jax.tree.leaves(state))


def test_layers_are_stacked_and_taken_apart_again(file):
    save_file(WEIGHTS, file)

    def stacked():
        jv.scan_layers("h", lambda x, _: (x + jv.get_variable("w", (5, 3)), None), 0 * x, length=2)

    x = WEIGHTS["h.0.w"]
    rename = lambda name: None if name == "wte" else name.replace(".", "/")  # noqa: E731
    state = checkpoint.restore(file, jv.transform(stacked).init(KEY), rename=rename)
    np.testing.assert_array_equal(state["h/w"], [x, -x])
    checkpoint.save(file, state)
    apart = jv.transform(lambda: [jv.get_variable(f"h/{i}/w", (5, 3)) + 0 for i in range(2)])
    np.testing.assert_array_equal(checkpoint.restore(file, apart.init(KEY))["h/1/w"], -x)


def test_a_restore_holds_one_large_tensor_at_a_time(file, monkeypatch):
    save_file({f"w{i}": np.full(5000, i, np.float16) for i in range(6)}, file)
    like = jv.transform(lambda: [jv.get_variable(f"w{i}", (5000,)) + 0 for i in range(6)]).init(KEY)
    read, held, counts = _safetensors.SafetensorsSource._read, [], []

    def watched(*args):
        counts.append(sum(ref() is not None for ref in held))
        held.append(weakref.ref(value := read(*args)))
        return value

    monkeypatch.setattr(_safetensors.SafetensorsSource, "_read", watched)
    assert checkpoint.restore(file, like)["w5"][0] == 5
    assert counts == [0] * 6


@pytest.mark.parametrize("replicas", [None, 4])
def test_odd_types_and_keys_round_trip_and_the_library_reads_them(file, replicas):
    strategy = mirrored(replicas) if replicas else jv.get_strategy()
    t = jv.transform(jv.with_creator(lambda x: strategy.run(odd, (x,)), jv.creators.shard()))
    saved = t.init(KEY, 1)
    checkpoint.save(file, saved, metadata={"note": ["é", 1]})
    written = load_file(file)
    assert_identical({name: written[name] for name in ODD}, ODD)
    state = checkpoint.restore(file, t.init(KEY, 0))
    assert state["key"] == jax.random.key(7)
    assert_identical(state.to_dict(), saved.to_dict())
    assert_identical(checkpoint.load(file), saved.to_dict())
    assert checkpoint.metadata(file) == {"note": ["é", 1]}


def test_training_continues_bit_for_bit(file, strategy):
    t = jv.transform(training(strategy))
    apply, fresh = jax.jit(t.apply), t.init(KEY, ROWS)
    state = jax.block_until_ready(apply(fresh, ROWS)[1])
    checkpoint.save(file, state)
    restored = checkpoint.restore(file, fresh)
    assert_identical(*(apply(x, ROWS)[1].to_dict() for x in (restored, state)))


def test_copies_that_cannot_be_combined_and_leading_axes_are_kept(file, strategy):
    def step():
        own = jv.variable(0, name="own", synchronization="on_read")
        own.assign(jv.get_replica_context().replica_id_in_sync_group)

    t = jv.transform(lambda: strategy.run(step))
    checkpoint.save(file, t.apply(t.init(KEY))[1])
    assert as_lists(checkpoint.restore(file, t.init(KEY)).components("own")) == [0, 1, 2, 3]
    ensemble = jax.vmap(lambda x: jv.transform(lambda: jv.variable(x, name="w")).init(KEY))
    checkpoint.save(file, ensemble(jnp.arange(3.0)))
    assert checkpoint.restore(file, ensemble(jnp.zeros(3)))["w"].tolist() == [0, 1, 2]


def test_a_dict_is_saved_whatever_its_order_in_memory(file):
    checkpoint.save(file, {"t": WEIGHTS["h.0.w"].T, "jax": jnp.arange(2), "list": [1.5]})
    written = load_file(file)
    np.testing.assert_array_equal(written["t"], WEIGHTS["h.0.w"].T)
    assert as_lists([written["jax"], written["list"]]) == [[0, 1], [1.5]]
    (plain := file.with_name("plain")).touch()
    assert file.stat().st_mode == plain.stat().st_mode


def test_a_store_is_saved_with_the_values_that_wait_in_it(file, store):
    save_file(WEIGHTS, file)
    checkpoint.restore(file, store)
    jv.get_variable("h.0.w", (5, 3)).assign_add(jnp.ones((5, 3)))
    checkpoint.save(file, store)
    assert_identical(checkpoint.load(file), WEIGHTS | {"h.0.w": WEIGHTS["h.0.w"] + 1})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"w": np.zeros(2, np.complex128)}, "cannot hold 'w'"),
        ({"w": {"nested": 1}}, "cannot hold 'w'"),
        ({1: 1}, "named 1"),
        ({"w": jax.ShapeDtypeStruct((2,), float)}, "abstract"),
        ([1], "not a list"),
    ],
)
def test_what_it_cannot_hold_leaves_the_old_file(file, value, message):
    checkpoint.save(file, WEIGHTS)
    with pytest.raises(TypeError, match=message):
        checkpoint.save(file, value)
    assert_identical(checkpoint.load(file), WEIGHTS)
    assert list(file.parent.iterdir()) == [file]


def test_a_full_disk_leaves_the_old_file(file, monkeypatch):
    def fail(*_):
        raise safetensors.SafetensorError("No space left on device")

    checkpoint.save(file, WEIGHTS)
    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(OSError, match=r"Could not save.*No space"):
        checkpoint.save(file, {"w": 1})
    assert_identical(checkpoint.load(file), WEIGHTS)


def test_a_checkpoint_folder_of_that_name_stays_one(file):
    state = jv.transform(lambda: jv.variable(1, name="n")).init(KEY)
    checkpoint.save(file.with_name("old"), state)
    file.with_name("old").rename(file)
    checkpoint.save(file, state.replace({"n": 2}))
    save_file(WEIGHTS, file / "beside.safetensors")
    assert checkpoint.load(file) == {"n": 2}


def test_a_file_that_is_replaced_meanwhile_is_read_again(file, monkeypatch):
    save_file({"a": np.zeros(1), "b": np.zeros(1)}, file)
    read = _safetensors.SafetensorsSource._read

    def then_replace(*args):
        monkeypatch.undo()
        value = read(*args)
        checkpoint.save(file, {"a": np.ones(1), "b": np.ones(1)})
        return value

    monkeypatch.setattr(_safetensors.SafetensorsSource, "_read", then_replace)
    assert checkpoint.load(file) == {"a": 1, "b": 1}


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-1],
    "a value": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "a dtype": lambda data: data.replace(b'"F32"', b'"I32"'),
    "a shape": lambda data: data.replace(b"[5,3]", b"[3,5]"),
    "a name": lambda data: data.replace(b'"wte":', b'"wtf":'),
    "its metadata": lambda data: data.replace(b"crc32", b"crc33"),
    "git lfs pull": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_named(file, case):
    checkpoint.save(file, jv.transform(model).init(KEY))
    file.write_bytes(DAMAGE[case](file.read_bytes()))
    with pytest.raises(checkpoint.CorruptCheckpoint, match=r"model\.safetensors") as caught:
        checkpoint.load(file)
    assert ("lfs" in case) == ("git lfs pull" in str(caught.value))


def test_an_incomplete_folder_is_refused(tmp_path):
    index = write_shards(tmp_path)
    for files in ({"other": "model-00000.safetensors"}, {"wte": "../model.safetensors"}, []):
        index.write_text(json.dumps({"weight_map": files}))
        with pytest.raises(checkpoint.CorruptCheckpoint):
            checkpoint.load(tmp_path)
    index.unlink()
    with pytest.raises(FileNotFoundError, match="several models"):
        checkpoint.load(tmp_path)
    write_shards(tmp_path).with_name("model-00001.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"00001\.safetensors is missing"):
        checkpoint.load(tmp_path)


def test_a_dtype_that_cannot_be_read_is_left_out_with_a_warning(file):
    save_file({"w": np.zeros(2, np.uint8), "b": np.ones(1)}, file)
    data = file.read_bytes().replace(b'"U8"', b'"F8_E5M2"')
    file.write_bytes(bytes([data[0] + 5]) + data[1:])
    with pytest.warns(UserWarning, match=r"w \(F8_E5M2\)"):
        assert checkpoint.load(file) == {"b": 1}


def first_version(scale=1):
    """The program whose state is in `weights-v1.safetensors`."""
    jv.variable(jnp.bfloat16([1.5, -2]) * scale, name="net/w")
    jv.variable(3.0 * scale, name="optimizer/net/w/m", trainable=False, collections="optimizer")
    jv.variable(jax.random.key(7 * scale), name="key")


def test_the_first_version_still_restores_and_a_later_one_is_refused(file):
    first, like = DATA / "weights-v1.safetensors", jv.transform(first_version).init(KEY, 0)
    state = checkpoint.restore(first, like)
    assert (state["net/w"].tolist(), state["optimizer/net/w/m"]) == ([1.5, -2], 3)
    assert (state["key"], checkpoint.metadata(first)) == (jax.random.key(7), {"step": 5})
    assert checkpoint.on_create(first, weights_only=True).pending == ["key", "net/w"]
    file.write_bytes(first.read_bytes().replace(rb"{\"version\": 1", rb"{\"version\": 2"))
    with pytest.raises(ValueError, match="Upgrade jaxvars"):
        checkpoint.load(file)

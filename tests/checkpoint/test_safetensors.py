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
from jaxvars._core.specs.adapters import Factor, FactorName
from jaxvars._storage.integrity import seal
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
    "its metadata's name": lambda data: data.replace(b'"jaxvars":', b'"jaxvass":'),
    "its version": lambda data: data.replace(rb"version\": 2", rb"version\": 3", 1),
    "the user's metadata": lambda data: data.replace(b"12345", b"32345"),
    "git lfs pull": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("case", DAMAGE)
@pytest.mark.parametrize("saved", [lambda: jv.transform(model).init(KEY), lambda: WEIGHTS])
def test_damage_is_named(file, case, saved):
    checkpoint.save(file, saved(), metadata={"step": 12345})
    file.write_bytes(DAMAGE[case](file.read_bytes()))
    with pytest.raises(checkpoint.CorruptCheckpoint, match=r"model\.safetensors") as caught:
        checkpoint.load(file)
    assert ("lfs" in case) == ("git lfs pull" in str(caught.value))
    if case != "a value":
        with pytest.raises(checkpoint.CorruptCheckpoint):
            checkpoint.metadata(file)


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


def write_by_hand(file, dtype, shape, data):
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}})
    file.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)


def test_floats_of_8_bits_are_read_and_smaller_ones_are_refused(file):
    write_by_hand(file, "F8_E4M3", [2], bytes([0b0_0111_100, 0b1_1000_000]))
    like = jv.transform(lambda: jv.get_variable("w", (2,))).init(KEY)
    assert checkpoint.restore(file, like)["w"].tolist() == [1.5, -2]
    write_by_hand(file, "F4", [2], bytes(1))
    with pytest.raises(ValueError, match="'w' as F4"):
        checkpoint.load(file)


@pytest.mark.parametrize("newer", ["file", "shards"])
def test_a_file_beside_shards_of_its_name_is_refused_whichever_is_newer(file, newer):
    writers = [lambda: write_shards(file.parent), lambda: checkpoint.save(file, {"wte": 1})]
    for write in writers if newer == "file" else writers[::-1]:
        write()
    with pytest.raises(FileNotFoundError, match="two saves of one model"):
        checkpoint.load(file.parent)
    assert checkpoint.load(file) == {"wte": 1}
    file.rename(file.with_name("consolidated.safetensors"))
    assert_identical(checkpoint.load(file.parent), WEIGHTS)


def test_an_index_of_one_whole_file_hides_none_of_its_tensors(file):
    index = file.with_name("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"wte": file.name}}))
    checkpoint.save(file, WEIGHTS)
    assert_identical(checkpoint.load(file.parent), WEIGHTS)


@pytest.mark.parametrize("name", ["index.fp16.json", "fp16.index.json"])
def test_a_variants_index_is_read(tmp_path, name):
    index = write_shards(tmp_path).rename(tmp_path / f"model.safetensors.{name}")
    for path in (index, tmp_path):
        assert_identical(checkpoint.load(path), WEIGHTS)
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="several models"):
        checkpoint.load(tmp_path)


def test_one_shard_of_several_is_not_taken_for_the_model(tmp_path):
    save_file(WEIGHTS, tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(FileNotFoundError, match="one of 2 shards"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize("name", ["folder", "model.safetensors"])
def test_big_endian_arrays_keep_their_values(tmp_path, name):
    like = jv.transform(lambda: jv.variable([1.0, 2.5], name="w")).init(KEY)
    checkpoint.save(tmp_path / name, jax.tree.map(lambda x: np.array(2 * x, ">f4"), like))
    assert checkpoint.restore(tmp_path / name, like)["w"].tolist() == [2, 5]


def test_big_endian_arrays_that_the_first_version_saved_are_read():
    values = checkpoint.load(DATA / "weights-v1-big-endian.safetensors")
    assert (values["x"].tolist(), values["z"].tolist()) == ([0, 1, 2], [1 + 2j])


@pytest.mark.parametrize("way", ["load", "restore", "on_create"])
def test_each_files_header_is_parsed_once(tmp_path, monkeypatch, way):
    write_shards(tmp_path)
    opened, real = [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda *x: opened.append(x[0]) or real(*x))
    getattr(checkpoint, way)(tmp_path, *[jv.transform(model).init(KEY)] * (way == "restore"))
    assert len(opened) == len(set(opened)) == 2


def test_a_dict_keeps_the_meaning_that_its_keys_carry(tmp_path):
    name = FactorName.of("w/lora_a", Factor("lora", 4.0, "oi"))
    checkpoint.save(file := tmp_path / "a.safetensors", {name: np.ones((3, 2)), "b": np.ones(1)})
    with safetensors.safe_open(file, "numpy") as opened:
        ((saved, fields),) = json.loads(opened.metadata()["jaxvars"])["variables"].items()
    assert (saved, fields["adapter"]["scale"], fields["adapter"]["axes"]) == (name, 4, "oi")
    assert checkpoint.load(file)[name].shape == (3, 2)


def first_version(scale=1):
    """The program whose state is in `weights-v1.safetensors` and `weights-v2.safetensors`."""
    jv.variable(jnp.bfloat16([1.5, -2]) * scale, name="net/w")
    jv.variable(3.0 * scale, name="optimizer/net/w/m", trainable=False, collections="optimizer")
    jv.variable(jax.random.key(7 * scale), name="key")


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_still_restores(version):
    path, like = DATA / f"weights-v{version}.safetensors", jv.transform(first_version).init(KEY, 0)
    state = checkpoint.restore(path, like)
    assert (state["net/w"].tolist(), state["optimizer/net/w/m"]) == ([1.5, -2], 3)
    assert (state["key"], checkpoint.metadata(path)) == (jax.random.key(7), {"step": 5})
    assert checkpoint.on_create(path, weights_only=True).pending == ["key", "net/w"]


def test_a_later_version_is_refused(file):
    save_file(WEIGHTS, file, {"jaxvars": seal({"version": 3}).decode()})
    with pytest.raises(ValueError, match="Upgrade jaxvars"):
        checkpoint.load(file)

"""Checkpoints that TensorFlow 2.22 wrote, and what it read back from them or trained on to."""

import json
import pathlib
import shutil
import subprocess
import sys
import tracemalloc

import google_crc32c
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars.checkpoint._tensorflow.counting import updates_of_adam
from jaxvars.checkpoint._tensorflow.table import masked
from tests.helpers import KEY, mirrored

DATA = pathlib.Path(__file__).parents[1] / "data" / "tensorflow-checkpoints"
FOLDERS = sorted(path.parent.name for path in DATA.glob("*/expected.json"))
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"

pytestmark = pytest.mark.filterwarnings("ignore:.*holds strings")


def recorded(folder, file="expected.json"):
    return json.loads((DATA / folder / file).read_text())


def as_array(tensor):
    values = np.array(tensor["values"], float if "complex" in tensor["dtype"] else object)
    values = values @ [1, 1j] if "complex" in tensor["dtype"] else values
    return values.astype(jnp.dtype(tensor["dtype"])).reshape(tensor["shape"])


def fingerprint(array):
    return str(array.dtype), array.shape, array.tobytes()


@pytest.mark.parametrize("folder", FOLDERS)
def test_load_gives_every_number_that_tensorflow_reads_with_its_dtype(folder):
    loaded = jv.checkpoint.load(DATA / folder)
    if folder == "v1_adam":
        assert loaded.pop("optimizer/iterations") == 3
    expected = [as_array(x) for x in recorded(folder).values() if x["dtype"] != "string"]
    assert sorted(map(fingerprint, loaded.values())) == sorted(map(fingerprint, expected))


@pytest.mark.parametrize(
    ("path", "name", "key"),
    [
        ("saved_model", "output/kernel", f"layer_with_weights-1/kernel{VALUE}"),
        ("keras_adam/ckpt-1", "optimizer/hidden/bias/v", f"optimizer/_variables/4{VALUE}"),
        ("keras_adam/checkpoint", "optimizer/iterations", f"optimizer/_iterations{VALUE}"),
        ("v1_adam/model.ckpt-3.index", "optimizer/output/bias/v", "output/bias/Adam_1"),
        ("v1_partitioned", "optimizer/columns/accumulator", "columns/Adagrad"),
        ("v1_sharded/model.ckpt.data-00001-of-00002", "v3", "v3"),
        ("dtypes/ckpt", "bfloat16", f"bfloat16{VALUE}"),
    ],
)
def test_values_come_under_their_own_names_from_any_path_to_them(path, name, key):
    expected = as_array(recorded(path.split("/")[0])[key])
    assert fingerprint(jv.checkpoint.load(DATA / path)[name]) == fingerprint(expected)


def test_strings_are_listed_and_skipped_and_tensorflow_is_not_needed(capsys):
    with pytest.warns(UserWarning, match=r"left out: \['string', 'string_scalar'\]"):
        jv.checkpoint.load(DATA / "dtypes")
    assert main(["inspect", str(DATA / "dtypes")]) == 0
    out = capsys.readouterr().out
    assert "TensorFlow checkpoint, intact" in out
    assert "skipped: string_scalar" in out
    assert "complex128" in out
    code = "import sys, jaxvars; jaxvars.checkpoint.load(sys.argv[1])"
    code += "; print('tensorflow' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code, DATA / "v1_adam"]).strip() == b"False"
    )


def two_layers(x, y):
    for name, shape in {"hidden": (3, 4), "output": (4, 2)}.items():
        with jv.variable_scope(name):
            x = x @ jv.get_variable("kernel", shape) + jv.get_variable("bias", shape[1:])
        x = jnp.tanh(x) if name == "hidden" else x
    return ((x - y) ** 2).mean(1)


@pytest.mark.parametrize("way", ["state", "sharded", "store", "on_create"])
@pytest.mark.parametrize("folder", ["v1_adam", "keras_legacy_adam", "keras_adam"])
@pytest.mark.slow_after_first
def test_training_follows_tensorflows_next_losses_on_two_replicas(folder, way, store, tmp_path):
    case, strategy, mean = recorded(folder, "continue.json"), mirrored(2), jv.metrics.Mean("loss")
    batch = np.float32(case["x"]), np.float32(case["y"])
    optimizer = jv.optim.Adam(0.05, epsilon=case["hyperparameters"]["epsilon"])
    rename = {"total": "loss/total", "count": "loss/count"} if "metric" in case else None

    def loss(x, y):
        jv.next_key()  # TensorFlow's checkpoint cannot have our stream.
        losses = two_layers(x, y)
        if rename:
            mean.update(losses)
        return losses.mean()

    def step():
        own = jv.with_creator(loss, jv.creators.shard()) if way == "sharded" else loss
        losses = strategy.run(optimizer.minimize, (own, *strategy.distribute_batch(batch)))
        return strategy.reduce("mean", losses)

    train, losses = jv.transform(step), []
    if way == "store":
        waiting = jv.checkpoint.restore(DATA / folder, store, rename=rename)
        jv.checkpoint.save(tmp_path / "ours", store)  # The values still wait, with their dtypes.
        waiting = jv.checkpoint.restore(tmp_path / "ours", store)
        fn = jv.function(step)
        losses, state = [fn() for _ in range(5)], store.state
        waiting.assert_consumed()
    else:
        if way == "on_create":
            creator = jv.checkpoint.on_create(DATA / folder, rename=rename)
            state = jv.transform(jv.with_creator(step, creator)).init(KEY)
        else:
            state = jv.checkpoint.restore(DATA / folder, train.init(KEY), rename=rename)
        apply = jax.jit(train.apply)
        for _ in range(5):
            value, state = jax.block_until_ready(apply(state))
            losses.append(value)
    np.testing.assert_allclose(losses, case["losses"], rtol=0, atol=1e-5)
    if rename:
        assert mean.result(state) == pytest.approx(case["metric_after"], abs=1e-5)


RULES = {
    "v1_sgd": lambda: jv.optim.SGD(jv.optim.schedules.exponential_decay(0.1, 1, 0.8)),
    "v1_rmsprop": lambda: jv.optim.RMSProp(0.1, momentum=0.5),
    "v1_centered": lambda: jv.optim.RMSProp(0.1, momentum=0.5, centered=True),
    "v1_betas": lambda: jv.optim.Adam(0.1, 0.5, 0.99),
    "legacy_nadam": lambda: jv.optim.Nadam(0.1),
    "momentum": lambda: jv.optim.SGD(0.1, 0.9),
    "adagrad": lambda: jv.optim.Adagrad(0.1),
    "rmsprop": lambda: jv.optim.RMSProp(0.1, epsilon=1e-7),
    "centered": lambda: jv.optim.RMSProp(0.1, momentum=0.5, epsilon=1e-7, centered=True),
    "adam": lambda: jv.optim.Adam(0.1),
    "adam_uncounted": lambda: jv.optim.Adam(0.1),
    "object_adam": lambda: jv.optim.Adam(0.1),
    "amsgrad": lambda: jv.optim.Adam(0.1, epsilon=1e-7, amsgrad=True),
    "nadam": lambda: jv.optim.Nadam(0.1, schedule_decay=1),
    "adamw": lambda: jv.optim.AdamW(0.1, weight_decay=0.05),
}
OPTIMIZERS = recorded("optimizers", "continue.json")


def dense_loss():
    x, y = np.float32(OPTIMIZERS["x"]), np.float32(OPTIMIZERS["y"])
    kernel, bias = jv.get_variable("dense/kernel", (3, 2)), jv.get_variable("dense/bias", 2)
    return ((x @ kernel + bias - y) ** 2).mean()


def dense_step(optimizer):
    return jv.transform(lambda: optimizer.minimize(dense_loss))


@pytest.mark.parametrize(
    "case", sorted(OPTIMIZERS["losses"].keys() - {"v1_betas_uncounted", "keras3_scheduled"})
)
@pytest.mark.slow_after_first
def test_each_named_rule_continues_each_generation_of_tensorflows(case):
    train = dense_step((RULES.get(case) or RULES[case.partition("_")[2]])())
    state = jv.checkpoint.restore(DATA / "optimizers" / case, train.init(KEY))
    assert state["optimizer/iterations"] == 3
    losses = jax.lax.scan(lambda state, _: train.apply(state)[::-1], state, length=5)[1]
    np.testing.assert_allclose(losses, OPTIMIZERS["losses"][case], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "rule", "message"),
    [
        ("v1_betas_uncounted", "v1_betas", "step count cannot be recovered"),
        ("keras3_scheduled", "momentum", "momentum cannot be recovered"),
    ],
)
def test_what_cannot_be_recovered_is_never_started_anew_in_silence(case, rule, message, store):
    like, path = dense_step(RULES[rule]()).init(KEY), DATA / "optimizers" / case
    with pytest.raises(ValueError, match=message):
        jv.checkpoint.restore(path, like)
    with pytest.warns(UserWarning, match=message):
        jv.checkpoint.restore(path, like, partial=True)
    jv.checkpoint.restore(path, store)  # A store that only predicts needs no optimizer.
    with pytest.raises(ValueError, match=message):
        RULES[rule]().minimize(dense_loss)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.5, 0.999), (0.0, 0.9), (0.9, 0.98)])
@pytest.mark.parametrize("updates", [0, 3, 500, 4000])
def test_the_global_step_counts_for_adam_only_if_its_powers_agree(betas, updates):
    powers = tuple(float(np.cumprod(np.full(updates + 1, x, np.float32))[-1]) for x in betas)
    assert updates_of_adam(powers, updates) == updates
    if max(powers) > 1e-30:
        assert updates_of_adam(powers, 2 * updates + 7) in (None, updates)
    assert {updates_of_adam(powers, step) for step in (None, 0)} <= {None, updates}


def test_restoring_is_as_strict_as_for_our_own_and_narrows_only_what_fits():
    def like(**dtypes):
        declare = lambda: [jv.get_variable(name, 3, dtype) for name, dtype in dtypes.items()]  # noqa: E731
        return jv.transform(declare).init(KEY)

    path, skipped = DATA / "dtypes", []
    with pytest.raises(ValueError, match=r"(?s)missing from.*'new'.*only in.*'int8'"):
        jv.checkpoint.restore(path, like(new="int32"))
    state = like(short="int16", int8="float32")
    state = jv.checkpoint.restore(path, state, partial=skipped.append, rename={"int16": "short"})
    assert state["short"].tolist() == [-32768, 1, 32767]
    assert list(skipped[0].misshapen) == ["int8"]
    with pytest.raises(
        ValueError, match="'int64' is int32, but its saved int64 value does not fit"
    ):
        jv.checkpoint.restore(path, like(int64="int32"), partial=skipped.append)


def test_the_command_starts_from_tensorflows_weights(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 3))
    np.savez(tmp_path / "rows.npz", x=x, y=np.arange(40) % 2)
    config = {
        "steps": 0,
        "data": {"path": str(tmp_path / "rows.npz")},
        "model": {"hidden": [4]},
        "init": {"checkpoint": str(DATA / "keras_adam")},
    }
    with pytest.raises(jv.train.ConfigError, match=r"Set init\.rename"):
        jv.train.run(config, out=tmp_path / "refused")
    config["init"]["rename"] = {"hidden": "model/Dense_0", "output": "model/Dense_1"}
    state = jv.train.run(config, out=tmp_path / "run").state
    expected = recorded("keras_adam")[f"model/layer_with_weights-1/kernel{VALUE}"]["values"]
    assert state["model/Dense_1/kernel"].tolist() == expected
    assert state["optimizer/iterations"] == 0


def test_a_folder_that_was_copied_reads_its_own_files_not_those_that_it_names(tmp_path):
    folder = shutil.copytree(DATA / "v1_sharded", tmp_path / "copy")
    (folder / "checkpoint").write_bytes(b'model_checkpoint_path: "C:\\\\runs\\\\model.ckpt"\r\n')
    assert sorted(jv.checkpoint.load(folder)) == ["v0", "v1", "v2", "v3"]
    (folder / "model.ckpt.data-00001-of-00002").unlink()
    with pytest.raises(jv.checkpoint.CorruptCheckpoint, match="00001-of-00002 is missing"):
        jv.checkpoint.load(folder)


def resealed(original, changed):
    """`changed`, an index, in which the first block has a checksum that fits it again."""
    for end in range(len(original) - 48):
        if masked(google_crc32c.value(original[:end])).to_bytes(4, "little") == original[end:][:4]:
            crc = masked(google_crc32c.value(changed[:end])).to_bytes(4, "little")
            return changed[:end] + crc + changed[end + 4 :]
    raise AssertionError("The index has no block.")


@settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(FOLDERS), st.sampled_from(["cut", "change", "reseal"]), st.data())
def test_a_mutated_file_is_named_or_changes_nothing(tmp_path, folder, how, data):
    copy = shutil.copytree(DATA / folder, tmp_path / folder, dirs_exist_ok=True)
    files = sorted(copy.rglob("*.index" if how == "reseal" else "*.[id][na]*"))
    file, clean = data.draw(st.sampled_from(files)), jv.checkpoint.load(copy)
    original = file.read_bytes()
    place = data.draw(st.integers(0, len(original) - 1))
    new = data.draw(
        st.sampled_from([b"\xff" * 9, b"\0", b"\x7f", b"\x80", bytes([original[place] ^ 1])])
    )
    changed = original[:place] + (b"" if how == "cut" else new + original[place + len(new) :])
    file.write_bytes(resealed(original, changed) if how == "reseal" else changed)
    tracemalloc.start()
    try:
        outcome = jv.checkpoint.load(copy)
    except jv.checkpoint.CorruptCheckpoint as error:
        outcome = str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**20
    if isinstance(outcome, str):
        assert (file.name if how != "reseal" else str(copy)) in outcome
    elif how != "reseal":  # With a checksum that fits, a changed name is simply another name.
        assert jax.tree.map(fingerprint, outcome) == jax.tree.map(fingerprint, clean)

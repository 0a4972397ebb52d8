"""LoRA from a config: what trains, what a start means, and runs of an earlier format."""

import json
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars._loop.stepper import Stepper
from jaxvars.checkpoint._filling import Filling
from tests.helpers import devices

DATA, MODELS, RATE = pathlib.Path(__file__).parents[2] / "data", "tests.train.tuned", 0.1
RANDOM = np.random.default_rng(0)
X, BODY, HEAD = (RANDOM.normal(size=x).astype(np.float32) for x in [(20, 3), (3, 3), (3, 2)])
Y = (X[:, 0] > X[:, 1]).astype(np.int32)
BASE = {"body": BODY, "head/w": HEAD, "head/b": np.float32([0.5, -0.5])}
KEYS = {
    "steps": 2,
    "batch_size": "all",
    "checkpoint.every": 100,
    "data": {"name": f"{__name__}:rows", "scale": False},
    "model.name": f"{MODELS}:linear",
    "optimizer": {"name": "sgd", "momentum": 0.0, "learning_rate": RATE},
}
LORA = {"lora.rank": 1, "lora.alpha": 4}


def rows():
    return (X, Y), (X, Y)


def run(out, start, keys=()):
    """The state after a run from a checkpoint, or from a dict that is saved only for as long."""
    if not isinstance(start, dict):
        return jv.train.run(KEYS, {"init.checkpoint": start, **dict(keys)}, out=out).state
    jv.checkpoint.save(file := out.with_name("base.safetensors"), start)
    state = run(out, file, keys)
    file.unlink()
    return state


def chances(values, scale=4):
    """The linear model's chance for each row and class."""
    body, head = (
        values[x]
        + (scale * values[f"{x}/lora_a"] @ values[f"{x}/lora_b"] if f"{x}/lora_a" in values else 0)
        for x in ("body", "head/w")
    )
    scores = np.exp(X @ np.asarray(body) @ np.asarray(head) + np.asarray(values["head/b"]))
    return scores / scores.sum(1, keepdims=True)


def assert_predicts(folder, expected):
    found = jv.train.predict(folder, X)["probability"]
    np.testing.assert_allclose(found, expected.max(1), rtol=1e-5)


@pytest.mark.parametrize(
    ("saved", "keys"),
    [
        ({}, {"init.partial": True}),
        ({}, {"lora.train": "head", "lora.match": ["body", "head"]}),
        ({"head/w": np.ones((3, 5), "f"), "head/b": np.ones(5, "f")}, {"init.partial": True}),
    ],
)
@pytest.mark.slow
def test_a_new_head_trains_whole_and_goes_on_without_the_start(saved, keys, tmp_path):
    first = run(tmp_path / "run", {"body": BODY, **saved}, {**LORA, **keys, "steps": 0})
    assert sorted(first.trainable()) == ["body/lora_a", "body/lora_b", "head/b", "head/w"]
    state = run(tmp_path / "run", tmp_path / "base.safetensors", {**LORA, **keys, "steps": 1})
    errors = (chances(first) - np.eye(2)[Y]) / len(X)
    expected = first["head/w"] - RATE * (X @ BODY).T @ errors
    np.testing.assert_allclose(state["head/w"], expected, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(state["head/b"], -RATE * errors.sum(0), rtol=1e-5, atol=1e-7)
    np.testing.assert_array_equal(state["body"], BODY)
    assert_predicts(tmp_path / "run", chances(state))


@pytest.mark.slow
def test_a_frozen_new_head_stays_as_it_starts(tmp_path):
    keys = {**LORA, "init.partial": True, "init.freeze": "head/b"}
    state = run(tmp_path / "run", {"body": BODY}, keys)
    assert sorted(state.trainable()) == ["body/lora_a", "body/lora_b", "head/w"]
    assert not state["head/b"].any()


@pytest.mark.slow
def test_new_statistics_and_a_new_constraint_act_but_saved_statistics_are_held(tmp_path):
    keys = {"model.name": f"{MODELS}:mixed", "steps": 0}
    plain = jv.train.run(KEYS, keys, out=tmp_path / "plain").state
    mean, variance = (f"model/BatchNorm_0/{name}" for name in ("mean", "var"))
    base = {name: plain[name] for name in plain if name.startswith("model/") and name != mean}
    state = run(tmp_path / "run", base, {**keys, **LORA, "steps": 1, "init.partial": True})
    np.testing.assert_allclose(state[mean], X.mean(0) / 2, rtol=1e-5)
    np.testing.assert_array_equal(state[variance], base[variance])
    assert np.abs(state["head"]).max() == np.float32(0.1)


@pytest.mark.slow
def test_keys_may_name_what_only_training_declares(tmp_path):
    keys = {**LORA, "model.name": f"{MODELS}:with_a_part_for_training", "lora.train": "extra"}
    assert_predicts(tmp_path / "run", chances(run(tmp_path / "run", BASE, keys)))


@pytest.mark.parametrize(
    ("saved", "keys", "message"),
    [
        (BASE, {"lora.train": "haed"}, "lora.train names 'haed'.* Did you mean 'head'"),
        (BASE, {"lora.axes": {"bdoy": "oi"}}, "lora.axes names 'bdoy'"),
        (BASE, {"lora.train": ["body", "head"]}, "nothing left to adapt. body, head/w"),
        ({"body": BODY}, {"init.partial": True, "lora.match": "head"}, "nothing left to adapt"),
        ({"body": BODY}, {}, "missing from the checkpoint: 'head/b'"),
        ({"other": BODY}, {"init.partial": True}, "No weight in"),
        ({"head": HEAD}, {"model.name": f"{MODELS}:mixed", "init.partial": True}, "in lora.train"),
    ],
)
@pytest.mark.slow_after_first
def test_keys_that_cannot_work_are_refused(saved, keys, message, tmp_path):
    with pytest.raises(jv.train.ConfigError, match=message):
        run(tmp_path / "run", saved, LORA | keys)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with each kind of start that a run with LoRA gives, and that run's state."""
    home = tmp_path_factory.mktemp("tuned")
    state = run(home / "run", BASE, LORA)
    assert np.abs(chances(state) - chances(BASE)).max() > 0.05
    assert main(["export", str(home / "run"), "--out", str(home / "export")]) == 0
    for name in ("bare", "bare.safetensors"):
        jv.checkpoint.save(home / name, state)
    return home, {str(name): np.asarray(state[name]) for name in state if name[:4] in "bodyhead"}


@pytest.mark.parametrize("source", ["run", "export", "bare", "bare.safetensors"])
@pytest.mark.slow
def test_a_start_is_the_trained_model_or_is_refused_with_the_keys(tuned, source, tmp_path):
    start, keys = tuned[0] / source, {"steps": 0, "init.partial": True}
    wrong = {**keys, "lora": {"rank": 2, "axes": "oi", "match": "body"}}
    fix = (
        """Set lora.rank=1 and lora.alpha=4 and lora.axes=null and lora.match='."body", "head/w"."""
    )
    with pytest.raises(jv.train.ConfigError, match=fix):
        run(tmp_path / "wrong", start, wrong)
    for name, more in {"same": LORA, "merged": {}, "whole": {**LORA, "lora.train": "head"}}.items():
        state = run(tmp_path / name, start, keys | more)
        assert ("head/w/lora_a" in state) == (name == "same")
        np.testing.assert_allclose(chances(state), chances(tuned[1]), rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_factors_that_do_not_say_their_scale_need_the_key(tuned, tmp_path):
    for keys, message in [({"lora.rank": 1}, "Set lora.alpha"), ({}, "does not say its scale")]:
        with pytest.raises(jv.train.ConfigError, match=message):
            run(tmp_path / "run", tuned[1], {**keys, "init.partial": True})
    state = run(tmp_path / "run", tuned[1], {**LORA, "steps": 0})
    np.testing.assert_allclose(chances(state), chances(tuned[1]), rtol=1e-6)
    state = run(tmp_path / "base", tuned[1], {"steps": 0, "init.rename": {"*/lora_*": None}})
    np.testing.assert_array_equal(state["body"], BODY)


def factors_apart(name):
    return name.replace("/lora", "/factors/lora")


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (f"{__name__}:factors_apart", "Keep each factor under its weight's name"),
        ({"body/lora_b": None}, "the other factor is missing"),
        ({"*body": None}, "has the LoRA factors of 'body', but not that weight"),
    ],
)
@pytest.mark.slow
def test_no_update_is_lost_to_a_partial_start(tuned, rename, message, tmp_path):
    with pytest.raises(jv.train.ConfigError, match=message):
        run(tmp_path, tuned[0] / "bare", {**LORA, "init.partial": True, "init.rename": rename})


@pytest.mark.slow
def test_an_update_is_not_rounded_into_a_narrow_weight(tmp_path):
    keys = {"model.options.dtype": "bfloat16", "steps": 0}
    run(tmp_path / "run", {**BASE, "body": BODY.astype(jnp.bfloat16)}, keys | LORA)
    with pytest.raises(jv.train.ConfigError, match="bfloat16 would round the sum"):
        run(tmp_path / "plain", tmp_path / "run", keys)


@pytest.mark.slow
def test_an_averaged_run_with_a_new_head_is_exported_and_started_from(tmp_path):
    state = run(tmp_path / "run", {"body": BODY}, {**LORA, "init.partial": True, "average": 0.9})
    expected = chances({name: state.get(f"ema/{name}", state[name]) for name in state})
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "export")]) == 0
    assert_predicts(tmp_path / "export", expected)
    for source in ("export", "run"):
        with pytest.raises(jv.train.ConfigError, match=r"Set lora\.alpha=4"):
            run(tmp_path / "wrong", tmp_path / source, {"lora.rank": 1})
        state = run(tmp_path / f"from-{source}", tmp_path / source, {**LORA, "steps": 0})
        np.testing.assert_allclose(chances(state), expected, rtol=1e-5)
        assert "head/w" in state.trainable()
    with pytest.raises(jv.train.ConfigError, match=r"lora\.alpha was 4\.0 and is now 1"):
        jv.train.evaluate(tmp_path / "run", None, {"lora.alpha": 1})


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.slow
def test_the_arrays_that_are_read_become_the_state(shard, tmp_path, monkeypatch):
    def noting(owner, method, arrays):
        inner = getattr(owner, method)

        def noted(*args):
            result = inner(*args)
            shards = (
                s for x in arrays(result) if x.size >= wide.size for s in x.addressable_shards
            )
            buffers.append([shard.data.unsafe_buffer_pointer() for shard in shards])
            return result

        monkeypatch.setattr(owner, method, noted)

    buffers, wide = [], RANDOM.normal(size=(3, 2001)).astype(np.float32)
    noting(Filling, "new_arrays", dict.values)
    noting(Stepper, "start", jax.tree.leaves)
    keys = {"model.name": f"{__name__}:broad", "replicas": len(devices(2)), "shard": shard}
    state = run(tmp_path / "run", {"w": wide}, {**LORA, **keys})
    assert buffers[0] == buffers[1] != []
    np.testing.assert_array_equal(state["w"], wide)


def broad(outputs):
    return lambda x: (x @ jv.get_variable("w", (3, 2001)))[:, :outputs]


@pytest.fixture
def released(tmp_path):
    """A copy of a run of format 3, and a check that a folder predicts as that run then did."""
    folder = pathlib.Path(shutil.copytree(DATA / "run-v3-lora", tmp_path / "old"))

    def check(other):
        found = jv.train.predict(other, folder / "rows.csv", trust=True)["prediction"]
        expected = pd.read_csv(folder / "predictions.csv")["prediction"]
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)

    return folder, check


@pytest.mark.slow
def test_a_run_of_format_3_predicts_exports_and_resumes_as_it_did(released):
    folder, check = released
    check(folder)
    assert main(["export", str(folder), "--trust"]) == 0
    check(folder / "export")
    for steps in (4, 6):  # The second reads a checkpoint that has roles.
        config = folder / "config.resolved.yaml"
        done = jv.train.run(config, {"steps": steps}, out=folder, trust=True)
    lines = (folder / "uninterrupted.jsonl").read_text().splitlines()
    assert done.history == [pytest.approx(json.loads(line), rel=1e-5) for line in lines]
    assert done.metrics["loss"] == pytest.approx(0.5076, abs=5e-5)


@pytest.mark.slow
def test_a_run_of_format_3_is_a_start_with_the_meaning_that_its_config_gives(released, tmp_path):
    folder, check = released
    data = {"path": folder / "rows.csv", "label": "y", "features": "plain"}
    keys = {"steps": 0, "data": data, "model.name": f"{MODELS}:mixed", "init.checkpoint": folder}
    lora = {"lora.rank": 1, "lora.train": "head"}
    with pytest.raises(jv.train.ConfigError, match=r"Set lora\.alpha=4 and lora\.axes=.*iio"):
        jv.train.run(keys, lora, out=tmp_path / "wrong")
    for name, more in {
        "merged": {},
        "same": {**lora, **LORA, "lora.axes": {"*/kernel": "iio"}},
    }.items():
        jv.train.run(keys, more, out=tmp_path / name)
        check(tmp_path / name)

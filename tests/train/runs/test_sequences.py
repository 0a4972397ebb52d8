"""Sequence labels, streams and LoRA from a config, against plain JAX."""

import itertools
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars._command.config import loading
from tests.helpers import devices
from tests.train import language
from tests.train.commands import ENVIRONMENT, read

HERE, RATE = "tests.train.language", 0.3


def config(folder):
    return {
        "steps": 7,
        "batch_size": 5,
        "log_every": 1,
        "replicas": len(devices(2)),
        "checkpoint.every": 100,
        "data": {"name": f"{HERE}:stream", "stream": True, "task": "sequence", "classes": 7},
        "model.name": f"{HERE}:model",
        "optimizer": {"name": "sgd", "momentum": 0.0, "learning_rate": RATE},
        "init": {"checkpoint": f"{HERE}:saved", "rename": f"{HERE}:rename"},
        "init.options.folder": str(folder),
        "lora": {"rank": 2, "alpha": 4, "match": "head"},
        "eval": {"at_start": True, "batch_size": 3},
    }


def logits(factors, x):
    base = language.weights()
    return base["table"][x] @ (base["head"] + 2 * factors[0] @ factors[1]) + base["bias"]


def loss(factors, x, y, mask):
    scores = jax.nn.log_softmax(logits(factors, x))
    return -jnp.take_along_axis(scores, y[..., None], -1)[..., 0][mask].mean()


def metrics(factors, x, y, mask):
    mean, right = float(loss(factors, x, y, mask)), logits(factors, x).argmax(-1) == y
    expected = {"accuracy": float(right[mask].mean()), "perplexity": np.exp(mean), "loss": mean}
    return pytest.approx(expected, rel=1e-5)


def factors_in(state):
    return [np.array(state[f"head/lora_{name}"]) for name in "ab"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A run that was resumed in an epoch and at the end of one, and its factors at each step."""
    folder, seen = tmp_path_factory.mktemp("tuned"), []
    for steps in (2, 3, 7):
        hooks = [lambda now: seen.append(factors_in(now.state))]
        jv.train.run(config(folder), {"steps": steps}, out=folder / "run", hooks=hooks)
    return folder / "run", seen


@pytest.mark.slow
def test_a_stream_is_tuned_on_two_replicas_and_resumed_as_plain_jax_would(tuned):
    (result, curve), factors = read(tuned[0]), tuned[1][0]
    assert result["metrics_at_start"] == metrics(factors, *language.rows("holdout"))
    assert [record["step"] for record in curve] == list(range(8))
    for record, batch in zip(curve[1:], itertools.cycle(language.generator("train", 5))):
        value, grads = jax.value_and_grad(loss)(factors, *batch)
        factors = [x - RATE * grad for x, grad in zip(factors, grads, strict=True)]
        assert record["loss"] == pytest.approx(float(value), rel=1e-5)
    assert result["metrics"] == metrics(factors, *language.rows("holdout"))
    saved = jv.checkpoint.load(tuned[0] / "checkpoints/ckpt-7")
    for name, base in language.weights().items():
        np.testing.assert_array_equal(saved[name], base)


@pytest.mark.slow
def test_a_tuned_run_is_evaluated_exported_and_predicts(tuned, tmp_path, capsys):
    (run, (*_, factors)), (x, y, mask) = tuned, language.rows("train")
    assert jv.train.evaluate(run) == metrics(factors, *language.rows("holdout"))
    np.savez(path := tmp_path / "rows.npz", x=x, y=y, mask=mask)
    assert main(["evaluate", str(run), str(path)]) == 0
    assert json.loads(capsys.readouterr().out) == metrics(factors, x, y, mask)
    expected = logits(factors, x).argmax(-1)
    np.testing.assert_array_equal(jv.train.predict(run, x[:, :3])["prediction"], expected[:, :3])
    export = tmp_path / "export"
    assert main(["export", str(run), "--out", str(export)]) == 0
    assert main(["predict", str(export), str(path), "--out", str(tmp_path / "out.csv")]) == 0
    lines = (tmp_path / "out.csv").read_text().splitlines()[1:]
    assert [line.split(",")[1] for line in lines] == [" ".join(map(str, x)) for x in expected]
    with pytest.raises(jv.train.ConfigError, match="rows of length 5"):
        jv.train.predict(export, x[:, :3])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (([[1]], [[7]]), "has the label 7"),
        (([[1]], [[2**32]]), "does not fit in 32 bits"),
        (([[1]], [[1]], [[0.5]]), "only 0 and 1"),
        (([[1]], [[1]], [True]), "mask of that shape"),
        (([[1]], [1]), r"shape \[rows, time\]"),
        (([[1.5]], [[1]]), "int32 rows"),
        (([[1, 1]], [[1]]), "2 positions for 1 labels"),
        (([[1]], [[-1]]), "no label"),
        (__file__, "not an .npz file"),
    ],
)
def test_rows_that_do_not_fit_the_model_are_refused(tuned, data, message):
    with pytest.raises(jv.train.ConfigError, match=message):
        jv.train.evaluate(tuned[0], data)


def test_a_file_is_read_within_the_limit(tuned, tmp_path):
    np.savez_compressed(tmp_path / "big.npz", x=np.zeros((10**5, 5), int))
    with pytest.raises(jv.train.ConfigError, match=r"data\.max_gb"):
        jv.train.predict(tuned[0], tmp_path / "big.npz", {"data.max_gb": 1e-3})


def run(folder, overrides):
    """The final `Progress`, and the factors at the start."""
    seen = []
    hooks = [lambda now: seen.append(factors_in(now.state))]
    return jv.train.run(config(folder), overrides, out=folder / "run", hooks=hooks), seen[0]


@pytest.mark.parametrize(
    "keys",
    [
        {"shard": True, "optimizer.shard_slots": True},
        {"tensor_parallel": 2, "partition": {"head": ["model", None]}},
    ],
)
@pytest.mark.slow_after_first
def test_other_placements_follow_the_same_curve(keys, tuned, tmp_path):
    devices(4)
    done, _ = run(tmp_path, {"steps": 3, **keys})
    assert done.history == [pytest.approx(x, rel=1e-5) for x in read(tuned[0])[1][:4]]


@pytest.mark.slow
def test_two_processes_share_a_stream_and_resume_it(tuned, tmp_path):
    (path := tmp_path / "config.yaml").write_text(json.dumps(config(tmp_path)))
    for steps in (2, 7):
        keys = (f"steps={steps}", "processes=2", "--out", tmp_path / "run")
        command = [sys.executable, "-m", "jaxvars", "train", path, *keys]
        subprocess.run(command, env=ENVIRONMENT, check=True, timeout=240)
    assert read(tmp_path / "run")[1] == [pytest.approx(x, rel=1e-5) for x in read(tuned[0])[1]]


@pytest.mark.slow
def test_accumulation_weighs_positions_and_only_what_matches_decays(tmp_path):
    keys = {"accumulate": 3, "weight_decay": 0.5, "decay_match": "*/lora_a"}
    done, (a, b) = run(tmp_path, {"steps": 3, "optimizer": keys, "average": 0.9})
    grads = jax.grad(loss)([a, b], *language.rows("train"))
    expected = [a - RATE * (grads[0] + 0.5 * a), b - RATE * grads[1]]
    for found, wanted in zip(factors_in(done.state), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-7)
    at_start = read(tmp_path / "run")[0]["metrics_at_start"]  # The averages start as the weights.
    assert at_start == metrics([a, b], *language.rows("holdout"))


@pytest.mark.parametrize("source", ["file", "function", "servers"])
@pytest.mark.slow_after_first
def test_sequences_in_memory(source, tmp_path):
    data = {"name": f"{HERE}:arrays", "stream": False, "classes": None}
    if source == "file":
        names = "x y mask x_test y_test mask_test".split()
        arrays = dict(zip(names, itertools.chain(*language.arrays()), strict=True))
        np.savez(tmp_path / "rows.npz", **arrays)
        data.update(name="file", path=str(tmp_path / "rows.npz"))
    keys = {"ps.workers": 1, "replicas": 1} if source == "servers" else {}
    done, factors = run(tmp_path, {"steps": 1, "batch_size": "all", "data": data, **keys})
    grads = jax.grad(loss)(factors, *language.rows("train"))
    factors = [x - RATE * grad for x, grad in zip(factors, grads, strict=True)]
    assert done.metrics == metrics(factors, *language.rows("holdout"))


@pytest.mark.slow
def test_a_generator_that_holds_nothing_out_trains_and_says_what_it_cannot_do(tmp_path, capsys):
    data = {"name": f"{HERE}:generator", "options.holds_out": False}
    keys = {"data": data, "eval.at_start": False, "precision": "bfloat16"}
    assert run(tmp_path, {**keys, "steps": 4})[0].metrics == {}
    (whole := tmp_path / "whole").mkdir()
    resumed, expected = (run(folder, {**keys, "steps": 5})[0] for folder in (tmp_path, whole))
    assert resumed.history == expected.history
    assert main(["evaluate", str(tmp_path / "run")]) == 2
    assert "holds no batches out" in capsys.readouterr().err


def test_a_step_that_ignores_the_model_has_values_but_no_model(tmp_path, capsys):
    keys = {key: x for key, x in config(tmp_path).items() if key[:4] not in ("init", "lora")}
    keys |= {"model.name": "mlp", "model.step": f"{HERE}:own_step", "steps": 1}
    with pytest.raises(jv.train.ConfigError, match=r"eval\.at_start needs a model\.step"):
        jv.train.run(keys, out=tmp_path)
    done = jv.train.run(keys, {"eval.at_start": False}, out=tmp_path)
    _, y, mask = next(language.generator("train", 5))
    record = {"step": 1, "loss": (y[mask] ** 2).mean(), "kept": mask.sum() / 30}
    assert (done.history, done.metrics) == ([pytest.approx(record)], {})
    assert "classes" not in capsys.readouterr().out
    np.savez(tmp_path / "rows.npz", x=y)
    for command, *more in (["evaluate"], ["export"], ["predict", str(tmp_path / "rows.npz")]):
        assert main([command, str(tmp_path), *more]) == 2
        assert "has no model to use" in capsys.readouterr().err


def test_a_steps_values_come_back_from_parameter_servers(tmp_path):
    keys = {"steps": 1, "batch_size": "all", "ps.workers": 1, "model.step": f"{HERE}:own_step"}
    done = jv.train.run(
        keys, {"data": {"name": f"{HERE}:arrays", "task": "sequence"}}, out=tmp_path
    )
    _, y, mask = language.rows("train")
    record = {"step": 1, "loss": (y[mask] ** 2).mean(), "kept": mask.mean()}
    assert done.history == [pytest.approx(record)]


def test_a_steps_own_model_is_not_taken_for_the_built_in_one_of_the_same_shapes(tmp_path):
    keys = {"steps": 1, "model.hidden": [], "model.step": f"{HERE}:lookalike_step"}
    jv.train.run(keys, out=tmp_path)
    with pytest.raises(jv.train.ConfigError, match="has no model to use"):
        jv.train.evaluate(tmp_path)


@pytest.mark.parametrize("holds", [False, True])
@pytest.mark.slow_after_first
def test_frozen_statistics_stay_as_they_start(holds, tmp_path):
    keys = {key: x for key, x in config(tmp_path).items() if key[:4] not in ("init", "lora")}
    keys |= {"model.name": f"{HERE}:normalised", "steps": 1, "eval": {}}
    keys |= {"replicas": 1, "batch_size": 13}  # No padding.
    keys["init"] = {"freeze": "model/BatchNorm_0", "freeze_statistics": holds}
    state = jv.train.run(keys, out=tmp_path).state
    assert np.all(np.asarray(state["model/BatchNorm_0/mean"]) == 0) == holds


def test_a_stream_of_large_numbers_has_the_metrics_of_a_regression(tmp_path):
    data = {"name": f"{HERE}:numbers", "stream": True, "task": "regression"}
    keys = {"steps": 0, "data": data, "model.name": f"{HERE}:first_column", "eval.batch_size": 4}
    done = jv.train.run(keys, out=tmp_path)
    x, y = (np.concat(part, dtype=float) for part in zip(*language.numbers("", 4), strict=True))
    squared = ((x[:, 0] - y) ** 2).mean()
    assert done.metrics["r2"] == pytest.approx(1 - squared / y.var(), rel=1e-5)
    assert done.metrics["rmse"] == pytest.approx(squared**0.5, rel=1e-5)
    assert jv.train.predict(tmp_path, x)["prediction"] == pytest.approx(x[:, 0])


def test_a_stream_of_classes_trains_the_built_in_model(tmp_path):
    data = {"name": f"{HERE}:classes", "stream": True, "classes": 7}
    done = jv.train.run({"steps": 1, "data": data, "model.hidden": []}, out=tmp_path)
    ((x, y),) = language.classes("holdout", 99)
    weights = [np.asarray(done.state[f"model/Dense_0/{name}"]) for name in ("kernel", "bias")]
    scores = np.asarray(jax.nn.log_softmax(x @ weights[0] + weights[1]))
    expected = {"accuracy": (scores.argmax(-1) == y).mean(), "loss": -scores[range(7), y].mean()}
    assert done.metrics == pytest.approx(expected, rel=1e-5)
    with pytest.raises(jv.train.ConfigError, match=r"takes rows like \[5\], not \[3\]"):
        jv.train.predict(tmp_path, x[:, :3])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lora.match": "haed"}, "nothing to train.* table, head, bias"),
        ({"lora.match": ["head", "tabel"]}, "lora.match names 'tabel'"),
        ({"lora.match": ["head", "bias"]}, "lora.match names 'bias'"),
        ({"lora.axes": "sio"}, "LoRA's axes 'sio' do not fit"),
        ({"lora.rank": 0}, "Set lora.rank"),
        ({"init.freeze": "head"}, "init.freeze"),
        ({"init.rename": f"{HERE}:model"}, "must return a name"),
        ({"init.checkpoint": f"{HERE}:nothing"}, "must return a path"),
        ({"init.freeze_statistics": True}, "under init.freeze"),
        ({"optimizer": {"weight_decay": 0.1, "decay_match": "w"}}, "decay_match names 'w'"),
        ({"partition": {"head": ["model"]}}, "does not fit 'head'"),
        ({"data.classes": None}, "Set data.classes"),
        ({"data.classes": 3}, "the model has 3 classes"),
        ({"data.holdout": 0.5}, "does nothing for a stream"),
        ({"data.task": "classification"}, "set data.task=sequence"),
        ({"data.name": f"{HERE}:empty"}, "no batch for 'holdout'"),
        ({"data.name": f"{HERE}:generator", "data.options.holds_out": False}, "holds none out"),
        ({"steps": "${stpes.x}"}, "Bad value"),
        ({"steps": "${data.clases}"}, "Did you mean 'data.classes'"),
        ({"steps": "${seed}", "seed": "${steps}"}, "copy of itself"),
    ],
)
@pytest.mark.slow_after_first
def test_keys_that_cannot_work_are_refused(overrides, message, tmp_path):
    with pytest.raises(jv.train.ConfigError, match=message):
        run(tmp_path, overrides)


def test_names_with_dots_are_renamed_and_a_forgotten_weight_is_refused(tmp_path):
    names = {f"lm.{name}": name for name in language.weights()}
    keys = {**config(tmp_path), "steps": 0, "eval": {}}
    keys["init"] = {"checkpoint": f"{HERE}:saved", "rename": names}
    state = jv.train.run(keys, out=tmp_path / "run").state
    np.testing.assert_array_equal(state["head"], language.weights()["head"])
    with pytest.raises(jv.train.ConfigError, match="bias"):
        jv.train.run(keys, ["init.rename.lm.bias=null"], out=tmp_path / "other")


def test_a_copy_follows_overrides_defaults_and_other_copies(tmp_path):
    (tmp_path / "rows.npz").touch()
    (path := tmp_path / "config.yaml").write_text(
        "data: {name: 'a:b', path: '${data.options.file}', options.file: rows.npz}\n"
        "model.name: a:c\n"
        "model.options: {a: '${log_every}', b: ['${model.options.a}', '${seed}'], c: '${HOME}'}\n"
    )
    loaded = loading.load(path, ["log_every=7"])
    assert loaded.model.options == {"a": 7, "b": [7, 0], "c": "${HOME}"}
    assert loaded.data.path == str(tmp_path / "rows.npz")


def test_copies_of_copies_cannot_grow_without_bound():
    options = {f"a{n}": [f"${{model.options.a{n + 1}}}"] * 9 for n in range(12)}
    with pytest.raises(jv.train.ConfigError, match="copies hold more than"):
        loading.load({"model.name": "a:b", "model.options": {**options, "a12": 0}})

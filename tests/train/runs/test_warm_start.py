"""Before its first step, a run that starts from another's weights is that model."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxvars as jv
from jaxvars._command.cli import main

KEYS = {"data.label": "y", "model.hidden": [], "optimizer.learning_rate": 0.1}


def same(path):
    return path


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """A folder with an averaged run, its export, and some of its rows, columns swapped."""
    home = tmp_path_factory.mktemp("earlier")
    a, b = np.random.default_rng(0).normal(size=(2, 60))
    rows = pd.DataFrame({"a": a, "b": b, "y": 3 * a - b})
    rows.to_csv(home / "all.csv", index=False)
    rows[rows.y > 1][["b", "y", "a"]].to_csv(home / "high.csv", index=False)
    keys = {**KEYS, "data.path": home / "all.csv", "steps": 5, "average": 0.9}
    jv.train.run(keys, out=home / "run")
    assert main(["export", str(home / "run"), "--out", str(home / "export")]) == 0
    return home


def start(earlier, out, **init):
    keys = {**KEYS, "data.path": earlier / "high.csv", "steps": 0, "init": init}
    return jv.train.run(keys, out=out).state


@pytest.mark.parametrize("source", ["export", "run", "run/checkpoints/ckpt-5", "function"])
@pytest.mark.slow_after_first
def test_a_start_has_the_averages_and_the_preprocessing_that_were_scored(earlier, tmp_path, source):
    init = {"checkpoint": earlier / source}
    if source == "function":
        init = {"checkpoint": f"{__name__}:same", "options.path": earlier / "run"}
    kernel = start(earlier, tmp_path, **init)[name := "model/Dense_0/kernel"]
    saved = jv.checkpoint.load(earlier / "run/checkpoints/ckpt-5")
    assert not np.allclose(saved[name], saved[f"ema/{name}"])
    np.testing.assert_array_equal(kernel, saved[f"ema/{name}"])
    now, before = (jv.train.predict(x, earlier / "high.csv") for x in (tmp_path, earlier / "run"))
    assert now["prediction"] == pytest.approx(before["prediction"], rel=1e-6)


def test_a_partial_start_from_no_weight_at_all_is_refused(earlier, tmp_path):
    with pytest.raises(jv.train.ConfigError, match=r"No weight in .* matches"):
        start(earlier, tmp_path, checkpoint=earlier / "run", partial=True, rename={"model": "old"})


@pytest.fixture(scope="module")
def adapted(earlier):
    """The keys of a run with a square hidden layer and LoRA, which is in `earlier`, exported."""
    keys = {**KEYS, "data.path": earlier / "all.csv", "data.features": "plain", "steps": 0}
    keys |= {"model.hidden": [2], "lora": {"rank": 1, "match": "model/Dense_0"}}
    jv.train.run({**keys, "steps": 1}, out=earlier / "lora")
    assert main(["export", str(earlier / "lora")]) == 0
    return keys


@pytest.mark.parametrize("source", ["lora", "lora/export"])
@pytest.mark.slow
def test_keys_that_change_what_the_weights_compute_are_refused(earlier, adapted, tmp_path, source):
    keys = {**adapted, "init.checkpoint": earlier / source}
    changes = {"model.activation": "tanh", "lora.alpha": 4, "lora.axes": "oi"}
    fix = "Set model.activation=gelu and lora.alpha=1 and lora.axes=null"
    with pytest.raises(jv.train.ConfigError, match=fix):
        jv.train.run(keys, changes, out=tmp_path / "changed")
    jv.train.run(keys, {"lora.alpha": 1, "lora.axes": "io"}, out=tmp_path)
    now, before = (jv.train.predict(x, earlier / "high.csv") for x in (tmp_path, earlier / "lora"))
    assert now["prediction"] == pytest.approx(before["prediction"], rel=1e-6)


def narrow(outputs):
    return lambda x: x @ jv.get_variable("w", (64, outputs), jnp.bfloat16)


@pytest.mark.slow
def test_the_float32_average_of_a_bfloat16_weight_is_its_start(tmp_path):
    keys = {"model.name": f"{__name__}:narrow", "optimizer.learning_rate": 0.1}
    first = jv.train.run({**keys, "steps": 3, "average": 0.9}, out=tmp_path / "a").state
    keys |= {"steps": 0, "init.checkpoint": tmp_path / "a"}
    second = jv.train.run(keys, out=tmp_path / "b").state
    np.testing.assert_array_equal(second["w"], first["ema/w"].astype(jnp.bfloat16))


def wide(outputs):
    def model(x, train):
        noise = 0 if train else jax.random.uniform(jv.next_key())  # Training saves no stream.
        return (x @ jv.get_variable("w", (64, 1031)))[:, :outputs] + 0 * noise

    return model


@pytest.mark.slow
@pytest.mark.optimized
def test_a_saved_model_is_put_on_the_device_once(tmp_path, monkeypatch):
    def counting(function):
        def counted(*args, **kwargs):
            result = function(*args, **kwargs)
            gc.collect()
            large = (x for x in jax.live_arrays() if x.shape == (64, 1031) and not x.is_deleted())
            copies.append(len({x.unsafe_buffer_pointer() for x in large}))
            return result

        return counted

    metrics = jv.train.run({"model.name": f"{__name__}:wide", "steps": 1}, out=tmp_path).metrics
    copies = []
    monkeypatch.setattr(jv.checkpoint.Manager, "restore", counting(jv.checkpoint.Manager.restore))
    monkeypatch.setattr(jv.checkpoint, "save", counting(jv.checkpoint.save))
    assert jv.train.evaluate(tmp_path) == pytest.approx(metrics)
    assert main(["export", str(tmp_path)]) == 0
    assert copies == [1, 1, 1]

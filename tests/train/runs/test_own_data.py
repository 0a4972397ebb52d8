"""Training on people's own tables and models, and using the result."""

import csv
import io
import json
import pathlib
import sys

import numpy as np
import pytest
import sklearn.metrics
from sklearn.datasets import load_diabetes, load_wine

import jaxvars as jv
from jaxvars._command.cli import main
from tests.train.commands import read, train

NAMES = ["Rosé", "=1+1", "-1"]


def write(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    data, folder = load_wine(), tmp_path_factory.mktemp("wine")
    columns = dict(zip(data.feature_names, data.data.T, strict=True))
    path = write(folder / "wine.csv", {**columns, "Kind": np.array(NAMES)[data.target]})
    assert train(folder / "run", f"data.path={path}", "data.label=kind", config="table") == 0
    return folder / "run", columns, data.target


@pytest.mark.slow
@pytest.mark.optimized
def test_wine_reaches_90_percent_and_evaluate_repeats_the_result(wine, capsys):
    result, curve = read(wine[0])
    assert result["metrics"]["accuracy"] >= 0.9
    assert result["metrics"]["loss"] == min(record["eval/loss"] for record in curve)
    assert main(["evaluate", str(wine[0])]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(result["metrics"])


@pytest.mark.optimized
def test_predict_takes_columns_in_any_order_and_writes_text_as_text(wine, tmp_path, capsys):
    run, columns, target = wine
    shuffled = {name.upper(): columns[name] for name in reversed(columns)}
    path = write(tmp_path / "new.csv", {"note": ["x"] * len(target), **shuffled})
    assert main(["predict", str(run), str(path)]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    expected = np.array(["Rosé", "'=1+1", "-1"])[target]
    assert np.mean([row["prediction"] for row in rows] == expected) > 0.95
    direct = jv.train.predict(run, {name: values[:3] for name, values in columns.items()})
    assert direct["probability"] == pytest.approx([float(x["probability"]) for x in rows[:3]])
    del shuffled["ASH"]
    assert main(["predict", str(run), str(write(path, shuffled))]) == 2
    assert "no column 'ash'" in capsys.readouterr().err


@pytest.mark.slow
def test_regression_reports_in_the_labels_units(tmp_path):
    x, y = load_diabetes(return_X_y=True)
    path = write(tmp_path / "d.csv", {**{f"x{i}": column for i, column in enumerate(x.T)}, "y": y})
    jv.train.run("table", {"data.path": path, "data.label": "y", "steps": 300}, out=tmp_path)
    predicted = jv.train.predict(tmp_path, path)["prediction"]
    metrics = jv.train.evaluate(tmp_path, path)
    assert metrics["r2"] == pytest.approx(sklearn.metrics.r2_score(y, predicted), rel=1e-4)
    assert metrics["mae"] == pytest.approx(np.abs(y - predicted).mean(), rel=1e-4)
    assert metrics["rmse"] == pytest.approx(np.mean((y - predicted) ** 2) ** 0.5, rel=1e-4)
    assert metrics["r2"] > 0.4
    write(path, {**{f"x{i}": column for i, column in enumerate(x.T)}, "y": y[::-1]})
    with pytest.raises(jv.train.ConfigError, match="data has changed"):
        jv.train.evaluate(tmp_path)


@pytest.mark.slow
def test_every_option_at_once_and_a_start_from_a_checkpoint_with_frozen_parts(tmp_path, capsys):
    model = ["model.name=cnn", "model.channels=[8]", "model.hidden=[32]", "model.dropout=0.1"]
    assert train(tmp_path / "a", *model, "steps=30") == 0
    options = "replicas=2 shard=true precision=float16 average=0.8 optimizer.accumulate=2 "
    options += "optimizer.clip_norm=1 optimizer.warmup=5 optimizer.schedule=linear steps=120 "
    start = [f"init.checkpoint={tmp_path / 'a'}", "init.freeze=model/Conv_0"]
    assert train(tmp_path / "b", *model, *options.split(), *start) == 0
    before = jv.checkpoint.load(tmp_path / "a/checkpoints/ckpt-30")
    after = jv.checkpoint.load(tmp_path / "b/checkpoints/ckpt-120")
    same = [
        np.array_equal(after[n], before[n]) for n in ("model/Conv_0/bias", "model/Dense_0/bias")
    ]
    assert same == [True, False]
    assert {"optimizer/loss_scale", "ema/model/Dense_0/bias"} <= after.keys()
    metrics = read(tmp_path / "b")[0]["metrics"]
    assert metrics["accuracy"] > 0.9
    assert jv.train.evaluate(tmp_path / "b") == pytest.approx(metrics, rel=1e-2)
    assert train(tmp_path / "c", *model, *start, "model.hidden=[16]") == 2
    assert "misshapen: 'model/Dense_0/bias'" in capsys.readouterr().err


MODULE = """
import flax.linen as nn, jax.numpy as jnp, numpy as np, optax, jaxvars as jv
from flax import nnx

def rows(count):
    x = np.random.default_rng(0).normal(size=(count, 2))
    return x, np.where(x[:, 0] > x[:, 1], "above", "below")

class Linen(nn.Module):
    outputs: int
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.outputs)(nn.BatchNorm(not train, momentum=0.5)(x))

def modern(outputs):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Dropout(0.1, rngs=rngs), nnx.Linear(2, outputs, rngs=rngs))

def plain(outputs):
    return lambda x: x @ jv.get_variable("w", (2, outputs))

def step(model, optimizer, x, y, mask):
    hinge = lambda: jv.global_mean(optax.losses.multiclass_hinge_loss(model(x), y), mask)
    return optimizer.minimize(hinge)

def hook(progress):
    progress.history[-1]["seen"] = 1
"""


@pytest.mark.parametrize(
    "model", ["{name: mine:Linen}", "{name: mine:modern}", "{name: mine:plain, step: mine:step}"]
)
@pytest.mark.slow_after_first
def test_a_config_alone_trains_a_users_model(tmp_path, monkeypatch, model):
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    (tmp_path / "mine.py").write_text(MODULE)
    (tmp_path / "run.yaml").write_text(
        f"model: {model}\ndata: {{name: mine:rows, options: {{count: 300}}}}\nsteps: 100\n"
        "optimizer: {name: optax:adam, learning_rate: 1e-1}\nhooks: [mine:hook]\nreplicas: 2\n"
    )
    assert train(tmp_path / "run", config=tmp_path / "run.yaml") == 0
    result, curve = read(tmp_path / "run")
    assert (result["metrics"]["accuracy"] > 0.9, curve[0]["seen"]) == (True, 1)
    del sys.modules["mine"]
    predicted = jv.train.predict(tmp_path / "run", x := np.array([[2, -1], [-1, 2], [2, -1]]))
    assert main(["export", str(tmp_path / "run")]) == 0
    del sys.modules["mine"]
    (tmp_path / "mine.py").unlink()
    exported = jv.train.predict(tmp_path / "run/export", x)
    assert exported["probability"] == pytest.approx(predicted["probability"], rel=1e-6)
    assert predicted["prediction"].tolist() == ["above", "below", "above"]
    assert predicted["probability"][0] == predicted["probability"][2]


def test_the_first_run_folder_still_opens():
    """Never regenerate the fixture. Its model is linear, so NumPy can say what it predicts."""
    run = pathlib.Path(__file__).parents[2] / "data" / "run-v1"
    weights = jv.checkpoint.load(run / "checkpoints/ckpt-20")
    x = np.array([[(4 - 2.5) / 1.25**0.5, 0, 1]])
    scores = np.exp(x @ weights["model/Dense_0/kernel"] + weights["model/Dense_0/bias"])[0]
    predicted = jv.train.predict(run, {"size": [4.0], "colour": ["red"]})
    assert predicted["prediction"].tolist() == ["yes"]
    assert predicted["probability"] == pytest.approx([scores[1] / scores.sum()])

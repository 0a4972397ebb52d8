"""A run's scores and its baseline's are scikit-learn's, and a useless model is called one."""

import numpy as np
import pandas as pd
import pytest
from sklearn import dummy, metrics

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars._command.runs import scores
from tests.train.commands import TABLES, read, train_table

QUICK = ["steps=30", "optimizer.warmup=0", "model.hidden=[8]", "eval.batch_size=16"]


@pytest.fixture
def parts(tmp_path):
    """Training and held-out rows, with a rare class and tied inputs."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.integers(0, 12, 301) / 4})
    frame["amount"] = 100 + 20 * (frame["x"] + random.normal(size=301))
    frame["spam"] = np.where(frame["amount"] > 160, "yes", "no")
    frame[:200].to_csv(tmp_path / "train.csv", index=False)
    frame[200:].to_csv(tmp_path / "test.csv", index=False)
    return frame[:200], frame[200:]


def trained(tmp_path, label, ignored, *overrides):
    options = [f"data.test_path={tmp_path / 'test.csv'}", f"data.ignore={ignored}", *QUICK]
    assert train_table(tmp_path / "run", tmp_path / "train.csv", label, *options, *overrides) == 0
    return read(tmp_path / "run")[0]


def class_scores(labels, chance):
    chosen = np.where(chance > 0.5, "yes", "no")
    return {
        "accuracy": metrics.accuracy_score(labels, chosen),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, chosen),
        "auc": metrics.roc_auc_score(labels, chance.round(6)),
        "loss": metrics.log_loss(labels, chance),
    }


@pytest.mark.parametrize("placement", ["replicas=4", "replicas=1", "ps.workers=2"])
@pytest.mark.slow_after_first
def test_the_scores_of_two_classes(tmp_path, parts, placement):
    known, held = parts
    result = trained(tmp_path, "spam", "amount", placement, "eval.metric=auc", "eval.every=10")
    found = jv.train.predict(tmp_path / "run", held)
    chance = np.where(found["prediction"] == "yes", found["probability"], 1 - found["probability"])
    assert result["metrics"] == pytest.approx(class_scores(held["spam"], chance), rel=1e-4)
    curve = read(tmp_path / "run")[1]
    assert result["metrics"]["auc"] == max(record["eval/auc"] for record in curve)
    trivial = dummy.DummyClassifier().fit(known, known["spam"]).predict_proba(held)[:, 1]
    assert result["baseline"] == pytest.approx(class_scores(held["spam"], trivial))
    assert "auc" not in jv.train.evaluate(tmp_path / "run", held[held["spam"] == "no"])


def test_the_baseline_of_a_regression(tmp_path, parts, capsys):
    known, held = parts
    found = trained(tmp_path, "amount", "spam")["baseline"]
    pair = held["amount"], dummy.DummyRegressor().fit(known, known["amount"]).predict(held)
    expected = {
        "rmse": metrics.root_mean_squared_error(*pair),
        "mae": metrics.mean_absolute_error(*pair),
        "r2": metrics.r2_score(*pair),
        "loss": metrics.mean_squared_error(*pair) / known["amount"].var(ddof=0),
    }
    assert found == pytest.approx(expected, rel=1e-4)
    assert "Baseline, always the mean: rmse" in capsys.readouterr().out


def test_a_model_of_noise_is_warned_of(tmp_path, capsys):
    assert train_table(tmp_path, "row_id.csv", "kind", "data.ignore=id", *QUICK) == 0
    result, said = read(tmp_path)[0], capsys.readouterr()
    assert result["metrics"]["accuracy"] <= result["baseline"]["accuracy"]
    assert "does not beat the baseline's accuracy" in said.err


@pytest.mark.parametrize(
    ("name", "own", "trivial", "verdict"),
    [
        ("accuracy", 0.87, 0.866, "hardly beats"),
        ("accuracy", 0.995, 0.99, ""),
        ("accuracy", 1.0, 1.0, "does not beat"),
        ("rmse", 2.1, 2.0, "does not beat"),
        ("rmse", 1.0, 2.0, ""),
    ],
)
def test_the_warning_goes_by_the_share_of_the_error_that_is_removed(name, own, trivial, verdict):
    warning = scores.warning({name: own}, {name: trivial})
    assert verdict in warning
    assert bool(warning) == bool(verdict)


def test_predict_carries_columns_as_they_are(tmp_path, capsys):
    run = tmp_path / "run"
    assert train_table(run, "labels_train.csv", "band", *QUICK) == 0
    (path := tmp_path / "new.csv").write_text("ID,row,x\n007,=1+1,0.10\n9007199254740993,NA,0.9\n")
    capsys.readouterr()
    assert main(["predict", str(run), str(path), "--keep", "id", "--keep=row", "--keep=x"]) == 0
    lines = [line.split(",")[:-2] for line in capsys.readouterr().out.splitlines()]
    assert lines == [
        ["row", "ID", "input_row", "x"],
        ["1", "007", "'=1+1", "0.10"],
        ["2", "9007199254740993", "NA", "0.9"],
    ]
    assert list(jv.train.predict(run, path, keep="ID")) == ["ID", "prediction", "probability"]
    with pytest.raises(jv.train.ConfigError, match="no column 'ID', which is to be kept"):
        jv.train.predict(run, TABLES / "labels_test.csv", keep=["ID"])


@pytest.mark.slow
@pytest.mark.parametrize("scored", ["test.csv", None])
def test_a_best_score_is_not_carried_over_to_other_held_out_rows(tmp_path, scored):
    def write(name, sign):
        rows = "".join(
            f"{x},{'up' if sign * x > 0 else 'down'}\n" for x in np.sin(np.arange(1, 41))
        )
        (tmp_path / name).write_text(f"x,way\n{rows}")
        return str(tmp_path / name)

    def train(steps, test):
        data = {"path": write("rows.csv", 1), "test_path": test, "label": "way", "holdout": 0}
        config = {"data": data, "steps": steps, "eval": {"every": 2}, "checkpoint": {"every": 2}}
        return jv.train.run(config, out=tmp_path / "run")

    train(2, scored and write(scored, 1))
    config = (tmp_path / "run" / "config.resolved.yaml").read_text()
    with pytest.raises(jv.train.ConfigError, match="held-out rows have changed"):
        train(4, write("other.csv", -1))
    assert (tmp_path / "run" / "config.resolved.yaml").read_text() == config
    assert train(4, scored and write("copy.csv", 1)).step == 4

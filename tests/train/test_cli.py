"""`jaxvars train`, end to end."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest
import sklearn.metrics
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars._command.config import loading as config
from jaxvars._support.console import progress
from tests.train.commands import read


@pytest.mark.slow
@pytest.mark.optimized
def test_digits_reaches_97_percent_and_four_replicas_follow_one(tmp_path):
    command = [sys.executable, "-m", "jaxvars", "train", "digits", "replicas=4"]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "step 2000/2000" in output
    assert "360 held-out rows" in output
    assert main(["train", "digits", "--out", str(tmp_path / "one")]) == 0
    (one, one_curve), (four, four_curve) = read(tmp_path / "one"), read(tmp_path / "runs/digits")
    metrics = pytest.approx(one["metrics"], rel=1e-3)
    assert four == {"step": 2000, "replicas": 4, "metrics": metrics, "baseline": one["baseline"]}
    assert one["metrics"]["accuracy"] >= 0.97
    assert four_curve == [pytest.approx(point, rel=1e-3) for point in one_curve]


@pytest.mark.slow
def test_held_out_metrics_match_scikit_learn_when_nothing_divides_evenly(tmp_path):
    overrides = ["steps=7", "log_every=3", "batch_size=10", "model.hidden=[]"]
    for replicas in ("1", "3"):
        out = ["--out", str(tmp_path / replicas)]
        assert main(["train", "digits", *overrides, f"replicas={replicas}", *out]) == 0
    (_, one), (result, three) = read(tmp_path / "1"), read(tmp_path / "3")
    assert [point["step"] for point in three] == [3, 6, 7]
    assert three == [pytest.approx(point, rel=1e-5) for point in one]
    values = jv.checkpoint.load(tmp_path / "3/checkpoints/ckpt-7")
    pixels, labels = load_digits(return_X_y=True)
    _, x, _, y = train_test_split(
        pixels / 16, labels, test_size=0.2, stratify=labels, random_state=0
    )
    scores = np.exp(x @ values["model/Dense_0/kernel"].astype(float) + values["model/Dense_0/bias"])
    assert result["metrics"] == pytest.approx(
        {
            "accuracy": sklearn.metrics.accuracy_score(y, scores.argmax(1)),
            "balanced_accuracy": sklearn.metrics.balanced_accuracy_score(y, scores.argmax(1)),
            "loss": sklearn.metrics.log_loss(y, scores / scores.sum(1, keepdims=True)),
        },
        rel=1e-5,
    )


@pytest.mark.slow
def test_an_earlier_run_in_the_folder_is_kept(tmp_path):
    (tmp_path / "best").mkdir()  # The user's own.
    for seed in (1, 2):
        assert main(["train", "digits", "steps=2", "--out", str(tmp_path), f"seed={seed}"]) == 0
    assert read(tmp_path) != read(tmp_path / "previous")
    assert config.load(str(tmp_path / "previous/config.resolved.yaml")).seed == 1
    assert (tmp_path / "best").exists()
    assert (tmp_path / "previous/checkpoints/ckpt-2").exists()


@pytest.mark.slow
def test_a_diverging_run_exits_1_and_names_the_step(tmp_path, capsys):
    overrides = ["optimizer.name=sgd", "optimizer.learning_rate=1e30", "steps=5"]
    assert main(["train", "digits", *overrides, "--out", str(tmp_path)]) == 1
    assert "not finite at step 2" in capsys.readouterr().err
    assert not (tmp_path / "result.json").exists()


def test_a_terminal_gets_a_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    with progress(10) as show:
        show({"step": 10, "loss": 0.5})
    assert "100%" in terminal.getvalue()
    assert "loss 0.5000" in terminal.getvalue()


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert jv.__version__ in capsys.readouterr().out

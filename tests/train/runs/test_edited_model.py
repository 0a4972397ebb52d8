"""A run whose model's code has been edited is not taken for the one that was trained."""

import shutil
import sys

import flax.linen as nn
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._command.cli import main
from tests.train.commands import read, train

ACTIVATION = nn.relu
RUN = (f"model.name={__name__}:net", "steps=4", "checkpoint.every=2", "optimizer.schedule=cosine")


def net(outputs):
    return nn.Sequential([nn.Dense(4), ACTIVATION, nn.Dense(outputs)])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    assert train(out, *RUN) == 0
    return out


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def edit(monkeypatch):
    return lambda activation: monkeypatch.setattr(sys.modules[__name__], "ACTIVATION", activation)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("keys", [["log_every=3"], ["steps=8"]])
@pytest.mark.slow_after_first
def test_training_on_is_refused_and_leaves_the_folder_whole(run, edit, capsys, keys):
    before = contents(run)
    edit(nn.sigmoid)
    assert train(run, *RUN, *keys) == 2
    assert "another folder with --out" in capsys.readouterr().err
    assert contents(run) == before


def test_the_old_weights_are_not_used_with_the_new_code(run, edit, capsys):
    edit(nn.sigmoid)
    np.savez(rows := run / "rows.npz", x=np.ones((1, 64)))
    for command, *more in (["evaluate"], ["export"], ["predict", str(rows)]):
        assert main([command, str(run), *more]) == 2
        assert f"init.checkpoint={run}" in capsys.readouterr().err


@pytest.mark.slow
def test_an_edit_that_changes_no_output_and_the_keys_that_may_change_are_accepted(
    run, edit, capsys
):
    edit(lambda x: (x + abs(x)) / 2)
    assert jv.train.evaluate(run) == pytest.approx(read(run)[0]["metrics"])
    assert train(run, *RUN, "steps=8", "replicas=2", "shard=true", "log_every=3") == 0
    assert "Resuming" in capsys.readouterr().out
    assert jv.train.evaluate(run) == pytest.approx(read(run)[0]["metrics"], rel=1e-5)
    edit(nn.sigmoid)
    with pytest.raises(jv.train.ConfigError, match="has changed since"):
        jv.train.evaluate(run)


@pytest.mark.slow
def test_the_best_model_of_an_averaged_half_precision_run_is_checked_too(tmp_path, edit):
    keys = ["eval.every=2", "average=0.5", "precision=bfloat16", "lora.rank=1"]
    assert train(tmp_path, *RUN, *keys) == 0
    scored = pytest.approx(read(tmp_path)[0]["metrics"]["loss"], rel=2**-8)  # bfloat16's rounding.
    for overrides in ({}, {"precision": "float32"}):
        assert jv.train.evaluate(tmp_path, None, overrides)["loss"] == scored
    edit(nn.gelu)
    with pytest.raises(jv.train.ConfigError, match="has changed since"):
        jv.train.evaluate(tmp_path)

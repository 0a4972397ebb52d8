"""The key `memory` lets a job run that would be too large, with the same numbers."""

import numpy as np
import pytest

import jaxvars as jv
from jaxvars._support import memory
from tests.train.commands import train

LARGE = ["batch_size=4000", "model.hidden=[1500]", "steps=2", "optimizer.name=sgd"]


def weights(run):
    return jv.checkpoint.load(max((run / "checkpoints").glob("ckpt-*")))["model/Dense_0/kernel"]


@pytest.mark.slow
@pytest.mark.optimized
def test_a_job_that_is_too_large_as_written_runs_by_default(tmp_path, capsys, monkeypatch):
    assert train(tmp_path / "whole", *LARGE) == 0
    monkeypatch.setattr(memory, "free", lambda: 4 * 10**7)
    monkeypatch.setattr(memory, "of_each", lambda devices: (4 * 10**7, 0))
    assert train(tmp_path / "refused", *LARGE, "memory=1GB") == 1
    assert "a step on 4000 rows would need" in capsys.readouterr().err
    assert train(tmp_path / "fitted", *LARGE) == 0
    np.testing.assert_allclose(weights(tmp_path / "fitted"), weights(tmp_path / "whole"), atol=1e-6)


@pytest.mark.slow
def test_a_run_goes_on_with_another_budget(tmp_path):
    keys = [*LARGE, "checkpoint.every=1", "optimizer.schedule=constant"]
    assert train(tmp_path / "one", *keys, "steps=3") == 0
    assert train(tmp_path / "two", *keys) == 0
    assert train(tmp_path / "two", *keys, "memory=0") == 0  # It has finished, and stays so.
    assert train(tmp_path / "two", *keys, "memory=30MB", "steps=3") == 0
    np.testing.assert_allclose(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-6)


@pytest.mark.parametrize("value", ["lots", "-1", "0.5", "true"])
def test_anything_but_a_budget_is_refused(tmp_path, capsys, value):
    assert train(tmp_path, f"memory={value}") == 2
    assert "is not a memory budget" in capsys.readouterr().err

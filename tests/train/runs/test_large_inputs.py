"""Half precision does not round whole numbers that are larger than those that training saw."""

import numpy as np
import pytest

import jaxvars as jv
from jaxvars._command.cli import main


def parity(outputs):
    return lambda x: (x % 2) @ jv.variable(np.array([[0, 1]], "f4"), name="w")


def test_a_run_keeps_them_exact_and_its_export_refuses_them(tmp_path):
    np.savez(rows := tmp_path / "rows.npz", x=np.arange(8.0)[:, None], y=np.arange(8) % 2)
    keys = {"steps": 0, "precision": "bfloat16", "model.name": f"{__name__}:parity"}
    jv.train.run({**keys, "data": {"path": rows, "scale": False}}, out=tmp_path)
    ids = np.array([[1000], [1001]])  # In bfloat16, both are 1000.
    assert jv.train.predict(tmp_path, ids)["prediction"].tolist() == ["0", "1"]
    assert jv.train.evaluate(tmp_path, (ids, np.array([0, 1])))["accuracy"] == 1
    assert main(["export", str(tmp_path)]) == 0
    with pytest.raises(jv.train.ConfigError, match="would round"):
        jv.train.predict(tmp_path / "export", ids)

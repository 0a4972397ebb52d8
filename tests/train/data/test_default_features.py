"""A table gets rich features unless its model needs plain ones, and the run records which."""

import numpy as np
import pandas as pd
import pytest

import jaxvars as jv
from jaxvars._command.runs import run_files, training
from tests.train.commands import TABLES

ROWS = TABLES.parent / "run-v3" / "rows.csv"
KEYS = {"data.path": ROWS, "data.label": "kind", "steps": 2}


@pytest.fixture
def begin(tmp_path, monkeypatch):
    """Writes a run's files without training. Gives its recorded choice, and its features' kind."""
    monkeypatch.setattr(training, "fit", lambda *_, **__: jv.train.Progress(0, None, []))

    def begin(keys):
        jv.train.run({**KEYS, **keys}, out=tmp_path)
        recorded = run_files.read_config(tmp_path).data.features
        return recorded, run_files.read_preprocessing(tmp_path).features.kind

    return begin


@pytest.mark.parametrize("keys", [{}, {"init.checkpoint": TABLES.parent / "run-v3"}])
def test_the_built_in_model_gets_rich_features(begin, keys):
    assert begin(keys) == ("rich", "rich")


@pytest.mark.parametrize(
    "keys",
    [
        {"data.features": "plain"},
        {"data.scale": False},
        {"model.name": "kmeans"},
        {"model.name": "tests.train.tuned:linear"},
        {"init.checkpoint": TABLES.parent / "checkpoint-v2"},
        {
            "init.checkpoint": TABLES.parent / "run-v1-table",
            "data.path": TABLES.parent / "run-v1-table" / "rows.csv",
        },
    ],
    ids=lambda keys: str(next(iter(keys.values()))).rpartition("/")[2],
)
def test_a_model_that_needs_plain_features_gets_them(begin, keys):
    assert begin(keys) == ("plain", "table")


@pytest.mark.slow
def test_a_run_resumes_by_its_command_but_not_without_the_features_that_it_named(tmp_path):
    keys = {**KEYS, "checkpoint.every": 2, "model.hidden": []}
    for name, own in (("default", keys), ("named", {**keys, "data.features": "plain"})):
        jv.train.run(own, out=tmp_path / name)
        assert jv.train.run(own, {"steps": 4}, out=tmp_path / name).step == 4
        assert not (tmp_path / name / "previous").exists()
    with pytest.raises(jv.train.ConfigError, match=r"data\.features was plain"):
        jv.train.run(keys, {"steps": 4}, out=tmp_path / "named")


@pytest.mark.slow
def test_a_model_of_the_users_gets_one_standardised_input_for_each_number(tmp_path):
    values, path = np.random.default_rng(0).normal(3, 2, (400, 4)), tmp_path / "rows.csv"
    pd.DataFrame(values, columns=["a", "b", "c", "kind"]).to_csv(path, index=False)
    keys = {"data.path": path, "data.holdout": 0, "model.name": "tests.train.tuned:linear"}
    saved = jv.train.run({**KEYS, **keys}, out=tmp_path / "run").state
    x, y = values[:, :3], values[:, 3]
    outputs = (x - x.mean(0)) / x.std(0) @ np.asarray(saved["body"] @ saved["head/w"])
    expected = (outputs + np.asarray(saved["head/b"]))[:, 0] * y.std() + y.mean()
    found = jv.train.predict(tmp_path / "run", path)["prediction"]
    np.testing.assert_allclose(found, expected, atol=1e-4)

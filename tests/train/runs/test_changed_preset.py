"""A run of the `table` preset keeps its settings and its features, whatever the preset is now."""

import json
import pathlib
import shutil

import numpy as np
import pandas as pd
import pytest

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars._command.runs import run_files
from tests.train.commands import TABLES, read, started, train, train_table

#: The command that made the stored runs, which were stopped after their checkpoint at step 100.
COMMAND = ["steps=200", "checkpoint.every=100", "model.hidden=[4]"]
#: What the preset had in formats 1 and 2, beside plain features.
FORMER = ["batch_size=64", "optimizer.weight_decay=1.0", "optimizer.warmup=0", "eval.every=50"]


def copied(name, tmp_path):
    return pathlib.Path(shutil.copytree(TABLES.parent / name, tmp_path / "run"))


def assert_is_uninterrupted(run):
    expected = map(json.loads, (run / "uninterrupted.jsonl").read_text().splitlines())
    assert read(run)[1] == [pytest.approx(record, rel=1e-3) for record in expected]


@pytest.mark.parametrize("name", ["run-v1-table", "run-v3", "run-v3-cells", "run-v4"])
def test_a_stored_run_resumes_evaluates_predicts_and_exports(tmp_path, capsys, name):
    run = copied(name, tmp_path)
    stored = pd.read_csv(run / "predictions.csv")
    assert main(["export", str(run)]) == 0
    for model in (run, run / "export"):
        found = jv.train.predict(model, run / "rows.csv")
        assert found["prediction"].tolist() == stored["prediction"].tolist()
        np.testing.assert_allclose(found["probability"], stored["probability"], rtol=1e-5)
    if name == "run-v1-table":  # The preset has changed since.
        assert train(run, config=run / run_files.CONFIG) == 0
    else:
        assert train_table(run, run / "rows.csv", "kind", *COMMAND) == 0
    assert "Resuming" in capsys.readouterr().out
    assert_is_uninterrupted(run)
    assert jv.train.evaluate(run) == pytest.approx(read(run)[0]["metrics"])


@pytest.mark.slow
def test_a_released_run_resumes_from_python_and_in_local_processes(tmp_path):
    run = copied("run-v1-table", tmp_path / "python")
    jv.train.run(run / run_files.CONFIG, out=run)
    assert_is_uninterrupted(run)
    run = copied("run-v1-table", tmp_path)
    stored = str(run / run_files.CONFIG)
    with started(run, "replicas=2", "processes=2", until="Resuming", config=stored) as process:
        assert process.wait(200) == 0
    assert run_files.read_config(run).optimizer.weight_decay == 1.0


@pytest.mark.parametrize(("name", "inside"), [("run-v1-table", ""), ("run-v3", "best")])
def test_a_stored_run_is_a_start_for_the_inputs_that_it_knows(tmp_path, name, inside):
    source = TABLES.parent / name
    rows = pd.read_csv(source / "rows.csv", dtype=str)
    # With rich features, other rows must get the source's bins and embeddings, not their own.
    rows[: 100 if name == "run-v3" else None].to_csv(tmp_path / "rows.csv", index=False)
    options = [f"init.checkpoint={source / inside}", "steps=0", "model.hidden=[4]"]
    run = tmp_path / "run"
    assert train_table(run, tmp_path / "rows.csv", "kind", *options) == 0
    stored = pd.read_csv(source / "predictions.csv")["probability"]
    np.testing.assert_allclose(jv.train.predict(run, rows)["probability"], stored, rtol=1e-5)
    assert jv.train.evaluate(run) == pytest.approx(read(run)[0]["metrics"])


def test_a_new_run_in_a_released_runs_folder_gets_the_new_preset(tmp_path):
    run = copied("run-v1-table", tmp_path)
    config = run / "config.resolved.yaml"
    config.write_text(config.read_text().replace("  every: 100", "  every: null"))
    pd.read_csv(run / "rows.csv")[1:].to_csv(run / "rows.csv", index=False)
    assert train_table(run, run / "rows.csv", "kind", "steps=100", "model.hidden=[4]") == 0
    assert run_files.read_config(run).optimizer.weight_decay < 1
    assert run_files.read_preprocessing(run).features.kind == "rich"


@pytest.mark.parametrize(("name", "keys"), [("run-v1-table", FORMER), ("run-v3", [])])
def test_a_refusal_to_resume_names_only_what_the_user_changed(tmp_path, capsys, name, keys):
    run = copied(name, tmp_path)
    assert train_table(run, run / "rows.csv", "kind", *COMMAND, *keys, "seed=1") == 2
    assert "cannot continue: seed was 0 and is now 1. " in capsys.readouterr().err


def test_a_run_that_was_plain_by_default_resumes_without_naming_its_features(tmp_path):
    run = copied("run-v1-table", tmp_path)
    assert train_table(run, run / "rows.csv", "kind", *COMMAND, *FORMER) == 0
    assert_is_uninterrupted(run)


def test_a_damaged_run_that_recorded_no_features_is_named_and_not_replaced(tmp_path, capsys):
    run = copied("run-v3", tmp_path)
    (run / "preprocessing.json").write_text('{"ver')
    assert train_table(run, run / "rows.csv", "kind", *COMMAND) == 1
    assert "preprocessing.json is damaged" in capsys.readouterr().err


def test_a_run_is_not_continued_with_the_values_that_its_preset_has_now(tmp_path, capsys):
    run = copied("run-v1-table", tmp_path)
    assert train_table(run, run / "rows.csv", "kind", *COMMAND) == 2
    assert "batch_size was 64 and is now 128" in capsys.readouterr().err


def test_rows_that_no_longer_fit_a_runs_features_count_as_changed(tmp_path, capsys):
    run = copied("run-v3", tmp_path)
    pd.read_csv(run / "rows.csv").assign(size=list("pq") * 80).to_csv(run / "rows.csv", index=False)
    assert train_table(run, run / "rows.csv", "kind", *COMMAND) == 2
    said = capsys.readouterr().err
    assert "the training rows have changed" in said
    assert said.count("Read as dates") == 1

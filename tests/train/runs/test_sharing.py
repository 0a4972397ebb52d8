"""What a run or an export from someone else may do, and what an export gives away."""

import os
import shutil
import sys

import numpy as np
import pytest

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars._command.runs import run_files, trust
from tests.train.commands import TABLES, read

MODULE = """
import flax.linen as nn, numpy as np

def net(outputs, key=None):
    return nn.Dense(outputs)

def rows(password):
    return np.eye(8, dtype="f4"), np.arange(8) % 2
"""
KEYS = {
    "steps": 1,
    "data": {"name": "shared_code:rows", "options.password": "open-sesame", "holdout": 0},
    "model": {"name": "shared_code:net", "options.key": "open-sesame"},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("private-home")
    (home / "shared_code.py").write_text(MODULE)
    np.savez(home / "rows.npz", x=np.eye(8), y=np.arange(8) % 2)
    jv.train.run({**KEYS, "python_path": str(home)}, out=home / "run")
    return home


@pytest.fixture
def run(trained, tmp_path):
    """The run in another place, with its code not yet imported."""
    sys.modules.pop("shared_code", None)
    return shutil.copytree(trained / "run", tmp_path / "run")


@pytest.fixture
def as_another_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    trust.signed("They have a secret of their own.")


def edit(run, old, new):
    """Change the config, and seal it again as anyone can."""
    path = run / run_files.CONFIG
    text = path.read_text()
    text = text.partition("\n")[2] if text.startswith("# crc32") else text
    assert old in text
    path.write_bytes(run_files.YAML_SEAL.on(text.replace(old, new)))


def test_ones_own_run_needs_no_flag_wherever_it_is_moved(run):
    assert jv.train.evaluate(run) == pytest.approx(read(run)[0]["metrics"])


@pytest.mark.parametrize("command", ["predict", "evaluate", "export", "train"])
@pytest.mark.slow_after_first
def test_anothers_code_is_imported_only_with_the_flag(
    trained, run, as_another_user, capsys, command
):
    more = {"predict": [run, trained / "rows.npz"], "train": [run / run_files.CONFIG, "--out", run]}
    arguments = [command, *map(str, more.get(command, [run]))]
    assert main(arguments) == 2
    assert "--trust" in capsys.readouterr().err
    assert "shared_code" not in sys.modules
    assert main([*arguments, "--trust"]) == 0
    assert trust.is_own(run_files.config_text(run)) == (command == "train")


@pytest.mark.parametrize(
    ("old", "new"),
    [("seed: 0", "seed: 1"), ("# signature", "model.options.more: 1\n# signature")],
)
def test_an_edit_ends_the_trust(run, old, new):
    edit(run, old, new)
    with pytest.raises(jv.train.ConfigError, match="trust=True"):
        jv.train.predict(run, np.eye(8))
    assert "shared_code" not in sys.modules


def test_inspecting_resuming_and_starting_from_a_run_import_nothing_that_it_names(
    trained, run, as_another_user
):
    keys = {"steps": 0, "data.path": trained / "rows.npz", "data.holdout": 0, "model.hidden": []}
    assert main(["inspect", str(run)]) == 0
    with pytest.raises(jv.train.ConfigError, match="cannot continue"):
        jv.train.run(keys, out=run)
    start = {"checkpoint": run, "rename": {"model": "model/Dense_0"}}
    jv.train.run({**keys, "init": start}, out=run.parent / "next")
    assert "shared_code" not in sys.modules


def test_a_built_in_model_needs_no_trust_and_gets_no_folder_onto_the_path(
    trained, tmp_path, monkeypatch
):
    run = shutil.copytree(TABLES.parent / "run-v2", tmp_path / "run")
    expected = jv.train.evaluate(run)
    edit(run, "python_path: []", f"python_path: [{trained}]")
    edit(run, "hooks: []", "hooks: ['absent:hook']")
    edit(run, "name: adam", "name: absent:optimizer")
    paths, restore = [], jv.checkpoint.Manager.restore
    monkeypatch.setattr(
        jv.checkpoint.Manager, "restore", lambda *a, **k: paths.extend(sys.path) or restore(*a, **k)
    )
    assert jv.train.evaluate(run) == expected
    assert paths == sys.path


def test_evaluating_anothers_run_does_not_import_its_init_rename(tmp_path):
    run = shutil.copytree(TABLES.parent / "run-v4", tmp_path / "run")
    expected = jv.train.evaluate(run)
    edit(run, "checkpoint: null\n  partial: false", "checkpoint: earlier\n  partial: true")
    edit(run, "rename: {}", "rename: absent:rename")
    assert jv.train.evaluate(run) == expected


@pytest.mark.parametrize(
    ("old", "new"), [("path: rows.csv", "path: {}"), ("test_path: null", "test_path: {}")]
)
@pytest.mark.parametrize("fits", [False, True])
def test_anothers_config_learns_nothing_of_a_file_elsewhere(tmp_path, capsys, old, new, fits):
    run = shutil.copytree(TABLES.parent / "run-v3", tmp_path / "run")
    lines = (run / "rows.csv").read_text().splitlines()[:60] if fits else ["sesame,b", "1,2"]
    (private := tmp_path / "private.csv").write_text("\n".join(lines))
    edit(run, old, new.format(private))
    assert main(["evaluate", str(run)]) == 2
    said = capsys.readouterr()
    assert (said.out, said.err.count("\n"), "sesame" in said.err) == ("", 1, False)
    assert "--trust" in said.err


def test_anothers_run_is_evaluated_on_its_own_rows_wherever_they_lie(tmp_path):
    run = shutil.copytree(TABLES.parent / "run-v2", tmp_path / "run")
    expected = jv.train.evaluate(run)
    edit(run, "path: rows.npz", f"path: {(run / 'rows.npz').rename(tmp_path / 'rows.npz')}")
    assert jv.train.evaluate(run) == expected


@pytest.mark.skipif(os.name != "posix", reason="reads modes")
def test_the_secret_is_private_and_a_run_goes_unsigned_without_a_place_for_it(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert trust.is_own(trust.signed("seed: 1\n"))
    (secret,) = tmp_path.rglob("secret")
    assert [path.stat().st_mode & 0o077 for path in (secret, secret.parent)] == [0, 0]
    monkeypatch.setenv("XDG_STATE_HOME", str(secret))
    assert trust.signed("seed: 1\n") == "seed: 1\n"


def test_an_export_predicts_without_options_paths_or_code(trained, run, tmp_path):
    expected = jv.train.predict(run, np.eye(8))["probability"]
    out = tmp_path / "export"
    assert main(["export", str(run), "--out", str(out)]) == 0
    private = [b"open-sesame", b"private-home", b"shared_code", b".py"]
    files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert [(path, x) for path, data in files.items() for x in private if x in data] == []
    del sys.modules["shared_code"]
    assert jv.train.predict(out, np.eye(8))["probability"] == pytest.approx(expected)
    assert "shared_code" not in sys.modules

"""A run's files are checked, and replaced whole. Those of earlier formats still work."""

import errno
import json
import os
import pathlib
import shutil
import stat
import tempfile

import filelock
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars._command.data.preparing import VERSION
from jaxvars._command.runs import run_files, training
from jaxvars._storage.errors import DamagedFile
from jaxvars._storage.files import write_whole
from jaxvars._storage.integrity import JSON_SEAL
from tests.train.commands import read, train

DATA = pathlib.Path(__file__).parents[2] / "data"
#: The command that made the stored runs, which were stopped after their checkpoint at step 4.
COMMAND = "steps=8 log_every=2 checkpoint.every=4 model.hidden=[] batch_size=8".split()
TOKENS = "precision=bfloat16 data.scale=false average=0.5 optimizer.accumulate=2".split()


def copied(name, tmp_path):
    return pathlib.Path(shutil.copytree(DATA / name, tmp_path / "run"))


def resume(run, *overrides):
    return train(run, *COMMAND, f"data.path={run / 'rows.npz'}", *overrides)


@pytest.fixture
def run(tmp_path):
    return copied("run-v2", tmp_path)


@pytest.mark.parametrize(
    ("name", "options"), [("run-v1-times", []), ("run-v1-tokens", TOKENS), ("run-v2", [])]
)
@pytest.mark.slow_after_first
def test_a_stored_run_resumes_by_the_same_command_as_it_began(tmp_path, capsys, name, options):
    """Never regenerate these. Each holds the curve of the whole run, by the code that began it."""
    run = copied(name, tmp_path)
    assert resume(run, *options) == 0
    said = capsys.readouterr()
    assert "Resuming" in said.out
    assert ("which rounds some" in said.err) == (name == "run-v1-tokens")
    expected = map(json.loads, (run / "uninterrupted.jsonl").read_text().splitlines())
    result, curve = read(run)
    assert curve == [pytest.approx(record, rel=1e-4) for record in expected]
    kept = [(folder / "preprocessing.json").read_bytes() for folder in (run, DATA / name)]
    assert kept[0] == kept[1]
    assert jv.train.evaluate(run) == pytest.approx(result["metrics"])


def test_the_first_run_folder_still_resumes(tmp_path, capsys):
    run = copied("run-v1", tmp_path)
    rows = ["1,green,no", "2,green,no", "3,red,yes", "4,red,yes"]
    (run / "fruit.csv").write_text("\n".join(["size,colour,ripe", *rows]))
    assert train(run, config=run / "config.resolved.yaml") == 0
    assert "Resuming" in capsys.readouterr().out
    assert read(run)[0]["metrics"] == pytest.approx(read(DATA / "run-v1")[0]["metrics"], rel=1e-4)


@pytest.mark.parametrize(("name", "dtype"), [("run-v1-times", "f4"), ("run-v2", "f8")])
def test_a_stored_run_predicts_from_the_inputs_that_it_was_trained_on(name, dtype):
    weights = jv.checkpoint.load(DATA / name / "checkpoints/ckpt-4")
    learnt = json.loads((DATA / name / "preprocessing.json").read_text())["features"]
    times = 1.7e9 + np.array([[10.0], [20.0], [500.0]])
    x = (times.astype(dtype) - np.array(learnt["shift"], dtype)) / learnt["scale"]
    scores = np.exp(x @ weights["model/Dense_0/kernel"] + weights["model/Dense_0/bias"])
    predicted = jv.train.predict(DATA / name, times)["probability"]
    assert predicted == pytest.approx(scores.max(1) / scores.sum(1), rel=1e-5)


def test_a_run_of_version_1_on_other_rows_is_refused_or_starts_anew_in_todays(
    tmp_path, capsys, monkeypatch
):
    run = copied("run-v1-times", tmp_path)
    rows = dict(np.load(run / "rows.npz"))
    np.savez(run / "rows.npz", x=rows["x"] + 1000, y=rows["y"])
    assert resume(run) == 2
    assert "the training rows have changed" in capsys.readouterr().err
    config = run / "config.resolved.yaml"
    config.write_text(config.read_text().replace("every: 4", "every: null"))
    monkeypatch.setattr(training, "fit", lambda *_, **__: jv.train.Progress(0, None, []))
    assert resume(run, "checkpoint.every=null") == 0
    versions = [run_files.read_preprocessing(x).version for x in (run / "previous", run)]
    assert versions == [1, VERSION]


@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("preprocessing.json", run_files.read_preprocessing),
        ("config.resolved.yaml", run_files.read_config),
    ],
)
def test_no_flipped_bit_and_no_cut_changes_what_is_read(run, name, reader):
    path, whole = run / name, reader(run)
    data = path.read_bytes()
    flips = [
        data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]
        for place in range(len(data))
        for bit in (range(8) if place < 12 else [place % 8])
    ]
    for damaged in [*flips, *(data[:end] for end in range(0, len(data), 7))]:
        path.write_bytes(damaged)
        try:
            outcome = reader(run)
        except jv.train.ConfigError as error:
            outcome = name in str(error)
        # A flip in the word "crc32" makes a config's seal an ordinary comment, and harms nothing.
        assert outcome is True or (outcome == whole and name == "config.resolved.yaml")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("preprocessing.json", "17000", "37000"), ("config.resolved.yaml", "seed: 0", "seed: 1")],
)
def test_every_command_names_a_damaged_file(run, capsys, name, old, new):
    (run / name).write_text((run / name).read_text().replace(old, new))
    for command in (["predict", run, run / "rows.npz"], ["evaluate", run], ["export", run]):
        assert main(list(map(str, command))) == 1
        assert f"{name} is damaged" in capsys.readouterr().err
    assert resume(run) == 1
    assert f"{name} is damaged" in capsys.readouterr().err


def test_a_config_may_be_edited_once_its_seal_is_deleted(run):
    path = run / "config.resolved.yaml"
    path.write_text(path.read_text().partition("\n")[2].replace("seed: 0", "seed: 1"))
    assert run_files.read_config(run).seed == 1


def test_a_later_format_is_told_from_damage(run):
    (run / "preprocessing.json").write_bytes(JSON_SEAL.on('"version": 99}'))
    with pytest.raises(ValueError, match=r"version 99.*Upgrade jaxvars"):
        jv.train.predict(run, np.ones((1, 1)))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("run-v2", lambda text: text.replace('"step": 2', '"step": 3')),
        ("run-v1-times", lambda text: text.splitlines(keepends=True)[0]),
        ("run-v1-times", lambda text: text[:-9]),
    ],
    ids=["changed", "cut between lines", "cut within a line"],
)
def test_a_damaged_curve_is_named_and_left_as_it_is(tmp_path, capsys, name, damage):
    curve = (run := copied(name, tmp_path)) / "metrics.jsonl"
    curve.write_text(damaged := damage(curve.read_text()))
    assert resume(run) == 1
    assert "metrics.jsonl is damaged" in capsys.readouterr().err
    assert curve.read_text() == damaged


@pytest.mark.slow
def test_a_run_resumes_without_its_curve_or_past_half_a_line_or_a_damaged_result(run, capsys):
    (run / "metrics.jsonl").unlink()
    (run / "result.json").write_text('{"ste')
    assert resume(run) == 0
    said = capsys.readouterr().err
    assert "metrics.jsonl is missing" in said
    assert "result.json is damaged" in said
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    assert resume(run, "steps=10") == 0
    assert [record["step"] for record in read(run)[1]] == [6, 8, 10]


@pytest.mark.slow
def test_after_a_crash_the_result_and_evaluate_describe_one_model(tmp_path):
    def crash(now):
        if now.step == 16:
            raise MemoryError

    options = ["model.hidden=[]", "eval.every=2", "checkpoint.every=10"]
    options += ["optimizer.schedule=constant"]
    with pytest.raises(MemoryError):
        jv.train.run("digits", [*options, "steps=40"], out=tmp_path, hooks=[crash])
    with pytest.warns(UserWarning, match="step 16, from before the run resumed"):
        jv.train.run("digits", [*options, "steps=10"], out=tmp_path)
    result = read(tmp_path)[0]
    assert result["best_step"] == 16
    assert jv.train.evaluate(tmp_path) == pytest.approx(result["metrics"])


def test_a_result_is_withdrawn_only_once_the_model_has_changed(run, monkeypatch):
    def crash(*args, **kwargs):
        raise MemoryError

    files = [run / "result.json", run / "config.resolved.yaml"]
    files[0].write_text('{"step": 4}')
    before = [file.read_text() for file in files]
    with monkeypatch.context() as patch:
        patch.setattr(training, "fit", crash)
        assert (resume(run, "steps=20"), [file.read_text() for file in files]) == (1, before)
    monkeypatch.setattr(run_files, "write_result", crash)
    assert (resume(run), files[0].exists()) == (1, False)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_predictions_reach_a_file_that_is_given_by_its_descriptor(run, tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        out = f"/dev/fd/{file.fileno()}"
        assert main(["predict", str(run), str(run / "rows.npz"), "--out", out]) == 0
        assert file.read().startswith(b"row,prediction")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_write_clears_the_drafts_of_killed_ones_but_not_of_running_ones(tmp_path):
    killed, running = tmp_path / ".draft-0123456789ab.csv", tmp_path / ".draft-ba9876543210.csv"
    killed.touch(), running.touch()
    os.utime(killed, (0, 0))
    write_whole(tmp_path / "out.csv", "new")
    assert sorted(tmp_path.iterdir()) == [running, tmp_path / "out.csv"]


def test_a_reader_never_mixes_a_run_with_the_one_that_replaces_it(run, monkeypatch):
    restore = jv.checkpoint.Manager.restore

    def replace_first(*args, **kwargs):
        shutil.copytree(DATA / "run-v1-times", run, dirs_exist_ok=True)
        return restore(*args, **kwargs)

    monkeypatch.setattr(jv.checkpoint.Manager, "restore", replace_first)
    with pytest.raises(jv.train.ConfigError, match="A new run replaced"):
        jv.train.predict(run, np.ones((1, 1)))


def test_a_run_without_its_preprocessing_is_not_resumed(run):
    (run / "preprocessing.json").unlink()
    with pytest.raises(DamagedFile, match=r"preprocessing\.json is missing"):
        jv.train.run("digits", [*COMMAND, f"data.path={run / 'rows.npz'}"], out=run)


def test_predictions_that_do_not_fit_the_disk_leave_the_old_file(run, tmp_path, capsys):
    resource = pytest.importorskip("resource")
    (out := tmp_path / "predictions.csv").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        status = main(["predict", str(run), str(run / "rows.npz"), "--out", str(out)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, out.read_text()) == (1, "old")
    assert "predictions.csv" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["predictions.csv", "run"]


def test_a_run_finishes_where_folders_cannot_be_synced(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert train(tmp_path, "steps=2", "model.hidden=[]") == 0
    assert read(tmp_path)[0]["step"] == 2


def test_a_lock_left_on_a_mount_without_flock_says_what_to_remove(run, capsys, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)
    (lock := run.resolve() / ".lock").write_text("12345\nanother-host\n")
    assert resume(run) == 2
    assert f"remove {lock}" in capsys.readouterr().err

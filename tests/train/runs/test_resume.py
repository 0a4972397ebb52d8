"""Runs that are stopped, killed and started again."""

import os
import pathlib
import signal
import socket

import pytest

import jaxvars as jv
from jaxvars._command.cli import main
from tests.checkpoint.programs import assert_identical
from tests.train.commands import read, started, train

RUN = ("steps=3000", "log_every=7", "checkpoint.every=250", "model.hidden=[32]")


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert train(out, *RUN) == 0
    return out


@pytest.mark.slow
def test_a_run_survives_sigterm_ctrl_c_and_kill_and_ends_exactly_the_same(
    uninterrupted, tmp_path, capsys
):
    manager = jv.checkpoint.Manager(tmp_path / "checkpoints")
    for number, status in [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        step = jv.checkpoint.metadata(manager.latest)["step"] if manager.latest else 0
        with started(tmp_path, *RUN, until=f"step {(step // 7 + 2) * 7}/") as process:
            process.send_signal(signal.SIGSTOP)
            assert train(tmp_path, *RUN) == 2
            assert "Another run is using" in capsys.readouterr().err
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)
            assert process.wait(60) == status
        if status > 0:
            assert step + 7 < jv.checkpoint.metadata(manager.latest)["step"] < 3000
    assert train(tmp_path, *RUN) == 0
    assert "Resuming" in capsys.readouterr().out
    assert read(tmp_path) == read(uninterrupted)
    assert [path.name for path in manager.checkpoints] == ["ckpt-2500", "ckpt-2750", "ckpt-3000"]
    assert_identical(
        *(jv.checkpoint.load(out / "checkpoints/ckpt-3000") for out in (tmp_path, uninterrupted))
    )


@pytest.mark.slow
def test_a_run_is_extended_on_other_replicas_and_past_a_damaged_checkpoint(tmp_path, capsys):
    common = ("optimizer.schedule=constant", "log_every=4", "checkpoint.every=3", "model.hidden=[]")
    assert train(tmp_path / "whole", "steps=14", *common) == 0
    assert train(tmp_path / "parts", "steps=7", *common) == 0
    (tmp_path / "parts/checkpoints/ckpt-7/checkpoint.json").write_text("")
    assert train(tmp_path / "parts", "steps=14", "replicas=3", *common) == 0
    assert "ckpt-6 instead" in capsys.readouterr().err
    expected = [pytest.approx(point, rel=1e-5) for point in read(tmp_path / "whole")[1]]
    assert read(tmp_path / "parts")[1] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.hidden=[8]", "model.hidden was [32] and is now [8]"),
        ("seed=1", "seed was 0 and is now 1"),
        ("steps=5", "the run is at step 3000"),
    ],
)
@pytest.mark.slow_after_first
def test_a_changed_run_in_an_old_folder_is_refused(uninterrupted, capsys, change, message):
    before = {path: path.read_bytes() for path in uninterrupted.rglob("*.*") if path.is_file()}
    assert train(uninterrupted, *RUN, change) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before


def test_inspect_lists_the_variables(uninterrupted, tmp_path, capsys):
    assert main(["inspect", str(uninterrupted)]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[0][1:5] == ["format", "3,", "step", "3000,"]
    assert ["model/Dense_0/kernel", "[64,", "32]", "float32", "yes"] in [x[:5] for x in lines]
    assert f"({65 * 32 + 33 * 10:,}" in lines[-1]
    assert main(["inspect", str(tmp_path)]) == 2
    assert "is not a checkpoint" in capsys.readouterr().err


SHORT = ("steps=200", "log_every=10", "checkpoint.every=20", "model.hidden=[]")


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="finds processes in /proc")
@pytest.mark.slow
def test_when_one_local_process_dies_the_command_ends_and_then_resumes(tmp_path):
    assert train(tmp_path / "one", *SHORT) == 0
    two = (tmp_path / "two", *SHORT, "replicas=4", "processes=2")
    with started(*two, until="step 30/") as launcher:
        children = pathlib.Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
        first, second = map(int, children.split())
        os.kill(second, signal.SIGKILL)
        assert launcher.wait(60) == 1
        assert "process 1 was killed by SIGKILL" in launcher.stderr.read()
        assert not os.path.exists(f"/proc/{first}")
    with started(*two, until="Resuming") as launcher:
        assert launcher.wait(200) == 0
    assert read(two[0])[1] == [pytest.approx(x, rel=1e-4) for x in read(tmp_path / "one")[1]]


@pytest.mark.slow
def test_in_a_cluster_a_survivor_says_that_another_has_stopped(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"cluster.coordinator=127.0.0.1:{probe.getsockname()[1]}"
    common = (tmp_path, *SHORT, "steps=1000000", "replicas=2", "processes=2", address)
    with (
        started(*common, "cluster.process_id=1", until=None) as second,
        started(*common, "cluster.process_id=0", until="step 10/") as first,
    ):
        second.kill()
        assert first.wait(60) == 1
        assert "another process has stopped" in first.stderr.read()

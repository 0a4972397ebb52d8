"""The command on parameter servers."""

import os
import signal

import psutil
import pytest

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars._servers.crew import Crew
from tests.train.commands import read, started, train

SMALL = ("model.hidden=[16]", "log_every=10", "optimizer.schedule=constant")


@pytest.mark.slow
def test_the_digits_train_on_threads(tmp_path, capsys):
    assert train(tmp_path, "ps.workers=2", "ps.servers=2", "optimizer.learning_rate=0.005") == 0
    assert "2 worker(s) and 2 parameter server(s) on threads" in capsys.readouterr().out
    assert read(tmp_path)[0]["metrics"]["accuracy"] >= 0.97


@pytest.mark.slow
def test_a_run_moves_between_servers_and_replicas_and_follows_the_mirrored_curve(tmp_path):
    shared = (
        *SMALL,
        "checkpoint.every=10",
        "eval.every=20",
        "optimizer.accumulate=3",
        "average=0.9",
    )
    serial = ("ps.workers=2", "ps.servers=2", "ps.max_staleness=0")
    assert train(tmp_path / "whole", *shared, "steps=60") == 0
    for steps, where in [(20, serial), (40, ["replicas=2"]), (60, serial)]:
        assert train(tmp_path / "parts", *shared, f"steps={steps}", *where) == 0
    whole, parts = (read(tmp_path / name)[1] for name in ("whole", "parts"))
    assert len(whole) == 6
    assert parts == [pytest.approx(record, rel=1e-4) for record in whole]
    assert main(["evaluate", str(tmp_path / "parts")]) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("ps.servers=2", "Set ps.workers too"),
        ("ps.workers=2 replicas=2", "replicas is for mirrored training"),
        ("ps.workers=2 model.name=kmeans", "ps.workers does nothing for model.name=kmeans"),
        ("ps.workers=2 ps.scheduler=tcp://127.0.0.1:1", "'ps.scheduler'"),
        ("ps.workers=2 ps.scheduler=tls://127.0.0.1:1", "needs ps.tls_ca and ps.tls_cert"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(overrides, message, tmp_path, capsys):
    assert train(tmp_path, *overrides.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_ctrl_c_saves_and_after_its_processes_die_the_same_command_resumes(tmp_path, capsys):
    run = (*SMALL, "steps=600", "checkpoint.every=50", "ps.workers=1", "ps.processes=true")
    manager = jv.checkpoint.Manager(tmp_path / "checkpoints")
    with started(tmp_path, *run, until="step 10/") as process:
        children = psutil.Process(process.pid).children(recursive=True)
        for pid in (process.pid, *(child.pid for child in children)):  # As a terminal does.
            os.kill(pid, signal.SIGINT)
        assert process.wait(60) == 130
        assert not psutil.wait_procs(children, 10)[1]
    step = jv.checkpoint.metadata(manager.latest)["step"]
    assert 10 <= step < 600
    with started(tmp_path, *run, until=f"step {step // 10 * 10 + 70}/") as process:
        for child in psutil.Process(process.pid).children():
            if "resource_tracker" not in " ".join(child.cmdline()):
                child.kill()
        assert process.wait(60) == 1
        lines = process.stderr.read().splitlines()
    assert all(line.startswith("jaxvars: ") for line in lines), lines
    assert "again from the last checkpoint" in lines[-1]
    assert train(tmp_path, *run) == 0
    assert "Resuming" in capsys.readouterr().out
    assert jv.checkpoint.load(manager.latest)["optimizer/iterations"] == 600


@pytest.mark.slow
def test_the_command_joins_a_scheduler_with_its_tls_files(tmp_path, capsys):
    from jaxvars._servers.dask_engine import local_client

    with local_client(2) as client:
        keys = [f"ps.scheduler={client.scheduler.address}", "ps.workers=1", "steps=20"]
        for key, field in {"ca": "ca_file", "cert": "client_cert", "key": "client_key"}.items():
            (tmp_path / key).write_text(getattr(client.security, f"tls_{field}"))
            keys.append(f"ps.tls_{key}={tmp_path / key}")
        assert train(tmp_path / "run", *SMALL, *keys) == 0
        assert train(tmp_path / "more", *SMALL, *keys, "ps.servers=2") == 2
    assert "no Dask worker left for worker 0" in capsys.readouterr().err
    assert read(tmp_path / "run")[0]["step"] == 20


def test_the_workers_pause_only_for_the_loops_own_periods(tmp_path, monkeypatch):
    asked, run = [], Crew.run
    monkeypatch.setattr(Crew, "run", lambda crew, n, stops: asked.append(n) or run(crew, n, stops))
    monkeypatch.setattr("jaxvars._loop.stepper._DISPATCH_SECONDS", 1e-9)
    assert train(tmp_path, *SMALL, "steps=20", "ps.workers=2") == 0
    assert asked == [1, 9, 10]

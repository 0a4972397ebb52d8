"""The command's keys for sharded slots and tensor parallelism."""

import subprocess
import sys

import pytest

from jaxvars._command.cli import main
from tests.helpers import devices
from tests.train.commands import ENVIRONMENT, read, train

RUN = ("model.hidden=[128]", "log_every=5", "checkpoint.every=10", "optimizer.schedule=constant")
SPLIT = (
    "tensor_parallel=2",
    "partition={'*_0/kernel': [null, model], '*_1/kernel': [model, null]}",
)


@pytest.fixture(scope="module")
def curve(tmp_path_factory):
    out = tmp_path_factory.mktemp("mirrored")
    assert train(out, *RUN, "steps=20") == 0
    return [pytest.approx(record, rel=1e-4) for record in read(out)[1]]


@pytest.mark.slow
def test_a_run_resumes_under_another_placement_and_follows_one_devices_curve(
    curve, tmp_path, capsys
):
    devices(4)
    assert train(tmp_path, *RUN, "steps=10", "replicas=2", "optimizer.shard_slots=true") == 0
    assert train(tmp_path, *RUN, "steps=20", "replicas=2", "shard=true", *SPLIT) == 0
    assert "2 cpu replica(s) of 2 devices" in capsys.readouterr().out
    assert read(tmp_path)[1] == curve
    assert main(["export", str(tmp_path)]) == 0


@pytest.mark.slow
def test_two_processes_each_hold_one_replica_of_two_devices(curve, tmp_path):
    keys = (*RUN, "steps=20", "replicas=2", "processes=2", "shard=true", *SPLIT)
    command = [sys.executable, "-m", "jaxvars", "train", "digits", *keys, "--out", tmp_path]
    subprocess.run(command, env=ENVIRONMENT, check=True, timeout=240)
    assert read(tmp_path)[1] == curve


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tensor_parallel=2"], "needs `partition`"),
        (["tensor_parallel=2", "partition={kernel: [null, model]}"], "partition names 'kernel'"),
        (["tensor_parallel=4", "partition={'*/kernel': [null, model]}"], "does not divide"),
    ],
)
def test_keys_that_cannot_work_are_refused(overrides, message, tmp_path, capsys):
    devices(4)
    assert train(tmp_path, *overrides) == 2
    assert message in capsys.readouterr().err

"""Which of a host's GPUs each process takes. JAX's own start-up is replaced, and never runs."""

import subprocess
import types

import jax
import pytest

from jaxvars._command.cli import main
from jaxvars._command.config.loading import load
from jaxvars._command.runs import cluster, training

DETECT = ["cluster.detect=true"]
THIRD = ["cluster.process_id=2"]
SETTINGS = "SLURM_LOCALID OMPI_COMM_WORLD_LOCAL_RANK JAX_LOCAL_DEVICE_IDS CUDA_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("keys", "environment", "gpus"),
    [
        (DETECT, {"SLURM_LOCALID": "0"}, [0, 1]),
        (DETECT, {"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]),
        (DETECT, {"SLURM_LOCALID": "1", "CUDA_VISIBLE_DEVICES": "2,3"}, [0, 1]),
        (DETECT, {"SLURM_LOCALID": "0", "OMPI_COMM_WORLD_LOCAL_RANK": "3"}, [6, 7]),
        (DETECT, {"SLURM_LOCALID": "1", "JAX_LOCAL_DEVICE_IDS": "5,6"}, None),
        (DETECT, {}, None),
        ([*THIRD, "cluster.coordinator=node.invalid:1"], {"SLURM_LOCALID": "1"}, [2, 3]),
        ([*THIRD, "cluster.coordinator=127.0.0.1:1"], {"SLURM_LOCALID": "0"}, [4, 5]),
        ([], {"JAXVARS_LOCAL_PROCESS": "127.0.0.1:1 3", "SLURM_LOCALID": "0"}, [6, 7]),
    ],
)
def test_each_process_takes_its_share_of_a_hosts_gpus(monkeypatch, keys, environment, gpus):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    monkeypatch.setattr(cluster, "_gpus_on_host", lambda: 8)
    monkeypatch.setattr(cluster, "_end_with_launcher", lambda: None)
    for name in [*SETTINGS.split(), "ROCR_VISIBLE_DEVICES"]:
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    cluster.join(load("digits", ["replicas=8", "processes=4", *keys]))
    assert [options["local_device_ids"] for options in calls] == [gpus]


@pytest.mark.parametrize("keys", [[], ["cluster.coordinator=127.0.0.1:1", "cluster.process_id=1"]])
def test_more_local_processes_than_gpus_are_refused_before_any_starts(monkeypatch, capsys, keys):
    monkeypatch.setattr(cluster, "_gpus_on_host", lambda: 1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr(jax.distributed, "initialize", None)
    assert main(["train", "digits", "replicas=2", "processes=2", *keys]) == 2
    assert "only 1 gpu device(s). Set replicas=1 processes=1" in capsys.readouterr().err


@pytest.mark.parametrize(("said", "gpus"), [("a log\ngpu 3\n", 3), ("cpu 1\n", 0), ("", 0)])
def test_gpus_are_counted_by_another_process(monkeypatch, said, gpus):
    config = types.SimpleNamespace(values={"jax_platforms": None})
    monkeypatch.setattr(cluster, "jax", types.SimpleNamespace(config=config))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: types.SimpleNamespace(stdout=said))
    assert cluster._gpus_on_host() == gpus


def test_more_replicas_than_gpus_are_refused_with_the_ways_out(monkeypatch, capsys):
    gpu = types.SimpleNamespace(platform="gpu", process_index=0)
    monkeypatch.setattr(jax, "devices", lambda: [gpu])
    assert main(["train", "digits", "replicas=4"]) == 2
    said = capsys.readouterr().err
    assert "Set replicas=1" in said
    assert "JAX_PLATFORMS=cpu" in said


@pytest.mark.parametrize(
    ("text", "is_lost"),
    [
        ("INTERNAL: NCCL operation failed: invalid usage. 'Duplicate GPU detected'", False),
        ("INTERNAL: NCCL operation failed: remote process exited or a network error", True),
        ("UNAVAILABLE: Gloo is unable to find an address", False),
    ],
)
def test_a_collectives_error_keeps_its_text(monkeypatch, capsys, text, is_lost):
    def fail(*args, **kwargs):
        raise jax.errors.JaxRuntimeError(text)

    monkeypatch.setattr(training, "train", fail)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(cluster, "exit_now", int)
    assert main(["train", "digits"]) == 1
    said = capsys.readouterr().err
    assert (text in said, "another process has stopped" in said) == (True, is_lost)

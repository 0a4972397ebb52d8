"""Which of a host's GPUs each process takes. JAX's own start-up is replaced, and never runs."""

import jax
import pytest

from jaxvars._train.config.loading import load
from jaxvars._train.runs import cluster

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
    monkeypatch.setattr(cluster, "_end_with_launcher", lambda: None)
    for name in [*SETTINGS.split(), "ROCR_VISIBLE_DEVICES"]:
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    cluster.join(load("digits", ["replicas=8", "processes=4", *keys]))
    assert [options["local_device_ids"] for options in calls] == [gpus]

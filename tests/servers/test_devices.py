"""Which device each local process gets, on a mock of a machine with GPUs."""

import contextlib
import types

import jax
import pytest

from jaxvars._servers import dask_engine
from tests.servers.programs import launch, numbers, tally


@pytest.fixture
def running(monkeypatch):
    """The settings of each process that is launched, on a machine with the GPUs 2, 3 and 5."""
    gpus = [types.SimpleNamespace(platform="gpu", local_hardware_id=i) for i in (2, 3, 5)]
    settings = {}

    def start(devices):
        settings.update(devices)
        return {name: name for name in devices}

    launcher = types.SimpleNamespace(client=None, start=start, running=lambda: settings)
    monkeypatch.setattr(jax, "local_devices", lambda: gpus)
    monkeypatch.setattr(dask_engine, "Launcher", lambda stack: launcher)
    return settings


def gpus_of(running):
    return {name: own.get("jax_cuda_visible_devices") for name, own in running.items()}


def test_each_worker_gets_a_gpu_of_its_own_and_a_new_one_takes_a_lost_ones(running):
    engine = dask_engine.Local(["server"], ["a", "b"], contextlib.ExitStack())
    assert running.pop("server") == {"jax_platforms": "cpu"}
    engine._process_for("c")
    assert gpus_of(running) == {"a": "5", "b": "3", "c": "2"}
    with pytest.raises(ValueError, match="4 workers on 3 GPU"):
        engine._process_for("d")
    del running["b"]
    engine._process_for("d")
    assert gpus_of(running) == {"a": "5", "c": "2", "d": "3"}


def test_more_workers_than_gpus_are_refused_before_any_process_starts(running):
    with pytest.raises(ValueError, match=r"4 workers on 3 GPU.*on threads.*JAX_PLATFORMS=cpu"):
        launch(tally, numbers, workers=4, client="processes")
    assert not running

"""A Dask cluster on this machine, whose processes listen on loopback only and require TLS.

Dask's own launcher will not do. It gives a process its environment only after that has imported
the caller's script, or else by changing the caller's, and it ends none of a process's children.
"""

import contextlib
import logging
import multiprocessing.spawn
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import dask
import distributed
import jax

from jaxvars._servers.engines import scoped_settings
from jaxvars._servers.local import child

_POLL_SECONDS, _START_SECONDS, _EXIT_SECONDS = 0.05, 300, 5
# By default Dask's HTTP servers listen on all interfaces, even without a dashboard, and anyone who
# reaches one of its ports can run code.
_LOOPBACK = {"host": "127.0.0.1", "protocol": "tls://", "dashboard_address": "127.0.0.1:0"}
_QUIET = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.diagnostics.nvml": False,
    "distributed.worker.profile.enabled": False,
}
#: These belong to one process. The others go to every process, whatever this JAX has.
_OWN_SETTINGS = ("jax_default_device", "jax_compilation_cache_dir")


class _Process(NamedTuple):
    keeper: subprocess.Popen[bytes]
    device: dict[str, Any]


class Launcher:
    """Starts processes that join the scheduler of `client`, with JAX set up as it is here."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        """`stack` is given what ends the cluster."""
        if child.IMPORTING in os.environ:
            raise RuntimeError(
                "Each local process imports your script, which would start more of them. Start "
                'ParameterServers under `if __name__ == "__main__":`.'
            )
        self._processes: dict[str, _Process] = {}
        self._jax_config = {k: v for k, v in jax.config.values.items() if k not in _OWN_SETTINGS}
        self._environment = _environment()
        stack.enter_context(dask.config.set(_QUIET))
        stack.enter_context(_without_logs())
        self._cluster = distributed.LocalCluster(
            n_workers=0,
            security=True,  # Temporary credentials.
            scheduler_port=0,
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            **_LOOPBACK,
        )
        stack.enter_context(self._cluster)
        stack.callback(self._end_all)
        self.client = stack.enter_context(
            distributed.Client(self._cluster, direct_to_workers=True, set_as_default=False)
        )

    def running(self) -> dict[str, dict[str, Any]]:
        """The device of each process that has not ended."""
        for name in [name for name, x in self._processes.items() if x.keeper.poll() is not None]:
            self._end(name)
        return {name: process.device for name, process in self._processes.items()}

    def start(self, devices: Mapping[str, dict[str, Any]]) -> dict[str, str]:
        """Start a process for each name, on its device, and return their addresses."""
        try:
            for name, device in devices.items():
                self._launch(name, device)
            return {name: self._wait_for(name) for name in devices}
        except BaseException:
            for name in devices.keys() & self._processes.keys():
                self._end(name)
            raise

    def _launch(self, name: str, device: dict[str, Any]) -> None:
        caller = multiprocessing.spawn.get_preparation_data(name)
        del caller["authkey"]
        worker = {
            "scheduler_ip": self._cluster.scheduler_address,
            "security": self._cluster.security,
            "name": name,
            "nthreads": 1,
            "memory_limit": 0,
            **_LOOPBACK,
        }
        job = child.Job(
            caller=caller,
            jax_config=self._jax_config | device,
            dask_config=dask.config.config,
            worker=worker,
        )
        command = [sys.executable, "-P", child.__file__, str(os.getpid())]
        keeper = subprocess.Popen(
            command, stdin=subprocess.PIPE, env=self._environment, start_new_session=True
        )
        self._processes[name] = _Process(keeper, device)
        assert keeper.stdin is not None
        with keeper.stdin as pipe:
            pipe.write(pickle.dumps(caller["sys_path"]) + pickle.dumps(job))

    def _wait_for(self, name: str) -> str:
        deadline = time.monotonic() + _START_SECONDS
        while name in self.running() and time.monotonic() < deadline:
            for address, info in self.client.scheduler_info(n_workers=-1)["workers"].items():
                if info["name"] == name:
                    return address
            time.sleep(_POLL_SECONDS)
        raise RuntimeError(
            f"The process of {name} did not start. It imports your script first, so check what it "
            'has printed, and keep the script\'s work under `if __name__ == "__main__":`.'
        )

    def _end(self, name: str) -> None:
        keeper = self._processes.pop(name).keeper
        with contextlib.suppress(ProcessLookupError, PermissionError):  # The group is gone.
            os.killpg(keeper.pid, signal.SIGKILL)
        keeper.wait()

    def _end_all(self) -> None:
        """Ask the processes to exit, so that they flush their files. Kill those that do not."""

        async def ask() -> None:
            for address in list(self._cluster.scheduler.workers):
                self._cluster.scheduler.close_worker(address)

        deadline = time.monotonic() + _EXIT_SECONDS
        try:
            self._cluster.sync(ask)
            while self.running() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        finally:
            for name in list(self._processes):
                self._end(name)


def _environment() -> dict[str, str]:
    """A new process's environment, which the loaders that it starts inherit."""
    defaults = {
        **dask.config.get("distributed.nanny.pre-spawn-environ"),  # Such as OMP_NUM_THREADS.
        "PYTHONHASHSEED": 6640,  # As Dask sets it, so that all workers agree on `hash(word)`.
    }
    values = {
        **defaults,
        **os.environ,
        **{name.upper(): value for name, value in scoped_settings().items()},
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # One worker may share the caller's GPU.
    }
    return {name: str(value) for name, value in values.items() if value is not None}


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Dask's own `silence_logs` leaves its lines to reach the root logger's handlers."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)

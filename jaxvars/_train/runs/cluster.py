"""Several processes: joining a cluster, and starting and watching a local one."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NoReturn

import jax

from jaxvars._train.config.loading import as_yaml
from jaxvars._train.config.schema import Config
from jaxvars._train.support import memory
from jaxvars._train.support.errors import ConfigError
from jaxvars._train.support.signals import STOPPING

#: Tells a process that `launch` started where the coordinator is, and which process it is.
_ROLE = "JAXVARS_LOCAL_PROCESS"
_LOOPBACK = ("127.", "localhost:", "[::1]:")
#: Where Open MPI and Slurm give a process its number on its host. `mpirun` may run under Slurm.
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
#: The seconds of silence after which a process counts as dead.
_HEARTBEAT = 30

RESUME = "To resume, run the same command with --out set to the run's folder."


def must_launch(config: Config) -> bool:
    """Whether this process is to start the ones that train."""
    in_cluster = config.cluster.coordinator is not None or config.cluster.detect
    return config.processes > 1 and not in_cluster and _ROLE not in os.environ


def join(config: Config) -> None:
    """Connect to the other processes, if there are any. JAX must not have computed yet."""
    address, process = config.cluster.coordinator, config.cluster.process_id
    share = config.replicas // config.processes
    devices: list[int] | None
    if _ROLE in os.environ:
        address, number = os.environ.pop(_ROLE).split()
        process, devices = int(number), _nth_share(int(number), share)
        threading.Thread(target=_end_with_launcher, daemon=True).start()
    else:
        devices = _own_gpus(address, process, share)
    if jax.distributed.is_initialized() or (address is None and not config.cluster.detect):
        return
    terminate = signal.getsignal(signal.SIGTERM)
    try:
        jax.distributed.initialize(
            address,
            config.processes,
            process,
            local_device_ids=devices,
            cluster_detection_method=None if config.cluster.detect else "deactivate",
            coordinator_bind_address=address if address and address.startswith(_LOOPBACK) else None,
            heartbeat_timeout_seconds=_HEARTBEAT,
            shutdown_timeout_seconds=_HEARTBEAT,
        )
    except (ValueError, RuntimeError) as error:
        raise ConfigError(
            f"Could not join the cluster: {error} Check cluster.coordinator and cluster.process_id."
        ) from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, terminate)  # JAX has put in a handler that swallows it.


def _own_gpus(address: str | None, process: int | None, share: int) -> list[int] | None:
    """Which of its host's GPUs a cluster's process takes, or None to leave that to JAX.

    By itself, JAX takes one GPU under a scheduler, and otherwise all of them in every process.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if address and address.startswith(_LOOPBACK) and process is not None:
        rank: int | None = process  # All processes are on this host.
    else:
        rank = next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), None)
    if rank is None:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    # With `--gpus-per-task`, a process sees only its own GPUs, and they are numbered from 0.
    sees_only_its_own = visible and len(visible.split(",")) < (rank + 1) * share
    return _nth_share(0 if sees_only_its_own else rank, share)


def _nth_share(rank: int, share: int) -> list[int]:
    return list(range(rank * share, (rank + 1) * share))


def is_lost_peer(error: Exception) -> bool:
    """Whether `error` is what a collective raises when another process has gone."""
    signs = ("Gloo", "NCCL", "UNAVAILABLE", "heartbeat", "Connection closed")
    return isinstance(error, ValueError | RuntimeError) and any(s in str(error) for s in signs)


def abandon(status: int) -> NoReturn:
    """Exit at once. An ordinary exit would wait for processes that may never come."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _end_with_launcher() -> None:
    while os.read(0, 1):  # The launcher holds the other end of this pipe, and never writes.
        pass
    abandon(1)


def launch(config: Config, name: str, out: Path | None) -> int:
    """Train in local processes, and return the exit status."""
    memory.check_processes(config.processes)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    with contextlib.ExitStack() as stack:
        resolved = Path(stack.enter_context(tempfile.TemporaryDirectory()), f"{name}.yaml")
        resolved.write_text(as_yaml(config), encoding="utf-8")
        arguments = ["train", str(resolved), *([] if out is None else [f"--out={out}"])]
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(config.processes)]
        for process, log in enumerate(logs):
            worker = subprocess.Popen(
                [sys.executable, "-m", "jaxvars", *arguments],
                env={**os.environ, _ROLE: f"{address} {process}"},
                stdin=subprocess.PIPE,
                stdout=log if process else None,
                stderr=log if process else None,
                start_new_session=True,  # Or Ctrl-C would reach each twice.
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for number in STOPPING:
            stack.callback(signal.signal, number, signal.signal(number, forward))
        return _watch(workers, logs)


def _watch(workers: Sequence[subprocess.Popen[bytes]], logs: Sequence[IO[bytes]]) -> int:
    """Wait until all have ended or one has failed, and say why if the first has not said so."""
    deadline = None
    while None in (statuses := [worker.poll() for worker in workers]):
        if any(statuses):
            # A failure that all share, such as a bad file, takes a moment to reach each.
            killed = any(status is not None and status < 0 for status in statuses)
            deadline = deadline or time.monotonic() + (0 if killed else 10)
            if time.monotonic() >= deadline:
                break
        time.sleep(0.05)
    failures = {process: status for process, status in enumerate(statuses) if status}
    if not failures:
        return 0
    # Processes abort when they lose their coordinator, so any other death came first.
    process = min(failures, key=lambda p: (failures[p] == -signal.SIGABRT, failures[p] > 0, p))
    if (status := failures[process]) < 0:
        print(
            f"jaxvars: error: process {process} was killed by {signal.Signals(-status).name}, so "
            f"the others were stopped. {RESUME}",
            file=sys.stderr,
        )
    for other, log in enumerate(logs):
        if other and (other == process or (status == 1 and failures.get(other) == 1)):
            log.seek(0)
            for line in log.read().decode(errors="replace").splitlines():
                print(f"[process {other}] {line}", file=sys.stderr)
    return status if status > 0 else 1

"""Getting a device for each replica, which may mean joining a cluster of processes."""

import collections
import contextlib
import os
import signal
import sys
import threading
from typing import Any, NoReturn

import jax

from jaxvars._train.config.schema import Config
from jaxvars._train.support import memory
from jaxvars._train.support.errors import ConfigError

#: The launcher sets this for each process it starts, to the coordinator's address and its rank.
ROLE = "JAXVARS_LOCAL_PROCESS"
_LOOPBACK = ("127.", "localhost:", "[::1]:")
#: Where Open MPI and Slurm give a process its number on its host. `mpirun` may run under Slurm.
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
#: XLA runs CPU devices on at most so many threads. With more, a collective waits until it aborts.
MAX_CPU_REPLICAS = 256
#: The seconds of silence after which a process counts as dead.
_HEARTBEAT = 30

RESUME = "To resume, run the same command with --out set to the run's folder."


def devices_for(config: Config) -> list[Any]:
    """The replicas' devices, equally many from each process. Accelerators are preferred."""
    share = _devices_per_process(config)
    cpus = share if share <= MAX_CPU_REPLICAS else 1  # If more, they must be accelerators.
    memory.check_cpu_devices(cpus)
    with contextlib.suppress(RuntimeError):  # Too late if this process has already used JAX.
        jax.config.update(
            "jax_num_cpu_devices", max(cpus, jax.config.values["jax_num_cpu_devices"])
        )
    join(config)
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(
            f"JAX found no devices. Check JAX_PLATFORMS, or unset it. {error}"
        ) from None
    if devices[0].platform == "cpu" and share > MAX_CPU_REPLICAS:
        raise ConfigError(
            f"{_asked(config)} puts {share} CPU devices in a process, but the limit is "
            f"{MAX_CPU_REPLICAS}, as XLA has no more threads for them. Lower it: more replicas "
            "than cores are no faster."
        )
    if jax.process_count() != config.processes:
        raise ConfigError(
            f"processes={config.processes}, but JAX is running in {jax.process_count()}. Start "
            "local processes with the `jaxvars train` command, or set the `cluster` keys."
        )
    by_process = collections.defaultdict(list)
    for device in devices:
        by_process[device.process_index].append(device)
    if min(map(len, by_process.values())) < share:
        raise ConfigError(
            f"{_asked(config)}, but there are only {len(devices)} {devices[0].platform} "
            "device(s). Lower it. To run on CPU devices, set JAX_PLATFORMS=cpu, and in Python call "
            f"`jax.config.update('jax_num_cpu_devices', {share})` before JAX first computes."
        )
    return [device for process in sorted(by_process) for device in by_process[process][:share]]


def _devices_per_process(config: Config) -> int:
    return config.replicas // config.processes * config.tensor_parallel


def _asked(config: Config) -> str:
    each = f" with tensor_parallel={config.tensor_parallel}" if config.tensor_parallel > 1 else ""
    return f"replicas={config.replicas}{each}"


def join(config: Config) -> None:
    """Connect to the other processes, if there are any. JAX must not have computed yet."""
    address, process = config.cluster.coordinator, config.cluster.process_id
    share = _devices_per_process(config)
    devices: list[int] | None
    if ROLE in os.environ:
        address, number = os.environ.pop(ROLE).split()
        process, devices = int(number), _device_ids(int(number), share)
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
        signal.signal(signal.SIGTERM, terminate)  # JAX's own handler would ignore SIGTERM.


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
    return _device_ids(0 if sees_only_its_own else rank, share)


def _device_ids(rank: int, share: int) -> list[int]:
    return list(range(rank * share, (rank + 1) * share))


def is_lost_peer(error: Exception) -> bool:
    """Whether `error` is what a collective raises when another process has gone."""
    # JAX has no type for this. A test pins the text on CPU (Gloo), by killing a real process.
    signs = ("Gloo", "NCCL", "UNAVAILABLE", "heartbeat", "Connection closed")
    return isinstance(error, ValueError | RuntimeError) and any(s in str(error) for s in signs)


def exit_now(status: int) -> NoReturn:
    """Exit at once. An ordinary exit would wait for processes that may never come."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _end_with_launcher() -> None:
    while os.read(0, 1):  # The launcher holds the other end of this pipe, and never writes.
        pass
    exit_now(1)

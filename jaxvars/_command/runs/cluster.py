"""Getting a device for each replica, which may mean joining a cluster of processes."""

import collections
import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

import jax

from jaxvars._command.config.schema import Config
from jaxvars._support import memory
from jaxvars._support.reported import ConfigError

#: The launcher sets this for each process it starts, to the coordinator's address and its rank.
ROLE = "JAXVARS_LOCAL_PROCESS"
_CPU_INFO = Path("/proc/cpuinfo")
_LOOPBACK = ("127.", "localhost:", "[::1]:")
#: Where Open MPI and Slurm give a process its number on its host. `mpirun` may run under Slurm.
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
#: XLA runs CPU devices on at most so many threads. With more, a collective waits until it aborts.
MAX_CPU_REPLICAS = 256
#: The seconds of silence after which a process counts as dead.
_HEARTBEAT = 30
#: What Gloo, NCCL and JAX's coordinator say of a process that has gone. JAX has no type for it.
_SIGNS_OF_LOSS = (
    "connection closed",
    "connection reset",
    "socket closed",
    "socket unexpectedly closed",
    "broken pipe",
    "remote process exited",
    "heartbeat",
)
_COUNT_DEVICES = "import jax; print(jax.default_backend(), jax.local_device_count())"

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
        raise _too_few(config, len(devices), devices[0].platform)
    return [device for process in sorted(by_process) for device in by_process[process][:share]]


def with_precision(config: Config, earlier: Config | None = None) -> Config:
    """`config`, with `precision=auto` decided: as in the `earlier` run, or else by the device."""
    if config.precision != "auto":
        return config
    is_fast = _is_fast_at_bfloat16(jax.local_devices()[0])
    chosen = earlier.precision if earlier else "bfloat16" if is_fast else "float32"
    return config.model_copy(update={"precision": chosen})


def _is_fast_at_bfloat16(device: Any) -> bool:
    if device.platform == "cpu":  # An older XLA gains little from these instructions.
        has_them = _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text().split()
        return has_them and jax.__version_info__ >= (0, 12)
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (major.isdecimal() and int(major) >= 8)


def check_host_has(count: int, config: Config) -> None:
    """Refuse processes that would take more of this host's GPUs than it has."""
    if (gpus := _gpus_on_host()) and gpus < count:
        raise _too_few(config, gpus, "gpu")


def _gpus_on_host() -> int:
    """Another process counts them, since one that has started JAX holds memory on each."""
    if (platforms := jax.config.values["jax_platforms"] or "").startswith("cpu"):
        return 0
    environment = {**os.environ, "JAX_PLATFORMS": platforms}
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    command = [sys.executable, "-P", "-c", _COUNT_DEVICES]
    said = subprocess.run(command, env=environment, capture_output=True, text=True).stdout.split()
    return int(said[-1]) if said[-2:-1] == ["gpu"] else 0


def _too_few(config: Config, count: int, platform: str) -> ConfigError:
    share, needed = _devices_per_process(config), config.replicas * config.tensor_parallel
    fewer = [f"replicas={max(count // config.tensor_parallel, 1)}"]
    fewer += ["tensor_parallel=1"] * (count < config.tensor_parallel)
    fewer += ["processes=1"] * (config.processes > 1)
    on_cpu = f"call `jax.config.update('jax_num_cpu_devices', {share})` before JAX first computes"
    if platform != "cpu":
        on_cpu = f"set JAX_PLATFORMS=cpu to run on the CPU. In Python, also {on_cpu}"
    return ConfigError(
        f"{_asked(config)} needs {needed} devices, but JAX finds only {count} {platform} "
        f"device(s). Set {' '.join(fewer)}, which trains on the same batches. Or {on_cpu}."
    )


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
        if devices and (address or config.cluster.detect) and not jax.distributed.is_initialized():
            check_host_has(devices[-1] + 1, config)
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
    # A test pins the text on CPU, by killing a real process.
    text = str(error).lower()
    return isinstance(error, ValueError | RuntimeError) and any(x in text for x in _SIGNS_OF_LOSS)


def exit_now(status: int) -> NoReturn:
    """Exit at once. An ordinary exit would wait for processes that may never come."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _end_with_launcher() -> None:
    while os.read(0, 1):  # The launcher holds the other end of this pipe, and never writes.
        pass
    exit_now(1)

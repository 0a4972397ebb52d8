"""Finding, or making, a device for each replica."""

import collections
import contextlib
from typing import Any

import jax

from jaxvars._train.config.schema import Config
from jaxvars._train.runs import cluster
from jaxvars._train.support import memory
from jaxvars._train.support.errors import ConfigError

#: XLA runs CPU devices on at most so many threads. With more, a collective waits until it aborts.
MAX_CPU_REPLICAS = 256


def devices_for(config: Config) -> list[Any]:
    """Equally many from each process: accelerators if there are any, and otherwise CPU devices."""
    share = config.replicas // config.processes
    cpus = share if share <= MAX_CPU_REPLICAS else 1  # Only accelerators can be so many.
    memory.check_cpu_devices(cpus)
    with contextlib.suppress(RuntimeError):  # Too late if this process has already used JAX.
        jax.config.update("jax_num_cpu_devices", cpus)
    cluster.join(config)
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(
            f"JAX found no devices. Check JAX_PLATFORMS, or unset it. {error}"
        ) from None
    if devices[0].platform == "cpu" and share > MAX_CPU_REPLICAS:
        raise ConfigError(
            f"replicas={config.replicas} puts {share} CPU devices in a process, but the limit is "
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
            f"replicas={config.replicas}, but there are only {len(devices)} {devices[0].platform} "
            "device(s). Lower it. To run on CPU devices, set JAX_PLATFORMS=cpu, and in Python call "
            f"`jax.config.update('jax_num_cpu_devices', {share})` before JAX first computes."
        )
    return [device for process in sorted(by_process) for device in by_process[process][:share]]

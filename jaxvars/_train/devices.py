"""Finding, or making, a device for each replica."""

import collections
import contextlib
from typing import Any

import jax

from jaxvars._train import cluster
from jaxvars._train.schema import Config, ConfigError


def devices_for(config: Config) -> list[Any]:
    """Equally many from each process: accelerators if there are any, and otherwise CPU devices."""
    share = config.replicas // config.processes
    with contextlib.suppress(RuntimeError):  # Too late if this process has already used JAX.
        jax.config.update("jax_num_cpu_devices", share)
    cluster.join(config)
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(
            f"JAX found no devices. Check JAX_PLATFORMS, or unset it. {error}"
        ) from None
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

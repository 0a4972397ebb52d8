"""Finding, or making, a device for each replica."""

import contextlib
from typing import Any

import jax

from jaxvars._train.schema import ConfigError


def devices_for(replicas: int) -> list[Any]:
    """Accelerators if there are any, and otherwise as many CPU devices as there are replicas."""
    with contextlib.suppress(RuntimeError):  # Too late if this process has already used JAX.
        jax.config.update("jax_num_cpu_devices", replicas)
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(
            f"JAX found no devices. Check JAX_PLATFORMS, or unset it. {error}"
        ) from None
    if len(devices) < replicas:
        raise ConfigError(
            f"replicas={replicas}, but there are only {len(devices)} {devices[0].platform} "
            "device(s). Lower it, or set JAX_PLATFORMS=cpu to run on CPU devices."
        )
    return devices[:replicas]

"""Which device each local process computes on, as settings of JAX.

Servers stay on the CPU, which leaves the GPUs' memory to the workers.
"""

from collections.abc import Collection
from typing import Any

import jax

ON_CPU = {"jax_platforms": "cpu"}


def for_workers(count: int, taken: Collection[dict[str, Any]] = ()) -> list[dict[str, Any]]:
    """The settings of `count` new workers, beside running ones whose settings are `taken`."""
    devices = jax.local_devices()
    if devices[0].platform != "gpu":
        return [{"jax_platforms": devices[0].platform}] * count
    # The first GPU goes last, since the caller's arrays take up its memory.
    ids = [str(device.local_hardware_id) for device in reversed(devices)]
    gpus = [{"jax_cuda_visible_devices": i, "jax_rocm_visible_devices": i} for i in ids]
    free = [gpu for gpu in gpus if gpu not in taken]
    if count > len(free):
        raise ValueError(
            f"Each local worker process needs a GPU of its own, but there would be "
            f"{len(gpus) - len(free) + count} workers on {len(gpus)} GPU(s). Use fewer workers, "
            "run them on threads, which share a GPU, or set JAX_PLATFORMS=cpu."
        )
    return free[:count]

"""Refusing a job that cannot fit in memory, before it is started.

On CPU, a failed allocation may not raise. The system may kill the process, or one replica may
fail while the others wait for it until XLA aborts them.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxvars._support.sizes import in_words

#: The address space that XLA's threads reserve for each CPU device. Little of it is ever used.
_PER_CPU_DEVICE = 24 * 2**20

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: By controller, the file with a control group's memory limit: in cgroup v2, and in v1.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def free() -> int:
    """The bytes that this process can still allocate."""
    memory = psutil.virtual_memory()
    if not psutil.LINUX:  # Other systems make more swap space when they need it.
        return memory.total
    used = psutil.Process().memory_info().rss
    resident = min([memory.available, *(max(0, limit - used) for limit in _group_limits())])
    return min([resident + psutil.swap_memory().free, *_room_under_rlimits()])


def of_each(devices: Sequence[Any]) -> tuple[int, int]:
    """The bytes that each of these devices has for arrays, and how many of them are in use."""
    if counts := devices[0].memory_stats():
        return counts["bytes_limit"], counts["bytes_in_use"]
    # The devices of a CPU share the host's memory.
    used = sum(array.nbytes for array in jax.live_arrays("cpu"))
    return (free() + used) // len(devices), used // len(devices)


def _group_limits() -> Iterator[int]:
    """The memory limit of each control group that this process is in, such as a container's."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller not in _LIMIT_FILES:
                continue
            group = Path(name.lstrip("/"))
            for ancestor in (group, *group.parents):
                file = _GROUPS / controller / ancestor / _LIMIT_FILES[controller]
                with contextlib.suppress(OSError, ValueError):  # It reads "max" if unlimited.
                    yield int(file.read_text())


def _room_under_rlimits() -> list[int]:
    """The address space that is left under each cap that is set, such as `ulimit -v`."""
    if not psutil.LINUX:
        return []
    process = psutil.Process()
    used = process.memory_info()
    taken = {psutil.RLIMIT_AS: used.vms, psutil.RLIMIT_DATA: used.data}
    caps = {kind: process.rlimit(kind)[0] for kind in taken}
    return [max(0, cap - taken[kind]) for kind, cap in caps.items() if cap != psutil.RLIM_INFINITY]


def require(needed: int, what: str, advice: str) -> None:
    """Raise `MemoryError` unless `what`, which needs so many bytes, has room."""
    if needed > (room := free()):
        raise MemoryError(
            f"{what} would need {in_words(needed)} of memory, but {in_words(room)} is free. "
            f"{advice}"
        )


def check_cpu_devices(count: int) -> None:
    """Refuse devices whose threads would not fit under a cap, since XLA then aborts."""
    needed = count * _PER_CPU_DEVICE
    if needed > (room := min(_room_under_rlimits(), default=needed)):
        raise MemoryError(
            f"{count} replicas would need {in_words(needed)} of memory for their threads, but the "
            f"limit on this process leaves {in_words(room)}. Lower replicas."
        )


def check_processes(count: int) -> None:
    """Refuse to start more local processes than fit, if each is as large as this one is now."""
    needed = count * psutil.Process().memory_full_info().uss
    if needed > (room := psutil.virtual_memory().total):
        raise MemoryError(
            f"processes={count} would need {in_words(needed)} of memory just to start, but this "
            f"machine has {in_words(room)}. Lower it: one process can hold many replicas."
        )

"""The program of a local process. It is run by its path, as `sys.path` comes with its `Job`.

It forks into a *keeper* and a Dask worker, in a process group of their own. The keeper ends that
group once the worker or the caller has gone, however they went. So the loaders that `data` starts
are never left behind, even by a worker that is killed or stuck.
"""

import asyncio
import logging
import multiprocessing.spawn
import os
import pickle
import signal
import sys
import threading
import time
from typing import Any, TypedDict

#: Is in the environment while the caller's script is being imported.
IMPORTING = "JAXVARS_IMPORTING_SCRIPT"
_POLL_SECONDS = 0.1


class Job(TypedDict):
    #: Where the caller finds its modules and its script, as `multiprocessing` describes that.
    caller: dict[str, Any]
    jax_config: dict[str, Any]
    dask_config: dict[str, Any]
    #: The keywords of `distributed.Worker`.
    worker: dict[str, Any]


def _keep(worker: int, caller: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while os.getppid() == caller and not os.waitpid(worker, os.WNOHANG)[0]:
        time.sleep(_POLL_SECONDS)
    # Python's resource tracker outlives this signal, and frees the loaders' shared memory.
    os.killpg(0, signal.SIGTERM)
    time.sleep(3 * _POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _end_with(keeper: int) -> None:
    while os.getppid() == keeper:
        time.sleep(_POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _work() -> None:
    sys.path[:] = pickle.load(sys.stdin.buffer)
    job: Job = pickle.load(sys.stdin.buffer)
    _configure_jax(job["jax_config"])
    os.environ[IMPORTING] = "1"
    multiprocessing.spawn.prepare(job["caller"])
    del os.environ[IMPORTING]
    _configure_jax(job["jax_config"])  # The caller may have changed what its script begins with.

    import dask
    import distributed
    import numpy as np

    np.random.seed()  # Or a script that seeds it would give every worker the same draws.
    dask.config.update(dask.config.config, job["dask_config"])
    logging.getLogger("distributed").setLevel(logging.CRITICAL)

    async def serve() -> None:
        async with distributed.Worker(**job["worker"]) as worker:
            await worker.finished()

    asyncio.run(serve())


def _configure_jax(values: dict[str, Any]) -> None:
    import jax

    for name, current in jax.config.values.items():
        if values.get(name, current) != current:
            jax.config.update(name, values[name])


def _main(caller: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller may want the state first.
    keeper = os.getpid()
    if worker := os.fork():
        _keep(worker, caller)
    else:
        threading.Thread(target=_end_with, args=(keeper,), daemon=True).start()
        _work()


if __name__ == "__main__":
    _main(int(sys.argv[1]))

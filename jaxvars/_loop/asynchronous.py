"""Taking the loop's steps on parameter servers."""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Sized
from typing import Any

import jaxvars._api as jv
from jaxvars._distribute.strategy import Strategy
from jaxvars._loop.dataset import Dataset, host_batch
from jaxvars._loop.stepper import Step, Stepper
from jaxvars._servers.cluster import ParameterServers, run_until


class Asynchronous(Strategy):
    """Tells `fit` to train on the cluster `launch(step, state, data, start=...)`.

    For anything else, such as evaluation, it is one replica in this process.
    """

    def __init__(
        self, launch: Callable[..., contextlib.AbstractContextManager[ParameterServers]]
    ) -> None:
        self.launch = launch


class AsyncStepper(Stepper):
    def __init__(self, step: Step, data: Dataset, strategy: Asynchronous) -> None:
        super().__init__(step, data, strategy)
        self._data = data
        self._launch, self._running = strategy.launch, contextlib.ExitStack()
        self._given: jv.State | None = None

    def pace(self, steps: int, seconds: float) -> int:
        return sys.maxsize  # Each call ends by waiting for the slowest worker.

    def run(
        self, state: jv.State, start: int, steps: int, signals: Sized = ()
    ) -> tuple[jv.State, list[dict[str, float]]]:
        if state is not self._given:  # It is the first, or a hook has replaced it.
            self._running.close()
            data = functools.partial(_batches, self._data)
            cluster = self._launch(self._values, state, data, start=start)
            self._cluster = self._running.enter_context(cluster)
        values = self._named(run_until(self._cluster, steps, lambda: bool(signals)))
        self._given = self._cluster.state()
        finite = list(itertools.takewhile(lambda own: math.isfinite(own["loss"]), values))
        return self._given, values[: len(finite) + 1]

    def close(self) -> None:
        self._running.close()
        super().close()


def _batches(data: Dataset, worker: int) -> Callable[[int], Any]:
    return functools.partial(host_batch, data)

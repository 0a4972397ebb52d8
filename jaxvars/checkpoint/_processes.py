"""Letting all processes take steps on files together, without hanging on one that fails."""

import collections
import json
from collections.abc import Callable
from typing import Any

import jax

#: Milliseconds to wait for a process that is at work. `jax.distributed` notices one that has died.
_PATIENCE = 24 * 3600 * 1000

_meetings: collections.Counter[str] = collections.Counter()


class Team:
    """All processes, at one `job` such as "save /path". It uses no device, and so no collective."""

    def __init__(self, job: str, timeout: float) -> None:
        self.leads, self.timeout = jax.process_index() == 0, timeout
        self._job, self._posted = job, list[str]()
        self._name = f"jaxvars/{job}/{_meetings[job]}"
        if jax.process_count() > 1:
            self._meet(timeout)
            _meetings[job] += 1

    def all(self, task: Callable[[], Any]) -> list[Any]:
        """Run `task` in every process, and return their results. If one fails, all raise."""
        if jax.process_count() == 1:
            return [task()]
        try:
            outcome, failure = {"result": task()}, None
        except Exception as error:
            outcome, failure = {"error": f"{type(error).__name__}: {error}"}, error
        step = self._post(outcome)
        outcomes = [self._await(step, process, _PATIENCE) for process in range(jax.process_count())]
        # All have now read the step before. Only the last step's few bytes stay behind.
        _client().key_value_delete(self._posted[-2])
        if failure is not None:
            raise failure
        for process, other in enumerate(outcomes):
            if "error" in other:
                raise OSError(f"Process {process} could not {self._job}. {other['error']}")
        return [outcome["result"] for outcome in outcomes]

    def each(self, task: Callable[[], Any]) -> Any:
        """Like `all`, but return only the first process's result."""
        return self.all(task)[0]

    def first(self, task: Callable[[], Any]) -> Any:
        """Like `each`, but only the first process runs `task`."""
        return self.each(task if self.leads else lambda: None)

    def _meet(self, timeout: float) -> None:
        step = self._post(None)
        for process in range(jax.process_count()):
            try:
                self._await(step, process, max(1, round(1000 * timeout)))
            except jax.errors.JaxRuntimeError as error:
                _client().key_value_delete(self._posted[-1])  # Or a latecomer would go on alone.
                raise TimeoutError(
                    f"Process {process} did not come to {self._job} within {timeout:g} s, so "
                    "nothing was written. Every process must make this call, with the same path. "
                    "If one may be this much later than the others, raise `timeout`."
                ) from error

    def _post(self, message: Any) -> int:
        step = len(self._posted)
        self._posted.append(f"{self._name}/{step}/{jax.process_index()}")
        _client().key_value_set(self._posted[-1], json.dumps(message))
        return step

    def _await(self, step: int, process: int, milliseconds: int) -> Any:
        key = f"{self._name}/{step}/{process}"
        return json.loads(_client().blocking_key_value_get(key, milliseconds))


def _client() -> Any:
    import orbax.checkpoint as ocp

    return ocp.multihost.get_jax_distributed_client()

"""A server, and the view of all servers that the workers and the caller have."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._ir.axes import take_rows
from jaxvars._servers.engines import Actor
from jaxvars._servers.ledger import Log
from jaxvars._servers.placing import Homes
from jaxvars._servers.programs import Commit

Arrays = dict[str, np.ndarray]

_take_rows = jax.jit(take_rows)


class Server:
    """Holds variables, and applies the pushes that the log names. Any call may be repeated."""

    def load(self, values: Arrays, commit: Commit) -> None:
        commit.compute.check_runs_here()
        self._lock, self._commit = threading.Lock(), commit
        self._values = {name: jnp.array(value) for name, value in values.items()}
        self._waiting: dict[int, Arrays] = {}
        self._applied = 0

    def push(self, ticket: int, messages: Arrays) -> None:
        with self._lock:
            self._waiting[ticket] = messages

    def pull(self, log: Log, wanted: Mapping[str, np.ndarray | None]) -> Arrays:
        """After the commits in `log`: each wanted variable, or its rows if ids are given."""
        with self._lock:
            for ticket in log.tickets[self._applied - log.start :]:
                self._apply(self._waiting[ticket])
                del self._waiting[ticket]
                self._applied += 1
            self._waiting = {key: x for key, x in self._waiting.items() if key >= log.floor}
            return {name: self._read(name, ids) for name, ids in wanted.items()}

    def _apply(self, messages: Arrays) -> None:
        compute, names = self._commit
        if names:
            left_out = compute.inputs.keys() - messages.keys() - self._values.keys()
            given = {key: compute.zeros(key) for key in left_out} | messages
            new = compute(self._values | given, donated={x: self._values[x] for x in names})
            self._values.update(zip(names, new, strict=True))

    def _read(self, name: str, ids: np.ndarray | None) -> np.ndarray:
        if ids is None:
            return np.array(self._values[name])
        padded = np.resize(ids, 2 ** len(ids).bit_length())  # So that few lengths are compiled.
        return np.asarray(_take_rows(self._values[name], padded))[: len(ids)]


class Servers:
    """Sends each request to the servers that it concerns, all at once."""

    def __init__(self, actors: Sequence[Actor], homes: Homes) -> None:
        self.actors, self._homes = actors, homes

    def load(self, values: Arrays, commits: Sequence[Commit]) -> None:
        parts: list[Arrays] = [{} for _ in self.actors]
        for name, servers in self._homes.servers.items():
            for i in servers:
                is_split = name in self._homes.split
                parts[i][name] = (
                    values[name][self._homes.rows(name, i)] if is_split else values[name]
                )
        self._call("load", zip(parts, commits, strict=True))

    def push(self, ticket: int, messages: Sequence[Arrays]) -> None:
        self._call("push", ((ticket, own) for own in messages))

    def pull(self, log: Log, wanted: Mapping[str, np.ndarray | None]) -> Arrays:
        """As `Server.pull`. Every server is shown the log, even if nothing is wanted of it."""
        homes = self._homes
        requests: list[dict[str, Any]] = [{} for _ in self.actors]
        places: dict[str, list[np.ndarray]] = {}
        for name, ids in wanted.items():
            for i in homes.servers[name] if name in homes.split else homes.servers[name][:1]:
                requests[i][name] = ids
                if name in homes.split and ids is not None:
                    rows = homes.rows(name, i)
                    own = np.flatnonzero((ids >= rows.start) & (ids < rows.stop))
                    requests[i][name] = ids[own] - rows.start
                    places.setdefault(name, []).append(own)
        replies, values = self._call("pull", ((log, own) for own in requests)), {}
        for name in wanted:
            parts = [reply[name] for reply in replies if name in reply]
            value = np.concat(parts) if name in homes.split else parts[0]
            values[name] = value[np.argsort(np.concat(places[name]))] if name in places else value
        return values

    def _call(self, method: str, arguments: Iterable[Sequence[Any]]) -> list[Any]:
        waits = [x.start(method, *args) for x, args in zip(self.actors, arguments, strict=True)]
        return [wait() for wait in waits]

"""`ParameterServers`: running a step asynchronously."""

import contextlib
import numbers
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from jaxvars._core.frames.naming import STREAM
from jaxvars._core.specs.spec import Aggregation
from jaxvars._core.state.layout import Layout
from jaxvars._core.state.moving import moved, uncommitted
from jaxvars._core.state.state import State, layout_of, stored_in, stored_values
from jaxvars._ir import walk
from jaxvars._servers import numbering
from jaxvars._servers.crew import Crew, Seat
from jaxvars._servers.engines import Actor, Engine, InProcess, Lost
from jaxvars._servers.ledger import Attempt, Ledger
from jaxvars._servers.portable import typed
from jaxvars._servers.programs import plan
from jaxvars._servers.server import Server, Servers
from jaxvars._servers.tracing import trace_step
from jaxvars._servers.worker import Data, Worker
from jaxvars._support.convert import widened

_SERVER, _WORKER = "server {}", "worker {}"


class ParameterServers:
    """Runs a step on workers that do not wait for each other, with the variables on servers.

    Each step is committed exactly once, on all servers. Use it in a `with` block, or call `close`.

    Args:
        step: An ordinary step, written for one replica.
        state: The values to start from, such as those of `jv.transform(step).init`. It is copied.
        data: `data(worker_index)` runs once on each worker. It returns a function from a step's
            number to the tuple of that step's arguments.
        workers: The number of workers.
        servers: The number of servers.
        max_staleness: The most steps that may be committed between a step's pull and its commit.
        client: None for threads in this process, "processes" for new processes on this machine,
            or a `distributed.Client`. The last two need the extra `jaxvars[dask]`.
        start: The number of the first step. By default, the state's `global_step` or its
            optimizer's `iterations`, or 0 if it has neither.
        timeout: A step that takes this many seconds, and ten times as long as usual, is given to
            another worker.

    >>> def step(x):
    ...     jv.variable(0, name="total").assign_add(x)
    >>> state = jv.transform(step).init(jax.random.key(0), 0)
    >>> with jv.ParameterServers(step, state, lambda worker: lambda n: (n,)) as cluster:
    ...     _ = cluster.run(100)
    ...     int(cluster.state()["total"])
    4950
    """

    def __init__(
        self,
        step: Callable[..., Any],
        state: State,
        data: Data,
        workers: int = 2,
        servers: int = 1,
        max_staleness: int = 32,
        client: Any = None,
        *,
        start: int | None = None,
        timeout: float = 10.0,
    ) -> None:
        _check_counts(1, workers=workers, servers=servers)
        _check_counts(0, max_staleness=max_staleness, start=0 if start is None else start)
        if not (callable(step) and isinstance(state, State) and callable(data)):
            raise TypeError(
                "ParameterServers takes the step itself, the State from `jv.transform(step).init`, "
                "and a function that gives a worker its data, in that order."
            )
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        state = _on_one_device(state)
        self._layout, values = layout_of(state), stored_values(state)
        counts = numbering.counters(self._layout.specs, values) if start is None else {}
        self._start = next(iter(counts.values()), 0) if start is None else int(start)
        self._stream = values.get(STREAM)
        self._ledger = Ledger(self._start, max_staleness)
        #: The types of the first step's arguments, and then what each worker is to be loaded with.
        self._example, self._load = Future[Any](), Future[tuple[Any, ...]]()
        self._turn, self._is_open = threading.RLock(), True
        with contextlib.ExitStack() as stack, self._explaining_losses():
            self._engine = _engine(client, servers, workers, stack)
            self._data = self._engine.packed(data)
            actors: list[Actor] = []
            self._crew = Crew(self._ledger, actors, timeout, self._take_step)
            stack.callback(self._crew.close, self._engine.close)
            stack.callback(self._load.cancel)
            actors += [self._engine.spawn(Server, _SERVER.format(i)) for i in range(servers)]
            seats = [self._seat_worker() for _ in range(workers)]
            # Only a worker may call `data`, so the trace waits for the first one's arguments.
            self._crew.wait_for(seats[:1], lambda _: self._example.done())
            self._trace = trace_step(step, state, self._example.result(), workers)
            numbering.check_counts_steps(self._trace, counts, self._start)
            self._distribute(values, actors)
            self._crew.wait_for(seats, lambda seat: seat.is_ready)
            self._stack = stack.pop_all()

    @property
    def placement(self) -> Mapping[str, tuple[int, ...]]:
        """The servers that hold each variable. A worker's own variable is on none.

        A table that is split by rows is on all, and so is a counter that each keeps for itself.
        """
        homes = self._homes.servers
        return types.MappingProxyType({name: homes.get(name, ()) for name in self._layout.specs})

    @property
    def next_step(self) -> int:
        """The number after that of the last committed step. Pass it as `start` to resume."""
        with self._turn:
            if self._is_open:
                self._crew.drain()
            return self._ledger.progress()[0]

    def run(self, steps: int) -> list[Any]:
        """Take `steps` more steps, and return their results, as NumPy arrays, in step order.

        If this raises, the steps that were committed still count, and the next call begins with
        those that were not.
        """
        _check_counts(0, steps=steps)
        return run_until(self, steps, lambda: False)

    def state(self, *, partial: bool = False) -> State:
        """The values after all committed steps. This first waits for the steps under way.

        Of a worker's own variable, it has the workers' mean if that is the variable's aggregation,
        and otherwise the first worker's copy.

        Args:
            partial: Whether to give a state that a fault has left incomplete, which is otherwise
                refused. Resume from such a state with `start=cluster.next_step`.
        """
        with self._turn, self._explaining_losses():
            self._crew.drain()
            end, missing = self._ledger.progress()
            own = self._collect_own()
            if not partial:
                self._check_is_complete(end, missing)
            values = {**self._pull_all(), **own, STREAM: self._stream_at(end)}
        specs = self._layout.specs
        return State(self._layout, self._layout.pack(lambda x: typed(values[x], specs[x].dtype)))

    def add_worker(self) -> int:
        """Add a worker, and return its index. Another thread may be in `run` meanwhile."""
        with self._explaining_losses():
            if self._turn.acquire(blocking=False):
                try:
                    self._collect_own()
                finally:
                    self._turn.release()
            seat = self._seat_worker()
            self._crew.wait_for([seat], lambda seat: seat.is_ready)
        return self._crew.seats.index(seat)

    def close(self) -> None:
        """End the workers and the servers, with their variables. A client of yours stays open."""
        self._is_open = False
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _check_is_complete(self, end: int, missing: list[int]) -> None:
        if missing:
            raise RuntimeError(
                f"The state lacks the steps {missing}, which failed, but has later ones. A run "
                f"that resumed from it would skip those and repeat others. Call "
                f"`run({len(missing)})` to take them. To give them up, call `state(partial=True)`, "
                f"and resume with `start={end}`."
            )
        written = sorted(self._trace.own.intersection(self._trace.writes))
        if written and (behind := self._ledger.commits - self._own_commits):
            raise RuntimeError(
                f"Each worker keeps its own {written[0]!r}, and none that has taken a step can be "
                f"reached, so it lacks the last {behind} steps. Start again from the last "
                "checkpoint, or call `state(partial=True)` to take it as it is."
            )

    def _distribute(self, values: dict[str, np.ndarray], servers: list[Actor]) -> None:
        """Give the servers their variables and programs, and let the workers load theirs."""
        workers = [seat.actor for seat in self._crew.seats]
        on_servers = [_platforms([server]) for server in servers]
        self._homes, work, commits = plan(self._trace, _platforms(workers), on_servers)
        self._servers = Servers(servers, self._homes)
        self._servers.load(values, commits)
        self._own = {name: values[name] for name in self._trace.own}
        self._own_commits = 0  # The number of commits when those values were collected.
        self._load.set_result((work, self._servers, self._example.result()))

    def _pull_all(self) -> dict[str, np.ndarray]:
        # On another thread, since Ctrl-C must not stop a server of this process halfway.
        pool, wanted = ThreadPoolExecutor(1), dict.fromkeys(self._homes.servers)
        values = pool.submit(self._servers.pull, self._ledger.log(), wanted).result()
        pool.shutdown()
        return values

    def _seat_worker(self) -> Seat:
        index = len(self._crew.seats)
        actor = self._engine.spawn(Worker, _WORKER.format(index))

        def prepare() -> None:
            actor.start("open", self._data, index)()
            if index == 0:
                self._example.set_result(actor.start("example", self._start)())
            actor.start("load", *self._load.result(), self._own)()

        return self._crew.add(actor, prepare)

    def _take_step(self, worker: Actor, attempt: Attempt) -> Any:
        flat = worker.start("step", attempt, self._stream_at(attempt.step))()
        dtypes = (walk.aval(x).dtype for x in self._trace.jaxpr.outvars)
        return self._trace.skeleton.fill(list(map(typed, flat, dtypes)))

    def _stream_at(self, step: int) -> Any:
        """The stream of `next_key`, which counts steps so that a resumed run continues it."""
        if self._stream is None:
            return None
        stream = self._stream.copy()
        stream[-1:] += np.uint32(step - self._start)
        return stream

    def _collect_own(self) -> dict[str, np.ndarray]:
        """Combine the workers' own variables. New workers start from the result."""
        copies = []
        for seat in self._crew.seats if self._own else ():
            if seat.is_idle and seat.has_committed:
                with contextlib.suppress(Lost):
                    copies.append(seat.actor.start("own")())
        if copies:
            self._own, self._own_commits = dict(copies[0]), self._ledger.commits
            for name, first in copies[0].items():
                if self._layout.specs[name].aggregation is Aggregation.MEAN:
                    stack = widened(np.stack([copy[name] for copy in copies]))
                    self._own[name] = np.asarray(stack.mean(0), first.dtype)
        return self._own

    @contextlib.contextmanager
    def _explaining_losses(self) -> Iterator[None]:
        if not self._is_open:
            raise RuntimeError("These parameter servers are closed. Call `state()` before that.")
        try:
            yield
        except Lost as error:
            raise ConnectionError(
                f"The process of {error.args[0]} has died or cannot be reached, so training "
                "cannot go on. Start again from the last checkpoint."
            ) from error


def run_until(cluster: ParameterServers, steps: int, stops: Callable[[], bool]) -> list[Any]:
    """`cluster.run(steps)`, which ends early, with the steps under way, once `stops()` is true."""
    with cluster._turn, cluster._explaining_losses():
        return cluster._crew.run(steps, stops)


def _platforms(actors: list[Actor]) -> list[str]:
    return sorted({actor.platform for actor in actors if actor.platform})


def _engine(client: Any, servers: int, workers: int, stack: contextlib.ExitStack) -> Engine:
    if client is None:
        return InProcess()
    if client != "processes" and not hasattr(client, "scheduler_info"):
        raise TypeError(f"client must be None, 'processes' or a Dask client, not {client!r}.")
    from jaxvars._servers import dask_engine

    if client != "processes":
        return dask_engine.Dask(client)
    return dask_engine.Local(
        [*map(_SERVER.format, range(servers))], [*map(_WORKER.format, range(workers))], stack
    )


def _on_one_device(state: State) -> State:
    given = layout_of(state)
    if given.mesh is None:
        return state
    layout = Layout(spec.placed(None) for spec in given.specs.values())

    def value(name: str) -> Any:
        return uncommitted(moved(stored_in(state, name), given.specs[name], layout.specs[name]))

    return State(layout, layout.pack(value))


def _check_counts(least: int, **counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < least:
            raise ValueError(f"{name} must be an integer of at least {least}, not {count!r}.")

"""The caller's threads, one for each worker, which hand out steps and enter them in the ledger."""

import collections
import dataclasses
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jaxvars._servers.engines import Actor, Lost
from jaxvars._servers.ledger import Attempt, Ledger
from jaxvars._support.errors import library_depth

_POLL_SECONDS = 0.1


@dataclasses.dataclass(eq=False)
class Seat:
    """What the caller knows of one worker."""

    actor: Actor
    thread: threading.Thread | None = None
    is_ready: bool = False
    #: Why it is lost, if it is.
    error: BaseException | None = None
    has_committed: bool = False
    #: What it is working on, and since when. The attempt may have been abandoned meanwhile.
    attempt: Attempt | None = None
    since: float = 0.0

    @property
    def is_lost(self) -> bool:
        return self.error is not None

    @property
    def is_idle(self) -> bool:
        return self.is_ready and not self.is_lost and self.attempt is None


class Crew:
    """Runs steps on the workers. One lock guards its state, and the ledger.

    Args:
        ledger: The record of steps.
        servers: While it waits, it checks that these are alive.
        timeout: The least time after which a step is given to another worker.
        take_step: Has a worker make an attempt, and returns the step's result.
    """

    def __init__(
        self,
        ledger: Ledger,
        servers: Sequence[Actor],
        timeout: float,
        take_step: Callable[[Actor, Attempt], Any],
    ) -> None:
        self._ledger, self._servers = ledger, servers
        self._timeout, self._take_step = timeout, take_step
        self.seats: list[Seat] = []
        self._lock = threading.RLock()
        # The caller and the workers wait apart, so that a commit need not wake the caller.
        self._for_caller, self._for_workers = (threading.Condition(self._lock) for _ in range(2))
        self._to_begin, self._results = 0, dict[int, Any]()
        #: The first error of the latest `run`. Any step that fails is left to be taken again.
        self._error: BaseException | None = None
        self._notices: list[str] = []
        self._durations = collections.deque([0.0], maxlen=9)
        self._timeouts = collections.Counter[int]()
        self._closed = False

    def add(self, actor: Actor, prepare: Callable[[], None]) -> Seat:
        """Seat a worker. `prepare` runs on its thread first."""
        seat = Seat(actor)
        name = f"jaxvars {actor.name}"
        seat.thread = threading.Thread(None, self._drive, name, (seat, prepare), daemon=True)
        with self._lock:
            self.seats.append(seat)
        seat.thread.start()
        return seat

    def run(self, steps: int, stops: Callable[[], bool]) -> list[Any]:
        """Take the lowest `steps` steps that are not committed, and return their results.

        Once `stops()` is true and a step has been committed, no new ones are begun.
        """

        def is_done() -> bool:
            if self._error:
                raise self._error
            if self._results and stops():
                self._wind_down()
            return not (self._to_begin or self._ledger.open)

        self.drain()
        try:
            with self._lock:
                self._to_begin, self._results, self._error = steps, {}, None
                self._for_workers.notify_all()
            self.wait(is_done)
        finally:
            self._wind_down()
        return [self._results[step] for step in sorted(self._results)]

    def _wind_down(self) -> None:
        """Begin no new step. One that a lost worker had begun would leave a gap, so it is taken."""
        with self._lock:
            self._to_begin = min(self._to_begin, self._ledger.left)

    def wait_for(self, seats: Sequence[Seat], is_done: Callable[[Seat], bool]) -> None:
        """Wait until each of some new workers has got so far, or raise what stopped one."""

        def all_done() -> bool:
            for seat in seats:
                if seat.error and not is_done(seat):
                    raise seat.error
            return all(map(is_done, seats))

        self.wait(all_done)

    def drain(self) -> None:
        self.wait(lambda: not (self._to_begin or self._ledger.open))

    def wait(self, is_done: Callable[[], bool]) -> None:
        """Wait, and meanwhile look out for lost servers and hung workers."""
        with self._lock:
            while True:
                while self._notices:
                    warnings.warn(self._notices.pop(0), stacklevel=library_depth())
                for server in self._servers:
                    if not server.is_alive():
                        raise Lost(server.name)
                if is_done():
                    return
                if self._closed or all(seat.is_lost for seat in self.seats):
                    self._to_begin = 0
                    raise ConnectionError(
                        "All workers are lost. The servers keep the committed steps, so call "
                        "`add_worker()` and run again, or start again from the last checkpoint."
                    )
                self._abandon_overdue()
                self._for_caller.wait(_POLL_SECONDS)

    def close(self, end_actors: Callable[[], None]) -> None:
        with self._lock:
            self._closed = True
            self._for_workers.notify_all()
        end_actors()
        deadline = time.monotonic() + self._timeout
        for seat in self.seats:
            assert seat.thread is not None
            seat.thread.join(max(0, deadline - time.monotonic()))
            if seat.thread.is_alive():
                message = f"{seat.actor.name} is still busy, and Python cannot stop its thread."
                warnings.warn(message, stacklevel=library_depth())

    def _drive(self, seat: Seat, prepare: Callable[[], None]) -> None:
        try:
            prepare()
            while attempt := self._next_attempt(seat):
                try:
                    result = self._take_step(seat.actor, attempt)
                except BaseException as error:
                    if isinstance(error, Lost) and error.args == (seat.actor.name,):
                        raise
                    self._fail(seat, attempt, error)
                else:
                    if not self._commit(seat, attempt, result):
                        seat.actor.start("undo")()
        except BaseException as error:
            self._lose(seat, error)

    def _next_attempt(self, seat: Seat) -> Attempt | None:
        def has_work() -> bool:
            # The first worker has drawn the first step's arguments, for the trace.
            may = self._ledger.begun or seat is self.seats[0] or self.seats[0].is_lost
            return self._closed or bool(may and self._to_begin and self._ledger.has_room())

        with self._lock:
            seat.is_ready, seat.attempt = True, None
            if not has_work():
                self._for_caller.notify_all()
                self._for_workers.wait_for(has_work)
            if not self._closed:
                seat.attempt, seat.since = self._ledger.begin(), time.monotonic()
                self._to_begin -= 1
                self._for_workers.notify_all()
            return seat.attempt

    def _commit(self, seat: Seat, attempt: Attempt, result: Any) -> bool:
        with self._lock:
            self._durations.append(time.monotonic() - seat.since)
            if is_committed := self._ledger.commit(attempt):
                self._results[attempt.step] = result
                seat.has_committed, seat.attempt = True, None
            return is_committed

    def _fail(self, seat: Seat, attempt: Attempt, error: BaseException) -> None:
        with self._lock:
            seat.attempt = None  # The caller may ask at once for the worker's own variables.
            if self._ledger.abandon(attempt):
                error.add_note(f"This happened in step {attempt.step}, on {seat.actor.name}.")
                self._error, self._to_begin = self._error or error, 0
                self._for_caller.notify_all()

    def _lose(self, seat: Seat, error: BaseException) -> None:
        with self._lock:
            seat.error = error
            self._retry(seat, f"{seat.actor.name} is lost")
            self._for_caller.notify_all()

    def _abandon_overdue(self) -> None:
        """Abandoning a worker that was only slow does no harm, and it gets the next step."""
        if not any(seat.is_idle for seat in self.seats):
            return
        limit = max(self._timeout, 10 * statistics.median(self._durations))
        for seat in self.seats:
            if seat.attempt and seat.attempt.ticket in self._ledger.open:
                step, seconds = seat.attempt.step, time.monotonic() - seat.since
                if seconds > limit * 2 ** self._timeouts[step]:  # The step itself may be slow.
                    self._timeouts[step] += 1
                    self._retry(seat, f"{seat.actor.name} has not answered for {seconds:.0f} s")

    def _retry(self, seat: Seat, why: str) -> None:
        if seat.attempt and self._ledger.abandon(seat.attempt):
            self._to_begin += 1
            self._notices.append(f"{why}, so step {seat.attempt.step} goes to another worker.")
        self._for_workers.notify_all()

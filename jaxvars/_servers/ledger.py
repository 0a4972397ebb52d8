"""The caller's record of steps, which alone decides what has happened.

A worker's pushes only wait on the servers. A step is *committed* when the ledger appends its
attempt to the log, and each server applies the log in order. So an attempt counts on all servers or
on none, wherever its worker stops.
"""

import heapq
from typing import NamedTuple


class Log(NamedTuple):
    """The end of the log, which some server may not have applied yet."""

    #: The number of commits before these.
    start: int
    tickets: tuple[int, ...]
    #: No attempt with a lower ticket will be committed later.
    floor: int


class Attempt(NamedTuple):
    #: Identifies the attempt. Each has a higher ticket than the one before.
    ticket: int
    step: int
    log: Log


class Ledger:
    def __init__(self, first_step: int, max_staleness: int) -> None:
        self._bound = max_staleness
        #: One more than the highest step begun, and a heap of the lower ones that are still to do.
        self._end, self._left = first_step, list[int]()
        self._start, self._tickets = 0, list[int]()
        self.begun = 0
        #: For each attempt under way, oldest first, the number of commits before it began.
        self.open: dict[int, int] = {}

    @property
    def commits(self) -> int:
        return self._start + len(self._tickets)

    @property
    def left(self) -> int:
        """The number of steps that were abandoned, and have not been begun again."""
        return len(self._left)

    def log(self) -> Log:
        return Log(self._start, tuple(self._tickets), next(iter(self.open), self.begun))

    def progress(self) -> tuple[int, list[int]]:
        """With none under way: the step after the last committed one, and those missing before."""
        end, missing = self._end, sorted(self._left)
        while missing and missing[-1] == end - 1:
            end = missing.pop()
        return end, missing

    def has_room(self) -> bool:
        """Whether, with one more attempt, the oldest keeps the bound even if it is the last."""
        oldest = next(iter(self.open.values()), self.commits)
        return self.commits - oldest + len(self.open) <= self._bound

    def begin(self) -> Attempt:
        step = heapq.heappop(self._left) if self._left else self._end
        self._end = max(self._end, step + 1)
        ticket, self.begun = self.begun, self.begun + 1
        self.open[ticket] = self.commits
        return Attempt(ticket, step, self.log())

    def commit(self, attempt: Attempt) -> bool:
        """Commit an attempt whose pushes have all arrived, unless it has been abandoned."""
        if self.open.pop(attempt.ticket, None) is None:
            return False
        self._tickets.append(attempt.ticket)
        # Its worker has shown its log to every server.
        applied = attempt.log.start + len(attempt.log.tickets)
        if applied > self._start:
            del self._tickets[: applied - self._start]
            self._start = applied
        return True

    def abandon(self, attempt: Attempt) -> bool:
        """Leave an attempt's step for another attempt, unless that has been done."""
        if self.open.pop(attempt.ticket, None) is None:
            return False
        heapq.heappush(self._left, attempt.step)
        return True

"""Holding Ctrl-C and SIGTERM back until a run has saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

STOPPING = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Collect signals in the yielded list instead of acting on them, except a second Ctrl-C."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as restore:
        for number in STOPPING if threading.current_thread() is threading.main_thread() else ():
            if (previous := signal.getsignal(number)) is not None:
                signal.signal(number, note)
                restore.callback(signal.signal, number, previous)
        yield received


def exit_for(number: int) -> NoReturn:
    """End the program as the signal would have, but letting Python clean up."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

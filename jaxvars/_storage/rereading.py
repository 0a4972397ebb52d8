"""Reading what another job may replace meanwhile.

Readers take no lock, so they need no right to write and never hold up training. Instead, a reader
looks afterwards whether the files were replaced, and if so reads again.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

_ATTEMPTS = 100

T = TypeVar("T")


class Replaced(OSError):
    """A writer replaced or deleted what was being read."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is being replaced faster than it can be read. Save it less often, or "
            "have a Manager keep more checkpoints."
        )


@contextlib.contextmanager
def unless_replaced(path: Path, is_unchanged: Callable[[], bool]) -> Iterator[None]:
    """Raise `Replaced` if `path` changed during the block, whether or not the block failed.

    Success proves nothing: the block may have mixed two saves, and Orbax fills in zeros for parts
    of an array that it does not find.
    """
    try:
        yield
    except Exception:
        if is_unchanged():
            raise
    else:
        if is_unchanged():
            return
    raise Replaced(path) from None


def retrying(read: Callable[[], T]) -> T:
    """Call `read` until it finishes without its files being replaced."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(Replaced):
            return read()
    return read()

"""How several jobs use one folder at once.

Writers take turns by a lock. Readers take none, so they need no right to write and never hold up
training. Instead, a reader looks afterwards whether the files were replaced, and if so reads again.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from jaxvars._storage.files import locked

LOCK = ".lock"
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


@contextlib.contextmanager
def holding(folder: Path, timeout: float) -> Iterator[None]:
    """Make `folder` if need be, and hold its lock."""
    with contextlib.ExitStack() as stack:
        folder.parent.mkdir(parents=True, exist_ok=True)
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                folder.mkdir(exist_ok=True)
                stack.enter_context(locked(folder / LOCK, timeout))
                break
            except (FileNotFoundError, FileExistsError):
                # The last holder may have removed the folder just now, on its way out.
                if not attempts_left:
                    raise
        yield


@contextlib.contextmanager
def holding_briefly(folder: Path, timeout: float) -> Iterator[None]:
    """Like `holding`, but then remove the lock, and the folder too if that leaves it empty."""
    try:
        with holding(folder, timeout):
            try:
                yield
            finally:
                # Only its holder may remove a lock file, or two jobs could each hold one.
                with contextlib.suppress(OSError):
                    (folder / LOCK).unlink()
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()

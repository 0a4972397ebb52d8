"""The lock by which writers take turns at a folder. Readers take none."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxvars._support.reported import ConfigError

LOCK = ".lock"
_ATTEMPTS = 100


class InUse(TimeoutError):
    """Another process or thread kept a lock for longer than the caller would wait."""


@contextlib.contextmanager
def holding(folder: Path, timeout: float, *, reentrant: bool = False) -> Iterator[None]:
    """Make `folder` if need be, and hold its lock. Raise `InUse` after `timeout` seconds.

    The system frees the lock however its holder ends. But on a mount without `flock`, the file
    itself is the lock, and one that a killed job left on another host stays until it is removed.
    """
    import filelock

    folder.parent.mkdir(parents=True, exist_ok=True)
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            folder.mkdir(exist_ok=True)
            held = filelock.FileLock(folder / LOCK, is_singleton=reentrant).acquire(timeout=timeout)
            break
        except filelock.Timeout:
            waited = f", and did not finish within {timeout:g} s" if timeout else ""
            raise InUse(f"Another job is writing to {folder}{waited}. {_advice(folder)}") from None
        except (FileNotFoundError, FileExistsError):
            # The last holder may have removed the folder just now, on its way out.
            if not attempts_left:
                raise
    with held:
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


@contextlib.contextmanager
def holding_run(folder: Path) -> Iterator[None]:
    """Keep a second run out of `folder`. The command takes this lock, and `fit` takes it again."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(holding(path := folder.resolve(), timeout=0, reentrant=True))
        except InUse:
            raise ConfigError(f"Another run is using {folder}. {_advice(path)}") from None
        yield


def _advice(folder: Path) -> str:
    return (
        "Wait for it to end, or choose another folder. If no such job is running on any host, a "
        f"killed one left its lock behind: remove {folder / LOCK}."
    )

"""Keeping a second run out of a folder."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock
import jax

from jaxvars._train.schema import ConfigError

_held = threading.local()


@contextlib.contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    """Make `folder`, and hold it. The system lets go of it however the process ends.

    Of a run's processes the first holds it, and its thread may enter again.
    """
    folders = vars(_held).setdefault("folders", set())
    if jax.process_index() or (path := folder.resolve()) in folders:
        yield
        return
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise ConfigError(
            f"Another run is using {folder}. Wait for it to end, or choose another folder."
        ) from None
    folders.add(path)
    with lock:
        try:
            yield
        finally:
            folders.remove(path)

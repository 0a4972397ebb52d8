"""Keeping a second run out of a folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxvars._support.reported import ConfigError


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Make `folder` and lock it. Where there is `flock`, the lock ends when the process does.

    Only a run's first process takes the lock. The thread that holds it may take it again.
    """
    import filelock

    if jax.process_index():
        yield
        return
    (path := folder.resolve()).mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(path / ".lock", is_singleton=True).acquire(timeout=0)
    except filelock.Timeout:
        raise ConfigError(
            f"Another run is using {folder}. Wait for it to end, or choose another folder. If none "
            f"is running on any host, a killed one left its lock behind: remove {path / '.lock'}."
        ) from None
    with held:
        yield

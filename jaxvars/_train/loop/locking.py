"""Keeping a second run out of a folder."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxvars._core.support.files import InUse, locked
from jaxvars._train.support.errors import ConfigError

_held = threading.local()


@contextlib.contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    """Make `folder`, and hold it. Where there is `flock`, it is freed however the process ends.

    Of a run's processes the first holds it, and its thread may enter again.
    """
    folders = vars(_held).setdefault("folders", set())
    if jax.process_index() or (path := folder.resolve()) in folders:
        yield
        return
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(path / ".lock", timeout=0))
        except InUse:
            raise ConfigError(
                f"Another run is using {folder}. Wait for it to end, or choose another folder. If "
                "none is running on any host, a killed one left its lock behind: remove "
                f"{path / '.lock'}."
            ) from None
        folders.add(path)
        stack.callback(folders.remove, path)
        yield

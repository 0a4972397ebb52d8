"""Replacing a folder whole or not at all.

No portable call swaps two folders. So a save writes `.<name>.saving/new` beside the folder, moves
the folder to `.<name>.saving/old`, and moves `new` into its place. Between these two moves, which
is for good if the save is killed there, `old` is the folder. Readers find it with `locate`.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxvars._storage.files import NotSynced, sync_replacement
from jaxvars._storage.locks import holding_briefly

#: How many seconds to wait for another job's save to the same folder.
TIMEOUT = 60.0


def _workspace(path: Path) -> tuple[Path, Path]:
    """The folders `old` and `new`."""
    path = path.resolve()
    hidden = path.parent / f".{path.name}.saving"
    return hidden / "old", hidden / "new"


def locate(path: Path, manifest: str) -> tuple[Path, object]:
    """Where the folder `path` is now, and a stamp that changes with each save.

    The stamp is taken of its file `manifest`, and is None if there is no such file.
    """
    old, new = _workspace(path)
    if (stamp := _stamp(path / manifest)) is not None:
        return path, stamp
    if (stamp := _stamp(old / manifest)) is not None and new.exists():
        return old, stamp
    return path, _stamp(path / manifest)  # The second move may have just been made.


def _stamp(file: Path) -> object:
    try:
        with file.open("rb") as stream:
            return os.fstat(stream.fileno()).st_mtime_ns, stream.read()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to make and fill. It takes the place of `path`, unless the block raises."""
    old, new = _workspace(path)

    def tidy() -> None:
        if old.exists() and new.exists() and not path.exists():
            old.rename(path)
        for folder in (old, new):
            shutil.rmtree(folder, ignore_errors=True)

    with holding_briefly(new.parent, TIMEOUT):
        tidy()  # After a save that was killed.
        try:
            yield new
            if path.exists():
                path.rename(old)
            new.rename(path)
        except BaseException as error:
            tidy()
            if isinstance(error, NotSynced):  # It speaks of a file of the draft, which is gone.
                raise OSError(
                    f"Could not force the new files to the disk, and left {path} as it was. Check "
                    f"the disk. The cause: {error.__cause__}"
                ) from error.__cause__
            raise
        sync_replacement(path)
        tidy()

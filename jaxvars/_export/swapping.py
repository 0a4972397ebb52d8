"""Replacing an export's folder whole or not at all.

No portable call swaps two folders. So a save writes `.<name>.saving/new` beside the export, moves
the export to `.<name>.saving/old`, and moves `new` into its place. Between these two moves, which
is for good if the save is killed there, `old` is the export. Readers know to look there.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxvars._export import MANIFEST, WEIGHTS
from jaxvars._storage.files import NotSynced, sync_replacement
from jaxvars.checkpoint._sharing import holding_briefly

#: How many seconds to wait for another job's export to the same folder.
TIMEOUT = 60.0


def _workspace(path: Path) -> tuple[Path, Path]:
    """The folders `old` and `new`."""
    path = path.resolve()
    hidden = path.parent / f".{path.name}.saving"
    return hidden / "old", hidden / "new"


def locate(path: Path) -> tuple[Path, object]:
    """The folder that holds the export of `path` now, and a stamp that changes with each save.

    The stamp is None if there is no export.
    """
    old, new = _workspace(path)
    if (stamp := _stamp(path)) is not None:
        return path, stamp
    if (stamp := _stamp(old)) is not None and new.exists():
        return old, stamp
    return path, _stamp(path)  # The second move may have just been made.


def _stamp(folder: Path) -> object:
    try:
        with (folder / MANIFEST).open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns, file.read()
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
                    f"Could not force the export to the disk, and left {path} as it was. Check "
                    f"the disk. The cause: {error.__cause__}"
                ) from error.__cause__
            raise
        sync_replacement(path)
        tidy()
        _clear_version_1_drafts(path)


def _clear_version_1_drafts(path: Path) -> None:
    """Delete what killed saves of format version 1 left. Each had a folder with a random name."""
    pattern = re.compile(re.escape(f".{path.name}-") + r"[a-z0-9_]{8}")
    with contextlib.suppress(OSError):
        for folder in path.parent.iterdir():
            if pattern.fullmatch(folder.name) and _is_draft(folder):
                shutil.rmtree(folder, ignore_errors=True)


def _is_draft(folder: Path) -> bool:
    parts = list(folder.iterdir()) if folder.is_dir() else []
    return bool(parts) and all(x.name in ("old", "new") and (x / WEIGHTS).is_dir() for x in parts)

"""Replacing a file whole or not at all, and forcing it to the disk."""

import contextlib
import errno
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

#: What a system answers if it cannot sync a folder at all, as on some network mounts, or if the
#: folder may be entered but not read.
_CANNOT_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES}


class NotSynced(OSError):
    """A file was replaced, but the disk did not confirm it."""


def sync_file(file: Path) -> None:
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())


def sync_folder(folder: Path) -> None:
    """Force a folder's list of files to the disk, where the file system allows it."""
    if os.name != "posix":
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


@contextlib.contextmanager
def replacing(
    path: Path, *, drafts: Path | None = None, through_link: bool = True
) -> Iterator[Path]:
    """Yield a draft to write. It takes the place of `path` in one step, unless the block raises.

    A reader finds the old file or the new. The draft lies beside `path`, or in the folder `drafts`,
    which must be on the same file system. Any error but `NotSynced` means that the old file stays.
    If `path` is a link, its target is replaced, or without `through_link` the link itself. What
    cannot be replaced, such as `/dev/stdout` or a file in a read-only folder, is written in place.
    """
    if path.exists() and not _is_replaceable(path, through_link):
        yield path
        return
    path = path.resolve() if through_link else path
    draft = (drafts or path.parent) / f".draft-{secrets.token_hex(6)}{path.suffix}"
    try:
        yield draft
        sync_file(draft)
        with contextlib.suppress(OSError):  # There may be no old file, or no modes on this mount.
            shutil.copymode(path, draft)
        draft.replace(path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)  # The user has never heard of the draft.
        raise
    _clear_old_drafts(draft.parent)
    sync_replacement(path)


def _is_replaceable(path: Path, through_link: bool) -> bool:
    """If not, an existing `path` is written in place, or is refused as any program would be."""
    by_descriptor = path.absolute().as_posix().startswith(("/dev/std", "/dev/fd/", "/proc/"))
    if by_descriptor or not path.is_file():  # A pipe or a device has no folder to rename in.
        return False
    return not through_link or all(os.access(x, os.W_OK) for x in (path, path.resolve().parent))


def _clear_old_drafts(folder: Path) -> None:
    """Remove what killed writers left. No running one takes an hour over a single file."""
    for draft in folder.glob(f".draft-{'[0-9a-f]' * 12}*"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > 3600:
                draft.unlink()


def sync_replacement(path: Path) -> None:
    """Force to the disk the rename that has just put `path` in place, or raise `NotSynced`."""
    try:
        sync_folder(path.parent)
    except OSError as error:
        raise NotSynced(
            f"{path} was replaced, but a power cut could undo that, because its folder could not "
            f"be forced to the disk: {error.strerror}. Check the disk, and save again."
        ) from error


def write_whole(
    path: Path, data: str | bytes, *, drafts: Path | None = None, through_link: bool = True
) -> None:
    """Make `data` the content of `path`, as `replacing` does. Text is written as UTF-8."""
    with replacing(path, drafts=drafts, through_link=through_link) as draft:
        draft.write_bytes(data.encode() if isinstance(data, str) else data)

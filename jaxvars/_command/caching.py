"""What the command keeps between runs, so that a repeated run starts sooner."""

import atexit
import contextlib
import hashlib
import importlib.metadata
import io
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
import platformdirs

from jaxvars._storage.files import write_whole

#: Beyond this many bytes or files of compiled programs, those that went unused longest are dropped.
_PROGRAM_BYTES, _PROGRAM_FILES = 2**29, 2**12
#: The most bytes of one of scikit-learn's results. At most 256 are kept.
_RESULT_BYTES = 2**20

_folder: Path | None = None


def turn_on() -> None:
    """Use the user's cache folder, unless JAX's cache is turned off, or the folder is read-only."""
    global _folder
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    folder = platformdirs.user_cache_path("jaxvars")
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Its programs are run as they are.
    if not os.access(folder, os.W_OK):
        return
    _folder = folder
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(folder / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # Given a limit of its own, JAX would go over every entry each time that it adds one.
        prune(folder / "programs")
        atexit.register(prune, folder / "programs")


def prune(folder: Path) -> None:
    """Drop the programs that are beyond the limits. Other commands may be doing the same."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                status = entry.stat()
                found.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    count = total = 0
    for _, size, path in sorted(found, reverse=True):
        if count < _PROGRAM_FILES and total + size <= _PROGRAM_BYTES:
            count, total = count + 1, total + size
        else:
            with contextlib.suppress(OSError):
                os.unlink(path)


def from_sklearn(call: Callable[[], Sequence[np.ndarray]], *inputs: bytes) -> Sequence[np.ndarray]:
    """`call()`, or its result from an earlier run. Importing scikit-learn takes seconds.

    `inputs` must hold all that the result depends on.
    """
    if _folder is None:
        return call()
    version = importlib.metadata.version("scikit-learn").encode()
    key = hashlib.sha256(b"\0".join([version, *inputs])).hexdigest()
    path = _folder / f"{key[:2]}.npz"
    unreadable = (OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile)
    with contextlib.suppress(*unreadable), np.load(io.BytesIO(path.read_bytes())) as kept:
        if kept["key"] == key:
            return [kept[f"arr_{i}"] for i in range(kept["count"])]
    arrays = call()
    if sum(x.nbytes for x in arrays) <= _RESULT_BYTES:
        np.savez(file := io.BytesIO(), *arrays, key=key, count=len(arrays))
        with contextlib.suppress(OSError):
            write_whole(path, file.getvalue())
    return arrays

"""Ways to let another job, or a file system with a quirk, step in at a chosen moment."""

import contextlib
import errno
import fcntl
import itertools
import os
import pathlib
import shutil
import stat
import subprocess
import sys
import threading

import jax
import numpy as np

import jaxvars as jv


def state(n):
    """Every value is `n`. The large variable has an array of its own."""
    declare = lambda: [jv.variable(np.full(s, n), name=f"v{s}") for s in (1, 10**5)]  # noqa: E731
    return jv.transform(declare).init(jax.random.key(0))


def number(values):
    (n,) = np.unique(np.concat([np.asarray(value) for value in values.values()]))
    return n


def once(monkeypatch, owner, name, action, *, after=False, when=lambda *args: True):
    """Run `action` just before, or after, the first call of `owner.name` that `when` accepts."""
    original, done = getattr(owner, name), []

    def call(*args, **kwargs):
        if done or not when(*args):
            return original(*args, **kwargs)
        done.append(True)
        if not after:
            action()
        result = original(*args, **kwargs)
        if after:
            action()
        return result

    monkeypatch.setattr(owner, name, call)
    return done


def after_reading(monkeypatch, name, action):
    """Run `action` once a file called `name` has been read."""
    is_it = lambda path: path.name == name  # noqa: E731
    return once(monkeypatch, pathlib.Path, "read_bytes", action, after=True, when=is_it)


def copy_at_every_moment(folder, *, opening=True):
    """From now on, copy what `kill -9` would leave of `folder` before each file operation.

    The copies lie beside it, as 1, 2 and so on. This cannot be undone, so call it in a subprocess.
    """
    numbers, lock, busy = itertools.count(1), threading.RLock(), []

    def copy(event, args):
        opens = opening and event == "open" and str(folder) in str(args)
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        if (opens or changes) and "lock" not in str(args):
            with lock:
                if not busy:
                    busy.append(True)
                    with contextlib.suppress(shutil.Error):  # Orbax renamed a new file meanwhile.
                        shutil.copytree(folder, folder.with_name(str(next(numbers))))
                    busy.clear()

    sys.addaudithook(copy)


def moments_in(parent):
    return sorted(parent.glob("[0-9]*"), key=lambda path: int(path.name))


def script(code, *arguments):
    """Run Python in a process of its own, which can import from `tests`."""
    command, root = [sys.executable, "-c", code, *arguments], pathlib.Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=100)


def fail_folder_syncs(monkeypatch, code, when=lambda: True):
    fsync = os.fsync

    def failing(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) and when():
            raise OSError(code, os.strerror(code))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)


@contextlib.contextmanager
def killed_on_another_host(monkeypatch, lock):
    """A mount without `flock`, where a job that cannot be seen from here has left `lock`."""

    def flock(descriptor, operation):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    lock.parent.mkdir(parents=True, exist_ok=True)
    lock.write_text("4242\nanother-host\n")
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", flock)
        yield

"""`Manager`: a numbered series of checkpoints in one folder."""

import atexit
import contextlib
import operator
import re
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Self, overload

from jaxvars._core.frames.store import Store
from jaxvars._core.state.state import State
from jaxvars._storage.errors import CorruptCheckpoint
from jaxvars._storage.files import PathLike
from jaxvars._storage.locks import InUse, holding_briefly
from jaxvars._storage.rereading import Replaced, retrying
from jaxvars._support.errors import library_depth
from jaxvars.checkpoint._bases import Bases, frozen_digests
from jaxvars.checkpoint._deferred import Deferred
from jaxvars.checkpoint._format import MANIFEST, read_content, writable_path
from jaxvars.checkpoint._matching import Partial
from jaxvars.checkpoint._processes import Team
from jaxvars.checkpoint._renaming import Rename
from jaxvars.checkpoint._restore import restore
from jaxvars.checkpoint._save import Snapshot, clear_remains, delete

_NAME = re.compile(r"ckpt-\d+")
#: The folder whose lock a manager holds while it saves. It exists only meanwhile.
_TURN = ".saving"
_unfinished: set[Future[None]] = set()


class Manager:
    """Saves checkpoints as `<directory>/ckpt-<number>`, and keeps the most recently saved.

    A manager that is opened on an existing folder carries on from what it finds there. Managers
    that share a folder take turns to save. Frozen variables of 1 MiB or more in all, such as LoRA's
    base, are stored once beside the checkpoints, and again only if they change.

    Args:
        directory: The folder. It is made by the first save.
        max_to_keep: How many checkpoints to keep, or None for all.
        background: Whether `save` returns before writing, having copied the state to the host.
            A failure to write is then raised by the next use of the manager.
        timeout: As for `jv.checkpoint.save`.

    >>> state = jv.transform(lambda: jv.variable(0, name="n")).init(jax.random.key(0))
    >>> manager = jv.checkpoint.Manager(getfixture("tmp_path"), max_to_keep=2)
    >>> for n in (10, 20, 30):
    ...     _ = manager.save(state.replace({"n": n}))
    >>> [path.name for path in manager.checkpoints], int(manager.restore(state)["n"])
    (['ckpt-2', 'ckpt-3'], 30)
    """

    def __init__(
        self,
        directory: PathLike,
        max_to_keep: int | None = 3,
        *,
        background: bool = False,
        timeout: float = 60.0,
    ) -> None:
        if max_to_keep is not None and (not isinstance(max_to_keep, int) or max_to_keep < 1):
            raise ValueError(
                f"max_to_keep must be at least 1, or None for all, not {max_to_keep!r}."
            )
        self._directory, self._max_to_keep = writable_path(directory), max_to_keep
        self._background, self._timeout = background, timeout
        self._bases = Bases(self._directory)
        self._saving: Future[None] | None = None
        #: The checkpoints that this manager has found damaged.
        self._damaged = set[Path]()
        self._restored: Path | None = None

    @property
    def directory(self) -> Path:
        """The folder that holds the checkpoints."""
        return self._directory

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoints, in the order of saving."""
        self.wait()
        return list(self._scan()[0])

    @property
    def latest(self) -> Path | None:
        """The checkpoint that was saved last, whatever its number, or None if there never was one.

        One whose manifest is damaged is passed over with a warning. If all are, this raises.
        """
        self.wait()
        saved, damage = self._scan()
        if damage and not saved:
            raise CorruptCheckpoint("\n".join(map(str, damage)))
        for problem in damage:
            warnings.warn(str(problem), stacklevel=library_depth())
        return next(reversed(saved), None)

    @property
    def save_counter(self) -> int:
        """How many saves there have been, by this manager and those before it."""
        self.wait()
        return max(self._scan()[0].values(), default=0)

    @property
    def restored(self) -> Path | None:
        """The checkpoint that `restore` last read."""
        return self._restored

    def save(
        self,
        state: State | Store,
        number: int | None = None,
        *,
        metadata: Mapping[str, Any] | None = None,
    ) -> Path:
        """Save a checkpoint, delete those past `max_to_keep`, and return its path.

        A `number` replaces the checkpoint that has it. By default the number is the save counter,
        which steps over the numbers that are in use.
        """
        if number is not None and (isinstance(number, bool) or operator.index(number) < 0):
            raise ValueError(f"A checkpoint's number must be 0 or more, not {number!r}.")
        self.wait()
        snapshot = self._snapshot(state, metadata)
        digests, chosen = frozen_digests(snapshot), Future[Any]()
        if self._background:
            snapshot.copy_arrays(but=digests)
            self._saving = _in_background(lambda: self._write(snapshot, digests, number, chosen))
            wait([chosen, self._saving], return_when=FIRST_COMPLETED)
            if not chosen.done():
                self.wait()  # Raises the reason why it got no turn.
        else:
            self._write(snapshot, digests, number, chosen)
        return chosen.result()

    @overload
    def restore(self, like: State, *, partial: Partial = False, rename: Rename = None) -> State: ...
    @overload
    def restore(
        self, like: Store, *, partial: Partial = False, rename: Rename = None
    ) -> Deferred: ...
    def restore(self, like: Any, *, partial: Partial = False, rename: Rename = None) -> Any:
        """`jv.checkpoint.restore` from the latest checkpoint that is not damaged."""
        self.wait()
        return retrying(lambda: self._restore(like, partial, rename))

    def _restore(self, like: Any, partial: Partial, rename: Rename) -> Any:
        saved, damage = self._scan()
        for path in reversed(saved):
            try:
                result = restore(path, like, partial=partial, rename=rename)
            except FileNotFoundError:
                if (path / MANIFEST).exists():
                    raise
                raise Replaced(path) from None  # Another manager has saved, and pruned this one.
            except CorruptCheckpoint as error:
                damage.append(error)
                self._damaged.add(path)
                self._bases.doubt()
                continue
            for problem in damage:
                warnings.warn(f"Restored {path} instead. {problem}", stacklevel=library_depth())
            self._restored = path
            return result
        if damage:
            raise CorruptCheckpoint("\n".join(map(str, damage)))
        raise FileNotFoundError(
            f"There is no checkpoint in {self._directory}. Check `manager.latest` first."
        )

    def wait(self) -> None:
        """Wait for a background save to end, and raise if it failed."""
        if (saving := self._saving) is not None:
            saving.exception()
            self._saving = None
            _unfinished.discard(saving)
            saving.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def _snapshot(self, state: State | Store, metadata: Mapping[str, Any] | None) -> Snapshot:
        return Snapshot.of(state, metadata)

    def _write(
        self,
        snapshot: Snapshot,
        digests: Mapping[str, list[int]],
        number: int | None,
        chosen: Future[Path],
    ) -> None:
        """Take a turn at the folder, give `chosen` the checkpoint's path, write it, and prune.

        In the background, the caller may donate its state as soon as it has that path.
        """

        def begin() -> int:
            turn.enter_context(holding_briefly(self._directory / _TURN, self._timeout))
            return self._next_counter(number)  # No other manager can take it now.

        with contextlib.ExitStack() as turn:
            which = "the next checkpoint" if number is None else f"checkpoint {number}"
            team = Team(f"save {which} in {self._directory}", self._timeout)
            counter = team.first(begin)
            path = self._path(counter if number is None else operator.index(number))
            with self._bases.sharing(snapshot, digests, team) as snapshot:
                if self._background:
                    team.each(snapshot.copy_new_bases)
                chosen.set_result(path)
                snapshot.write(path, team, counter)
                self._damaged.discard(path)
                team.first(self._prune)
            team.first(turn.close)

    def _next_counter(self, number: int | None) -> int:
        counter = max(self._scan()[0].values(), default=0) + 1
        while number is None and self._taken(counter):
            counter += 1
        return counter

    def _path(self, number: int) -> Path:
        return self._directory / f"ckpt-{number}"

    def _taken(self, number: int) -> bool:
        return (self._path(number) / MANIFEST).exists()

    def _folders(self) -> list[Path]:
        folders = sorted(self._directory.glob("ckpt-*/"))
        return [folder for folder in folders if _NAME.fullmatch(folder.name)]

    def _scan(self) -> tuple[dict[Path, int], list[CorruptCheckpoint]]:
        """Each checkpoint's counter, in order. And the errors of those that cannot be placed."""
        return retrying(self._scan_once)

    def _scan_once(self) -> tuple[dict[Path, int], list[CorruptCheckpoint]]:
        counters, damage = {}, {}
        for folder in (folders := self._folders()):
            try:
                counters[folder] = read_content(folder)["counter"] or 0
            except CorruptCheckpoint as error:
                damage[folder] = error
            except FileNotFoundError:
                pass  # Its first save, or its deletion, is under way or was cut short.
        # Otherwise a scan could pass the new checkpoint before it is whole and reach the old one
        # after it is pruned, and so find none.
        whole = {folder for folder in folders if (folder / MANIFEST).is_file()}
        if whole != {*counters, *damage} or self._folders() != folders:
            raise Replaced(self._directory)
        by_age = sorted(counters, key=lambda path: (counters[path], len(path.name), path.name))
        return {path: counters[path] for path in by_age}, list(damage.values())

    def _prune(self) -> None:
        worst_first = sorted(self._scan()[0], key=lambda path: path not in self._damaged)
        for path in worst_first[: -self._max_to_keep] if self._max_to_keep else ():
            try:
                delete(path)
            except InUse as error:
                warnings.warn(f"{path} is kept for now. {error}", stacklevel=library_depth())
            except OSError as error:
                error.add_note(f"The new checkpoint was saved, but {path} could not be deleted.")
                raise
        for folder in self._folders():
            if not (folder / MANIFEST).exists():
                with contextlib.suppress(OSError):  # A plain `save` may be writing it.
                    clear_remains(folder)


class RunManager(Manager):
    """The manager of the folder `name` in a run's folder, which is where it keeps its bases.

    So they serve the run's other checkpoints too, and outlast the deletion of the series. If the
    frozen weights have an `origin`, from which the run can take them again, they are not saved.
    """

    def __init__(
        self, run: Path, name: str, max_to_keep: int | None, origin: str | None = None
    ) -> None:
        super().__init__(run / name, max_to_keep)
        self._bases, self._origin = Bases(self._directory.parent), origin

    def save_beside(self, name: str, state: State, metadata: Mapping[str, Any]) -> None:
        """Save the checkpoint `name` in the run's folder. It is no part of the series."""
        path, snapshot = self._directory.parent / name, self._snapshot(state, metadata)
        team = Team(f"save {path}", self._timeout)
        with self._bases.sharing(snapshot, frozen_digests(snapshot), team) as snapshot:
            snapshot.write(path, team)

    def _snapshot(self, state: State | Store, metadata: Mapping[str, Any] | None) -> Snapshot:
        whole = Snapshot.of(state, metadata)
        return whole.without_frozen(self._origin) if self._origin else whole


def _in_background(task: Callable[[], None]) -> Future[None]:
    pool = ThreadPoolExecutor(1, "jaxvars-checkpoint")
    _unfinished.add(future := pool.submit(task))
    pool.shutdown(wait=False)
    return future


def _finish_all() -> None:
    def fail(error: BaseException) -> None:
        advice = "Call `manager.wait()` before the program ends, so that it fails too."
        raise OSError(f"A background save failed: {error}. {advice}")

    for future in list(_unfinished):
        if error := future.exception():
            atexit.register(fail, error)  # To raise now would skip the wait for other threads.


# A script may end without waiting. By the time of `atexit`, Orbax could no longer start threads.
# (In Python 3.12.0 to 3.12.2 it cannot here either.)
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]

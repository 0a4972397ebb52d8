"""The bases in one folder: which a save can use again, and which no checkpoint needs any more.

Only manifests say what a base holds. So a checkpoint and its new base come to exist in one step,
and a base that no manifest names is a leftover.
"""

import contextlib
import dataclasses
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxvars._storage.files import NotSynced
from jaxvars._storage.integrity import verify_files
from jaxvars._storage.locks import holding_briefly
from jaxvars.checkpoint._bases.digests import key_of
from jaxvars.checkpoint._format import BASE, LEVELS, MANIFEST, BaseRecord, read_content
from jaxvars.checkpoint._processes import Team
from jaxvars.checkpoint._save import Snapshot

#: The folder whose lock a job holds while it uses or drops bases. It exists only meanwhile.
_TURN = ".saving-frozen"


class Bases:
    """The bases in `folder`, which serve the checkpoints up to `LEVELS` below it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        #: For each base that is known to be intact, how its files then looked.
        self._intact: dict[str, list[tuple[int, ...]]] = {}

    def doubt(self) -> None:
        """Have the next save read a base in full before it relies on it."""
        self._intact.clear()

    def move_into(self, inner: Path) -> None:
        """Move the bases that the checkpoints in a subfolder name into that folder."""
        for name in self._names():
            if any(checkpoint.is_relative_to(inner) for checkpoint in self._naming(name)):
                (self._folder / name).rename(inner / name)

    @contextlib.contextmanager
    def sharing(
        self, snapshot: Snapshot, digests: Mapping[str, list[int]], team: Team
    ) -> Iterator[Snapshot]:
        """Yield the snapshot to write, in which the variables that have `digests` lie in bases.

        Bases that no checkpoint names are dropped before the block, and after it.
        """
        parts = team.all(lambda: digests)
        keys = {name: key_of(snapshot.entries[name], [x[name] for x in parts]) for name in digests}
        sizes = {keys[name]: snapshot.array_of(name).nbytes for name in keys}

        def begin() -> tuple[dict[str, BaseRecord], str]:
            if keys or self._names():
                turn.enter_context(holding_briefly(self._folder / _TURN, team.timeout))
                dropping.callback(self._drop_unused)
                self._drop_unused()
            return self._reusable(sizes), f"frozen-arrays-{secrets.token_hex(6)}"

        def end() -> None:
            if (self._folder / new).is_dir():
                self._intact[new] = _looks(self._folder / new)
            dropping.close()
            turn.close()

        with contextlib.ExitStack() as turn, contextlib.ExitStack() as dropping:
            stored, new = team.first(begin)
            try:
                yield _divided(snapshot, keys, stored, self._folder / new)
            except NotSynced:
                dropping.pop_all()  # A power cut could bring back the old manifest.
                raise
            team.first(end)

    def _reusable(self, sizes: Mapping[str, int]) -> dict[str, BaseRecord]:
        """The intact bases that hold some of these arrays, and not mostly others."""
        found, wanted = {}, dict(sizes)
        for name in self._names() if sizes else ():
            with contextlib.suppress(OSError, ValueError):  # The arrays are then stored anew.
                record = self._record(name)
                used = sum(wanted.get(key, 0) for key in record["arrays"])
                if 2 * used >= sum(record["arrays"].values()):
                    self._check(name, record)
                    found[name] = record
                    wanted = {k: size for k, size in wanted.items() if k not in record["arrays"]}
        return found

    def _record(self, name: str) -> BaseRecord:
        for checkpoint in self._naming(name):
            with contextlib.suppress(OSError, ValueError, KeyError):
                return read_content(checkpoint)["bases"][name]
        raise FileNotFoundError(f"No checkpoint that can be read describes {name}.")

    def _check(self, name: str, record: BaseRecord) -> None:
        """Refuse a damaged base. It is read only if it is new here, or its files were touched."""
        if self._intact.get(name) != (looks := _looks(self._folder / name)):
            verify_files(self._folder / name, record["files"])
            self._intact[name] = looks

    def _drop_unused(self) -> None:
        for name in self._names():
            with contextlib.suppress(OSError):  # A manifest that cannot be read may name it.
                if not any(self._naming(name)):
                    self._intact.pop(name, None)
                    shutil.rmtree(self._folder / name)

    def _names(self) -> list[str]:
        found = (path.name for path in self._folder.glob("frozen-arrays-*"))
        return sorted(filter(BASE.fullmatch, found))

    def _naming(self, name: str) -> Iterator[Path]:
        """The checkpoints that name a base, even if they are damaged, renamed or moved aside."""
        for level in range(LEVELS + 1):
            for file in self._folder.glob("*/" * level + MANIFEST):
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    if name.encode() in file.read_bytes():
                        yield file.parent


def _looks(base: Path) -> list[tuple[int, ...]]:
    stats = (file.stat() for file in sorted(base.rglob("*")) if file.is_file())
    return [(x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in stats]


def _divided(
    snapshot: Snapshot, keys: Mapping[str, str], stored: dict[str, BaseRecord], new: Path
) -> Snapshot:
    """`snapshot`, with the variables in `keys` in the bases that are `stored`, or in a new one."""
    entries, arrays, frozen = dict(snapshot.entries), dict(snapshot.arrays), dict[str, Any]()
    known = {key for record in stored.values() for key in record["arrays"]}
    for name, key in keys.items():
        array = arrays.pop(entries[name].array or "")
        entries[name] = dataclasses.replace(entries[name], array=key)
        if key not in known:
            frozen[key] = array
    bases: Any = {"bases": stored, "new_bases": {new: frozen} if frozen else {}}
    return dataclasses.replace(snapshot, entries=entries, arrays=arrays, **bases)

"""Saving: a snapshot of the variables, and the steps that put it on disk."""

import contextlib
import dataclasses
import json
import secrets
import shutil
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._core.frames.store import Store, frame_of
from jaxvars._core.specs.adapters import role_of
from jaxvars._core.specs.spec import Spec, is_bookkeeping
from jaxvars._core.state.blocks import Block
from jaxvars._core.state.moving import plain_value
from jaxvars._core.state.state import State, arrays_of
from jaxvars._storage.files import NotSynced, PathLike, sync_folder
from jaxvars._storage.integrity import record_files
from jaxvars._storage.locks import LOCK, holding, holding_briefly
from jaxvars._support.convert import is_key, is_traced
from jaxvars._support.hosts import is_local, to_host
from jaxvars.checkpoint import _orbax, _safetensors
from jaxvars.checkpoint._deferred import waiting_in
from jaxvars.checkpoint._format import (
    ARRAYS,
    MANIFEST,
    VERSION,
    BaseRecord,
    Entry,
    Manifest,
    read_content,
    writable_path,
)
from jaxvars.checkpoint._processes import Team


def save(
    path: PathLike,
    state: State | Store | Mapping[str, Any],
    *,
    metadata: Mapping[str, Any] | None = None,
    timeout: float = 60.0,
) -> None:
    """Save every variable in the folder `path`. A checkpoint there stays whole until replaced.

    Args:
        path: The folder, or a `.safetensors` file. Every process must pass the same one, on a file
            system that all share.
        state: A state or a store. A store's includes restored values that are yet to be declared.
            For safetensors, it may also be a dict of arrays.
        metadata: JSON data of your own, which `jv.checkpoint.metadata` gives back.
        timeout: How many seconds to wait for each other process to make this call too, and for
            another job's save to the same folder to end.

    >>> path = getfixture("tmp_path") / "saved"
    >>> state = jv.transform(lambda: jv.variable([1, 2], name="n")).init(jax.random.key(0))
    >>> jv.checkpoint.save(path, state)
    >>> jv.checkpoint.load(path)["n"].tolist()
    [1, 2]
    """
    path = writable_path(path)
    team = Team(f"save {path}", timeout)
    if path.suffix == _safetensors.SUFFIX and not path.is_dir():
        _save_safetensors(path, state, _as_json(metadata), team)
    else:
        Snapshot.of(state, metadata).write(path, team)


def _save_safetensors(path: Path, state: Any, metadata: dict[str, Any], team: Team) -> None:
    entries, values = {}, {}
    if isinstance(state, State | Store):
        blocks, versions = _contents(state)
        for block, array in blocks.items():
            data, leading = _plain(array), array.shape[: array.ndim - len(block.shape)]
            for spec in block.specs:
                values[spec.name] = plain_value(spec, block.view(data, spec.name))
                version = versions.get(spec.name, VERSION)
                entries[spec.name] = Entry(spec, leading, None, None, version)
    elif isinstance(state, Mapping):
        values = {name: _plain(value) for name, value in state.items()}
        for name, value in values.items():
            if role := role_of(name):
                spec = Spec(str(name), value.shape, value.dtype, trainable=True, role=role)
                entries[name] = Entry(spec, (), None, None)
    else:
        raise TypeError(f"Expected a State, a Store or a dict, not a {type(state).__name__}.")

    def write() -> None:
        with _explained(path):
            _safetensors.save(path, values, entries, metadata)

    team.first(write)


def _plain(array: Any) -> np.ndarray:
    """`array` on the host. A PRNG key gives its data."""
    if is_traced(array) or isinstance(array, jax.ShapeDtypeStruct):
        raise TypeError("Cannot save a traced or abstract state. Save outside `jax.jit`.")
    if not isinstance(array, jax.Array):
        return _native(np.asarray(array))
    return to_host(jax.random.key_data(array) if is_key(array.dtype) else array)


def _native(array: np.ndarray) -> np.ndarray:
    """`array` in this machine's byte order, which is all that a saved dtype's name tells."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _lasting(array: Any) -> Any:
    """A copy that outlives a donated `array`. It is on the host, if this process has all of it."""
    if is_local(array) or array.is_fully_replicated:
        return np.array(array)
    return array.copy()


def _as_json(metadata: Any) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(metadata or {})))
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata must be a dict of plain JSON data: {error}.") from None


@dataclasses.dataclass
class Snapshot:
    """What a save writes. Small variables keep sharing arrays, which Orbax writes much faster."""

    entries: dict[str, Entry]
    arrays: dict[str, Any]
    metadata: dict[str, Any]
    #: The stored bases that hold some of the variables, and the arrays of those to be written.
    bases: dict[str, BaseRecord] = dataclasses.field(default_factory=dict)
    new_bases: dict[Path, dict[str, Any]] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, state: Any, metadata: Any) -> "Snapshot":
        """The variables now, in the arrays of `state` itself."""
        entries, arrays = {}, dict[str, Any]()
        blocks, versions = _contents(state)
        for block, array in blocks.items():
            if is_traced(array) or not isinstance(array, jax.Array | np.ndarray):
                raise TypeError("Cannot save a traced or abstract state. Save outside `jax.jit`.")
            key = str(len(arrays)) if array.size else None
            leading = array.shape[: array.ndim - len(block.shape)]
            for spec, start in zip(block.specs, block.starts, strict=False):
                offset, version = start if block.packed else None, versions.get(spec.name, VERSION)
                entries[spec.name] = Entry(spec, leading, key, offset, version)
            if key is not None:
                array = jax.random.key_data(array) if is_key(array.dtype) else array
                arrays[key] = _native(array) if isinstance(array, np.ndarray) else array
        return cls(entries, arrays, _as_json(metadata))

    def without_frozen(self, origin: str) -> "Snapshot":
        """All but the model's frozen weights, which are still as `origin` has them."""
        entries = {name: x for name, x in self.entries.items() if not is_unchanging(x.spec)}
        arrays = {x.array: self.arrays[x.array] for x in entries.values() if x.array}
        left_out = {name: origin for name in self.entries if name not in entries}
        return Snapshot(entries, arrays, self.metadata, left_out=left_out)

    def array_of(self, name: str) -> Any:
        return self.arrays[self.entries[name].array or ""]

    def copy_arrays(self, *, but: Container[str]) -> None:
        """Make the arrays outlive a donated state, except those of the variables in `but`."""
        left = {entry.array for name, entry in self.entries.items() if name in but}
        self.arrays = {key: x if key in left else _lasting(x) for key, x in self.arrays.items()}

    def copy_new_bases(self) -> None:
        self.new_bases = jax.tree.map(_lasting, self.new_bases)

    def write(self, path: Path, team: Team, counter: int | None = None) -> None:
        """Write new arrays beside any old ones, switch the manifest over, and drop the old."""

        def begin() -> str:
            _check_ours(path)
            turn.enter_context(holding(path, team.timeout))
            _drop_unused(path)
            clearing.callback(_drop_unused, path)
            folder = path / f"arrays-{secrets.token_hex(6)}"
            for new in (folder, *self.new_bases):
                new.mkdir()
            return folder.name

        def write_share() -> None:
            if not folder.is_dir():
                raise OSError(f"{folder} is not visible here. Use a shared file system.")
            with _explained(path):
                for new, arrays in {folder: self.arrays, **self.new_bases}.items():
                    _orbax.write(new, {key: _agreed(x) for key, x in arrays.items()})

        def commit() -> None:
            place = _counter_of(path) if counter is None else counter
            try:
                with _explained(path):
                    files, bases = _finish(folder, self.arrays), dict(self.bases)
                    for new, arrays in self.new_bases.items():
                        sizes = {key: array.nbytes for key, array in arrays.items()}
                        bases[new.name] = BaseRecord(arrays=sizes, files=_finish(new, arrays))
                    fields = (self.entries, folder.name, files, self.metadata, place, bases)
                    Manifest(path, *fields, self.left_out).commit()
            except NotSynced:
                clearing.pop_all()  # A power cut could bring back the old manifest.
                raise
            clearing.close()
            turn.close()

        with contextlib.ExitStack() as turn, contextlib.ExitStack() as clearing:
            folder = path / team.first(begin)
            team.each(write_share)
            team.first(commit)


def is_unchanging(spec: Spec) -> bool:
    """Whether a variable is a weight of the model that training leaves alone."""
    return bool(spec.frozen or spec.coding) and not is_bookkeeping(spec)


def _agreed(array: Any) -> Any:
    """Of an array that each process has for itself, Orbax saves the first's if it is NumPy's."""
    return np.asarray(array) if jax.process_count() > 1 and is_local(array) else array


def _finish(folder: Path, arrays: Mapping[str, Any]) -> dict[str, list[int]]:
    """Force the new arrays to the disk, and return the size and checksum of each file."""
    if arrays:
        _orbax.finish(folder)
    else:  # Git and many archivers drop an empty folder.
        (folder / "empty").touch()
    found = filter(Path.is_file, sorted(folder.rglob("*")))
    files = record_files(folder, [file.relative_to(folder).as_posix() for file in found])
    sync_folder(folder.parent)
    sync_folder(folder.parent.parent)
    return files


def _contents(state: State | Store) -> tuple[dict[Block, Any], dict[str, int]]:
    """The array of each block, and the format version of each value that waits in a store."""
    if isinstance(state, State):
        return arrays_of(state), {}
    if not isinstance(state, Store):
        raise TypeError(f"A checkpoint holds a State or a Store, not a {type(state).__name__}.")
    with frame_of(state).lock:
        waiting = waiting_in(state)
        blocks = {**frame_of(state).arrays, **{Block([x.spec]): x.read() for x in waiting}}
        return blocks, {x.spec.name: x.entry.version for x in waiting}


def delete(path: Path) -> None:
    """Delete a checkpoint. Raises `InUse` if a job is saving to it."""
    if path.is_symlink():
        path.unlink()
        return
    with holding_briefly(path, timeout=0):
        # The manifest goes first, so that a half-deleted checkpoint is not one.
        (path / MANIFEST).unlink(missing_ok=True)
        _drop_unused(path)


def clear_remains(path: Path) -> None:
    """Delete a folder whose first save, or whose deletion, was cut short."""
    if not path.is_symlink() and all(map(_is_ours, path.iterdir())):
        with holding_briefly(path, timeout=0):
            _drop_unused(path)


def _is_ours(file: Path) -> bool:
    """Whether a save would make a file or folder of this name in a checkpoint."""
    return file.name in (MANIFEST, LOCK) or bool(ARRAYS.fullmatch(file.name))


def _check_ours(path: Path) -> None:
    try:
        names = {file.name for file in path.iterdir()}
        is_free = names <= {LOCK} or any(map(ARRAYS.fullmatch, names))
    except (FileNotFoundError, NotADirectoryError):
        is_free = not path.is_file()
    if not is_free:
        raise FileExistsError(
            f"Cannot save to {path}: it exists, and is not a checkpoint. Choose a new folder."
        )


def _counter_of(path: Path) -> int | None:
    """A manager's checkpoint keeps its place in the series when `save` replaces it."""
    try:
        return read_content(path)["counter"]
    except (OSError, ValueError):
        return None


def _drop_unused(path: Path) -> None:
    """Delete the arrays that the manifest does not name: old ones, and those of failed saves."""
    manifest = (path / MANIFEST).read_bytes() if (path / MANIFEST).exists() else b""
    for folder in path.iterdir():
        if ARRAYS.fullmatch(folder.name) and f'"arrays": "{folder.name}"'.encode() not in manifest:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    # Orbax reports a full disk as a ValueError, several screens long.
    try:
        yield
    except NotSynced:
        raise  # The new checkpoint is in place, as its message says.
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition(" [source locations")[0]
        raise OSError(
            f"Could not save {path}, and left any earlier checkpoint as it was. Check that the "
            f"disk has room and can be written. The cause: {cause:.400}"
        ) from error

"""Restoring into a state or a store, and loading into NumPy."""

import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import Mesh

from jaxvars._core.frames.store import Store
from jaxvars._core.state.blocks import Block
from jaxvars._core.state.layout import place, place_like, sharding_of
from jaxvars._core.state.state import State, moved, plain_value
from jaxvars._core.support.convert import is_key, is_traced
from jaxvars.checkpoint._deferred import Deferred
from jaxvars.checkpoint._format import Entry, Manifest, PathLike, read_manifest
from jaxvars.checkpoint._matching import (
    Partial,
    Rename,
    Skipped,
    entries_by_new_name,
    misfit,
    settle,
)
from jaxvars.checkpoint._migrations import (
    is_changed,
    is_dropped,
    start_for,
    upgraded,
    warn_of_dropped,
)
from jaxvars.checkpoint._processes import Team
from jaxvars.checkpoint._reading import read_values, renamed
from jaxvars.checkpoint._sharing import retrying


def load(path: PathLike) -> dict[str, np.ndarray]:
    """Every saved variable by name, as `State.to_dict` gives it. It needs no model or strategy."""
    return retrying(lambda: load_values(read_manifest(path)))


def load_values(manifest: Manifest) -> dict[str, np.ndarray]:
    values = {}
    for name, stored in sorted(read_values(manifest, manifest.entries).items()):
        data = np.asarray(jax.random.key_data(stored)) if is_key(stored.dtype) else stored
        values[name] = plain_value(manifest.entries[name].spec, data)
    return values


@overload
def restore(
    path: PathLike, like: State, *, partial: Partial = False, rename: Rename = None
) -> State: ...
@overload
def restore(
    path: PathLike, like: Store, *, partial: Partial = False, rename: Rename = None
) -> Deferred: ...
def restore(
    path: PathLike, like: State | Store, *, partial: Partial = False, rename: Rename = None
) -> State | Deferred:
    """A state with the saved values, and the declarations and devices of `like`.

    If any variable is missing, extra or misshapen, this lists them all and changes nothing.

    Args:
        path: The checkpoint's folder.
        like: A state, which may come from `jax.eval_shape`. Or a store, which is restored in
            place: saved variables that it lacks wait in it until they are declared, and the result
            says which those are.
        partial: True to skip what does not match, with a warning. Or a function, which is given
            the `Skipped` in place of that warning.
        rename: From saved name to new name: a function, or a dict of names and scopes, whose
            slots and moving averages follow them.

    >>> path = getfixture("tmp_path") / "saved"
    >>> t = jv.transform(lambda start: jv.variable(start, name="count"))
    >>> jv.checkpoint.save(path, t.init(jax.random.key(0), 7))
    >>> int(jv.checkpoint.restore(path, t.init(jax.random.key(0), 0))["count"])
    7
    """
    if not isinstance(like, State | Store):
        raise TypeError(
            f"`restore` fills a State or a Store, not a {type(like).__name__}. For plain arrays, "
            "use `jv.checkpoint.load(path)`."
        )
    return retrying(lambda: _restore(read_manifest(path), like, partial, rename))


def _restore(
    manifest: Manifest, like: State | Store, partial: Partial, rename: Rename
) -> State | Deferred:
    """One attempt. If it raises `Replaced`, it has changed nothing and reported nothing."""
    entries = entries_by_new_name(manifest, rename)
    if isinstance(like, State):
        arrays, _ = _read(manifest, entries, like._by_block(), like._layout.mesh, partial)
        return State(like._layout, tuple(arrays.values()))
    frame = like._frame
    with frame.lock:
        later = {name: entry for name, entry in entries.items() if name not in frame.known}
        # Values that wait from an earlier restore count as variables of the store.
        waiting = frame.supplies.keys() - entries.keys()
        arrays, values = _read(manifest, entries, frame.arrays, None, partial, later, waiting)
        deferred = Deferred(manifest.folder, entries, values, partial)
        frame.arrays.update(arrays)
        frame.lent.clear()
        deferred._wait_in(frame)
    return deferred


def _read(
    manifest: Manifest,
    entries: Mapping[str, Entry],
    old: Mapping[Block, Any],
    mesh: Mesh | None,
    partial: Partial,
    later: Mapping[str, Entry] | None = None,
    also_missing: Collection[str] = (),
) -> tuple[dict[Block, jax.Array], dict[str, Any]]:
    """The arrays to take the place of `old`, and the stored values of the entries for `later`."""
    if any(map(is_traced, old.values())):
        raise TypeError("Cannot restore into a traced state. Restore outside `jax.jit`.")
    later = later or {}
    leading = {block: array.shape[: array.ndim - len(block.shape)] for block, array in old.items()}
    targets = {spec.name: (spec, leading[block]) for block in old for spec in block.specs}
    starts = {name: start_for(name, s.collections, entries) for name, (s, _) in targets.items()}
    entries = {**entries, **{name: entry for name, entry in starts.items() if entry}}
    extra = sorted(entries.keys() - targets.keys() - later.keys())
    dropped = [name for name in extra if is_dropped(entries[name])]
    misfits = {name: misfit(entries[name], *targets[name]) for name in targets if name in entries}
    skipped = Skipped(
        tuple(sorted([*(targets.keys() - entries.keys()), *also_missing])),
        tuple(name for name in extra if name not in dropped),
        {name: why for name, why in sorted(misfits.items()) if why},
    )
    if not partial:
        settle(skipped, partial, manifest.folder)  # Refuse before the slow part.
    matched = {name: entries[name] for name, why in misfits.items() if not why}

    placed = {}
    for block, array in old.items():
        entry = matched.get(name := block.specs[0].name)
        whole = entry and entry.offset is None and not entry.spec.per_replica
        if block.sharded and whole and not is_changed(matched[name], block.specs[0]):
            where = sharding_of(block, array.ndim, mesh)
            placed[name] = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where)
    values = read_values(manifest, {**matched, **later}, placed)
    settle(skipped, partial, manifest.folder)  # Only now is this sure to be the last attempt.
    warn_of_dropped(manifest.folder, dropped)
    on_host = [value for value in values.values() if isinstance(value, np.ndarray)]

    arrays = {}
    for block, array in old.items():
        new = {}
        for spec in block.specs:
            if entry := matched.get(spec.name):
                stored = upgraded(values.pop(spec.name), entry, spec)
                new[spec.name] = moved(stored, renamed(entry, spec.name), spec)
        arrays[block] = _filled(block, array, new, mesh)
    if any(map(_spans_all_processes, arrays.values())):
        _check_all_read_the_same(manifest, on_host)
    return arrays, values


def _spans_all_processes(array: Any) -> bool:
    if jax.process_count() == 1:
        return False
    return len({x.process_index for x in array.sharding.device_set}) == jax.process_count()


def _check_all_read_the_same(manifest: Manifest, values: Iterable[np.ndarray]) -> None:
    """Each process reads by itself, so another job's save may fall between two of them."""
    checksum = sum(zlib.crc32(value.tobytes()) for value in values)
    team = Team("restore a checkpoint", timeout=3600)
    first = team.first(lambda: checksum)

    def compare() -> None:
        if checksum != first:
            raise OSError(
                f"{manifest.folder} gave other values than process 0 read, so the replicas would "
                "differ. Pass every process the same checkpoint. If another job was saving over "
                "it, restore again."
            )

    team.each(compare)


def _filled(block: Block, old: Any, new: Mapping[str, Any], mesh: Mesh | None) -> jax.Array:
    """A new array like `old`, with the `new` values in it."""
    abstract = isinstance(old, jax.ShapeDtypeStruct)
    if abstract and (kept := block.index.keys() - new.keys()):
        raise ValueError(
            f"{min(kept)!r} is not restored, and an abstract state has no value to keep for it. "
            "For a partial restore, pass the state that `init` returns."
        )
    if not new:
        return old.copy()  # So that donating the result leaves `like` alone.
    array = block.write(old, new) if block.packed or block.sharded else next(iter(new.values()))
    return place_like(array, old) if isinstance(old, jax.Array) else place(array, block, mesh)

"""Restoring into a state or a store, and loading into NumPy."""

import dataclasses
import zlib
from collections.abc import Collection, Mapping
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import Mesh

from jaxvars._core.frames.store import Store, frame_of
from jaxvars._core.specs.spec import is_bookkeeping
from jaxvars._core.state.blocks import Block
from jaxvars._core.state.moving import place, place_like, sharding_of
from jaxvars._core.state.state import State, arrays_of, layout_of
from jaxvars._core.support.convert import is_traced
from jaxvars.checkpoint._deferred import Deferred
from jaxvars.checkpoint._format import Entry, PathLike
from jaxvars.checkpoint._matching import (
    Partial,
    Rename,
    by_new_name,
    match,
    model_entries,
    report,
    starts_new,
)
from jaxvars.checkpoint._migrations import IMPLIED, is_changed, warn_of_dropped
from jaxvars.checkpoint._opening import open_source
from jaxvars.checkpoint._processes import Team
from jaxvars.checkpoint._sharing import retrying
from jaxvars.checkpoint._source import Source, fitted
from jaxvars.checkpoint._stacks import restacked


def load(path: PathLike) -> dict[str, np.ndarray]:
    """Every saved variable by name, as `State.to_dict` gives it. It needs no model or strategy.

    Like `restore` and `on_create`, it also reads safetensors and TensorFlow's checkpoints.
    """

    def read() -> dict[str, np.ndarray]:
        source = open_source(path)
        source.warn_of_not_numbers()
        return source.load(k for k, x in source.entries.items() if not x.spec.belongs_to(IMPLIED))

    return retrying(read)


@overload
def restore(
    path: PathLike,
    like: State,
    *,
    partial: Partial = False,
    rename: Rename = None,
    weights_only: bool = False,
) -> State: ...
@overload
def restore(
    path: PathLike,
    like: Store,
    *,
    partial: Partial = False,
    rename: Rename = None,
    weights_only: bool = False,
) -> Deferred: ...
def restore(
    path: PathLike,
    like: State | Store,
    *,
    partial: Partial = False,
    rename: Rename = None,
    weights_only: bool = False,
) -> State | Deferred:
    """A state with the saved values, and the declarations and devices of `like`.

    If any variable is missing, extra or misshapen, this lists them all and changes nothing.

    Args:
        path: The checkpoint's folder. Or safetensors: a file, an index or their folder. Or
            TensorFlow's prefix, manager's folder or SavedModel.
        like: A state, which may come from `jax.eval_shape`. Or a store, which is restored in
            place: saved variables that it lacks wait in it until they are declared, and the result
            says which those are.
        partial: True to skip what does not match, with a warning. Or a function, which is given
            the `Skipped` in place of that warning.
        rename: From saved name to new name: a function, or a dict of names and scopes, whose
            slots and moving averages follow them. A new name of None leaves a value out.
        weights_only: True to restore the model's weights and statistics alone, as strictly. Slots,
            counters and metrics keep their values, and so do LoRA's factors if none is saved.
            Moving averages start at the restored weights.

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
    return retrying(lambda: _restore(open_source(path), like, partial, rename, weights_only))


def _restore(
    source: Source, like: State | Store, partial: Partial, rename: Rename, weights_only: bool
) -> State | Deferred:
    """One attempt. If it raises `Replaced`, it has changed nothing and reported nothing."""
    specs = layout_of(like).specs if isinstance(like, State) else frame_of(like).known()
    entries = by_new_name(source, rename)
    if weights_only:
        # A file that was saved from a dict does not say which of its values are slots.
        entries = {
            name: entry
            for name, entry in model_entries(entries).items()
            if name not in specs or not is_bookkeeping(specs[name])
        }
    singly, source = source.reads_singly, restacked(source, entries, specs.values())
    # A stack that is taken apart would be read again for each of its layers.
    source.reads_singly = singly and len(source.entries) <= len(entries)
    entries, kept = dict(source.entries), set()
    if weights_only:
        averages = (x for x in specs.values() if x.belongs_to("moving_average"))
        entries |= {x.name: entries[x.beside] for x in averages if x.beside in entries}
        kept = {name for name, spec in specs.items() if starts_new(spec, source.entries)}
    if isinstance(like, State):
        arrays, _ = _read(source, entries, arrays_of(like), layout_of(like).mesh, partial, kept)
        return State(layout_of(like), tuple(arrays.values()))
    frame = frame_of(like)
    with frame.lock:
        later = {name: entry for name, entry in entries.items() if name not in frame.known()}
        # Values that wait from an earlier restore count as variables of the store.
        waiting = frame.saved.keys() - entries.keys()
        arrays, values = _read(source, entries, frame.arrays, None, partial, kept, later, waiting)
        deferred = Deferred(source, entries, values, partial, weights_only)
        frame.arrays.update(arrays)
        frame.returned_values.clear()
        deferred._wait_in(frame)
    return deferred


def _read(
    source: Source,
    entries: Mapping[str, Entry],
    old: Mapping[Block, Any],
    mesh: Mesh | None,
    partial: Partial,
    kept: Collection[str],
    later: Mapping[str, Entry] | None = None,
    also_missing: Collection[str] = (),
) -> tuple[dict[Block, jax.Array], dict[str, Any]]:
    """The arrays to take the place of `old`, and the stored values of the entries for `later`.

    The variables in `kept` need no entry.
    """
    import chex  # Only now, as it is slow to import.

    if any(map(is_traced, old.values())):
        raise TypeError("Cannot restore into a traced state. Restore outside `jax.jit`.")
    later = later or {}
    axes = {block: array.shape[: array.ndim - len(block.shape)] for block, array in old.items()}
    leading = {name: axes[block] for block in old for name in block.index}
    targets = (spec for block in old for spec in block.specs)
    matched, skipped, dropped = match(entries, targets, leading=leading, later=later)
    missing = sorted(name for name in (*skipped.missing, *also_missing) if name not in kept)
    skipped = dataclasses.replace(skipped, missing=tuple(missing))
    if not partial:
        report(skipped, partial, source)  # Refuse before the slow part.

    placed = {}
    for block, array in old.items():
        entry = matched.get(name := block.specs[0].name)
        whole = entry and entry.offset is None and not entry.spec.placement.per_replica
        if block.placement.in_parts and whole and not is_changed(matched[name], block.specs[0]):
            where = sharding_of(block, array.ndim, mesh)
            placed[name] = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where)
    checksums: list[int] = []

    def read(wanted: Mapping[str, Entry]) -> dict[str, Any]:
        found = source.read(wanted, placed)
        if jax.process_count() > 1:
            on_host = (value for value in found.values() if isinstance(value, np.ndarray))
            checksums.extend(zlib.crc32(value.tobytes()) for value in on_host)
        return found

    values, arrays = read(later if source.reads_singly else {**matched, **later}), {}
    for block, array in old.items():
        own = [spec for spec in block.specs if spec.name in matched]
        if source.reads_singly:  # So that the host never holds the whole model.
            values.update(read({spec.name: matched[spec.name] for spec in own}))
        new = {x.name: fitted(values.pop(x.name), matched[x.name], x) for x in own}
        arrays[block] = _filled(block, array, new, mesh)
    report(skipped, partial, source)  # Only now is this sure to be the last attempt.
    warn_of_dropped(source.path, dropped)
    source.warn_of_not_numbers()
    chex.assert_trees_all_equal_shapes([*arrays.values()], [*old.values()])  # Whatever the source.
    if any(map(_spans_all_processes, arrays.values())):
        _check_all_read_the_same(source, sum(checksums))
    return arrays, values


def _spans_all_processes(array: Any) -> bool:
    if jax.process_count() == 1:
        return False
    return len({x.process_index for x in array.sharding.device_set}) == jax.process_count()


def _check_all_read_the_same(source: Source, checksum: int) -> None:
    """Each process reads by itself, so another job's save may fall between two of them."""
    team = Team("restore a checkpoint", timeout=3600)
    first = team.first(lambda: checksum)

    def compare() -> None:
        if checksum != first:
            raise OSError(
                f"{source.path} gave other values than process 0 read, so the replicas would "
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
    as_saved = not (block.packed or block.placement.in_parts)
    array = next(iter(new.values())) if as_saved else block.write(old, new)
    return place_like(array, old) if isinstance(old, jax.Array) else place(array, block, mesh)

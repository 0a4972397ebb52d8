"""Reading saved values into the arrays of a state or a store."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxvars._core.specs.adapters import weight_of
from jaxvars._core.specs.spec import Spec, is_bookkeeping
from jaxvars._core.state.blocks import Block
from jaxvars._core.state.moving import place, place_like, sharding_of
from jaxvars._core.state.restarting import check_can_restart, followers_of, restart
from jaxvars._support.convert import is_traced
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._matching import (
    Partial,
    factors_in,
    left_out,
    match,
    model_entries,
    nothing_matches,
    report,
    starts_new,
)
from jaxvars.checkpoint._migrations import is_changed, warn_of_dropped
from jaxvars.checkpoint._processes import Team
from jaxvars.checkpoint._reading.fitting import fitted, is_recoded
from jaxvars.checkpoint._reading.keeping import Kept, checksum, keep
from jaxvars.checkpoint._reading.source import Source


class Filling:
    """One attempt to restore the variables in the arrays `old`. Making it refuses a mismatch.

    The entries named in `later` are for variables that a store has yet to declare, and those in
    `waiting` are such variables from an earlier restore.
    """

    def __init__(
        self,
        source: Source,
        old: Mapping[Block, Any],
        mesh: Mesh | None,
        partial: Partial,
        weights_only: bool,
        later: Collection[str] = (),
        waiting: Collection[str] = (),
    ) -> None:
        if any(map(is_traced, old.values())):
            raise TypeError("Cannot restore into a traced state. Restore outside `jax.jit`.")
        self._source, self._old, self._mesh = source, old, mesh
        self._partial, self._weights_only = partial, weights_only
        self._later = {name: source.entries[name] for name in later}
        self._checksum = 0
        #: The values for `later`, once they are read.
        self.unclaimed: dict[str, Kept] = {}

        specs = {spec.name: spec for block in old for spec in block.specs}
        leading = {name: _leading(block, old[block]) for block in old for name in block.index}
        self._found, skipped, self._dropped = match(
            source.entries, specs.values(), leading=leading, later=self._later
        )
        factors = factors_in(source.entries, specs)
        adapters = set(factors.values())
        kept = {name for name, x in specs.items() if weights_only and starts_new(x, adapters)}
        missing = sorted(name for name in (*skipped.missing, *waiting) if name not in kept)
        self._skipped = dataclasses.replace(skipped, missing=tuple(missing))
        for name in sorted(factors.keys() - self._found.keys() - self._later.keys()):
            if weight_of(name) in specs and (partial or name not in specs):
                raise left_out(name, source)
        if not partial:
            report(self._skipped, partial, source)  # Refuse before the slow part.

        weights = [name for name, spec in specs.items() if not is_bookkeeping(spec)]
        has_weight = any(name in self._found for name in weights)
        others = model_entries(source.entries).keys() - self._found.keys()
        is_in_vain = not self._found or (weights and others and not has_weight)
        if self._skipped and is_in_vain and not later:
            raise nothing_matches(self._skipped, source)

        self._followers = followers_of(self._found, specs.values())
        check_can_restart(self._followers, specs)
        given = {*self._found, *(name for starts in self._followers for name in starts)}
        for block in (block for block in old if not _has_values(old[block])):
            if lacking := block.index.keys() - given:
                raise ValueError(
                    f"{min(lacking)!r} is not restored, and has no value to keep: the state is "
                    "abstract, or its arrays were donated or deleted. For a partial restore, pass "
                    "the state that `init` returns."
                )

    @property
    def restored(self) -> Collection[str]:
        """The variables in `old` that get saved values."""
        return self._found.keys()

    def new_arrays(self) -> dict[Block, jax.Array]:
        """Arrays with the saved values, which share nothing with the old ones."""
        arrays = {}
        for block, values in self._read(self._old):
            arrays[block] = self._filled(block, values)
            values.clear()  # Before the next are read.
        self._finish_reading()
        restart(self._followers, arrays, self._mesh)
        return arrays

    def replace_in(self, arrays: dict[Block, jax.Array]) -> None:
        """Swap the old arrays for new ones, so that the devices never hold both sets.

        All is read to the host first, so that a failure to read changes nothing. Only what other
        processes hold parts of goes straight to the devices.
        """
        read = list(self._read([x for x, old in arrays.items() if not old.is_fully_addressable]))
        self._finish_reading()
        for block, values in read:
            if values or not _has_values(arrays[block]):
                arrays[block] = self._filled(block, values)
            values.clear()
        restart(self._followers, arrays, self._mesh)

    def _read(self, direct: Iterable[Block]) -> Iterator[tuple[Block, dict[str, Any]]]:
        """Each block's saved values. The shards of those in `direct` may skip the host."""
        found, singly, placed = self._found, self._source.reads_singly, self._placed(direct)

        def read(wanted: Mapping[str, Entry]) -> dict[str, Any]:
            values = self._source.read(wanted, {k: placed[k] for k in wanted if k in placed})
            self._count(map(checksum, values.values()))
            return values

        def fit(spec: Spec) -> Any:
            entry, as_one = found[spec.name], self._weights_only
            if spec.name in values:
                return fitted(values.pop(spec.name), entry, spec, as_one=as_one)
            value = self._source.read_for(entry, spec, as_one=as_one)
            self._count(map(checksum, [value]))
            return value

        def unchanged(specs: Iterable[Spec]) -> dict[str, Entry]:
            """The others are read one by one, so that a model in codes is never held as floats."""
            pairs = ((spec, found[spec.name]) for spec in specs if spec.name in found)
            return {spec.name: entry for spec, entry in pairs if not is_recoded(entry, spec)}

        self.unclaimed = keep(self._source, self._later) if self._later else {}
        self._count(kept.checksum() for kept in self.unclaimed.values())
        values = {} if singly else read(unchanged(x for block in self._old for x in block.specs))
        for block in self._old:
            if singly:  # So that the host need not hold the whole model.
                values.update(read(unchanged(block.specs)))
            yield block, {spec.name: fit(spec) for spec in block.specs if spec.name in found}

    def _count(self, checksums: Iterator[int]) -> None:
        """Add to what the processes compare. A single one never computes the `checksums`."""
        if jax.process_count() > 1:
            self._checksum += sum(checksums)

    def _placed(self, blocks: Iterable[Block]) -> dict[str, jax.ShapeDtypeStruct]:
        placed = {}
        for block in blocks:
            spec, array = block.specs[0], self._old[block]
            entry = self._found.get(spec.name)
            # An entry that serves two variables must not give them one array.
            if not (block.placement.in_parts and entry and spec.name in self._source.entries):
                continue
            is_whole = entry.offset is None and not entry.spec.placement.per_replica
            if is_whole and not (is_recoded(entry, spec) or is_changed(entry, spec)):
                where = sharding_of(block, array.ndim, self._mesh)
                placed[spec.name] = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where)
        return placed

    def _finish_reading(self) -> None:
        report(self._skipped, self._partial, self._source)  # This is sure to be the last attempt.
        warn_of_dropped(self._source.path, self._dropped)
        self._source.warn_of_not_numbers()
        if jax.process_count() > 1 and any(map(self._spans_all_processes, self._old)):
            _check_all_read_the_same(self._source, self._checksum)

    def _spans_all_processes(self, block: Block) -> bool:
        old = self._old[block]
        meant = sharding_of(block, old.ndim, self._mesh)
        where: Any = old.sharding if isinstance(old, jax.Array) else meant
        processes = {device.process_index for device in where.device_set} if where else ()
        return len(processes) == jax.process_count()

    def _filled(self, block: Block, new: dict[str, Any]) -> jax.Array:
        """A new array like the old one, with the `new` values in it."""
        import chex  # Only now, as it is slow to import.

        old = self._old[block]
        if not _has_values(old):  # The variables that are left get their starts afterwards.
            for spec in (spec for spec in block.specs if spec.name not in new):
                new[spec.name] = np.zeros((*_leading(block, old), *spec.stored_shape), spec.dtype)
        if not new:
            return old.copy()  # So that donating the result leaves `like` alone.
        array = next(iter(new.values()))
        if block.packed or array.shape != old.shape:
            array = block.write(old, new)
        chex.assert_shape(array, old.shape)  # Whatever the source.
        if isinstance(old, jax.Array):
            return place_like(array, old)
        return place(array, block, self._mesh)


def _leading(block: Block, array: Any) -> tuple[int, ...]:
    return array.shape[: array.ndim - len(block.shape)]


def _has_values(array: Any) -> bool:
    if isinstance(array, jax.Array):
        return not array.is_deleted()
    return not isinstance(array, jax.ShapeDtypeStruct)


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

"""The call record: what a running call has declared, read and claimed so far."""

from collections import ChainMap
from collections.abc import Callable, Container, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import Mesh

from jaxvars._support.trees import Handle


@dataclass(eq=False, slots=True)
class Record:
    """The facts about one frame's part of a call.

    A nested frame's tables also show the entries of the frames around it. Its own entries reach
    those frames through `merge`, once its function has succeeded.
    """

    #: The latest handle to each variable. It has the constraint, and says whether it is frozen.
    handles: ChainMap[str, Handle] = field(default_factory=ChainMap)
    #: For each template that was called: its prefix, and whether a call has run to its end.
    templates: ChainMap[Callable[..., Any], tuple[str, bool]] = field(default_factory=ChainMap)
    #: Whether each `get_variable` asked for a trainable, before any creator saw it.
    asked_trainable: ChainMap[str, bool] = field(default_factory=ChainMap)
    #: The weights that a creator has frozen. Outer creators still treat them as weights.
    frozen_weights: ChainMap[str, bool] = field(default_factory=ChainMap)
    #: The function that gives each regularized variable's penalty.
    regularizers: ChainMap[str, Callable[..., Any]] = field(default_factory=ChainMap)
    #: The adapters of each adapted weight's latest declaration.
    adapted_by: ChainMap[str, tuple[str, ...]] = field(default_factory=ChainMap)
    #: The user's line that first declared each variable.
    declared_at: ChainMap[str, str] = field(default_factory=ChainMap)
    #: A token of the optimizer, metric or model that has claimed each name, and the user's line.
    owners: ChainMap[str, tuple[object, str]] = field(default_factory=ChainMap)
    #: The last suffix that was tried for each name of an unnamed or copied variable.
    suffixes: ChainMap[str, int] = field(default_factory=ChainMap)

    # These are passed down to nested frames.
    #: Under `strategy.run`: the `id` of each argument that all replicas get whole.
    shared_arguments: Container[int] = ()
    #: Is called with each `global_mean` and its total weight, as a pair.
    on_global_mean: Callable[[Any], None] | None = None

    # These are passed up only.
    #: The handle through which each variable was read.
    reads: dict[str, Handle] = field(default_factory=dict)
    #: The line of each declaration that did not ask for reuse.
    without_reuse_at: dict[str, str] = field(default_factory=dict)
    #: For each variable that an optimizer updated: why it touched all rows, or None if it did not.
    why_dense: dict[str, str | None] = field(default_factory=dict)
    #: For each variable that was declared to stay with another, that other.
    beside: dict[str, str] = field(default_factory=dict)
    #: What creators want checked when the outermost call ends, as an ordered set.
    checks: dict[Callable[[Any], None], None] = field(default_factory=dict)
    #: The line that made the last unnamed or copied variable.
    unnamed_at: str | None = None
    #: The devices of the strategy that the call has used.
    mesh: Mesh | None = None

    def nested(self) -> "Record":
        """The record for a frame that is staged in this one's."""
        tables: list[Any] = [table.new_child() for table in self._tables()]
        record = Record(*tables)
        record.shared_arguments, record.on_global_mean = self.shared_arguments, self.on_global_mean
        return record

    def merge(self, nested: "Record") -> None:
        """Take over the facts of a nested frame."""
        for mine, theirs in zip(self._tables(), nested._tables(), strict=True):
            mine.maps[0].update(theirs.maps[0])
        for handle in nested.reads.values():
            self.add_read(handle)
        self.without_reuse_at.update(nested.without_reuse_at)
        self.why_dense.update(nested.why_dense)
        self.beside.update(nested.beside)
        self.checks.update(nested.checks)
        self.unnamed_at = nested.unnamed_at or self.unnamed_at
        self.mesh = nested.mesh or self.mesh

    def lasting(self) -> "Record":
        """A record that shares the facts that outlast a call with this one, and has no others."""
        return Record(*self._lasting_tables())

    def lasting_maps(self) -> list[MutableMapping[Any, Any]]:
        """This record's own entries among the facts that outlast a call."""
        return [table.maps[0] for table in self._lasting_tables()]

    def add_read(self, handle: Handle) -> None:
        # Once a call has read a variable as trainable, a frozen handle does not undo that.
        if handle.trainable or handle.name not in self.reads:
            self.reads[handle.name] = handle

    def _tables(self) -> tuple[ChainMap[Any, Any], ...]:
        return (*self._lasting_tables(), self.declared_at, self.owners, self.suffixes)

    def _lasting_tables(self) -> tuple[Any, ...]:
        declared = (self.asked_trainable, self.frozen_weights, self.regularizers, self.adapted_by)
        return (self.handles, self.templates, *declared)

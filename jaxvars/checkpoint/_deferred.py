"""Restore on create: saved values that wait for their variables to be declared."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxvars._core.frames import context
from jaxvars._core.frames.context import Creator
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.frame import Frame, Loader, Watcher
from jaxvars._core.frames.layer import Stackable, spec_in_root
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.store import Store, StoreFrame, frame_of
from jaxvars._core.specs.adapters import (
    Factor,
    Role,
    check_same_meaning,
    keeps_loaded_value,
    weight_of,
)
from jaxvars._core.specs.spec import Spec, counts_updates, is_bookkeeping
from jaxvars._storage.files import PathLike
from jaxvars._storage.rereading import retrying
from jaxvars._support.convert import is_traced
from jaxvars._support.matching import in_scope
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._matching import (
    Partial,
    Skipped,
    explained,
    factors_in,
    is_expected,
    left_out,
    misfit,
    model_entries,
    nothing_matches,
    report,
    starts_new,
)
from jaxvars.checkpoint._migrations import OPTIONAL, is_dropped, start_for, warn_of_dropped
from jaxvars.checkpoint._opening import open_source
from jaxvars.checkpoint._reading.fitting import (
    check_rounded_once,
    fitted,
    fitted_stack,
    regrouped,
    renamed,
    stacked,
)
from jaxvars.checkpoint._reading.keeping import Kept, keep
from jaxvars.checkpoint._reading.source import Source
from jaxvars.checkpoint._reading.stacks import are_layers, layers_of, miscounted
from jaxvars.checkpoint._renaming import Rename, by_new_name

#: These are made without passing through creators.
_UNDECLARED = (STREAM, "global_step", "eval_step")
#: The values that are still in use, by the `Saved` that gave each and the spec that asked.
_given = weakref.WeakKeyDictionary["Saved", weakref.WeakValueDictionary[Spec, Any]]()


@dataclasses.dataclass(eq=False)
class Saved(Stackable):
    """One saved value, as a root frame's `Loader`."""

    entry: Entry
    spec: Spec
    read: Callable[[], Any]
    source: Source
    partial: Partial
    weights_only: bool
    #: The adapters that were saved with it.
    adapters: Collection[str]
    #: Whether a declaration has asked for it, and whether it then fitted.
    taken: bool = False
    used: bool = False
    #: For each restore that came while this value waited: the variables that it gave values.
    outdated_by: tuple[frozenset[str], ...] = ()
    #: If it was stacked from a value for each layer: those.
    layers: "tuple[Saved, ...]" = ()

    def __call__(self, target: Spec) -> Any:
        """The stored value for `target`, or None if it does not fit and may be skipped."""
        sources = target.start.sources if target.start else ()
        is_outdated = any(not given.isdisjoint(sources) for given in self.outdated_by)
        # In a file that was saved from a dict, only its declaration shows a value to be a slot.
        is_unwanted = self.weights_only and is_bookkeeping(target)
        if is_outdated or is_unwanted or keeps_loaded_value(target.role, self.adapters):
            for saved in (self, *self.layers):
                saved.taken = True
            return None
        check_same_meaning(target.name, self.entry.spec.role, target.role)
        check_rounded_once(self.entry, target)
        why = miscounted(len(self.layers), target) if self.layers and target.shape else None
        if why := why or misfit(self.entry, target):
            if self.partial and isinstance(target.role, Factor):
                raise left_out(target.name, self.source)
            report(Skipped(misshapen={target.name: why}), self.partial, self.source)
        value = None if why else self._value_for(target)
        for saved in (self, *self.layers):
            saved.taken, saved.used = True, not why
        return value

    def _value_for(self, target: Spec) -> Any:
        """A declaration asks when it is traced, and again when it is stored. Both get one array."""
        given = _given.setdefault(self, weakref.WeakValueDictionary())
        if (value := given.get(target)) is None:
            value = self._fitted(target)
            if target.coding and not target.placement.in_parts:
                value = jax.device_put(value)  # A state would copy one from the host twice.
            if isinstance(value, np.ndarray | jax.Array) and not is_traced(value):
                given[target] = value
        return value

    def _fitted(self, target: Spec) -> Any:
        if not self.layers:
            return fitted(self.read(), self.entry, target, as_one=self.weights_only)
        layers = [(layer.entry, layer.read) for layer in self.layers]
        return fitted_stack(layers, self.entry, target, as_one=self.weights_only)

    @staticmethod
    def regroup(saved: dict[str, Loader], stack: Spec) -> None:
        if whole := _stacked(saved, stack):
            for layer in whole.layers:
                del saved[layer.spec.name]
            saved[stack.name] = whole


def _stacked(saved: Mapping[str, Loader], stack: Spec) -> Saved | None:
    """The value for `stack`, if `saved` has its layers apart."""
    for names in layers_of(stack.name, saved):
        layers = tuple(x for name in names if isinstance(x := saved[name], Saved))
        # With another number of layers, only a declared stack is sure to be meant, and told so.
        is_meant = stack.placement.stacks or stack.plain.shape[:1] == (len(names),)
        if is_meant and len(layers) == len(names) and are_layers([x.entry for x in layers], stack):
            first, shape = layers[0], (len(layers), *layers[0].spec.plain.shape)
            entry = regrouped([x.entry for x in layers], stack.name, shape)
            read = functools.partial(stacked, [(x.entry, x.read) for x in layers], entry)
            spec = renamed(entry, stack.name)
            return dataclasses.replace(first, entry=entry, spec=spec, read=read, layers=layers)
    return None


class Deferred:
    """Saved values that variables take when they are created. It is a creator too.

    `on_create` returns one, and so does a `restore` into a store.
    """

    def __init__(
        self,
        source: Source,
        entries: Mapping[str, Entry],
        values: Mapping[str, Kept],
        partial: Partial,
        weights_only: bool = False,
    ) -> None:
        self._source, self._entries, self._partial = source, entries, partial
        self._weights_only = weights_only
        #: The store that was restored, and the names that it had then.
        self._store: tuple[StoreFrame, set[str]] | None = None
        # The weights of factors that were saved alone are yet to be declared.
        self._factors = factors_in(entries, set(map(weight_of, entries)))
        self._adapters = adapters = frozenset(self._factors.values())
        shared = (source, partial, weights_only, adapters)
        self._saved = {
            name: Saved(x, renamed(x, name), values[name], *shared)
            for name, x in entries.items()
            if name in values
        }
        #: The saved weights, until one is known to be restored; and those that were wanted.
        self._unused = list(model_entries(entries))
        self._wanted: list[str] = []
        self._created: set[str] = set()
        #: The variables that were declared in its scope, or were in its store.
        self._met: set[str] = set()

    @property
    def pending(self) -> list[str]:
        """The saved variables that no declaration has asked for yet."""
        waiting = (name for name, saved in self._saved.items() if not saved.taken)
        return [name for name in waiting if not self._entries[name].spec.belongs_to(OPTIONAL)]

    def assert_consumed(self) -> None:
        """Raise if any are pending, or if a store has since gained one that was not saved.

        Call it once every variable and slot has been declared. Metrics may be new.
        """
        frame, before = self._store or (None, set[str]())
        new = [s for s in frame.known().values() if s.name not in before] if frame else []
        wanted = [spec for spec in new if not spec.belongs_to("local")]
        wanted = [spec for spec in wanted if not self._gave_layers(spec.name)]
        missing = [x.name for x in wanted if self._lacks(x.name, x.collections, x.role)]
        extra = [name for name in self.pending if not is_dropped(self._entries[name])]
        if skipped := Skipped(tuple(missing), tuple(extra)):
            raise ValueError(
                f"{self._source.path} does not match what has been declared since:\n"
                f"{explained(skipped, self._source)}\nSlots are declared by the first update."
            )
        warn_of_dropped(self._source.path, self.pending)

    def _gave_layers(self, stack: str) -> bool:
        return any(self._saved[names[0]].taken for names in layers_of(stack, self._saved))

    def _lacks(self, name: str, collections: Iterable[str] | None, role: Role | None) -> bool:
        kinds = (collections,) if isinstance(collections, str) else tuple(collections or ())
        spec = Spec(name, (), None, collections=kinds, role=role)
        if self._weights_only and starts_new(spec, self._adapters):
            return False
        has = name in self._saved or start_for(name, collections, self._entries)
        return not has and is_expected(name, self._entries)

    def _wait_in(self, frame: StoreFrame, restored: Collection[str]) -> None:
        """Leave the values in a store, beside those of earlier restores that have other names."""
        kept = {name: x for name, x in frame.saved.items() if name not in self._saved}
        given = frozenset((*restored, *self._saved))
        for earlier in (x for x in kept.values() if isinstance(x, Saved)):
            earlier.outdated_by += (given,)
        self._store, self._met = (frame, {*frame.known(), *kept}), set(frame.known())
        # The restores whose values are all replaced have nothing left to watch.
        sources = {x.source for x in kept.values() if isinstance(x, Saved)}
        frame.watchers = [*(x for x in frame.watchers if x.source in sources), self._watcher]
        frame.saved = {**kept, **self._saved}
        if any(name in restored for name in self._unused):
            self._unused.clear()
        self._wanted += [name for name, spec in frame.known().items() if spec.trainable]

    @property
    def _watcher(self) -> Watcher:
        return Watcher(self._source, self._before_creating, self._check_all)

    def _before_creating(self, spec: Spec) -> None:
        # A file that was saved from a dict may hold only slots, which look like weights.
        if counts_updates(spec) and spec.name not in self._unused:
            self._check_all(is_final=False)
        self._created.add(spec.name)
        if self._store is None:
            return  # As a creator, it is told of the variables in its scope.
        if spec.trainable:
            self._wanted.append(spec.name)
        # A store may gain variables that were not saved. These were, but cannot be recovered.
        is_lost = any(in_scope(spec.name, scope) for scope in self._source.hints)
        if is_lost and self._lacks(spec.name, spec.collections, spec.role):
            report(Skipped(missing=(spec.name,)), self._partial, self._source)

    def _check_all(self, *, is_final: bool = True) -> None:
        self._check_used()
        for name in self._factors:
            weight, role = weight_of(name), self._entries[name].spec.role
            # A weight that was saved too may be in a part of the model that is left out whole.
            is_stray = is_final and role is not None and weight not in self._entries
            if (is_stray or self._is_declared(weight)) and not self._is_declared(name):
                raise left_out(name, self._source)

    def _is_declared(self, name: str) -> bool:
        is_taken = name in self._saved and self._saved[name].taken
        return is_taken or name in self._created or name in self._met

    def _check_used(self) -> None:
        """Refuse to go on with a model that has none of the saved weights."""
        saved = {name: self._saved[name] for name in self._unused if name in self._saved}
        # A variable that was created without asking got its value from another restore.
        if any(x.used or (name in self._created and not x.taken) for name, x in saved.items()):
            self._unused.clear()
        if self._unused and self._wanted:
            raise nothing_matches(Skipped(tuple(self._wanted), tuple(self._unused)), self._source)

    def __call__(self, next_creator: Creator, **kwargs: Any) -> Any:
        """As a creator, give a new variable its saved value."""
        frame, name = current_frame(), kwargs["name"]
        if self._watcher not in frame.root.watchers:
            frame.root.watchers.append(self._watcher)
        self._met.add(name)
        # A LoRA outside this creator declares its factors without asking it.
        for factor in (f"{name}/{adapter}_{x}" for adapter in self._adapters for x in "ab"):
            self._offer(frame, factor)
        if frame.find(name):
            return next_creator(**kwargs)
        frame.root.check_can_create(name)
        spec = Spec(name, tuple(kwargs["shape"] or ()), None, beside=context.current().beside)
        if kwargs["trainable"]:
            self._wanted.append(name)
        if name not in self._saved and (stack := _stacked(self._saved, spec_in_root(frame, spec))):
            frame.root.saved.setdefault(name, stack)
        elif self._lacks(name, kwargs["collections"], kwargs.get("adapter_role")):
            report(Skipped(missing=(name,)), self._partial, self._source)
        for wanted in (name, *_UNDECLARED):
            self._offer(frame, wanted)
        return next_creator(**kwargs)

    def _offer(self, frame: Frame, name: str) -> None:
        if name in self._saved and name in frame.root.known():
            self._met.add(name)
        elif name in self._saved:
            frame.root.saved.setdefault(name, self._saved[name])


def on_create(
    path: PathLike, *, partial: Partial = False, rename: Rename = None, weights_only: bool = False
) -> Deferred:
    """A creator that gives each new variable its saved value. The keywords are `restore`'s.

    A variable that the checkpoint lacks, or that its saved value does not fit, raises when it is
    declared. The checkpoint is checked now, and may be deleted afterwards. Large weights wait on
    disk, so that each can be quantised before the next is read.

    >>> path = getfixture("tmp_path") / "saved"
    >>> count = lambda start: jv.variable(start, name="count")
    >>> jv.checkpoint.save(path, jv.transform(count).init(jax.random.key(0), 7))
    >>> with jv.variable_creator_scope(jv.checkpoint.on_create(path)):
    ...     int(count(0))
    7
    """

    def read() -> Deferred:
        source = open_source(path)
        entries = by_new_name(source, rename)
        if weights_only:  # These may be made before the creator is asked, too early to decline.
            entries = {k: x for k, x in model_entries(entries).items() if k not in _UNDECLARED}
        source.warn_of_not_numbers()
        return Deferred(source, entries, keep(source, entries), partial, weights_only)

    return retrying(read)


def waiting_in(store: Store) -> list[Saved]:
    """The values that a restore left in `store`, for variables that do not exist yet."""
    return [x for x in frame_of(store).saved.values() if isinstance(x, Saved)]

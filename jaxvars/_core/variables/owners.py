"""Which object a prefix of variables belongs to, so that two never share one by accident.

A name that the user gave is an identity: objects of that name share their variables from one call
to the next. A default name is not, so a store or a state remembers who last used it.
"""

from __future__ import annotations

import dataclasses
import enum
import gc
import itertools
import linecache
import weakref
from collections.abc import Collection
from types import CodeType
from typing import Any, NamedTuple

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.frame import Frame, RootFrame
from jaxvars._core.frames.naming import full_name
from jaxvars._core.frames.pure import ApplyFrame
from jaxvars._core.frames.store import StoreFrame
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.state import State, layout_of, with_owners
from jaxvars._support.errors import user_frame, user_line
from jaxvars._support.matching import in_scope

_clock = itertools.count()


class Origin(NamedTuple):
    """Where and when an object was made."""

    code: CodeType
    line: int
    text: str
    #: Whether it was made inside a step, and so is made again by each trace.
    in_step: bool
    time: int

    @classmethod
    def here(cls) -> Origin:
        caller, frame = user_frame(), context.current().frame
        code, line = caller.f_code, caller.f_lineno
        # The text, because a notebook gives a cell another file name each time it is edited.
        text = linecache.getline(code.co_filename, line).strip() or f"{code.co_filename}:{line}"
        return cls(code, line, text, frame is not None and not frame.eager, next(_clock))

    def is_like(self, other: Origin) -> bool:
        """Whether both are the same statement, perhaps in two runs of a notebook's cell."""
        if self.code.co_qualname != other.code.co_qualname:
            return False
        if self.in_step and other.in_step:
            return self.line == other.line or self.code.co_filename != other.code.co_filename
        return self.text == other.text

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.line}"


@dataclasses.dataclass(eq=False)
class Tenancy:
    """What a store or a state remembers of the object that uses a default name."""

    owner: weakref.ref[Owner]
    origin: Origin
    since: int
    #: What a kind of owner needs to recognise its like, once it is gone.
    mark: Any = None
    source: str | None = None
    #: Whether the object has served more than one step, and where in the code it has been used.
    is_lasting: bool = False
    uses: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    #: Whether a step has run with it. Until then, a state has only initial values.
    has_run: bool = False
    #: The arrays into which a checkpoint was restored. Until a step replaces one, their values are
    #: meant for whoever comes next.
    restored: list[weakref.ref[Any]] = dataclasses.field(default_factory=list)
    #: The objects whose variables it has replaced.
    replaced: weakref.WeakSet[Owner] = dataclasses.field(default_factory=weakref.WeakSet)


class Verdict(enum.Enum):
    """What an object gets, when another has used its default name."""

    SHARE = enum.auto()  # The other's variables, which stay the other's.
    INHERIT = enum.auto()  # The other's variables, as its own.
    RESTART = enum.auto()  # New variables in a store. A state's are as the caller passed them.
    REFUSE = enum.auto()


class Owner:
    """The name of an object that keeps variables, such as an optimizer, a metric or a model.

    The object makes one when it is constructed, and calls `claim` before it uses its variables.
    That raises if another object would share them by accident.

    Args:
        name: The name that the user gave, or None.
        default: The name to take otherwise.
        collection: The collection of the object's variables, which lie under its name. In a store,
            an object that replaces another starts them anew. With None, it keeps them.
        source: What the variables' values come from, such as a pretrained model's name. Objects
            with one source share them, and an object with another is refused.

    >>> first, second = jv.Owner(None, "counter"), jv.Owner(None, "counter")
    >>> first.claim()
    >>> second.claim()
    Traceback (most recent call last):
    ValueError: Two objects are named 'counter', and would share variables...
    """

    def __init__(
        self,
        name: str | None,
        default: str,
        collection: str | None = None,
        source: str | None = None,
    ) -> None:
        self._name = full_name("", default if name is None else name)
        self._is_default, self._collection = name is None, collection
        self._origin, self._source = Origin.here(), source

    @property
    def name(self) -> str:
        """The prefix of the object's variables."""
        return self._name

    def claim(self) -> None:
        """Take the name, in order to declare or write variables here."""
        frame = current_frame()
        first, line = frame.record.owners.get(self._name, (None, ""))
        if first is None:
            self._settle(frame, writes=True)
            frame.record.owners[self._name] = (self._token(), user_line())
        elif first != self._token():
            self._check_source(first if isinstance(first, str) else None)
            raise ValueError(
                f"Two objects are named {self._name!r}, and would share variables: one is used at "
                f"{line} and another at {user_line()}. Give each its own `name=`."
            )

    def check(self, state: State | None = None) -> None:
        """Raise if reading the variables, in `state` or else here, would give another object's."""
        if state is None:
            self._settle(current_frame(), writes=False)
            return
        held = layout_of(state).owners.get(self._name)
        if self._is_default and held and held.has_run and held.owner() is not self:
            self._judged(held, None, writes=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # A deep copy is another object, made where it was copied.
        name = None if self._is_default else self._name
        return Owner, (name, self._name, self._collection, self._source)

    def _token(self) -> Any:
        """What is equal for all of one object's claims in a call. It keeps no object alive."""
        return self._source or self._origin.time

    def _check_source(self, other: str | None) -> None:
        if other != self._source:
            raise ValueError(
                f"The variables of {self._name!r} are those of {other or 'another object'}, so "
                f"{self._source or 'this one'} cannot use them. Call each under a "
                "`jv.variable_scope` of its own, or use a new store or state."
            )

    def _settle(self, frame: Frame, *, writes: bool) -> None:
        root = frame.root
        if not self._is_default or not frame.is_current() or context.current().reporting:
            return
        with root.lock:
            held, is_apply = root.owners.get(self._name), isinstance(root, ApplyFrame)
            if held is not None and held.owner() is self:
                self._note_use(held, frame, writes)
                if is_apply and writes and not held.has_run:
                    root.owners[self._name] = dataclasses.replace(held, has_run=True)
                return
            if held is not None and (held.source or self._source):
                self._check_source(held.source)
                return
            # Any object may take the first step from a state's initial values.
            if held is None or (is_apply and not held.has_run):
                verdict = Verdict.INHERIT if writes else Verdict.SHARE
            else:
                verdict = self._judged(held, root, writes=writes)
            if verdict is Verdict.SHARE:
                return
            new = Tenancy(weakref.ref(self), self._origin, next(_clock), self._mark(root))
            new.has_run, new.source = is_apply, self._source
            self._note_use(new, frame, writes)
            if isinstance(root, StoreFrame) and held is not None:
                if verdict is Verdict.RESTART and not _is_as_restored(held, root):
                    root.forget(self._owns)
                new.replaced |= {*held.replaced, *filter(None, [held.owner()])}
                if held.owner() is not None:
                    root.traces.clear()  # They would let the other go on unnoticed.
            root.owners[self._name] = new

    def _note_use(self, held: Tenancy, frame: Frame, writes: bool) -> None:
        """An eager step may make its own optimizer, and then uses it once at each place."""
        if not writes:
            held.is_lasting |= self._collection == "metric"  # Its result was what it was made for.
            return
        caller = user_frame()
        place = (id(caller.f_code), caller.f_lasti)
        held.is_lasting |= place in held.uses or not (frame.eager or frame.single_use)
        held.uses.add(place)

    def _judged(self, held: Tenancy, root: RootFrame | None, *, writes: bool) -> Verdict:
        verdict = Verdict.REFUSE if self in held.replaced else self._judge(held, root, writes)
        if verdict is Verdict.REFUSE:
            raise ValueError(
                f"Two objects are named {self._name!r}, and would share variables: one was made at "
                f"{held.origin} and another at {self._origin}. Give each its own `name=`. To share "
                f"on purpose, pass `name={self._name!r}` to both. To start afresh, use a new store "
                "or state."
            )
        return verdict

    def _judge(self, held: Tenancy, root: RootFrame | None, writes: bool) -> Verdict:
        is_same_line = self._origin.is_like(held.origin)
        if held.origin.in_step:
            # No other code can hold that object, so another is the only way to read its variables.
            is_same = is_same_line and self._origin.in_step
            return Verdict.SHARE if is_same or not writes else Verdict.REFUSE
        # As when a cell is run again. A notebook may well keep the earlier object alive.
        is_successor = is_same_line and self._origin.time > held.since
        if is_successor and not held.is_lasting and not is_alive(held.owner):
            return Verdict.INHERIT  # It is made anew for each call, as it would be in a step.
        # In a state, a successor goes on from the values: right for slots, but not for totals.
        takes_totals = self._collection == "metric" and not isinstance(root, StoreFrame)
        is_rerun = self._origin.code is not held.origin.code
        if (not is_successor or (takes_totals and not is_rerun)) and is_alive(held.owner):
            return Verdict.REFUSE
        return Verdict.RESTART if writes or is_successor else Verdict.SHARE

    def _mark(self, root: RootFrame) -> Any:
        return None

    def _owns(self, spec: Spec) -> bool:
        is_under = in_scope(spec.name, self._name)
        return is_under and self._collection is not None and spec.belongs_to(self._collection)


def note_restored(store: StoreFrame, names: Collection[str]) -> None:
    """Keep these variables' values for the next object to claim them."""
    for prefix, held in store.owners.items():
        if blocks := {store.places[name] for name in names if in_scope(name, prefix)}:
            held.restored = [weakref.ref(store.arrays[block]) for block in blocks]


def _is_as_restored(held: Tenancy, store: StoreFrame) -> bool:
    current = set(map(id, store.arrays.values()))
    return bool(held.restored) and all(id(array()) in current for array in held.restored)


def as_restored(state: State) -> State:
    """`state`, whose values are a checkpoint's: not initial ones, which any object may take."""
    owners = layout_of(state).owners.items()
    return with_owners(state, {name: dataclasses.replace(x, has_run=True) for name, x in owners})


def is_alive(*references: weakref.ref[Any]) -> bool:
    """Whether the program can still reach any of these."""
    if any(reference() is not None for reference in references):
        gc.collect()  # A finished trace may hold it in a cycle.
    return any(reference() is not None for reference in references)

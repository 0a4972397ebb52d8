"""Frames: where handles find their values."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Mesh

from jaxvars._core.frames.naming import Names, Settings
from jaxvars._core.frames.record import Record
from jaxvars._core.specs.operations import Write
from jaxvars._core.specs.spec import Spec, check_same_replicas
from jaxvars._core.state.coded import decoded
from jaxvars._core.state.moving import uncommitted
from jaxvars._rewrites.codes.coding import Coding
from jaxvars._support.errors import user_line
from jaxvars._support.spelling import did_you_mean

#: Gives a variable's stored value, for the spec that the variable is declared with.
Loader = Callable[[Spec], Any]


class SavedStart(abc.ABC):
    """An initial value that lies in a file. It is a `Loader` too, so it need not be traced."""

    #: The codes that it is saved in, which its variable keeps.
    coding: Coding | None

    @abc.abstractmethod
    def __call__(self, target: Spec | None = None) -> Any:
        """The initial value as declared, or else the stored value for `target`."""


class Watcher(NamedTuple):
    """The checks of a restore that can tell only later whether it fits the program."""

    source: object
    #: Raises if a variable must not be created.
    before_creating: Callable[[Spec], None]
    #: Raises if the restore came to nothing.
    after_init: Callable[[], None]


class Search(enum.IntEnum):
    """Whether code has listed the variables, or looked in vain for one."""

    NONE = 0
    #: jaxvars has, as any new declaration does. The trace may not hold once there are more.
    INTERNAL = 1
    #: The user's code has, so it may act differently even on the next iteration of a loop.
    BY_USER = 2


class Frame(abc.ABC):
    """The values of variables, as one store or one running transformation sees them.

    Frames form a chain. At its start is a `RootFrame`, which has the real values. Each
    transformation adds a `StagingFrame`, which only records what its function does.

    A *stored* value has a leading axis of copies if the variable is per-replica, except in
    replicated code, which sees its own copy. An *initial* value always has the declared shape.
    """

    root: RootFrame
    parent: Frame | None = None
    #: Whether this is a store, whose declarations and writes take effect at once.
    eager = False
    #: In replicated code: the mapped axis and, under `strategy.run`, the strategy's devices.
    axis: str | None = None
    mesh: Mesh | None = None
    #: Whether this trace serves one eager call, and the next call will be traced anew.
    single_use = False
    #: Whether this is the body of a named `vmap`.
    is_lane = False
    lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()

    def __init__(self, record: Record) -> None:
        self._record = record
        self.trace = get_opaque_trace_state()
        self.names = Names()
        #: The variables that declarations in this very frame created, in order.
        self.created_names: list[str] = []
        self.searched = Search.NONE  # Here or in a nested frame.
        #: The arrays that reads of each trainable have returned since this frame last wrote it. A
        #: differentiated function that closes over one would give that variable no gradient.
        self.returned_values: dict[str, list[weakref.ref[jax.Array]]] = {}
        #: A model's statistics as they were before the loss functions since the last update wrote
        #: them. Loss scaling falls back on these when it skips the next update.
        self.overwritten: dict[str, jax.Array] = {}

    @property
    def record(self) -> Record:
        return self._record

    @abc.abstractmethod
    def known(self) -> Mapping[str, Spec]:
        """The spec of each variable. Code that acts on a missing one must use `find`."""

    @abc.abstractmethod
    def get(self, name: str) -> jax.Array:
        """A variable's stored value."""

    @abc.abstractmethod
    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        """Replace a variable's stored value. `line` is where the user wrote it."""

    @abc.abstractmethod
    def initial(self, name: str) -> jax.Array:
        """A variable's value at the start of the outermost call: replica 0's, if they differ."""

    @abc.abstractmethod
    def put_initial(self, name: str, value: jax.Array) -> None:
        """Replace the initial value of a variable that this call creates; ignore any other."""

    @abc.abstractmethod
    def create(self, spec: Spec, value: jax.Array) -> None:
        """Add a variable, all of whose copies start at `value`."""

    @abc.abstractmethod
    def step_or_initial(self, in_step: jax.Array, initially: jax.Array) -> jax.Array:
        """`in_step`, except that an initial value computed from the result uses `initially`."""

    @abc.abstractmethod
    def saved_initial(self, spec: Spec) -> jax.Array | None:
        """Replica 0's copy of the value that is saved for a new variable, if one is and it fits."""

    @abc.abstractmethod
    def redeclare(self, spec: Spec) -> None:
        """Take note of a declaration of a variable that exists."""

    @abc.abstractmethod
    def amend(self, name: str, **changes: Any) -> None:
        """Change fields of a variable's spec that have no bearing on how it is stored."""

    def why_read_only(self, name: str) -> str | None:
        """If a variable cannot be written here: why, and what to do instead."""
        return None

    def floats(self, spec: Spec, stored: jax.Array) -> jax.Array:
        """What a stored value stands for, if it is in codes."""
        return decoded(spec, stored)

    def vary_by_layer(self, name: str, key: jax.Array) -> jax.Array:
        """The key for an initial value of `name`, which differs if each layer has its own."""
        return key

    def write(self, name: str, write: Write) -> None:
        """Apply a write that `rules.route` has returned."""
        self.put(name, write.apply(self.get(name)), user_line())

    def find(self, name: str, by: Search = Search.INTERNAL) -> Spec | None:
        """The spec of the variable of this name, if there is one."""
        spec = self.known().get(name)
        if spec is None:
            self._note_search(by)
        return spec

    def specs(self, by: Search = Search.INTERNAL) -> list[Spec]:
        """The specs of all variables."""
        self._note_search(by)
        return list(self.known().values())

    def free_name(self, wanted: str, first_choice: str) -> str:
        """`first_choice` if no variable has that name, or else `wanted` with a suffix."""
        name, suffixes = first_choice, self.record.suffixes
        while self.find(name):
            suffixes[wanted] = suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{suffixes[wanted]}"
        return name

    def keep_overwritten(self, overwritten: dict[str, jax.Array]) -> None:
        """Add to `overwritten`, in which the oldest value of a statistic stays."""
        self.overwritten = {**overwritten, **self.overwritten}

    def run_checks(self, more: Iterable[Callable[[Frame], None]] = ()) -> None:
        """Make the checks that waited for the end of the call, and `more`."""
        for check in [*self.record.checks, *more]:
            check(self)

    def lineage(self) -> Iterator[Frame]:
        """This frame, then each one around it."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def is_current(self) -> bool:
        """Whether no raw JAX transformation stands between here and the root."""
        return get_opaque_trace_state() == self.trace

    def check_trace(self, name: str) -> None:
        """Refuse to use a variable behind the back of a raw JAX transformation."""
        if not self.is_current():
            raise RuntimeError(
                f"{name!r} is used inside a raw JAX transformation (jit, grad, vmap, lax.scan, "
                "lax.cond, checkpoint, a custom derivative), which would cache a stale value or "
                "lose a write. Read it outside and pass the value in, or use jv.function, jv.grad, "
                "jv.vmap, jv.scan, jv.cond, jv.while_loop or jv.remat."
            )

    def require(self, name: str) -> Spec:
        """The spec of a variable that must exist, and be usable here."""
        self.check_trace(name)
        spec = self.find(name)
        if spec is None:
            self.root.check_can_create(name)
            hint = did_you_mean(name, (other.name for other in self.specs()))
            raise ValueError(
                f"There is no variable {name!r} here: it has not been declared yet, or the call "
                f"that declared it failed or belonged to another `init`.{hint}"
            )
        if spec.placement.mesh is not None and self.mesh is not None:
            check_same_replicas(spec, self.mesh)
        return spec

    def _note_search(self, by: Search) -> None:
        for frame in self.lineage():
            frame.searched = max(frame.searched, by)


class RootFrame(Frame):
    """A store, an `init` or an `apply`. It creates variables, seeds them, and runs programs."""

    #: What ties handles to the store behind this frame. None under `init` and `apply`.
    store_ref: Any = None
    #: Whether a `SavedStart` leaves its file unread, as a traced `init` may want no values.
    postpones_reads = False

    def __init__(self) -> None:
        super().__init__(Record())
        self.root = self
        self._specs: dict[str, Spec] = {}
        #: Saved values for variables that do not exist yet. Each takes its saved value in place of
        #: its initial one, unless the loader returns None because that does not fit.
        self.saved: dict[str, Loader] = {}
        self.watchers: list[Watcher] = []
        #: For each default name of an optimizer, a metric or a model, who has used it.
        self.owners: dict[str, Any] = {}
        #: The number of calls of `next_key` so far.
        self.draws = 0
        #: Those of the variable scope that is outside all others.
        self.top_settings = Settings()

    @abc.abstractmethod
    def seed(self) -> jax.Array:
        """The key from which initial values are drawn."""

    @abc.abstractmethod
    def add(self, specs: Iterable[Spec], stored: Mapping[str, Any]) -> None:
        """Add variables that have these stored values."""

    @abc.abstractmethod
    def execute(self, fn: Callable[[], Any]) -> Any:
        """Stage `fn` and run it as one program. If either fails, nothing changes."""

    def check_can_create(self, name: str, *, unnamed: bool = False) -> None:
        """Raise if this frame cannot gain variables."""

    def admit(self, name: str, store_ref: Any, user: Frame) -> None:
        """Check or adopt a handle from the store `store_ref`, which the frame `user` is using."""

    def known(self) -> Mapping[str, Spec]:
        return self._specs

    def redeclare(self, spec: Spec) -> None:
        pass

    def amend(self, name: str, **changes: Any) -> None:
        self._specs[name] = dataclasses.replace(self._specs[name], **changes)

    def start_again(self, name: str, load: Loader) -> None:
        """Let a variable that has been declared start from another value after all."""
        self.saved[name] = load

    def create(self, spec: Spec, value: jax.Array) -> None:
        load = self.saved.get(spec.name)
        stored = load(spec) if load else spec.placement.all_copies(uncommitted(value))
        self.add([spec], {spec.name: stored})

    def saved_initial(self, spec: Spec) -> jax.Array | None:
        if (load := self.saved.get(spec.name)) is None:
            return None
        if self.postpones_reads and isinstance(load, SavedStart):  # It must not be evaluated now.
            return spec.placement.first_copy(load(spec))
        with jax.ensure_compile_time_eval():
            if (stored := load(spec)) is not None:
                return spec.placement.first_copy(stored)
        del self.saved[spec.name]
        return None

    # Initial values are cut from a staged trace. Code that runs in a root frame has no such trace.

    def put_initial(self, name: str, value: jax.Array) -> None:
        pass

    def step_or_initial(self, in_step: jax.Array, initially: jax.Array) -> jax.Array:
        return in_step

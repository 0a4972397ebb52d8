"""`Store`: variables for eager code."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import jax
from jax.extend.source_info_util import current_name_stack

from jaxvars._core.frames import context
from jaxvars._core.frames.executable import Executable
from jaxvars._core.frames.frame import UNTRACED, Frame, all_copies, first_copy, is_untraced
from jaxvars._core.frames.staging import Staged, stage
from jaxvars._core.frames.starts import stored_starts
from jaxvars._core.jaxprs.compiling import needs_compiling
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.blocks import Block, plan_blocks
from jaxvars._core.state.display import Tabulated
from jaxvars._core.state.layout import Layout, assemble, export, place_like, uncommitted
from jaxvars._core.state.state import State
from jaxvars._core.support.hosts import from_first_process

if TYPE_CHECKING:
    from jaxvars._core.variables.variable import Variable


class Home:
    """Ties handles to a store, until it is cleared."""

    def __init__(self, frame: StoreFrame) -> None:
        self.frame: StoreFrame | None = frame


class StoreFrame(Frame):
    """Concrete values, in blocks. Variables that one call creates are packed together."""

    eager = True

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.trace = UNTRACED
        self.lock = threading.RLock()
        self.entries = 0
        self._seed = seed
        self._reset()

    def clear(self) -> None:
        with self.lock:
            self.home.frame = None
            self._reset()

    def _reset(self) -> None:
        self.home = Home(self)
        self.notes, self.lent, self.births, self.supplies = {}, {}, [], {}
        self.overwritten = {}
        self.known: dict[str, Spec] = {}
        self.places: dict[str, Block] = {}
        self.arrays: dict[Block, jax.Array] = {}
        #: What each `function` has compiled against this store.
        self.traces: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
        #: Set when an answer is given that a new variable could change.
        self.browsed = False
        #: For eager naming: how often each name was asked for, and each top scope opened.
        self.name_counts: dict[str, int] = {}
        self.opened: dict[str, int] = {}

    def is_current(self) -> bool:
        # An eager backward pass runs outside any trace, long after the frame that it belongs to.
        names = current_name_stack()
        return is_untraced() and not (names and "transpose(" in str(names))

    def find(self, name: str) -> Spec | None:
        self.browsed |= name not in self.known
        return self.known.get(name)

    def specs(self) -> Iterable[Spec]:
        self.browsed = True
        return list(self.known.values())

    def get(self, name: str) -> jax.Array:
        block = self.places[name]
        return block.read(self.arrays[block], name)

    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        block = self.places[name]
        old = self.arrays[block]
        value = from_first_process(value, block.mesh)  # It may come from a process's own variable.
        self.arrays[block] = place_like(block.write(old, {name: value}), old)
        self.lent.pop(name, None)

    def initial(self, name: str) -> jax.Array:
        return first_copy(self.known[name], self.get(name))

    def create(self, spec: Spec, value: jax.Array) -> None:
        supply = self.supplies.get(spec.name)
        stored = supply(spec) if supply else all_copies(spec, uncommitted(value))
        self._add(_new_arrays([spec], {spec.name: stored}))

    def export(self, name: str, target: Spec) -> Any:
        block = self.places[name]
        return export(block, self.arrays[block], name, target)

    def seed(self) -> jax.Array:
        return jax.random.key(self._seed)

    def note(self, kind: str, subject: Any, note: Any) -> None:
        # The other kinds describe one call, and a store outlives its calls.
        if kind in ("handle", "template", "unshared", "draws", "asked trainable", "frozen weight"):
            self.notes[kind, subject] = note

    def admit(self, variable: Variable, frame: Frame) -> None:
        if variable._home is self.home:
            return
        if variable._home is None:
            raise RuntimeError(
                f"{variable.name!r} was declared under `init` or `apply`, so its value is in a "
                f"State, not in a store. Use it inside `apply`, or read `state[{variable.name!r}]`."
            )
        raise RuntimeError(
            f"{variable.name!r} belongs to another store, or its store was cleared. Use it inside "
            "`with store:` for the store that made it, or declare it again in this one."
        )

    def execute(self, staged: Staged) -> Any:
        # Operation by operation, a sharded variable's padding would be cut off by gathering it.
        sharded = any(staged.spec(key).sharded for key in (*staged.main.keys, *staged.writes))
        return self.first_call(staged, (), jit=sharded or needs_compiling(staged.main.jaxpr))[0]

    def first_call(
        self, staged: Staged, args: Sequence[Any], *, jit: bool
    ) -> tuple[Any, Executable]:
        """Run a staged function, and change the store only once all of it has succeeded."""
        fresh = _new_arrays(staged.frame.created.values(), stored_starts(staged, args))
        places = {name: block for block in fresh for name in block.index}
        executable = Executable(staged, collections.ChainMap(places, self.places), jit=jit)
        out, new = executable(collections.ChainMap(fresh, self.arrays), args)
        self._add(fresh)
        self.keep(executable, new)
        self.absorb(staged.frame.notes)
        return out, executable

    def keep(self, executable: Executable, new: dict[Block, jax.Array]) -> None:
        """Keep the writes of a call that succeeded."""
        self.arrays.update(new)
        for name in executable.writes.intersection(self.lent) if self.lent else ():
            del self.lent[name]

    def _add(self, arrays: dict[Block, jax.Array]) -> None:
        self.arrays.update(arrays)
        self.places.update({name: block for block in arrays for name in block.index})
        self.known.update({spec.name: spec for block in arrays for spec in block.specs})
        for block in arrays if self.supplies else ():
            for name in block.index:
                self.supplies.pop(name, None)


def _new_arrays(specs: Iterable[Spec], stored: dict[str, Any]) -> dict[Block, jax.Array]:
    return {b: assemble(b, stored.__getitem__, None) for b in plan_blocks(specs)}


_DEFAULT = StoreFrame(seed=0)
_entered: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("stores", default=())


def current_frame(home: Home | None = None) -> Frame:
    """The frame that variables use now, or that a handle of `home` uses."""
    frame = context.current().frame
    if frame is not None:
        return frame
    # A thread started inside `with store:` has no scopes, but may be given the store's handles.
    if home is not None and home.frame is not None and home.frame.entries:
        return home.frame
    return _DEFAULT


def atomic(fn: Callable[[], Any]) -> Any:
    """Call `fn` as one transformation: outside any trace, all of it takes effect or none does."""
    frame = current_frame()
    if frame.trace != UNTRACED or not frame.is_current():
        return fn()
    with frame.lock:
        return frame.execute(stage(frame, fn, keep_handles=True, once=True))


class Store(Tabulated):
    """A mutable home for variables, for eager code and `function`.

    Outside any `with Store():` block, a default store applies. Threads may share a store.

    >>> with jv.Store(seed=0) as store:
    ...     _ = jv.variable(1, name="count").assign_add(2)
    >>> int(store.state["count"])
    3
    """

    def __init__(self, seed: int = 0) -> None:
        self._frame = StoreFrame(seed)

    @property
    def state(self) -> State:
        """A copy of every variable's value. Later writes do not change it."""
        frame = self._frame
        with frame.lock:
            layout = Layout(frame.known.values())
            return State(layout, layout.pack(lambda name: frame.export(name, frame.known[name])))

    def clear(self) -> None:
        """Forget every variable and name. Handles made so far stop working."""
        self._frame.clear()

    def _by_block(self) -> dict[Block, jax.Array]:
        with self._frame.lock:
            return dict(self._frame.arrays)

    def __enter__(self) -> Self:
        entry = contextlib.ExitStack()
        entry.enter_context(context.scope("a Store", frame=self._frame, opened=None))
        _entered.set((*_entered.get(), (self, entry)))
        with self._frame.lock:
            self._frame.entries += 1
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        mine = [pair for pair in _entered.get() if pair[0] is self]
        if not mine:
            raise RuntimeError("This store is not open here. Leave it in the thread that entered.")
        _entered.set(tuple(pair for pair in _entered.get() if pair is not mine[-1]))
        with self._frame.lock:
            self._frame.entries -= 1
        mine[-1][1].__exit__(kind, error, traceback)

"""`Store`: variables for eager code."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from types import TracebackType
from typing import Any, Self

import jax

from jaxvars._core.frames import context
from jaxvars._core.frames.executable import Executable, describe_loss, stored_initial_values
from jaxvars._core.frames.frame import Frame, Loader, RootFrame
from jaxvars._core.frames.naming import EagerNames
from jaxvars._core.frames.record import Record
from jaxvars._core.frames.staging import Staged, stage
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.blocks import Block, plan_blocks
from jaxvars._core.state.display import Tabulated
from jaxvars._core.state.layout import Layout, assemble
from jaxvars._core.state.moving import extract, place_like
from jaxvars._core.state.state import State
from jaxvars._ir.compiling import needs_compiling
from jaxvars._support.hosts import from_first_process
from jaxvars._support.traces import UNTRACED, in_backward_pass, is_untraced, outside_traces


class StoreRef:
    """A handle's reference to its store. Clearing the store cuts it."""

    def __init__(self, frame: StoreFrame) -> None:
        self.frame: StoreFrame | None = frame


class StoreFrame(RootFrame):
    """Concrete values, in blocks. Variables that one call creates are packed together."""

    eager = True

    def __init__(self, seed: int) -> None:
        self.lock = threading.RLock()
        #: The number of `with store:` blocks that are open, in all threads.
        self.open_count = 0
        self._seed = seed
        self._reset()

    def clear(self) -> None:
        with self.lock:
            self.store_ref.frame = None
            self._reset()

    def _reset(self) -> None:
        super().__init__()
        self.trace, self.names, self.store_ref = UNTRACED, EagerNames(), StoreRef(self)
        self.places: dict[str, Block] = {}
        self.arrays: dict[Block, jax.Array] = {}
        self._undo: contextlib.ExitStack | None = None
        #: What each `function` has compiled against this store.
        self.traces: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    @property
    def record(self) -> Record:
        return self._record.lasting()  # New each time, so a store forgets facts about one call.

    def is_current(self) -> bool:
        # An eager backward pass runs outside any trace, long after the frame that it belongs to.
        return is_untraced() and not in_backward_pass()

    def get(self, name: str) -> jax.Array:
        block = self.places[name]
        return block.read(self._array(block), name)

    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        block = self.places[name]
        old = self._array(block)
        value = from_first_process(value, block.placement.mesh)  # Processes may disagree on it.
        self.arrays[block] = place_like(block.write(old, {name: value}), old)
        self.returned_values.pop(name, None)

    def initial(self, name: str) -> jax.Array:
        return self._specs[name].placement.first_copy(self.get(name))

    def add(self, specs: Iterable[Spec], stored: Mapping[str, Any]) -> None:
        self._add_arrays(_new_arrays(specs, stored))

    def amend(self, name: str, **changes: Any) -> None:
        if self._undo is not None:
            self._undo.callback(self._specs.__setitem__, name, self._specs[name])
        super().amend(name, **changes)
        self.traces.clear()

    def start_again(self, name: str, load: Loader) -> None:
        if name not in self._specs:
            super().start_again(name, load)
            return
        if self._undo is not None:
            self._undo.callback(_refill, self.arrays, dict(self.arrays))
        with outside_traces():
            self.put(name, load(self._specs[name]))

    def extract(self, name: str, target: Spec) -> Any:
        block = self.places[name]
        return extract(block, self._array(block), name, target)

    def seed(self) -> jax.Array:
        return jax.random.key(self._seed)

    def admit(self, name: str, store_ref: Any, user: Frame) -> None:
        if store_ref is self.store_ref:
            return
        if store_ref is None:
            raise RuntimeError(
                f"{name!r} was declared under `init` or `apply`, so its value is in a State, not "
                f"in a store. Use it inside `apply`, or read `state[{name!r}]`."
            )
        raise RuntimeError(
            f"{name!r} belongs to another store, or its store was cleared. Use it inside "
            "`with store:` for the store that made it, or declare it again in this one."
        )

    def execute(self, fn: Callable[[], Any]) -> Any:
        with self.unchanged_on_failure():
            staged = stage(self, fn, keep_handles=True, single_use=True)
            # Compile if a variable is sharded: run eagerly, removing its padding would gather it.
            used = (*staged.main.keys, *staged.writes)
            placements = (staged.spec(key).placement for key in used)
            sharded = any(placement.sharded or placement.in_parts for placement in placements)
            return self.first_call(staged, (), jit=sharded or needs_compiling(staged.main.jaxpr))[0]

    @contextlib.contextmanager
    def unchanged_on_failure(self) -> Iterator[None]:
        """Undo what a trace changes at once, rather than stages: owners, and what is forgotten."""
        owners = dict(self.owners)
        with contextlib.ExitStack() as undo:
            outer, self._undo = self._undo, undo
            undo.callback(setattr, self, "owners", owners)
            try:
                yield
            finally:
                self._undo = outer
            undo.pop_all()

    def forget(self, chosen: Callable[[Spec], bool]) -> None:
        """Remove variables, so that their next declarations create them anew."""
        gone = {name for name, spec in self._specs.items() if chosen(spec)}
        blocks = dict.fromkeys(self.places[name] for name in gone)
        kept = [self._specs[name] for block in blocks for name in block.index if name not in gone]
        with outside_traces():
            repacked = _new_arrays(kept, {spec.name: self.get(spec.name) for spec in kept})
        by_name: list[Any] = [self._specs, self.places, *self._record.lasting_maps()]
        if self._undo is not None:
            for table in (*by_name, self.arrays):
                self._undo.callback(_refill, table, dict(table))
        for name in gone:
            for table in by_name:
                table.pop(name, None)
        for block in blocks:
            del self.arrays[block]
        self._add_arrays(repacked)
        if gone:
            self.traces.clear()

    def first_call(
        self, staged: Staged, args: Sequence[Any], *, jit: bool, donate: bool = False
    ) -> tuple[Any, Executable]:
        """Run a staged function, and change the store only once all of it has succeeded."""
        # A creator scope around the call is still open, but after an update it would be too late.
        trains = any(staged.spec(name).trainable for name in staged.writes)
        staged.frame.run_checks((trains and context.current().creator_checks) or ())
        fresh = _new_arrays(staged.frame.created.values(), stored_initial_values(staged, args))
        places = {name: block for block in fresh for name in block.index}
        all_places = collections.ChainMap(places, self.places)
        executable = Executable(staged, all_places, jit=jit, donate=donate)
        out, new = executable(collections.ChainMap(fresh, self.arrays), args)
        self._add_arrays(fresh)
        self.keep(executable, new)
        self.record.merge(staged.frame.record)
        return out, executable

    def keep(self, executable: Executable, new: dict[Block, jax.Array]) -> None:
        """Keep the writes of a call that succeeded."""
        self.arrays.update(new)
        if self.returned_values:
            for name in executable.writes.intersection(self.returned_values):
                del self.returned_values[name]

    def _array(self, block: Block) -> jax.Array:
        if self.arrays[block].is_deleted():
            raise RuntimeError(describe_loss(list(block.index)))
        return self.arrays[block]

    def _add_arrays(self, arrays: dict[Block, jax.Array]) -> None:
        self.arrays.update(arrays)
        self.places.update({name: block for block in arrays for name in block.index})
        self._specs.update({spec.name: spec for block in arrays for spec in block.specs})
        for block in arrays if self.saved else ():
            for name in block.index:
                self.saved.pop(name, None)


def _refill(table: MutableMapping[Any, Any], contents: Mapping[Any, Any]) -> None:
    table.clear()
    table.update(contents)


def _new_arrays(specs: Iterable[Spec], stored: Mapping[str, Any]) -> dict[Block, jax.Array]:
    return {b: assemble(b, stored.__getitem__, None) for b in plan_blocks(specs)}


_entered: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("stores", default=())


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
            layout = Layout(frame.known().values())
            return State(layout, layout.pack(lambda name: frame.extract(name, layout.specs[name])))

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
            self._frame.open_count += 1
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
            self._frame.open_count -= 1
        mine[-1][1].__exit__(kind, error, traceback)


def frame_of(store: Store) -> StoreFrame:
    return store._frame

"""The root frames of the pure functions, `apply` and `init`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from jaxvars._core.frames.executable import stored_initial_values
from jaxvars._core.frames.frame import Frame, Loader, RootFrame
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.staging import stage
from jaxvars._core.frames.store import StoreRef
from jaxvars._core.specs.adapters import (
    Factor,
    adapter_of,
    check_same_meaning,
    keeps_loaded_value,
    not_taken,
    role_of,
    weight_of,
)
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.blocks import Block
from jaxvars._core.state.coded import recoded
from jaxvars._core.state.layout import Layout, assemble, mesh_of
from jaxvars._core.state.moving import extract, moved, place, stored_value
from jaxvars._core.state.state import State, arrays_of, buffers_of, layout_of, spec_in
from jaxvars._ir.compiling import compile_once, needs_compiling
from jaxvars._ir.program import Program
from jaxvars._rewrites.order import nans_kept
from jaxvars._support.spelling import did_you_mean
from jaxvars._support.traces import is_untraced

_TAKE_FACTORS = (
    "Wrap the model in the LoRA of the training, or pass `lora.merge(state)`. For the base alone, "
    "leave the factors out with `state.select`."
)


class ApplyFrame(RootFrame):
    """Reads and writes a state's variables directly, and never creates one."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self._specs, self.owners = dict(layout_of(state).specs), dict(layout_of(state).owners)
        self.buffers = buffers_of(state)

    def get(self, name: str) -> jax.Array:
        return self.buffers.get(name)

    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        self.buffers.written[name] = value
        self.returned_values.pop(name, None)

    def initial(self, name: str) -> jax.Array:
        return self._specs[name].placement.first_copy(self.buffers.original(name))

    def seed(self) -> jax.Array:
        # A declaration may still draw its initial value, to learn its shape. Any key will do.
        return jax.random.key(0)

    def add(self, specs: Iterable[Spec], stored: Mapping[str, Any]) -> None:
        for spec in specs:
            self.check_can_create(spec.name)

    def check_can_create(self, name: str, *, unnamed: bool = False) -> None:
        if unnamed:
            raise ValueError(
                f"Cannot make {name!r} in `apply`: an unnamed or copied variable is always new, "
                "and `apply` never creates one. Give it a name: `jv.variable(..., name=...)`."
            )
        what = "the stream of `next_key()`" if name == STREAM else f"variable {name!r}"
        raise ValueError(
            f"The state has no {what}, and `apply` never creates one."
            f"{did_you_mean(name, self._specs)} Add it with `init_from(state, key, ...)`."
        )

    def execute(self, fn: Callable[[], Any]) -> Any:
        staged = stage(self, fn, keep_handles=True, single_use=True)
        step: Callable[..., Any] = staged.main
        if needs_compiling(staged.main.jaxpr):
            step = compile_once(Program.__call__, staged.main)
        out, writes = staged.unflatten(step(staged.inputs()))
        staged.commit(writes)
        return out


@contextlib.contextmanager
def applying(state: State) -> Iterator[ApplyFrame]:
    """The frame for a call of `apply`, which must run within this."""
    is_split = any(block.placement.in_parts for block in arrays_of(state))
    with nans_kept() if is_split and not is_untraced() else contextlib.nullcontext():
        yield ApplyFrame(state)


class Donated(State):
    """A state that its owner gives up, so that `init_from` may keep its arrays without a copy."""


class InitFrame(RootFrame):
    """Collects initial values. The function runs in a staging frame, and is never executed."""

    def __init__(self, values: Mapping[str, Any], key: jax.Array) -> None:
        super().__init__()
        self._key, self.postpones_reads = key, not is_untraced()
        self._loaders: dict[str, Loader] = {}
        #: The store of each variable that the function has used through a store's handle.
        self._stores: dict[str, StoreRef] = {}
        self._mesh: Mesh | None = None
        donated = arrays_of(values) if isinstance(values, Donated) else {}
        self._donated = {block.specs: array for block, array in donated.items()}
        if isinstance(values, State):
            self._mesh, self.owners = layout_of(values).mesh, dict(layout_of(values).owners)
            for spec in layout_of(values).specs.values():
                self._add(spec, functools.partial(_inherit, values))
            values = {}
        self._given = list(values)
        adapters = {adapter_of(name, role_of(name), values) for name in values}
        self.saved = {name: functools.partial(_given, values, name, adapters) for name in values}
        #: The variables of the State that `init_from` was given.
        self._inherited = frozenset(self._specs)
        # Numbered apart from the draws that made the inherited variables.
        self.draws = len(self._inherited) << 32

    def get(self, name: str) -> jax.Array:
        spec = self._specs[name]
        return Block([spec]).unpad(self._loaders[name](spec))

    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        pass  # A step's writes never reach its initial values.

    def initial(self, name: str) -> jax.Array:
        return self._specs[name].placement.first_copy(self.get(name))

    def add(self, specs: Iterable[Spec], stored: Mapping[str, Any]) -> None:
        for spec in specs:
            self._add(spec, functools.partial(lambda value, _: value, stored[spec.name]))

    def execute(self, fn: Callable[[], Any]) -> None:
        staged = stage(self, fn)
        staged.frame.run_checks([self._check_factors_taken])
        self.add(staged.frame.created.values(), stored_initial_values(staged))
        self.record.merge(staged.frame.record)

    def seed(self) -> jax.Array:
        return self._key

    def redeclare(self, spec: Spec) -> None:
        if spec.name in self._inherited:
            self._specs[spec.name] = spec

    def start_again(self, name: str, load: Loader) -> None:
        (self._loaders if name in self._specs else self.saved)[name] = load

    def admit(self, name: str, store_ref: Any, user: Frame) -> None:
        if name in self._inherited:
            if user.mesh is not None and self._specs[name].placement.mesh is not None:
                self._specs[name] = self._specs[name].placed(user.mesh)
        elif store_ref is not None and self._stores.get(name) is not store_ref:
            store = store_ref.frame
            if store is None or name not in store.known():
                raise RuntimeError(f"{name!r} is no longer in its store. Declare it again.")
            if user.find(name):
                raise ValueError(
                    f"Two different variables are named {name!r}: a store's, and one that this "
                    "call has already used. A state holds one variable per name, so rename one."
                )
            self._stores[name] = store_ref
            load = self.saved.get(name) or functools.partial(store.extract, name)
            self._add(store.known()[name], load)

    def finish(self, fallback: Mesh | None) -> State:
        """The state: on the devices of the function's strategy, where it was, or on `fallback`."""
        mesh = self.record.mesh
        for name in self._given:
            if name not in self._specs and adapter_of(name, role_of(name), self._specs):
                raise not_taken(name, "the function", _TAKE_FACTORS)
        for name in self._given:
            if name not in self._specs:
                raise ValueError(
                    f"`init_from` was given {name!r}, which the function never declares."
                    f"{did_you_mean(name, self._specs)} Remove it, or correct its name."
                )
        if mesh is not None:
            for name, spec in self._specs.items():
                if spec.placement.mesh is not None and name in self._inherited:
                    self._specs[name] = spec.placed(mesh)
        mesh = mesh or mesh_of(self._specs.values()) or self._mesh or fallback
        layout = Layout(self._specs.values(), mesh).with_owners(self.owners)
        return State(layout, [self._array(block, layout.mesh) for block in layout.blocks])

    def _array(self, block: Block, mesh: Mesh | None) -> jax.Array:
        kept = self._donated.get(block.specs)
        return assemble(block, self._take, mesh) if kept is None else place(kept, block, mesh)

    def _check_factors_taken(self, frame: Frame) -> None:
        used = frame.record.handles
        for name in sorted(self._inherited):
            is_factor = isinstance(self._specs[name].role, Factor)
            if is_factor and weight_of(name) in used and name not in used:
                raise not_taken(name, "the function", _TAKE_FACTORS)

    def _take(self, name: str) -> jax.Array:
        # Each value is let go once it is copied, so that the whole state is never held twice.
        return self._loaders.pop(name)(self._specs[name])

    def _add(self, spec: Spec, load: Loader) -> None:
        self._specs[spec.name] = spec
        self._loaders[spec.name] = load


class ProbeFrame(InitFrame):
    """For a function whose results are computed too, so that `limit_memory` must act on it."""


def _given(values: Mapping[str, Any], name: str, adapters: set[Any], target: Spec) -> Any:
    check_same_meaning(name, role_of(name), target.role)
    return None if keeps_loaded_value(target.role, adapters) else stored_value(target, values[name])


def _inherit(state: State, target: Spec) -> Any:
    block = layout_of(state).places[target.name]
    stored = extract(block, arrays_of(state)[block], target.name, target)
    source = spec_in(state, target.name)
    return moved(recoded(stored, source, target), source, target)

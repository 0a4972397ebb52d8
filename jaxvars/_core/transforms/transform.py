"""`init` and `apply`: a function with variables, as pure functions of a `State`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxvars._core.frames import context
from jaxvars._core.frames.context import Context
from jaxvars._core.frames.frame import Frame, first_copy
from jaxvars._core.frames.staging import Staged, stage
from jaxvars._core.frames.starts import stored_starts
from jaxvars._core.jaxprs.compiling import compile_once, needs_compiling
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.blocks import Block
from jaxvars._core.state.layout import Layout, export
from jaxvars._core.state.state import State, moved, stored_value
from jaxvars._core.support.convert import is_key, is_traced
from jaxvars._core.support.errors import did_you_mean
from jaxvars._core.support.trees import is_array, partition, values_of
from jaxvars._core.variables.keys import STREAM
from jaxvars._core.variables.variable import Variable

T = TypeVar("T")


class Transformed(Generic[T]):
    """The pure functions that `transform` makes. Each starts with no scopes open."""

    def __init__(self, fn: Callable[..., T]) -> None:
        self._fn = fn
        # `jax.jit` caches by identity, and each lookup of a method would make a new object.
        vars(self).update(init=self.init, init_from=self.init_from, apply=self.apply)

    def init(self, key: jax.Array, /, *args: Any, **kwargs: Any) -> State:
        """The initial values of the variables that the function uses. It is traced, not run."""
        return self.init_from({}, key, *args, **kwargs)

    def init_from(
        self, values: Mapping[str, Any], key: jax.Array, /, *args: Any, **kwargs: Any
    ) -> State:
        """Like `init`, but starting from `values`, and creating only what they lack.

        A `State` is kept whole, and moves to the function's strategy. A dict's values become
        initial values before anything derives from them; a name that is never declared raises.
        """
        frame = _InitFrame(values, _as_key(key))
        # As `jit` would: a shape that stands for an array is traced, and never computed with.
        shapes, skeleton = partition((args, kwargs), lambda x: isinstance(x, jax.ShapeDtypeStruct))

        def call() -> None:
            args, kwargs = skeleton.fill([jnp.zeros(x.shape, x.dtype) for x in shapes])
            self._fn(*args, **kwargs)

        with context.scope("init", Context()):
            staged = stage(frame, call)
        frame.take_over(staged)
        return frame.finish(staged.frame.notes.get(("mesh", None)), _mesh_in(skeleton.leaves))

    def apply(self, state: State, /, *args: Any, **kwargs: Any) -> tuple[T, State]:
        """The function's result, and the state after its writes. `state` is not changed."""
        if not isinstance(state, State):
            raise TypeError(
                f"`apply` takes the State that `init` returned, not a {type(state).__name__}. Put "
                "plain values in with `state.replace(values)` or `init_from(values, key, ...)`."
            )
        frame = _ApplyFrame(state)
        with context.scope("apply", Context(frame=frame, opened={})):
            out = self._fn(*args, **kwargs)
            if any(isinstance(x, Variable) for x in partition(out, is_array)[1].leaves):
                out = values_of(out)
        return out, state._with(frame.buffers)


def _mesh_in(arguments: Iterable[Any]) -> Mesh | None:
    """The devices over which the caller has sharded an argument, for XLA to partition the step."""
    for x in arguments:
        mesh = (
            None
            if is_traced(x) or not is_array(x)
            else getattr(getattr(x, "sharding", None), "mesh", None)
        )
        if isinstance(mesh, Mesh) and not mesh.explicit_axes:
            return mesh
    return None


def _as_key(key: Any) -> jax.Array:
    if is_array(key) and key.dtype == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not (is_array(key) and is_key(key.dtype) and key.shape == ()):
        raise TypeError(
            f"`init` takes one PRNG key before the function's arguments, not {key!r}. Pass "
            "`jax.random.key(seed)`."
        )
    return key


class _ApplyFrame(Frame):
    """Reads and writes a state's variables directly, and never creates one."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self._specs = state._layout.specs
        self.buffers = state._buffers()

    def find(self, name: str) -> Spec | None:
        return self._specs.get(name)

    def specs(self) -> Iterable[Spec]:
        return self._specs.values()

    def get(self, name: str) -> jax.Array:
        return self.buffers.get(name)

    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        self.buffers.written[name] = value
        self.lent.pop(name, None)

    def initial(self, name: str) -> jax.Array:
        return first_copy(self._specs[name], self.buffers.original(name))

    def create(self, spec: Spec, value: jax.Array) -> None:
        self.refuse_creation(spec.name)

    def refuse_creation(self, name: str, *, unnamed: bool = False) -> None:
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

    def execute(self, staged: Staged) -> Any:
        if not needs_compiling(staged.main.jaxpr):
            return super().execute(staged)
        program = staged.main.with_consts(())
        compiled = compile_once(
            lambda consts, values: program.with_consts(consts)(values),
            program.jaxpr,
            tuple(program.keys),
        )
        out, writes = staged.unflatten(compiled(staged.main.consts, staged.inputs()))
        staged.commit(writes)
        return out


class _InitFrame(Frame):
    """Collects initial values. The function runs in a staging frame above it."""

    def __init__(self, values: Mapping[str, Any], key: jax.Array) -> None:
        super().__init__()
        self._key = key
        self._specs: dict[str, Spec] = {}
        #: For each variable, a way to get its stored value for the spec that it ends up with.
        self._sources: dict[str, Callable[[Spec], Any]] = {}
        self._homes: dict[str, Any] = {}
        self._mesh: Mesh | None = None
        if isinstance(values, State):
            self._mesh = values._layout.mesh
            for spec in values._layout.specs.values():
                self._add(spec, functools.partial(_inherit, values))
            values = {}
        self._given = list(values)
        self.supplies = dict.fromkeys(values, lambda spec: stored_value(spec, values[spec.name]))
        self._inherited = frozenset(self._specs)
        # Numbered apart from the draws that made the inherited variables.
        self.note("draws", None, len(self._inherited) << 32)

    def find(self, name: str) -> Spec | None:
        return self._specs.get(name)

    def specs(self) -> Iterable[Spec]:
        return self._specs.values()

    def get(self, name: str) -> jax.Array:
        spec = self._specs[name]
        return Block([spec]).unpad(self._sources[name](spec))

    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        raise AssertionError("A step's own writes never reach its initial values.")

    def initial(self, name: str) -> jax.Array:
        return first_copy(self._specs[name], self.get(name))

    def create(self, spec: Spec, value: jax.Array) -> None:
        raise AssertionError("Variables are created in the staging frame above.")

    def take_over(self, staged: Staged) -> None:
        """Add the variables that the function created."""
        for name, stored in stored_starts(staged).items():
            self._add(staged.frame.created[name], lambda _, stored=stored: stored)  # type: ignore[misc]

    def seed(self) -> jax.Array:
        return self._key

    def redeclare(self, spec: Spec) -> None:
        if spec.name in self._inherited:
            self._specs[spec.name] = spec

    def admit(self, variable: Variable, frame: Frame) -> None:
        name, home = variable.name, variable._home
        if name in self._inherited:
            if frame.mesh is not None and self._specs[name].mesh is not None:
                self._specs[name] = dataclasses.replace(self._specs[name], mesh=frame.mesh)
        elif home is not None and self._homes.get(name) is not home:
            if home.frame is None or name not in home.frame.known:
                raise RuntimeError(f"{name!r} is no longer in its store. Declare it again.")
            if frame.find(name) is not None:
                raise ValueError(
                    f"Two different variables are named {name!r}: a store's, and one that this "
                    "call has already used. A state holds one variable per name, so rename one."
                )
            self._homes[name] = home
            store = home.frame
            fetch = self.supplies.get(name) or functools.partial(store.export, name)
            self._add(store.known[name], fetch)

    def finish(self, mesh: Mesh | None, fallback: Mesh | None) -> State:
        """The state: on the function's `mesh`, or else where it was, or else on `fallback`."""
        for name in self._given:
            if name not in self._specs:
                raise ValueError(
                    f"`init_from` was given {name!r}, which the function never declares."
                    f"{did_you_mean(name, self._specs)} Remove it, or correct its name."
                )
        if mesh is not None:
            for name, spec in self._specs.items():
                if spec.mesh is not None and name in self._inherited:
                    self._specs[name] = dataclasses.replace(spec, mesh=mesh)
        owners = (spec.mesh for spec in self._specs.values() if spec.mesh is not None)
        layout = Layout(self._specs.values(), mesh or next(owners, None) or self._mesh or fallback)
        return State(layout, layout.pack(self._take))

    def _take(self, name: str) -> jax.Array:
        # Each value is let go once it is copied, so that the whole state is never held twice.
        return self._sources.pop(name)(self._specs[name])

    def _add(self, spec: Spec, fetch: Callable[[Spec], Any]) -> None:
        self._specs[spec.name] = spec
        self._sources[spec.name] = fetch


def _inherit(state: State, target: Spec) -> Any:
    block = state._layout.places[target.name]
    stored = export(block, state._by_block()[block], target.name, target)
    return moved(stored, state._spec(target.name), target)

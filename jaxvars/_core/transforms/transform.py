"""`init` and `apply`: a function with variables, as pure functions of a `State`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxvars._core.frames import context
from jaxvars._core.frames.context import Context
from jaxvars._core.frames.pure import InitFrame, applying
from jaxvars._core.specs.spec import is_bookkeeping
from jaxvars._core.state.state import State, layout_of, with_owners, with_writes
from jaxvars._core.variables.variable import Variable
from jaxvars._support.convert import is_key, is_traced
from jaxvars._support.traces import is_untraced
from jaxvars._support.trees import is_array, partition, values_of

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
        frame = InitFrame(values, _as_key(key))
        # A `ShapeDtypeStruct` may stand for an argument. It becomes zeros, which are only traced.
        shapes, skeleton = partition((args, kwargs), lambda x: isinstance(x, jax.ShapeDtypeStruct))

        def call() -> None:
            args, kwargs = skeleton.fill([jnp.zeros(x.shape, x.dtype) for x in shapes])
            self._fn(*args, **kwargs)

        with context.scope("init", Context()):
            frame.execute(call)
        for watcher in frame.watchers:
            watcher.after_init()
        return frame.finish(_mesh_in(skeleton.leaves))

    def apply(self, state: State, /, *args: Any, **kwargs: Any) -> tuple[T, State]:
        """The function's result, and the state after its writes. `state` is not changed."""
        if not isinstance(state, State):
            raise TypeError(
                f"`apply` takes the State that `init` returned, not a {type(state).__name__}. Put "
                "plain values in with `state.replace(values)` or `init_from(values, key, ...)`."
            )
        with applying(state) as frame, context.scope("apply", Context(frame=frame, opened={})):
            call = functools.partial(self._fn, *args, **kwargs)
            out = frame.execute(call) if _traces_codes(state) else call()
            if any(isinstance(x, Variable) for x in partition(out, is_array)[1].leaves):
                out = values_of(out)
        frame.run_checks()
        return out, with_owners(with_writes(state, frame.buffers), frame.owners)


def _traces_codes(state: State) -> bool:
    """Whether JAX is tracing quantised weights. Only in a staged function do they stay lazy."""
    specs = layout_of(state).specs.values()
    return not is_untraced() and any(spec.coding and not is_bookkeeping(spec) for spec in specs)


def _mesh_in(arguments: Iterable[Any]) -> Mesh | None:
    """The devices over which the caller has sharded an argument, for XLA to partition the step."""
    for x in (x for x in arguments if is_array(x) and not is_traced(x)):
        mesh = getattr(getattr(x, "sharding", None), "mesh", None)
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

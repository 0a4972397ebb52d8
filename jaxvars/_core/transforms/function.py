"""`function`: compiling against the current store."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax

from jaxvars._core.frames import context
from jaxvars._core.frames.current import atomic, current_frame, current_settings
from jaxvars._core.frames.executable import Executable
from jaxvars._core.frames.frame import Search
from jaxvars._core.frames.staging import stage
from jaxvars._core.frames.store import StoreFrame
from jaxvars._core.variables.variable import Variable, identity_of
from jaxvars._support.trees import is_data, partition

P = ParamSpec("P")
T = TypeVar("T")

_TRACES_KEPT = 64
_config: Any = jax.config


class _Trace(NamedTuple):
    executable: Executable
    #: The number of variables in the store, if the trace depends on which ones exist.
    variable_count: int | None
    made_unnamed: bool


def function(fn: Callable[P, T], donate: bool = False) -> Callable[P, T]:
    """Compile `fn` against the current store: `jax.jit` for code that uses variables.

    Arrays and Python numbers are traced. Other arguments are static, and must be hashable.
    `fn` may declare named variables on every call, or create them on its first call only.

    Args:
        fn: The function.
        donate: Whether to update variables in place, which spares a large table a copy in every
            call. An error in the arguments or in tracing still leaves the store as it was. But if
            the compiled program fails or is interrupted, the variables that it writes are lost,
            with those that share their arrays, until you restore a checkpoint.

    >>> @jv.function
    ... def accumulate(x):
    ...     return jv.variable(0.0, name="total").assign_add(x).read_value()
    >>> float(accumulate(1.0)), float(accumulate(2.0))
    (1.0, 3.0)
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        store = current_frame()
        if not isinstance(store, StoreFrame) or not store.is_current():
            return fn(*args, **kwargs)  # Whatever encloses this call compiles it.
        if context.current().initial_keys is not None:  # A kept trace would keep these keys.
            return atomic(lambda: fn(*args, **kwargs))
        data, key = _split(args, kwargs)
        with store.lock:
            known = store.traces.setdefault(call, {})
            try:
                trace = known.get(key)
            except TypeError as error:
                raise TypeError(
                    f"An argument of {fn!r} is neither an array nor hashable ({error}). Register "
                    "its class as a pytree, or close over it."
                ) from None
            if trace is not None and trace.variable_count in (None, len(store.known())):
                out, new = trace.executable(store.arrays, data)
                store.keep(trace.executable, new)
                return out
            with store.unchanged_on_failure():
                out, trace = _first_call(store, fn, (args, kwargs), trace, donate)
            known = store.traces.setdefault(call, {})  # The call may have outdated all traces.
            known[key] = trace
            if len(known) > _TRACES_KEPT:
                del known[next(iter(known))]
            return out

    return call


def _first_call(
    store: StoreFrame,
    fn: Callable[..., T],
    arguments: Any,
    previous: _Trace | None,
    donate: bool,
) -> tuple[T, _Trace]:
    data, skeleton = partition(arguments, is_data)

    def flat(*data: Any) -> T:
        args, kwargs = skeleton.fill(data)
        return fn(*args, **kwargs)

    store.searched = Search.NONE
    staged = stage(store, flat, data, keep_handles=True)
    variable_count = len(store.known()) if store.searched else None
    unnamed = staged.frame.record.unnamed_at
    if unnamed and previous is not None and previous.made_unnamed:
        raise ValueError(
            f"The unnamed or copied variable at {unnamed} would be made anew on every call of "
            f"{fn!r}. Give it a name, or create it on the first call only."
        )
    out, executable = store.first_call(staged, data, jit=True, donate=donate)
    return out, _Trace(executable, variable_count, bool(unnamed))


def _split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Sequence[Any], Hashable]:
    """The arguments to trace, and all that a trace depends on. This runs on every call."""
    settings = (_config.jax_enable_x64, _config.jax_default_matmul_precision)
    scope = current_settings()
    ambient = (context.current().fingerprint(), scope.reuse, scope.dtype, *settings)
    if not kwargs:
        types = [x.aval for x in args if isinstance(x, jax.Array)]  # type: ignore[attr-defined]
        if len(types) == len(args):
            return args, (*ambient, *types)
    data, skeleton = partition((args, kwargs), is_data)
    static = [identity_of(leaf) if isinstance(leaf, Variable) else leaf for leaf in skeleton.leaves]
    return data, (*ambient, skeleton.treedef, *static, *map(jax.typeof, data))

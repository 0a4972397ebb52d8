"""`transform`, including its use under the caller's own `pmap` or `shard_map`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.staging import INITIAL, stage
from jaxvars._core.specs import rules
from jaxvars._core.state.state import State
from jaxvars._core.transforms.transform import Transformed
from jaxvars._core.variables.keys import branch_stream, split_stream
from jaxvars._core.variables.variable import has_copies
from jaxvars._distribute.agreement import check_replicas_agree
from jaxvars._distribute.strategy import Strategy
from jaxvars._distribute.values import PerReplica
from jaxvars._support.collectives import first_replica, varying
from jaxvars._support.convert import is_traced

T = TypeVar("T")


def transform(fn: Callable[..., T], *, axis_name: str | None = None) -> Transformed[T]:
    """Turn a function that uses variables into the pure functions `init` and `apply`.

    Args:
        fn: The function.
        axis_name: If given, `fn` is written for one replica, and `apply` must be called under your
            own `jax.pmap` or `jax.shard_map` with this axis. The state goes in and comes out
            replicated. Call `init` outside, with one replica's arguments.

    >>> counter = jv.transform(lambda: jv.variable(0, name="n").assign_add(1))
    >>> state = counter.init(jax.random.key(0))
    >>> n, state = jax.jit(counter.apply)(state)
    >>> int(n), int(state["n"])
    (1, 1)
    """
    if not callable(fn):
        raise TypeError(f"`transform` takes a function, not {fn!r}.")
    return Transformed(fn) if axis_name is None else _UnderOwnAxis(fn, axis_name)


class _UnderOwnAxis(Transformed[T]):
    def __init__(self, fn: Callable[..., T], axis: str) -> None:
        super().__init__(functools.partial(_as_replica, fn, axis))
        self._axis = axis

    def init_from(
        self, values: Mapping[str, Any], key: jax.Array, /, *args: Any, **kwargs: Any
    ) -> State:
        init = functools.partial(super().init_from, values, key, *args, **kwargs)
        if _is_bound(self._axis):
            return init()
        stacked = jax.vmap(init, axis_name=self._axis, axis_size=1)()
        return jax.tree.map(lambda leaf: leaf[0], stacked)


class _OwnAxisStrategy(Strategy):
    """What `get_strategy` and `merge_call` give under the caller's axis."""

    def __init__(self, axis: str) -> None:
        self._name = axis

    @property
    def num_replicas_in_sync(self) -> int:
        return lax.axis_size(self._name)

    @property
    def axis_name(self) -> str:
        return self._name

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        raise RuntimeError(f"This code already runs on each replica of {self._name!r}.")

    def _scatter(self, stack: Any) -> PerReplica:
        return PerReplica(jnp.asarray(stack)[lax.axis_index(self._name)], local=True)


def _is_bound(axis: str) -> bool:
    try:
        lax.axis_size(axis)
    except NameError:
        return False
    return True


def _as_replica(fn: Callable[..., T], axis: str, /, *args: Any, **kwargs: Any) -> T:
    """Call `fn` as one replica of `axis`. Outside it, every variable has one logical value."""
    if not _is_bound(axis):
        raise ValueError(
            f"This function was transformed with axis_name={axis!r}, so call `apply` under a "
            "`jax.pmap` or `jax.shard_map` with that axis."
        )
    frame = current_frame()
    with context.scope("a replica", strategy=_OwnAxisStrategy(axis)):
        staged = stage(frame, lambda: fn(*args, **kwargs), axis=axis)
    # Nothing says how the caller split its arrays, so any traced one may differ.
    agreement = check_replicas_agree(staged, axis, (), const_differs=is_traced)
    staged.create_from({n: first_replica(v, axis) for n, v in staged.initial_values().items()})

    values = staged.inputs()
    for key, value in values.items():
        if key == STREAM:
            value = branch_stream(split_stream(frame), lax.axis_index(axis))
        elif INITIAL not in key and has_copies(staged.spec(key), staged.frame):
            value = rules.as_stored(staged.spec(key), value, axis)
        values[key] = varying(value, axis)
    outputs = agreement.main(values)
    for position, differs in enumerate(agreement.differing):
        outputs[position] = outputs[position] if differs else _known_equal(outputs[position], axis)
    out, writes = staged.unflatten(outputs)
    writes.pop(STREAM, None)
    for name, value in writes.items():
        if has_copies(staged.spec(name), staged.frame):
            writes[name] = rules.aggregate(staged.spec(name), value, axis)
        else:
            writes[name] = agreement.value_to_keep(name, _known_equal(value, axis))
    staged.commit(writes)
    return out


def _known_equal(value: jax.Array, axis: str) -> jax.Array:
    # The replicas' values are equal, but under `check_vma=True` only a collective proves it to JAX.
    varies = axis in jax.typeof(value).manual_axis_type.varying
    return first_replica(value, axis) if varies else value

"""The replica context: what code written for one replica can ask of the others."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.specs.spec import ReduceOp
from jaxvars._distribute.strategy import Strategy, get_strategy
from jaxvars._distribute.values import PerReplica, map_values
from jaxvars._support.collectives import COMBINERS
from jaxvars._support.convert import as_floats, check_fits, to_jax
from jaxvars._support.errors import user_line
from jaxvars._support.trees import is_array, values_of


class ReplicaContext:
    """One replica's view of a step. `get_replica_context` returns it."""

    def __init__(self, strategy: Strategy, axis: str | None) -> None:
        self._strategy, self._axis = strategy, axis

    @property
    def strategy(self) -> Strategy:
        """The strategy that runs this replica."""
        return self._strategy

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas, over all processes."""
        return self._strategy.num_replicas_in_sync

    @property
    def replica_id_in_sync_group(self) -> jax.Array:
        """This replica's number, from 0. It is traced, since one trace serves all replicas."""
        return jnp.int32(0) if self._axis is None else lax.axis_index(self._axis)

    def all_reduce(self, op: str, value: Any) -> Any:
        """The "sum", "mean", "min" or "max" of a pytree over the replicas, on each of them."""
        self._check_in_sync("all_reduce")
        combine, axis = COMBINERS[ReduceOp(op)].mapped, self._axis
        arrays = jax.tree.map(to_jax, value)
        return arrays if axis is None else combine(arrays, axis)

    def all_gather(self, value: Any, axis: int = 0) -> Any:
        """All replicas' arrays in a pytree, concatenated along `axis`. Scalars give a vector."""
        self._check_in_sync("all_gather")

        def gather(leaf: Any) -> jax.Array:
            array = jnp.atleast_1d(check_fits(leaf))
            if self._axis is None:
                return array
            return lax.all_gather(array, self._axis, axis=axis % array.ndim, tiled=True)

        return jax.tree.map(gather, value)

    def merge_call(
        self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Call `fn(strategy, *args)` in cross-replica context, with the arrays as `PerReplica`.

        Its writes apply once, with no aggregation. Of a `PerReplica` in its result, each replica
        gets its own part.
        """
        if context.current().merging:
            raise RuntimeError("`merge_call` cannot be nested: this is cross-replica context.")
        if self._axis is not None:
            args, kwargs = map_values(
                lambda x: PerReplica(x, local=True) if is_array(x) else x, (args, kwargs)
            )
        with context.scope("merge_call", merging=True):
            out = fn(self._strategy, *args, **(kwargs or {}))
        return map_values(self._strategy._own_part, out)

    def _check_in_sync(self, method: str) -> None:
        if self._strategy.num_async_workers:
            raise ValueError(
                f"`{method}` at {user_line()} cannot run on parameter servers, whose workers do "
                "not wait for each other. Add to a shared variable, or use a MirroredStrategy."
            )


def get_replica_context() -> ReplicaContext | None:
    """The replica context inside `run`, None in cross-replica context, else a single replica's.

    >>> jv.get_replica_context().num_replicas_in_sync
    1
    """
    now, axis = context.current(), current_frame().axis
    if now.merging or (axis is None and now.mesh is not None):
        return None
    return ReplicaContext(get_strategy(), axis)


def global_mean(values: Any, weights: Any = None) -> jax.Array:
    """`sum(weights * values) / sum(weights)` over all replicas, and 0 if the weights sum to 0.

    Use it for a masked loss: replicas then count by their weight, so that value and gradient are
    those of one replica with the whole batch. A value of weight 0 is ignored, even if it is NaN.

    >>> float(jv.global_mean(jnp.array([1.0, 3.0, jnp.nan]), weights=jnp.array([1, 1, 0])))
    2.0
    """
    frame = current_frame()
    # At least float32: a float16 count is inexact past 2,048.
    values = as_floats(values_of(values))
    weights = row_weights(weights, values.shape).astype(values.dtype)
    sums = jnp.stack([(jnp.where(weights == 0, 0, values) * weights).sum(), weights.sum()])
    if frame.axis is not None and not context.current().merging:
        sums = lax.psum(sums, frame.axis)
    total, weight = sums
    mean = jnp.where(weight == 0, 0, total / jnp.where(weight == 0, 1, weight))
    if listener := frame.record.on_global_mean:
        listener((mean, weight))
    return mean


def row_weights(weights: Any, shape: tuple[int, ...]) -> jax.Array:
    """`weights` broadcast to `shape`. Fewer axes align from the left, so a mask covers rows."""
    if weights is None:
        return jnp.ones(shape, bool)
    weights = weights if isinstance(weights, jax.Array) else as_floats(weights)
    padded = (*weights.shape, *[1] * (len(shape) - weights.ndim))
    if len(padded) != len(shape) or any(
        a not in (1, b) for a, b in zip(padded, shape, strict=True)
    ):
        raise ValueError(
            f"Weights of shape {weights.shape} do not fit values of shape {shape}. Give one weight "
            "per value, one per row, or a scalar."
        )
    return jnp.broadcast_to(weights.reshape(padded), shape)

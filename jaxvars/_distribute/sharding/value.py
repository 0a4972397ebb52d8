"""A value of a replica's program, of which each replica may hold only a part."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.sharding import PartitionSpec

from jaxvars._core.specs.placement import MODEL_AXIS
from jaxvars._core.state.blocks import pad
from jaxvars._distribute.uniformity import Spread
from jaxvars._support.convert import widened


class Sparse(NamedTuple):
    """A scalar in every element, plus some rows. The gradient of a lookup has this form."""

    fill: jax.Array
    #: Each is a `scatter-add` equation, with its indices and its updates.
    terms: tuple[tuple[core.JaxprEqn, jax.Array, jax.Array], ...]
    #: Parts of further summands that are equal on all replicas, such as that of a weight penalty.
    shared: tuple[jax.Array, ...] = ()


@dataclasses.dataclass(eq=False)
class Value:
    """One value of a replica's program, in whichever forms are at hand."""

    aval: Any
    #: The name of the replica axis.
    replicas: str
    spread: Spread = Spread.EQUAL
    array: Any = None
    #: This replica's part along `axis`, padded so that all parts have one shape.
    part: Any = None
    axis: int | None = None
    sparse: Sparse | None = None
    #: If a sharded variable is computed from it element by element: that variable's shard axis.
    #: A sum over replicas can then be a reduce-scatter, which gives each only the part it needs.
    needed_axis: int | None = None
    #: If such a reduce-scatter of it follows: its axis. A loop that makes the value does that at
    #: once, and gives this replica's part of the sum, in at least float32, as `total`.
    total_axis: int | None = None
    total: Any = None
    #: The axis that is split over the devices of a replica, where that is known.
    model_axis: int | None = None

    @property
    def differs(self) -> bool:
        """Whether it may differ between replicas, so that none can supply a part of another's."""
        return self.spread is Spread.DIFFERENT

    def whole(self) -> Any:
        if self.array is None:
            self.array = self._gathered(self.part)
        return self.array

    def whole_after(self, other: jax.Array) -> jax.Array:
        """A copy for one use, which cannot be gathered before `other` has been computed.

        XLA would otherwise gather all variables at the start, and keep them for the backward pass.
        """
        first = other[(0,) * other.ndim].real
        # Always false, but XLA cannot tell, so the part seems to depend on `other`.
        never = (first < 0) & (first > 0)
        return self._gathered(jnp.where(never, jnp.zeros((), self.part.dtype), self.part))

    def along(self, axis: int) -> Any:
        if axis == self.axis:
            return self.part
        size, count = self.part_size(axis), lax.axis_size(self.replicas)
        if self.array is not None:
            return lax.dynamic_slice_in_dim(self.padded(axis), self.offset(axis), size, axis)
        swap = functools.partial(lax.all_to_all, split_axis=axis, concat_axis=self.axis, tiled=True)
        return self._unpadded(self._collective(swap, pad(self.part, axis, size * count), axis))

    def reduce_scattered(self, axis: int) -> jax.Array:
        """This replica's part along `axis` of the sum over the replicas."""
        if self.total is not None and axis == self.total_axis:
            return self.total
        scatter = functools.partial(lax.psum_scatter, scatter_dimension=axis, tiled=True)
        return self._collective(scatter, widened(self.padded(axis)), axis)

    def like(self, aval: Any, spread: Spread | None = None) -> Value:
        """What is known of this value, for one that has one leading axis less, or as many."""
        lost = self.aval.ndim - aval.ndim
        axes = {key: getattr(self, key) for key in ("needed_axis", "total_axis", "model_axis")}
        kept: Any = {key: x - lost for key, x in axes.items() if x is not None and x >= lost}
        return Value(aval, self.replicas, self.spread if spread is None else spread, **kept)

    def _gathered(self, part: jax.Array) -> jax.Array:
        assert self.axis is not None
        gather = functools.partial(lax.all_gather, axis=self.axis, tiled=True)
        return self._unpadded(self._collective(gather, part, self.axis))

    def _unpadded(self, array: jax.Array) -> jax.Array:
        assert self.axis is not None
        return lax.slice_in_dim(array, 0, self.aval.shape[self.axis], axis=self.axis)

    def _collective(self, op: Callable[..., jax.Array], x: jax.Array, axis: int) -> jax.Array:
        """`op` over the replicas. Left to itself, XLA would first undo the model's split."""
        over_replicas = functools.partial(op, axis_name=self.replicas)
        if self.model_axis in (None, axis, self.axis):
            return over_replicas(x)
        spec = PartitionSpec(*[None] * (self.model_axis or 0), MODEL_AXIS)
        options: Any = {"in_specs": spec, "out_specs": spec, "check_vma": False}
        return jax.shard_map(over_replicas, axis_names={MODEL_AXIS}, **options)(x)

    def padded(self, axis: int) -> jax.Array:
        return pad(self.whole(), axis, self.part_size(axis) * lax.axis_size(self.replicas))

    def is_padded(self, axis: int) -> bool:
        return self.aval.shape[axis] % lax.axis_size(self.replicas) != 0

    def part_size(self, axis: int) -> int:
        return -(-self.aval.shape[axis] // lax.axis_size(self.replicas))

    def part_shape(self, axis: int) -> tuple[int, ...]:
        shape = self.aval.shape
        return (*shape[:axis], self.part_size(axis), *shape[axis + 1 :])

    def offset(self, axis: int) -> jax.Array:
        return lax.axis_index(self.replicas) * self.part_size(axis)

    def is_real(self, axis: int, shape: tuple[int, ...], position: int) -> jax.Array:
        """False for the padding of the part along `axis`, in an array that has it at `position`."""
        places = self.offset(axis) + lax.broadcasted_iota(int, shape, position)
        return places < self.aval.shape[axis]

    def spans(self, axis: int, other: Value) -> bool:
        """Whether this operand has the `axis` of the result `other`, and is not broadcast."""
        return self.aval.ndim > axis and self.aval.shape[axis] == other.aval.shape[axis]

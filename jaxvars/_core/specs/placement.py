"""Where a variable lies: on which devices, and whether as copies or in shards."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Shape = tuple[int, ...]

#: The name of a mesh's second axis, if it has one. Its devices together make one replica.
MODEL_AXIS = "model"

#: An axis is good to shard along if padding it leaves a variable at most this many times as large.
MAX_PADDING = 1.2


@dataclasses.dataclass(frozen=True, slots=True)
class Placement:
    """A variable is *single* (it has no mesh), *mirrored*, *per-replica* or *sharded*.

    Its *stored* value has the declared shape, after a leading axis of copies if it is per-replica.
    Only that kind changes what a step computes. A mirrored or sharded variable may also be
    *partitioned* over the devices of each replica.
    """

    #: The devices of the strategy that the variable belongs to.
    mesh: Mesh | None = None
    #: Whether each replica keeps a copy of its own, which may differ from the others.
    per_replica: bool = False
    #: Whether sharding was asked for. On one replica, for example, the variable still stays whole.
    sharded: bool = False
    #: The axis along which it is cut into one shard for each replica, or None if it is whole.
    shard_axis: int | None = None
    #: The axis that was asked to be partitioned. It is only if the mesh has a model axis.
    partition: int | None = None
    #: For each leading axis that counts layers: the scope of its `scan_layers`, or "" if the user
    #: scans over it in another way. Such an axis is never the shard axis.
    stacks: tuple[str, ...] = ()

    @property
    def replicas(self) -> int:
        return replica_count(self.mesh)

    @property
    def in_shards(self) -> bool:
        return self.shard_axis is not None

    @property
    def model_axis(self) -> int | None:
        """The axis that is split over the devices of each replica."""
        return self.partition if model_size(self.mesh) > 1 else None

    @property
    def in_parts(self) -> bool:
        """Whether no device has all of it, so that it must never be built on one."""
        return self.in_shards or self.model_axis is not None

    def stored_shape(self, shape: Shape) -> Shape:
        return (self.replicas, *shape) if self.per_replica else shape

    def padded_shape(self, shape: Shape) -> Shape:
        """The stored shape, lengthened along the shard axis so that all shards are equal."""
        if (axis := self.shard_axis) is None:
            return self.stored_shape(shape)
        return (*shape[:axis], shape[axis] + -shape[axis] % self.replicas, *shape[axis + 1 :])

    def first_copy(self, stored: jax.Array) -> jax.Array:
        return stored[0] if self.per_replica else stored

    def all_copies(self, value: jax.Array) -> jax.Array:
        """The stored value in which every copy is `value`."""
        return lax.broadcast(value, (self.replicas,)) if self.per_replica else value

    def sharding(self, leading: int = 0, default: Mesh | None = None) -> NamedSharding | None:
        """JAX's sharding for a stored value that `jax.vmap` has given `leading` more axes.

        A single variable is kept whole on the `default` mesh, or has no sharding if that is None.
        """
        mesh, axis = self.mesh or default, 0 if self.per_replica else self.shard_axis
        axes = (None if x is None else leading + x for x in (axis, self.model_axis))
        return None if mesh is None else sharding(mesh, *axes)

    def __str__(self) -> str:
        if self.mesh is None:
            return "single"
        if self.per_replica:
            return f"per replica x{self.replicas}"
        parts = "" if self.model_axis is None else f", partitioned /{model_size(self.mesh)}"
        return f"{'sharded /' if self.in_shards else 'mirrored x'}{self.replicas}{parts}"


def replica_axis(mesh: Mesh) -> Any:
    """The name of the axis of `mesh` along which the replicas lie."""
    return mesh.axis_names[0]


def replica_count(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.axis_sizes[0]


def model_size(mesh: Mesh | None) -> int:
    """The number of devices in each replica."""
    return 1 if mesh is None or mesh.axis_names[1:] != (MODEL_AXIS,) else mesh.axis_sizes[1]


def sharding(mesh: Mesh, axis: int | None = None, model_axis: int | None = None) -> NamedSharding:
    """Splits an array's `axis` over the replicas, and its `model_axis` over each one's devices."""
    names: dict[int, Any] = {}
    # `jit` reports any split over one device as no split, and a differing spec would recompile.
    if axis is not None and replica_count(mesh) > 1:
        names[axis] = replica_axis(mesh)
    if model_axis is not None:
        names[model_axis] = MODEL_AXIS
    return NamedSharding(mesh, PartitionSpec(*map(names.get, range(max(names, default=-1) + 1))))


def best_shard_axis(shape: Shape, replicas: int, free: Sequence[int]) -> int | None:
    """The first of the `free` axes, unless padding it would add a fifth.

    In that case it is the one that needs the least padding. The first is preferred because lookups
    and scatters address rows.
    """
    shares = {axis: -(-shape[axis] // replicas) / shape[axis] for axis in free}
    if not free or shares[free[0]] * replicas <= MAX_PADDING:
        return next(iter(free), None)
    return min(free, key=shares.__getitem__)

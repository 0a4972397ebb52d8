"""Where a variable lies: on which devices, and whether as copies or in shards."""

import dataclasses
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Placement:
    """A variable is *single* (it has no mesh), *mirrored*, *per-replica* or *sharded*.

    Its *stored* value has the declared shape, after a leading axis of copies if it is per-replica.
    Only that kind changes what a step computes.
    """

    #: The devices of the strategy that the variable belongs to.
    mesh: Mesh | None = None
    #: Whether each replica keeps a copy of its own, which may differ from the others.
    per_replica: bool = False
    #: Whether sharding was asked for. On one replica, for example, the variable still stays whole.
    sharded: bool = False
    #: The axis along which it is cut into one shard for each replica, or None if it is whole.
    shard_axis: int | None = None

    @property
    def replicas(self) -> int:
        return replica_count(self.mesh)

    @property
    def in_shards(self) -> bool:
        return self.shard_axis is not None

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
        return None if mesh is None else sharding(mesh, None if axis is None else leading + axis)

    def __str__(self) -> str:
        if self.mesh is None:
            return "single"
        if self.per_replica:
            return f"per replica x{self.replicas}"
        return f"{'sharded /' if self.in_shards else 'mirrored x'}{self.replicas}"


def replica_axis(mesh: Mesh) -> Any:
    """The name of the axis of `mesh` along which the replicas lie."""
    return mesh.axis_names[0]


def replica_count(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.axis_sizes[0]


def sharding(mesh: Mesh, axis: int | None = None) -> NamedSharding:
    """Splits an array's `axis` over the replicas. With None, each replica gets the whole."""
    # `jit` reports any split over one device as no split, and a differing spec would recompile.
    if axis is None or mesh.size == 1:
        return NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, replica_axis(mesh)))


def best_shard_axis(shape: Shape, replicas: int) -> int:
    """The first axis, whose rows lookups and scatters address, unless padding would add a fifth.

    In that case it is the axis that needs the least padding.
    """
    shares = [-(-length // replicas) / length for length in shape]
    return 0 if shares[0] * replicas <= 1.2 else shares.index(min(shares))

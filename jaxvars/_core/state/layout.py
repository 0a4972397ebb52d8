"""Which array holds each variable of a state, and on which devices it lies."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxvars._core.frames.frame import is_untraced
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.blocks import Block, plan_blocks
from jaxvars._core.support.convert import is_traced
from jaxvars._core.support.hosts import from_first_process, on_key_data, to_devices, to_host


class Layout:
    """The static half of a `State`. `mesh` is where variables of no strategy are kept."""

    def __init__(self, specs: Iterable[Spec], mesh: Mesh | None = None) -> None:
        self.specs = {spec.name: spec for spec in sorted(specs, key=lambda spec: spec.name)}
        self.blocks = tuple(plan_blocks(self.specs.values()))
        self.places = {name: block for block in self.blocks for name in block.index}
        self.mesh = mesh or mesh_of(self.blocks)
        self._contents = (tuple(block.specs for block in self.blocks), self.mesh)
        self._hash = hash(self._contents)
        self._identity = object()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        # `jit` compares layouts on every call. Two that proved equal once share an identity from
        # then on, so that a warm step does no work per variable.
        if not isinstance(other, Layout) or self._hash != other._hash:
            return False
        if self._identity is not other._identity:
            if self._contents != other._contents:
                return False
            self._identity = other._identity = min(self._identity, other._identity, key=id)
        return True

    def __repr__(self) -> str:
        return f"Layout({', '.join(self.specs)})"

    def pack(self, stored: Callable[[str], Any]) -> list[jax.Array]:
        """New arrays, on their devices, that hold each variable's stored value."""
        return [assemble(block, stored, self.mesh) for block in self.blocks]


def assemble(block: Block, stored: Callable[[str], Any], mesh: Mesh | None) -> jax.Array:
    """A block's array. Where processes disagree on the values, the first decides."""
    array = block.join([stored(name) for name in block.index])
    return place(from_first_process(array, block.mesh or mesh), block, mesh)


def mesh_of(blocks: Iterable[Block]) -> Mesh | None:
    return next((block.mesh for block in blocks if block.mesh is not None), None)


def sharding(mesh: Mesh, axis: int | None = None) -> NamedSharding:
    """Splits `axis` over the replicas; with None, gives each the whole."""
    # `jit` reports any split over one device as no split, and a differing spec would recompile.
    if axis is None or mesh.size == 1:
        return NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, mesh.axis_names[0]))


def put(array: Any, where: NamedSharding) -> jax.Array:
    """`array` on the given devices, inside or outside `jit`."""
    if is_traced(array) or not (where.is_fully_addressable or is_untraced()):
        return jax.lax.with_sharding_constraint(array, where)
    return to_devices(array, where)


def sharding_of(block: Block, ndim: int, mesh: Mesh | None) -> NamedSharding | None:
    """Where a block's array of `ndim` axes belongs: with its strategy, or else on `mesh`."""
    mesh = block.mesh or mesh
    axis = None if block.axis is None else block.axis + ndim - len(block.shape)
    return None if mesh is None else sharding(mesh, axis)


def place(array: Any, block: Block, mesh: Mesh | None) -> jax.Array:
    """A block's array, where it belongs."""
    where = sharding_of(block, array.ndim, mesh)
    if where is None:  # For large arrays, `device_put` is several times faster than `jnp.asarray`.
        return jax.device_put(array) if isinstance(array, np.ndarray) else array
    return put(array, where)


def place_like(new: Any, old: jax.Array) -> jax.Array:
    """`new` where `old` lies, so that a function compiled for `old` accepts it."""
    if old.committed:
        return to_devices(new, old.sharding)
    return jax.device_put(new) if isinstance(new, np.ndarray) else uncommitted(new)


def uncommitted(array: Any) -> jax.Array:
    """`array`, free to follow other operands to any device."""
    if is_traced(array) or not getattr(array, "committed", False):
        return jnp.asarray(array)
    return on_key_data(lambda data: jnp.asarray(to_host(data)), array)


def portable(array: Any, mesh: Mesh | None) -> Any:
    """`array`, fit to be used on `mesh`. It stays on the host, or on that mesh, if it is there."""
    if isinstance(array, np.ndarray) or is_traced(array):
        return array
    return array if getattr(array.sharding, "mesh", False) == mesh else uncommitted(array)


def export(block: Block, array: jax.Array, name: str, target: Spec) -> Any:
    """A variable's stored value, for the block of `target`. Shards stay where they are, if apt."""
    if block.sharded and target.sharded and block.mesh == target.mesh:
        return array
    if block.sharded and not is_traced(array):
        return block.unpad(to_host(array))
    return uncommitted(block.read(array, name))


def replace_array(new: jax.Array, old: jax.Array, block: Block, mesh: Mesh | None) -> jax.Array:
    """`new`, placed to take over from `old` as the array of `block`."""
    if is_traced(new) or is_traced(old):
        return place(new, block, mesh)
    return place_like(new, old)

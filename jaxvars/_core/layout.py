"""Which array holds each variable of a state, and on which devices it lies."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxvars._core.convert import is_key, is_traced
from jaxvars._core.packing import Block, plan_blocks
from jaxvars._core.spec import Spec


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

    def pack(self, stored: Callable[[str], jax.Array]) -> list[jax.Array]:
        """New arrays, on their devices, that hold each variable's stored value."""
        return [
            place(block.join([stored(name) for name in block.index]), block, self.mesh)
            for block in self.blocks
        ]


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
    if is_traced(array):
        return jax.lax.with_sharding_constraint(array, where)
    return jax.device_put(array, where)


def place(array: jax.Array, block: Block, mesh: Mesh | None) -> jax.Array:
    """A block's array on its strategy's devices, or else on those of `mesh`."""
    mesh = block.mesh or mesh
    if mesh is None:
        return array
    return put(array, sharding(mesh, array.ndim - len(block.shape) if block.per_replica else None))


def place_like(new: jax.Array, old: jax.Array) -> jax.Array:
    """`new` where `old` lies, so that a function compiled for `old` accepts it."""
    if old.committed:
        return jax.device_put(new, old.sharding)
    return uncommitted(new)


def uncommitted(array: jax.Array) -> jax.Array:
    """`array`, free to follow other operands to any device."""
    if is_traced(array) or not array.committed:
        return array
    if is_key(array.dtype):
        data = uncommitted(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return jnp.asarray(np.asarray(array))


def replace_array(new: jax.Array, old: jax.Array, block: Block, mesh: Mesh | None) -> jax.Array:
    """`new`, placed to take over from `old` as the array of `block`."""
    if is_traced(new) or is_traced(old):
        return place(new, block, mesh)
    return place_like(new, old)

"""Which array holds each variable of a state."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.blocks import Block, plan_blocks
from jaxvars._core.state.moving import place
from jaxvars._support.hosts import from_first_process


class Layout:
    """The static half of a `State`. `mesh` is where variables of no strategy are kept."""

    def __init__(self, specs: Iterable[Spec], mesh: Mesh | None = None) -> None:
        self.specs = {spec.name: spec for spec in sorted(specs, key=lambda spec: spec.name)}
        self.blocks = tuple(plan_blocks(self.specs.values()))
        self.places = {name: block for block in self.blocks for name in block.index}
        self.mesh = mesh or mesh_of(self.blocks)
        #: The slots and averages that start from other variables.
        self.with_start = [spec for spec in self.specs.values() if spec.start]
        self._contents = (tuple(block.specs for block in self.blocks), self.mesh)
        self._hash = hash(self._contents)
        self._identity = object()
        #: Who has used each default name. It serves only errors, so it is not compared.
        self.owners: Mapping[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "owners": {}}  # They are objects of this process.

    def with_owners(self, owners: Mapping[str, Any]) -> "Layout":
        """An equal layout that remembers `owners`."""
        if owners == self.owners:
            return self
        layout = copy.copy(self)
        layout.owners = dict(owners)
        return layout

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
    return place(from_first_process(array, block.placement.mesh or mesh), block, mesh)


def mesh_of(placed: Iterable[Block | Spec]) -> Mesh | None:
    """The devices of the first that belongs to a strategy."""
    return next((x.placement.mesh for x in placed if x.placement.mesh is not None), None)

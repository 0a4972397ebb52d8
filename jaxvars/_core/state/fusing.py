"""Joining small variables' arrays, so that one collective and one update serve them all."""

import copy
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Self

import jax
import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.blocks import Block, plan_blocks

Arrays = dict[str, jax.Array]


class Fuser:
    """Converts between one array per variable and one per block, keyed by its first variable.

    With `fuse=False`, each variable has a block to itself, so nothing is joined.
    """

    def __init__(self, specs: Iterable[Spec], *, fuse: bool = True) -> None:
        # Replica-local variables stay apart, or the mirrored ones would seem to differ by replica.
        kinds: dict[Hashable, list[Spec]] = {}
        for spec in specs:
            kind = spec.synchronization if fuse else spec.name
            kinds.setdefault(kind, []).append(spec.placed(None))
        blocks = (block for group in kinds.values() for block in plan_blocks(group))
        self.blocks: dict[str, Block] = {block.specs[0].name: block for block in blocks}

    def without(self, names: Container[str]) -> Self:
        """A fuser for all variables but these, each of which has a block to itself."""
        rest = copy.copy(self)
        rest.blocks = {key: block for key, block in self.blocks.items() if key not in names}
        return rest

    def join(self, arrays: Mapping[str, jax.Array]) -> Arrays:
        return {
            key: block.join([arrays[name] for name in block.index]) if block.packed else arrays[key]
            for key, block in self.blocks.items()
        }

    def masks(self, selects: Callable[[str], bool]) -> dict[str, bool | np.ndarray]:
        """For each block: whether `selects` holds for its variables, or for which elements."""
        masks: dict[str, bool | np.ndarray] = {}
        for key, block in self.blocks.items():
            flags, sizes = [bool(selects(name)) for name in block.index], np.diff(block.starts)
            masks[key] = np.repeat(flags, sizes) if len(set(flags)) > 1 else flags[0]
        return masks

    def split(self, joined: Mapping[str, jax.Array], *, rejoined: bool = True) -> Arrays:
        """The inverse of `join`. `rejoined` says that the parts will only be joined again."""
        arrays = {}
        for key, block in self.blocks.items():
            split = block.split if rejoined else block.unpack
            parts = split(joined[key]) if block.packed else [joined[key]]
            for spec, part in zip(block.specs, parts, strict=True):
                arrays[spec.name] = part.reshape(spec.shape) if block.packed else part
        return arrays

"""Joining small variables' arrays, so that one collective and one update serve them all."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from jaxvars._core.specs.modes import Synchronization
from jaxvars._core.state.blocks import Block, plan_blocks
from jaxvars._core.variables.variable import Variable

Arrays = dict[str, jax.Array]


class Fuser:
    """Converts between one array per variable and one per block, keyed by its first variable."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        # Replica-local variables stay apart, or the mirrored ones would seem to differ by replica.
        kinds: dict[Synchronization, list[Variable]] = {}
        for variable in variables:
            kinds.setdefault(variable.synchronization, []).append(variable)
        self.blocks: dict[str, Block] = {
            block.specs[0].name: block
            for kind in kinds.values()
            for block in plan_blocks(dataclasses.replace(v._spec, mesh=None) for v in kind)
        }

    def join(self, arrays: Mapping[str, jax.Array]) -> Arrays:
        return {
            key: block.join([arrays[name] for name in block.index]) if block.packed else arrays[key]
            for key, block in self.blocks.items()
        }

    def split(self, joined: Mapping[str, jax.Array], *, rejoined: bool = True) -> Arrays:
        """The inverse of `join`. `rejoined` says that the parts will only be joined again."""
        arrays = {}
        for key, block in self.blocks.items():
            split = block.split if rejoined else block.unpack
            parts = split(joined[key]) if block.packed else [joined[key]]
            for spec, part in zip(block.specs, parts, strict=True):
                arrays[spec.name] = part.reshape(spec.shape)
        return arrays

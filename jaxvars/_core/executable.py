"""Running a staged function directly on a store's blocks."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._core.compiling import compile_once
from jaxvars._core.frame import first_copy
from jaxvars._core.layout import mesh_of, place, sharding
from jaxvars._core.packing import Block, Buffers
from jaxvars._core.program import all_equations
from jaxvars._core.staging import INITIAL, Staged


class Executable:
    """A staged function bound to blocks, so that a call does no work per variable."""

    def __init__(self, staged: Staged, places: Mapping[str, Block], *, jit: bool) -> None:
        program, writes, count = staged.main, tuple(staged.writes), staged.skeleton.count
        specs = {key: staged.spec(key) for key in (*program.keys, *writes)}
        places = {spec.name: places[spec.name] for spec in specs.values()}
        blocks = self._blocks = tuple(dict.fromkeys(places.values()))
        written = self._written = tuple(dict.fromkeys(places[name] for name in writes))
        mesh = staged.frame.notes.get(("mesh", None)) or mesh_of(blocks)
        self.writes = frozenset(writes)
        self._skeleton = staged.skeleton
        self._may_fail = any("callback" in e.primitive.name for e in all_equations(program.jaxpr))
        self._consts = [jnp.asarray(const) for const in program.consts]
        # Variables of no strategy move to the devices of the step that uses them.
        self._visitors = [block for block in blocks if mesh is not None and block.mesh is None]
        self._destination = None if mesh is None else sharding(mesh)
        program = program.with_consts(())

        def step(arrays: Sequence[Any], consts: Sequence[Any], args: Sequence[Any]) -> Any:
            buffers = Buffers(places, dict(zip(blocks, arrays, strict=True)))
            values = {}
            for key in program.keys:
                stored = buffers.original(specs[key].name)
                values[key] = first_copy(specs[key], stored) if INITIAL in key else stored
            outputs = program.with_consts(consts)(values, args)
            buffers.written = dict(zip(writes, outputs[count:], strict=True))
            new = buffers.flush()
            return outputs[:count], [place(new[block], block, mesh) for block in written]

        contents = tuple(block.specs for block in blocks)
        binding = (tuple(program.keys), tuple(program.positions), writes, contents, mesh)
        self._step = compile_once(step, program.jaxpr, binding) if jit else step

    def __call__(
        self, arrays: MutableMapping[Block, jax.Array], args: Sequence[Any] = ()
    ) -> tuple[Any, dict[Block, jax.Array]]:
        """The function's result, and the new array of each block that it wrote."""
        for block in self._visitors:
            if arrays[block].sharding != self._destination:
                arrays[block] = jax.device_put(arrays[block], self._destination)
        outputs, new = self._step(
            [arrays[block] for block in self._blocks], self._consts, tuple(args)
        )
        if self._may_fail:  # A callback's error surfaces late, and must not end up in the store.
            jax.block_until_ready((outputs, new))
        return self._skeleton.fill(outputs), dict(zip(self._written, new, strict=True))

"""Running the programs of a staged function in a root frame: its step, and its initial values."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxvars._core.frames.staging import INITIAL, Staged
from jaxvars._core.specs.placement import sharding
from jaxvars._core.state.blocks import Block, Buffers
from jaxvars._core.state.coded import check_finite
from jaxvars._core.state.layout import mesh_of
from jaxvars._core.state.moving import place, place_like, portable, uncommitted
from jaxvars._ir.compiling import compile_once
from jaxvars._ir.program import Program, is_ref, one_by_one
from jaxvars._ir.walk import all_equations
from jaxvars._rewrites.order import with_nans_kept
from jaxvars._support.convert import check_fits, is_traced
from jaxvars._support.hosts import from_first_process, to_devices


class Executable:
    """A staged function bound to blocks, so that a call does no work per variable."""

    def __init__(
        self, staged: Staged, places: Mapping[str, Block], *, jit: bool, donate: bool = False
    ) -> None:
        program, writes, count = staged.main, tuple(staged.writes), staged.skeleton.count
        specs = {key: staged.spec(key) for key in (*program.keys, *writes)}
        places = {spec.name: places[spec.name] for spec in specs.values()}
        written = self._written = tuple(dict.fromkeys(places[name] for name in writes))
        blocks = self._blocks = tuple(dict.fromkeys([*written, *places.values()]))
        mesh = staged.frame.record.mesh or mesh_of(blocks)
        self.writes = frozenset(writes)
        self._skeleton, self._used = staged.skeleton, program.positions
        # A callback's error surfaces late, and must not end up in the store. And XLA can deadlock
        # when many steps with collectives queue up on CPU devices.
        self._waits = any("callback" in e.primitive.name for e in all_equations(program.jaxpr)) or (
            mesh is not None and mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"
        )
        program = program.with_consts([_as_input(x, mesh) for x in program.consts])
        # Variables of no strategy are copied to the step's devices, once for each value they take.
        # For the position of each such block, this has its last value and the copy of that.
        self._copies: dict[int, tuple[Any, Any]] = {
            position: (None, None)
            for position, block in enumerate(blocks)
            if mesh is not None and block.placement.mesh is None
        }
        self._mesh = mesh
        self._destination = None if mesh is None else sharding(mesh)

        is_split = any(spec.placement.in_parts for spec in specs.values())

        def step(program: Program, old: list[Any], others: list[Any], args: Sequence[Any]) -> Any:
            buffers = Buffers(places, dict(zip(blocks, old + others, strict=True)))
            values = {}
            for key in program.keys:
                stored = buffers.original(specs[key].name)
                values[key] = specs[key].placement.first_copy(stored) if INITIAL in key else stored
            if is_split:
                program = dataclasses.replace(program, jaxpr=with_nans_kept(program.jaxpr))
            outputs = program(values, args)
            buffers.written = dict(zip(writes, outputs[count:], strict=True))
            new = buffers.flush()
            return outputs[:count], [place(new[block], block, mesh) for block in written]

        binding = (writes, tuple(block.specs for block in blocks), mesh)
        self._step: Callable[..., Any] = partial(step, program)
        if jit:
            self._step = compile_once(step, program, binding, donate=donate)

    def __call__(
        self, arrays: Mapping[Block, jax.Array], args: Sequence[Any] = ()
    ) -> tuple[Any, dict[Block, jax.Array]]:
        """The function's result, and the new array of each block that it wrote."""
        for position in self._used:
            check_fits(args[position])
        inputs = [arrays[block] for block in self._blocks]
        for position, (source, moved) in self._copies.items():
            if inputs[position].sharding == self._destination:
                continue
            if source is not inputs[position]:
                moved = from_first_process(inputs[position], self._mesh)
                moved = to_devices(moved, self._destination)  # type: ignore[arg-type]
                self._copies[position] = (inputs[position], moved)
            inputs[position] = moved
        count = len(self._written)
        try:
            outputs, results = self._step(inputs[:count], inputs[count:], tuple(args))
            if self._waits and (results or outputs):  # One program's arrays are ready together.
                (results or outputs)[0].block_until_ready()
        except BaseException as error:
            if lost := [name for x in self._blocks if arrays[x].is_deleted() for name in x.index]:
                error.add_note(describe_loss(lost))
            raise
        new = dict(zip(self._written, results, strict=True))
        if self._destination is None:  # Sharded arguments must not move the variables.
            for block, array in new.items():
                if array.sharding != arrays[block].sharding:
                    new[block] = place_like(array, arrays[block])
        return self._skeleton.fill(outputs), new


def _as_input(const: Any, mesh: Mesh | None) -> Any:
    if is_ref(const):
        return const
    return jnp.asarray(const) if mesh is None else portable(jnp.asarray(const), mesh)


def describe_loss(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return (
        f"The store has lost the values of {list(names[:5])}{more}: a function with donate=True "
        "failed after it had taken over their memory. Restore a checkpoint into the store, or "
        "clear it."
    )


def stored_initial_values(staged: Staged, args: Sequence[Any] = ()) -> dict[str, Any]:
    """The first stored value of each variable that a function staged in a root frame creates."""
    specs, saved = staged.frame.created, staged.frame.root.saved
    values = {name: saved[name](spec) for name, spec in specs.items() if name in saved}
    sharded = [name for name in specs if name not in values and specs[name].placement.in_parts]
    whole = [name for name in specs if name not in values and not specs[name].placement.in_parts]
    for name, value in staged.initial_values(*args, names=whole).items():
        values[name] = specs[name].placement.all_copies(uncommitted(value))
    programs = one_by_one(staged.initializer(sharded)) if sharded else ()
    for name, program in zip(sharded, programs, strict=True):
        inputs = program.inputs(staged.inputs(program.keys), args)
        values[name] = _in_parts(program, inputs, Block([specs[name]]))
    for name in (*whole, *sharded):
        check_finite(specs[name], values[name])
    return values


def _in_parts(program: Program, inputs: Sequence[Any], block: Block) -> jax.Array:
    """A sharded variable's initial value, of which each device computes only its own part."""
    (spec,), mesh = block.specs, block.placement.mesh
    # An input as large as the variable, such as a value from NumPy, must not go to a device whole.
    large = tuple(np.shape(x) == spec.shape and not is_traced(x) for x in inputs)

    def prepare(x: Any, is_large: bool) -> Any:
        if is_traced(x) or not hasattr(x, "shape"):
            return x
        x = from_first_process(x, mesh)
        return place(block.join([x]), block, None) if is_large else portable(x, mesh)

    def compute(program: Program, inputs: Sequence[jax.Array]) -> jax.Array:
        inputs = [block.unpad(x) if cut else x for x, cut in zip(inputs, large, strict=True)]
        return place(block.join(program({}, inputs)), block, None)

    # Without the variables' names, so that all variables of one shape share a compilation.
    nameless = Program(program.jaxpr, [], [], list(range(len(inputs))))
    compiled = compile_once(compute, nameless, (large, spec.shape, block.placement))
    return compiled(list(map(prepare, inputs, large)))

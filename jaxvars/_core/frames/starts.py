"""The values with which new variables enter a state or a store."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxvars._core.frames.staging import Staged
from jaxvars._core.jaxprs.compiling import compile_once
from jaxvars._core.jaxprs.program import Program, one_by_one
from jaxvars._core.state.blocks import Block
from jaxvars._core.state.moving import place, portable, uncommitted
from jaxvars._core.support.convert import is_traced
from jaxvars._core.support.hosts import from_first_process


def stored_starts(staged: Staged, args: Sequence[Any] = ()) -> dict[str, Any]:
    """The first stored value of each variable that a function staged in a root frame creates."""
    specs, saved = staged.frame.created, staged.frame.root.saved
    values = {name: saved[name](spec) for name, spec in specs.items() if name in saved}
    sharded = [name for name in specs if name not in values and specs[name].placement.in_shards]
    whole = [name for name in specs if name not in values and not specs[name].placement.in_shards]
    for name, value in staged.initial_values(*args, names=whole).items():
        values[name] = specs[name].placement.all_copies(uncommitted(value))
    programs = one_by_one(staged.initializer(sharded)) if sharded else ()
    for name, program in zip(sharded, programs, strict=True):
        inputs = program.inputs(staged.inputs(program.keys), args)
        values[name] = _in_shards(program, inputs, Block([specs[name]]))
    return values


def _in_shards(program: Program, inputs: Sequence[Any], block: Block) -> jax.Array:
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
    compiled = compile_once(compute, nameless, (large, spec.shape, mesh))
    return compiled(list(map(prepare, inputs, large)))

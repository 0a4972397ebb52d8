"""Running a function on every replica of a mesh, as one `shard_map`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.staging import INITIAL, Staged, Values, stage
from jaxvars._core.specs.placement import model_size, replica_axis, replica_count
from jaxvars._core.state.blocks import Block, pad
from jaxvars._core.variables.keys import branch_stream, split_stream
from jaxvars._distribute.agreement import (
    check_replicas_agree,
    check_shared_refs_unwritten,
    input_spreads,
)
from jaxvars._distribute.axis_use import names_axis
from jaxvars._distribute.sharding.step import keep_layers_whole, run_step
from jaxvars._distribute.values import PerReplica, is_value, map_values
from jaxvars._ir import walk
from jaxvars._ir.program import Program
from jaxvars._ir.propagate import reached
from jaxvars._support.collectives import first_replica
from jaxvars._support.convert import check_fits
from jaxvars._support.trees import is_array, partition


def replicate(mesh: Mesh, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `fn` on each replica, and return its arrays as `PerReplica` values."""
    frame, axis = current_frame(), replica_axis(mesh)
    reachable = frame.is_current()
    operands, skeleton = partition(
        (args, kwargs), lambda leaf: isinstance(leaf, PerReplica) or is_array(leaf), is_value
    )
    for operand in operands:
        if isinstance(operand, PerReplica):
            check_replica_count(operand, replica_count(mesh))
    split = [isinstance(operand, PerReplica) for operand in operands]

    def call(*arrays: jax.Array) -> Any:
        shared = {id(x) for x, is_split in zip(arrays, split, strict=True) if not is_split}
        current_frame().record.shared_arguments = shared
        args, kwargs = skeleton.fill(arrays)
        return fn(*args, **kwargs)

    # Staged inside a `shard_map` that is only traced, so that `fn` sees the axis and the types that
    # it will run with. The real one needs to know first which variables go in and out.
    found: list[Staged] = []

    def probe(arrays: Sequence[jax.Array]) -> None:
        options = {"axis": axis, "mesh": mesh}
        found.append(stage(frame, call, arrays, keep_handles=True, reachable=reachable, **options))

    jax.eval_shape(lambda: _shard_map(mesh, probe, operands))
    (staged,) = found
    # Only these go in, so that an enclosing function can tell which of its own arguments are used.
    used = {position: check_fits(operands[position]) for position in staged.main.positions}
    check_shared_refs_unwritten(staged.main)
    agreement = check_replicas_agree(staged, axis, split, const_differs=lambda const: False)
    staged = dataclasses.replace(staged, main=agreement.main)
    keep_layers_whole(staged)
    staged.create_from(_initial_values(staged, mesh, operands))

    values: dict[str, Any] = staged.inputs()
    specs = {key: staged.spec(key) for key in (*values, *staged.writes) if INITIAL not in key}
    blocks = {key: Block([spec]) for key, spec in specs.items() if spec.placement.in_shards}
    for key, value in values.items():
        if key in blocks:
            values[key] = PerReplica(_as_shards(value, blocks[key]))
        elif key in specs and specs[key].placement.per_replica:
            values[key] = PerReplica(value)
    if STREAM in staged.writes:
        values[STREAM] = split_stream(frame)
    count, kept = staged.skeleton.count, [name for name in staged.writes if name != STREAM]

    def step(inputs: Any) -> tuple[Any, Any]:
        consts, values, arrays = inputs
        if STREAM in values:
            values[STREAM] = branch_stream(values[STREAM], lax.axis_index(axis))
        program = staged.main.with_consts(consts)
        if blocks or model_size(mesh) > 1:
            spreads = input_spreads(staged, program, split, const_differs=lambda const: False)
            outputs = run_step(staged, program.inputs(values, arrays), spreads, mesh)
        else:
            outputs = program(values, arrays)
        writes = staged.unflatten(outputs)[1]
        own = {x: writes[x] for x in kept if x in blocks or specs[x].placement.per_replica}
        shared = {x: agreement.value_to_keep(x, writes[x]) for x in kept if x not in own}
        return (outputs[:count], own), shared

    (outputs, own), shared = _shard_map(mesh, step, (staged.main.consts, values, used))
    own = {name: _from_shards(x, blocks[name]) if name in blocks else x for name, x in own.items()}
    staged.commit({name: own[name] if name in own else shared[name] for name in kept})
    return staged.skeleton.fill([PerReplica(output) for output in outputs])


def _as_shards(value: jax.Array, block: Block) -> jax.Array:
    """The stack of the replicas' parts of a sharded variable. No data moves."""
    axis, shape = block.placement.shard_axis or 0, block.shape
    padded = pad(value, axis, shape[axis])
    parts = padded.reshape(*shape[:axis], block.placement.replicas, -1, *shape[axis + 1 :])
    return jnp.moveaxis(parts, axis, 0)


def _from_shards(parts: jax.Array, block: Block) -> jax.Array:
    return block.unpad(jnp.moveaxis(parts, 0, block.placement.shard_axis or 0).reshape(block.shape))


def check_replica_count(value: PerReplica, replicas: int) -> None:
    if jnp.shape(value._array)[:1] != (replicas,):
        raise ValueError(
            f"A PerReplica value of stacked shape {jnp.shape(value._array)} was given to a "
            f"strategy with {replicas} replica(s). Distribute it with the strategy that uses it."
        )


def _shard_map(mesh: Mesh, fn: Callable[[Any], Any], inputs: Any) -> Any:
    """`fn(inputs)` on each replica, which sees its own part of each `PerReplica` in them.

    `fn` returns None or a pair of pytrees: its own results, which are stacked, and shared ones.
    """
    split, whole = PartitionSpec(replica_axis(mesh)), PartitionSpec()

    def body(inputs: Any) -> Any:
        local = map_values(lambda x: x._array[0] if isinstance(x, PerReplica) else x, inputs)
        own, shared = fn(local) or ((), ())
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), own), shared

    specs = map_values(lambda x: split if isinstance(x, PerReplica) else whole, inputs)
    # The model axis, if there is one, is left to XLA.
    options: Any = {"mesh": mesh, "axis_names": {replica_axis(mesh)}, "check_vma": False}
    mapped = jax.shard_map(body, in_specs=(specs,), out_specs=(split, whole), **options)
    # Outside `jit`, `shard_map` would compile each operation by itself. Inside, this costs nothing.
    return jax.jit(mapped)(inputs)


def _initial_values(staged: Staged, mesh: Mesh, operands: Sequence[Any]) -> Values:
    """Replica 0's initial value for each variable that the step creates."""
    names, axis = list(staged.frame.initials), replica_axis(mesh)
    if not names:
        return {}
    bound = _needs_replicas(staged.initializer(names), axis)
    # Compiling hundreds of random initializers as one program takes a hundred times longer than
    # evaluating them one by one, so only those that must go through `shard_map` do.
    free = [name for name, is_bound in zip(names, bound, strict=True) if not is_bound]
    program = staged.initializer(free)
    values = dict(zip(free, program(staged.inputs(program.keys)), strict=True))
    if rest := [name for name in names if name not in values]:
        program = staged.initializer(rest)

        def compute(inputs: Any) -> tuple[Any, Any]:
            consts, reads, arrays = inputs
            outputs = program.with_consts(consts)(reads, arrays)
            return (), [first_replica(jnp.asarray(output), axis) for output in outputs]

        inputs = (program.consts, staged.inputs(program.keys), operands)
        values.update(zip(rest, _shard_map(mesh, compute, inputs)[1], strict=True))
    return values


def _needs_replicas(program: Program, axis: str) -> list[bool]:
    """For each output, whether it depends on an argument or on an operation tied to the mesh."""
    jaxpr = program.jaxpr
    is_argument = [False] * (len(jaxpr.invars) - len(program.positions))
    is_argument += [True] * len(program.positions)

    def is_tied(eqn: Any) -> bool:
        shardings = (var.aval.sharding for var in eqn.outvars if hasattr(var.aval, "sharding"))
        on_mesh = any(sharding.mesh.manual_axes for sharding in shardings)
        inner = (e for body in walk.bodies(eqn) for e in body.eqns)
        return on_mesh or names_axis(eqn, axis) or any(map(is_tied, inner))

    return reached(jaxpr, is_argument, lambda eqn, is_bound: is_bound or is_tied(eqn))

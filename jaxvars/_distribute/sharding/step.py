"""One replica's step, on the parts that it has of sharded and partitioned variables."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend import core
from jax.sharding import Mesh, PartitionSpec

from jaxvars._core.frames.staging import INITIAL, Staged
from jaxvars._core.specs.placement import (
    MAX_PADDING,
    MODEL_AXIS,
    Placement,
    model_size,
    replica_axis,
)
from jaxvars._distribute.sharding.evaluate import run_on_shards
from jaxvars._distribute.sharding.model_axis import run_guarded
from jaxvars._distribute.sharding.value import Value
from jaxvars._distribute.uniformity import Spread
from jaxvars._ir import walk
from jaxvars._ir.propagate import Analysis


def run_step(staged: Staged, inputs: Sequence[Any], spreads: Sequence[Spread], mesh: Mesh) -> Any:
    """The flat outputs of `staged.main`. A sharded variable goes in and out as a part."""
    main, axis = staged.main, replica_axis(mesh)
    read = main.by_input(lambda key: None if INITIAL in key else staged.spec(key).placement)
    written = [*[None] * staged.skeleton.count, *(staged.spec(x).placement for x in staged.writes)]

    def pinned(array: Any, where: Placement | None) -> Any:
        """Or XLA may split a packed array over the model axis, and move its pieces about."""
        if where is None or model_size(mesh) == 1:
            return array
        names = [] if where.model_axis is None else [*[None] * where.model_axis, MODEL_AXIS]
        return lax.with_sharding_constraint(array, PartitionSpec(*names))

    def described(atom: Any, where: Placement | None) -> Value:
        if where is None:
            return Value(atom.aval, axis)
        return Value(atom.aval, axis, needed_axis=where.shard_axis, model_axis=where.model_axis)

    def evaluate(*arrays: Any) -> list[Any]:
        values = []
        for var, array, spread, where in zip(main.jaxpr.invars, arrays, spreads, read, strict=True):
            value, array = described(var, where), pinned(array, where)
            forms = {"array": array} if value.needed_axis is None else {"part": array}
            values.append(
                dataclasses.replace(value, spread=spread, axis=value.needed_axis, **forms)
            )
        wanted = list(map(described, main.jaxpr.outvars, written))
        results = run_on_shards(walk.Body(main.jaxpr, (), ()), values, wanted, axis)
        return [
            pinned(x.whole() if use.needed_axis is None else x.along(use.needed_axis), where)
            for x, use, where in zip(results, wanted, written, strict=True)
        ]

    if model_size(mesh) == 1:
        return evaluate(*inputs)
    is_part = [where is not None and where.in_shards for where in read]
    given = [Spread.DIFFERENT if part else x for x, part in zip(spreads, is_part, strict=True)]
    return run_guarded(evaluate, inputs, given, axis)


def keep_layers_whole(staged: Staged) -> None:
    """Cut the new variables that the step scans over along another axis than their layers.

    One that has no other axis to cut without much padding stays as it is.
    """
    created, main = staged.frame.created, staged.main
    if not any(spec.placement.shard_axis == 0 for spec in created.values()):
        return
    scanned = _Scanned()
    scanned.propagate(main.jaxpr, main.by_input(lambda key: key))
    for name, spec in created.items():
        owner = staged.frame.known()[spec.beside or name]
        is_alike = owner.plain.shape == spec.plain.shape and owner.shape[:1] == spec.shape[:1]
        is_stack = owner.name in scanned.found and is_alike and len(spec.shape) > 1
        if is_stack and spec.placement.shard_axis == 0:
            other = spec.placed(spec.placement.mesh, stacks=("",))
            padded = math.prod(other.placement.padded_shape(spec.shape))
            if other.placement.in_shards and padded <= MAX_PADDING * spec.size:
                created[name] = other


class _Scanned(Analysis[str | None]):
    """Finds the named inputs whose rows a scan runs over."""

    nothing = None

    def __init__(self) -> None:
        super().__init__()
        self.found: set[str] = set()

    def transfer(self, eqn: core.JaxprEqn, inputs: list[str | None]) -> Sequence[str | None]:
        match any(inputs) and walk.opened(eqn):
            case walk.Call(body):
                self.propagate(body.jaxpr, inputs)
            case walk.Loop(body, carry, None):
                self.found.update(filter(None, inputs[carry.stop :]))
                self.propagate(
                    body.jaxpr, [*inputs[: carry.stop], *(None for _ in inputs[carry.stop :])]
                )
        return (
            inputs
            if eqn.primitive.name in ("convert_element_type", "copy", "stop_gradient")
            else ()
        )

"""Checks at run time. One that raises does so on every replica, so that none is left waiting."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxvars._api import Synchronization
from jaxvars._inner import STREAM, Frame, Spec, mesh_of, replica_axis, stage
from jaxvars._support.collectives import first_replica
from jaxvars._support.matching import Match
from jaxvars.debug._probes import Clock, P, Step, T, copies, replica_id, selected, wrap


def check_finite(fn: Callable[P, T], match: Match = None, *, step: Step = None) -> Callable[P, T]:
    """Raise if a call of `fn` makes a variable NaN or infinite, naming the first that it wrote.

    An element that was not finite before the call does not count. The error is JAX's
    `JaxRuntimeError`, and its last line names the variable, the step and the replicas. The keywords
    are those of `watch`.
    """
    clock = Clock(step)

    def around(frame: Frame, call: Callable[[], T]) -> T:
        staged = stage(frame, call, keep_handles=True)
        staged.create()
        names = {spec.name for spec in selected(frame, match)}
        specs = [staged.spec(name) for name in staged.writes if name in names]
        specs = [spec for spec in specs if jnp.issubdtype(spec.plain.dtype, jnp.inexact)]
        before = [jnp.isfinite(copies(frame, spec)) for spec in specs]
        out, writes = staged(staged.inputs())
        staged.commit(writes)
        spoilt = [
            was & ~jnp.isfinite(copies(frame, s)) for s, was in zip(specs, before, strict=True)
        ]
        flags = [_from_all(frame, x.any(tuple(range(1, x.ndim)))) for x in spoilt]
        _raise_for_first(frame, specs, flags, clock, FloatingPointError, "became NaN or infinite")
        return out

    return wrap(fn, around)


def check_mirrored(fn: Callable[P, T], match: Match = None, *, step: Step = None) -> Callable[P, T]:
    """Raise if, after a call of `fn`, a mirrored variable's bits are not replica 0's everywhere.

    The trace-time check cannot see processes that pass different plain arguments, or faulty
    hardware. This compares the devices' own copies. It raises as `check_finite` does.
    """
    clock = Clock(step)

    def around(frame: Frame, call: Callable[[], T]) -> T:
        out = call()
        specs = [spec for spec in selected(frame, match) if _is_mirrored(frame, spec)]
        flags = []
        for spec in specs:
            mesh: Any = spec.placement.mesh
            axis = frame.axis or replica_axis(mesh)
            compare: Any = functools.partial(_differs_from_first, axis=axis)
            if frame.axis is None:
                whole: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec()}
                compare = jax.jit(jax.shard_map(compare, mesh=mesh, check_vma=False, **whole))
            flags.append(compare(copies(frame, spec)))
        _raise_for_first(frame, specs, flags, clock, ValueError, "differs from replica 0's copy")
        return out

    return wrap(fn, around)


def _is_mirrored(frame: Frame, spec: Spec) -> bool:
    one_value = spec.synchronization is not Synchronization.ON_READ and spec.name != STREAM
    return one_value and not spec.placement.in_parts and bool(frame.axis or spec.placement.mesh)


def _differs_from_first(value: jax.Array, axis: str) -> jax.Array:
    """For each replica, whether its bits differ. So NaN equals NaN, and 0 differs from -0."""
    if jnp.iscomplexobj(value):
        value = jnp.stack([value.real, value.imag])
    if jnp.issubdtype(value.dtype, jnp.floating):
        value = lax.bitcast_convert_type(value, f"uint{8 * value.dtype.itemsize}")
    return lax.all_gather((value != first_replica(value, axis)).any(), axis)


def _from_all(frame: Frame, flags: jax.Array) -> jax.Array:
    return flags if frame.axis is None else lax.all_gather(flags, frame.axis, tiled=True)


def _raise_for_first(
    frame: Frame,
    specs: Sequence[Spec],
    flags: Sequence[jax.Array],
    clock: Clock,
    kind: type[Exception],
    problem: str,
) -> None:
    """Raise on the host for the first variable with a flag set. It has one, or one per replica."""

    def check(sent: Any, replica: Any, flags: Sequence[Any]) -> None:
        number = clock.number(sent, replica)
        for spec, found in zip(specs, map(np.asarray, flags), strict=True):
            if found.any():
                some = f"replica {', '.join(map(str, np.flatnonzero(found)))}"
                where = "every replica" if found.all() and spec.placement.replicas > 1 else some
                raise kind(f"{spec.name!r} {problem} at step {number}, on {where}.")

    arguments = (clock.read(), replica_id(frame), flags)
    mesh = mesh_of(specs)
    if frame.axis is not None or mesh is None or not mesh.is_multi_process:
        jax.debug.callback(check, *arguments)
        return

    def on_each(sent: Any, _: Any, flags: Any) -> None:  # Or only the first process would hear.
        jax.debug.callback(check, sent, lax.axis_index(replica_axis(mesh)), flags)

    whole: Any = PartitionSpec()
    jax.shard_map(on_each, mesh=mesh, in_specs=whole, out_specs=None, check_vma=False)(*arguments)

"""Dumping variables' values from inside a step."""

import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._inner import Frame
from jaxvars._support.matching import Match
from jaxvars.debug._probes import Clock, P, Step, T, copies, replica_id, selected, wrap


def watch(
    fn: Callable[P, T], directory: str | os.PathLike[str], match: Match = None, *, step: Step = None
) -> Callable[P, T]:
    """After each call of `fn`, write variables to `<directory>/step-<n>/replica-<r>.npz`.

    The files may lag behind a `jit(apply)`: call `jax.effects_barrier()` before reading them.

    Args:
        fn: The step.
        directory: It is made if need be. A step's files replace any earlier ones of its number.
        match: Which variables. By default, all.
        step: A variable, or a function, that numbers the step. By default, calls count from 1.

    >>> folder, count = getfixture("tmp_path"), jv.variable(0, name="count")
    >>> _ = jv.debug.watch(count.assign_add, folder)(5)
    >>> int(np.load(folder / "step-000001/replica-0.npz")["count"])
    5
    """
    folder, clock = Path(directory).absolute(), Clock(step)

    def dump(replicas: int, sent: Any, first: Any, values: Mapping[str, Any]) -> None:
        target = Path(folder, f"step-{clock.number(sent, first):06d}")
        target.mkdir(parents=True, exist_ok=True)
        for i in range(replicas):
            own = {name: np.asarray(stack)[i % len(stack)] for name, stack in values.items()}
            _write(target / f"replica-{int(first) + i}.npz", own)

    def around(frame: Frame, call: Callable[[], T]) -> T:
        if any(outer.is_lane for outer in frame.lineage()):
            raise ValueError(
                "`watch` cannot tell the lanes of a named `vmap` apart. Wrap the function that "
                "calls `vmap`, where each variable has a row for each lane."
            )
        out = call()
        specs = selected(frame, match)
        replicas = 1 if frame.axis else max(spec.placement.replicas for spec in specs)
        values = {spec.name: copies(frame, spec) for spec in specs}
        jax.debug.callback(lambda *x: dump(replicas, *x), clock.read(), replica_id(frame), values)
        return out

    return wrap(fn, around)


def _write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # Not `np.savez`, whose own keywords a variable may be named after.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            # NumPy's format has no bfloat16 or float8, which float32 holds exactly.
            array = np.asarray(array, None if array.dtype.isbuiltin == 1 else np.float32)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)

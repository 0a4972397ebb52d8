"""Reporting traced indices that are out of range."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.staging import INITIAL, stage
from jaxvars._core.specs.spec import Spec
from jaxvars._core.transforms.row_gradients import input_names
from jaxvars._ir.rebuild import substituted
from jaxvars._rewrites import rows
from jaxvars._support.errors import user_line
from jaxvars.debug._probes import P, T, replica_id, wrap

#: Labels operations whose lookups have been observed, since each outer trace has them too.
_WATCHED = "jaxvars_check_indices"


def check_indices(
    fn: Callable[P, T], *, report: Callable[[str], object] | None = None
) -> Callable[P, T]:
    """Report each scatter and each lookup in `fn` that has a traced index out of range.

    The message names the variable, the index, the replica and the line. It goes to `report`, which
    must not raise, or by default becomes a warning. `jnp.take` with the mode "clip" or "wrap" is
    not reported.

    >>> v, found = jv.variable([0, 0], name="v"), []
    >>> checked = jv.debug.check_indices(v.scatter_add, report=found.append)
    >>> _ = jv.function(checked)(jnp.arange(3), 1)
    >>> found[0].split(" at ")[0]
    "Index 2 is outside 'v', which has 2 rows, on replica 0"
    """

    def tell(spec: Spec, line: str, is_lookup: bool, replica: Any, indices: Any) -> None:
        indices, length = np.asarray(indices), spec.shape[0]
        if not (outside := indices[(indices < 0) | (indices >= length)]).size:
            return
        first, effect = int(outside[0]), f"The scatter dropped {outside.size} update(s)."
        if is_lookup:  # JAX has already added the length to a negative index.
            first, effect = (
                first - length * (first < 0),
                f"The lookup has {outside.size} such id(s).",
            )
        (report or functools.partial(warnings.warn, category=RuntimeWarning))(
            f"Index {first} is outside {spec.name!r}, which has {length} rows, on replica "
            f"{replica} at {line}. {effect}"
        )

    def observe(spec: Spec, indices: jax.Array, lookup_line: str | None = None) -> None:
        send = functools.partial(tell, spec, lookup_line or user_line(), lookup_line is not None)
        _call_back_once(send, replica_id(current_frame()), indices)

    def around(frame: Frame, call: Callable[[], T]) -> T:
        with context.scope("check_indices", on_indices=observe):
            return _LookupWatcher(observe)(call)

    return wrap(fn, around)


def _call_back_once(fn: Callable[..., None], *integers: Any) -> None:
    """`remat` repeats a bare callback in the backward pass, but not one in a custom derivative."""
    call = jax.custom_jvp(lambda *xs: jax.debug.callback(fn, *xs))
    call.defjvp(lambda xs, _: (call(*xs), None))
    call(*integers)


def _silenced(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    return (lambda *_: []) if eqn.primitive.name in ("debug_callback", "debug_print") else None


class _LookupWatcher:
    """Calls a function, and shows `observe` the ids of the lookups in its trace.

    A lookup may be any JAX code on a value that was read, so only a trace reveals it. Each nested
    transformation's function is watched by itself, since not every primitive can be seen into.
    """

    def __init__(self, observe: Callable[[Spec, jax.Array, str], None]) -> None:
        self._observe = observe

    def __call__(self, fn: Callable[..., T], *args: Any) -> T:
        def nested() -> T:
            with context.scope("check_indices", call_staged=self):
                return fn(*args)

        with context.scope("check_indices", call_staged=None):
            staged = stage(current_frame(), nested, keep_handles=True)
        staged.create()
        values, jaxpr = staged.inputs(), staged.main.jaxpr
        # Outside `run`, the first axis of a per-replica variable is that of its copies.
        specs = (staged.spec(key) for key in values if INITIAL not in key)
        tables = {s.name for s in specs if staged.frame.axis or not s.placement.per_replica}
        names = input_names(staged, tables)
        if found := rows.Uses(jaxpr, names).taps:
            # Finding the ids runs parts of the function again, such as a whole `scan`.
            quiet = substituted(jaxpr, _silenced)
            ids = rows.ids_of(quiet, staged.main.inputs(values, ()), names)
            for lookup, own in zip(found, ids, strict=True):
                asked_to_clip = rows.clips(lookup) and "mode" in lookup.eqn.params
                if not asked_to_clip and _WATCHED not in str(lookup.source_info.name_stack):
                    line = source_info_util.summarize(lookup.source_info)
                    self._observe(staged.spec(lookup.name), own, line)
        with jax.named_scope(_WATCHED):
            out, writes = staged(values)
        staged.commit(writes)
        return out

"""Showing an observer the indices of a function's scatters and lookups."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import core, source_info_util

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.staging import INITIAL, stage
from jaxvars._core.specs.spec import Spec
from jaxvars._core.transforms.row_gradients import input_names
from jaxvars._ir.rebuild import substituted
from jaxvars._rewrites.order import rows

T = TypeVar("T")

#: Labels operations whose lookups have been observed, since each outer trace has them too.
_WATCHED = "jaxvars_check_indices"


def watch_indices(observe: Callable[..., None], fn: Callable[[], T]) -> T:
    """Call `fn`. `observe` gets a variable's spec, the indices and, for a lookup, its line."""

    def in_codes(spec: Spec, eqn: core.JaxprEqn, shape: tuple[int, ...], ids: jax.Array) -> None:
        if shape == spec.shape and eqn.params["mode"] != lax.GatherScatterMode.CLIP:
            observe(spec, ids, source_info_util.summarize(eqn.source_info))

    with context.scope("check_indices", on_indices=observe, on_coded_lookup=in_codes):
        return _LookupWatcher(observe)(fn)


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
        floats = (spec for spec in specs if not spec.coding)
        tables = {s.name for s in floats if staged.frame.axis or not s.placement.per_replica}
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

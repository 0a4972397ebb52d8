"""Telling which variables a call changed, and which it only passed along.

Flax's transformations take every variable in and give every variable back, so a variable that was
only read comes out of `nnx.jit` or `linen.remat` as a new array. The call's jaxpr shows which it
is. An array counts as changed unless it is proved to be the same one, so no write is ever missed.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from jax.extend import core

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.staging import stage
from jaxvars._ir.forwarding import output_sources
from jaxvars._support.convert import is_key, is_traced
from jaxvars._support.trees import is_array

K = TypeVar("K")
#: Each variable's value before a call, and after it.
Pairs = Mapping[K, tuple[Any, Any]]


def changed(pairs: Pairs[K], call_again: Callable[[], Pairs[K]]) -> dict[K, Any]:
    """The new values among `pairs`. If that is in doubt, `call_again` is traced, but never run."""
    # Ordered, so that JAX can flatten it without sorting keys that mix numbers and names.
    new = OrderedDict((key, after) for key, (before, after) in pairs.items() if after is not before)
    doubtful = [key for key in new if all(map(is_array, pairs[key]))]
    if not doubtful:
        return new

    def both_ends() -> list[Any]:
        again = call_again()
        return [value for key in doubtful for value in again[key]]

    trace = second_trace(both_ends)
    sources = output_sources(trace.jaxpr)
    constants = dict(zip(trace.jaxpr.constvars, trace.consts, strict=True))
    for key, before, after in zip(doubtful, sources[::2], sources[1::2], strict=False):
        if before is after or _equal_constants(before, after, constants):
            del new[key]
    return new


def second_trace(fn: Callable[..., Any], *args: Any) -> core.ClosedJaxpr:
    """A module may use jaxvars itself. This trace's declarations and writes are thrown away."""
    with context.scope("a second trace of a Flax module", sharing=True):
        return stage(current_frame(), fn, args).trace


def _equal_constants(first: Any, second: Any, constants: Mapping[Any, Any]) -> bool:
    """Whether both are known arrays, and equal. A trace may record one such array several times."""
    a, b = (x.val if isinstance(x, core.Literal) else constants.get(x) for x in (first, second))
    if a is None or b is None or is_traced(a) or is_traced(b) or is_key(first.aval.dtype):
        return False
    return first.aval.dtype == second.aval.dtype and np.array_equal(a, b)

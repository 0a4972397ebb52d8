"""Reporting traced indices that are out of range."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxvars._inner import Frame, Spec, current_frame, watch_indices
from jaxvars._support.errors import user_line
from jaxvars.debug._probes import P, T, replica_id, wrap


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
        return watch_indices(observe, call)

    return wrap(fn, around)


def _call_back_once(fn: Callable[..., None], *integers: Any) -> None:
    """`remat` repeats a bare callback in the backward pass, but not one in a custom derivative."""
    call = jax.custom_jvp(lambda *xs: jax.debug.callback(fn, *xs))
    call.defjvp(lambda xs, _: (call(*xs), None))
    call(*integers)

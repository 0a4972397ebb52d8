"""Metrics that keep values, where the others keep totals."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._api import State
from jaxvars._inner import atomic, current_frame, row_weights, stored_in
from jaxvars._support.convert import is_traced
from jaxvars._support.hosts import to_host
from jaxvars._support.promotion import usual_promotion
from jaxvars.metrics._base import Streaming


class Last(Streaming):
    """The last value seen: the replicas' mean for floats, and replica 0's otherwise."""

    @usual_promotion()
    def update(self, value: Any) -> None:
        """Remember `value`. Its shape and dtype are fixed by the first update."""

        def remember() -> None:
            array = self._array(value)
            how = "mean" if jnp.issubdtype(array.dtype, jnp.inexact) else "only_first_replica"
            self._declare("value", array.shape, array.dtype, how).assign(array)

        atomic(remember)

    @usual_promotion()
    def result(self, state: State | None = None) -> jax.Array:
        return next(iter(self._read(state)), jnp.zeros(()))

    def _fields(self) -> Sequence[str]:
        return ["value"]


class Buffer(Streaming):
    """Collects rows of per-example values, up to `capacity` over all replicas.

    `result` gives them in the order of the global batches, and raises if there were too many.
    Each replica sets aside the whole capacity, so that it does not matter how rows are spread.

    >>> flags = jv.metrics.Buffer(4, name="flags")
    >>> flags.update([True, False, True], weights=[1, 1, 0]), flags.result().tolist()
    (None, [True, False])
    """

    def __init__(self, capacity: int, name: str | None = None) -> None:
        super().__init__(name)
        if not isinstance(capacity, int) or capacity < 1:
            raise ValueError(f"capacity must be a positive integer, not {capacity!r}.")
        self._capacity = capacity

    @usual_promotion()
    def update(self, values: Any, weights: Any = None) -> None:
        """Append the rows of `values` whose weight is not 0."""
        atomic(lambda: self._append(jnp.atleast_1d(self._array(values)), weights))

    @usual_promotion()
    def result(self, state: State | None = None) -> np.ndarray:
        """The rows, as a NumPy array. Their number is not static, so this cannot be traced."""
        names = self._names(state)
        if not names:
            return np.zeros(0)
        if self._stacks(state):
            raise ValueError(
                f"Each lane or layer has its own {self.name!r}, and their lengths may differ. "
                "Return the values from `vmap` or `scan_layers`, and record them outside."
            )
        frame = current_frame()
        stored = [frame.get(name) if state is None else stored_in(state, name) for name in names]
        if any(map(is_traced, stored)):
            raise ValueError(
                f"The length of {self.name!r} is not known under a trace. Call `result(state)` "
                "outside the compiled function."
            )
        rows, batches, counts, _ = (x if stored[2].ndim else x[None] for x in map(to_host, stored))
        if (total := counts.sum(dtype=np.int64)) > self._capacity:
            raise OverflowError(
                f"{self.name!r} overflowed: it was given {total} rows, but its capacity is "
                f"{self._capacity}. Raise the capacity, or reset it more often."
            )
        filled = np.arange(self._capacity) < counts[:, None]
        return rows[filled][np.argsort(batches[filled], kind="stable")]

    def _fields(self) -> Sequence[str]:
        return ["rows", "batches", "count", "updates"]

    def _append(self, values: jax.Array, weights: Any) -> None:
        rows = self._declare("rows", (self._capacity, *values.shape[1:]), values.dtype, "none")
        batches = self._declare("batches", (self._capacity,), jnp.int32, "none")
        count = self._declare("count", (), jnp.int32, "none")
        updates = self._declare("updates", (), jnp.int32, "none")
        kept = row_weights(weights, values.shape[:1]) != 0
        positions = jnp.where(kept, count + jnp.cumsum(kept) - 1, self._capacity)
        rows.assign(rows.at[positions].set(values, mode="drop"))
        batches.assign(batches.at[positions].set(updates.read_value(), mode="drop"))
        # The count stops short of wrapping round, so that an overflow is never forgotten.
        count.assign(jnp.minimum(count + kept.sum(dtype=jnp.int32), 2**30))
        updates.assign_add(1)

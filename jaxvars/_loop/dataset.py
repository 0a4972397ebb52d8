"""`Dataset`: arrays in memory, batched in an order that depends only on the seed."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxvars._distribute.batches import count_rows
from jaxvars._distribute.strategy import Strategy, distribute_stack, get_strategy
from jaxvars._support.convert import check_fits


class Dataset:
    """Batches of the rows of some NumPy arrays, which stay on the host and are never copied whole.

    Each epoch has every row once, and a batch may span two epochs. A step's batch depends on
    nothing but the step and the seed, so a run resumes by its step, on any number of replicas.

    Args:
        arrays: An array, or a pytree of arrays with equally many rows.
        batch_size: The number of rows in a step, over all replicas. It need not divide evenly.
        seed: The seed of the order in which rows are drawn.
        shuffle: If false, every epoch is in the arrays' order.

    >>> data = jv.train.Dataset({"x": np.arange(5)}, batch_size=3, shuffle=False)
    >>> [(rows["x"].tolist(), mask.tolist()) for rows, mask in data.once()]
    [([0, 1, 2], [True, True, True]), ([3, 4, 4], [True, True, False])]
    """

    def __init__(
        self, arrays: Any, batch_size: int, *, seed: int = 0, shuffle: bool = True
    ) -> None:
        self._arrays = jax.tree.map(np.asarray, arrays, is_leaf=lambda x: isinstance(x, list))
        self._rows = count_rows(self._arrays)
        if not self._rows:
            raise ValueError("A Dataset needs at least one row, but its arrays have none.")
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}.")
        check_numbers(self._arrays, "A Dataset")
        self._batch_size, self._seed, self._shuffle = int(batch_size), seed, shuffle
        self._epoch = (-1, np.arange(0))

    def __len__(self) -> int:
        """The number of rows."""
        return self._rows

    @property
    def batch_size(self) -> int:
        """The number of rows in a step, over all replicas."""
        return self._batch_size

    def batches(
        self, strategy: Strategy | None = None, start: int = 0
    ) -> Iterator[tuple[Any, Any]]:
        """Yield `(rows, mask)` for each step, without end, in the form that `strategy.run` takes.

        The mask is false for the rows that pad a batch to a multiple of the number of replicas.
        Each process reads only its own replicas' rows.

        Args:
            strategy: The strategy whose replicas share each batch. By default, the current one.
            start: The step to begin at, counted from 0.
        """
        strategy = strategy or get_strategy()
        for step in itertools.count(start):
            yield self._distribute(strategy, self._indices(step, 1)[0], self._batch_size)

    def once(self, strategy: Strategy | None = None) -> Iterator[tuple[Any, Any]]:
        """Like `batches(strategy)`, but with every row once, in order. Pads the last batch."""
        strategy = strategy or get_strategy()
        for start in range(0, self._rows, self._batch_size):
            indices = np.minimum(start + np.arange(self._batch_size), self._rows - 1)
            yield self._distribute(strategy, indices, self._rows - start)

    def _indices(self, start: int, steps: int) -> np.ndarray:
        """The indices of the rows of some steps, with shape `[steps, batch_size]`."""
        begin, end = start * self._batch_size, (start + steps) * self._batch_size
        parts = [
            self._order(epoch)[max(0, begin - epoch * self._rows) : end - epoch * self._rows]
            for epoch in range(begin // self._rows, (end - 1) // self._rows + 1)
        ]
        return np.concat(parts).reshape(steps, self._batch_size)

    def _order(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._rows)
        known = self._epoch  # Read once, since another thread may replace it.
        if known[0] != epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(self._rows)
            known = self._epoch = (epoch, order)
        return known[1]

    def _distribute(self, strategy: Strategy, indices: np.ndarray, real: int) -> tuple[Any, Any]:
        """Split batches of row indices among replicas. Rows after the first `real` are masked."""
        places, mask = strategy.pad_batch(np.arange(self._batch_size))
        shape, own = (strategy.num_replicas_in_sync, -1), list(strategy.local_replica_ids)
        chosen = np.moveaxis(indices[..., places.reshape(shape)[own]], -2, 0)
        rows = jax.tree.map(lambda array: np.take(array, chosen, axis=0), self._arrays)
        stacks = (rows, (mask & (places < real)).reshape(shape)[own])
        return jax.tree.map(lambda stack: distribute_stack(strategy, stack), stacks)


def check_numbers(arrays: Any, what: str) -> None:
    """Refuse arrays that would not reach a step as they are."""
    for array in jax.tree.leaves(arrays):
        if array.dtype.kind in "OSUMm":
            raise TypeError(f"{what} holds numbers, not {array.dtype}. Encode them first.")
        check_fits(array)


def arrays_in(data: Dataset) -> Any:
    return data._arrays


def order_of(data: Dataset) -> dict[str, Any]:
    """What decides which rows each step gets, as JSON data."""
    return {
        "batch_size": data.batch_size,
        "data's seed": str(data._seed if data._shuffle else None),
    }


def stack_batches(data: Dataset, strategy: Strategy, start: int, steps: int) -> tuple[Any, Any]:
    """Each replica's rows for several steps, stacked, and the mask that those steps share."""
    return data._distribute(strategy, data._indices(start, steps), data.batch_size)


def host_batch(data: Dataset, step: int) -> tuple[Any, np.ndarray]:
    """A step's rows and its mask, for one replica, in NumPy."""
    (indices,) = data._indices(step, 1)
    return jax.tree.map(lambda array: array[indices], data._arrays), np.ones(len(indices), bool)


def has_one_batch(data: Dataset) -> bool:
    """Whether every step has the same batch."""
    return data.batch_size == len(data) and not data._shuffle


def batch_bytes(data: Dataset) -> int:
    return data.batch_size * sum(x[0].nbytes for x in jax.tree.leaves(data._arrays))

"""`Batches`: examples of like length, padded to one of a few lengths."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxvars._command.data.chats.examples import Examples

#: Each length costs a compilation, so there are at most so many, and each saves this share of work.
_MOST_LENGTHS, _LEAST_SAVING = 4, 0.1


class Batch(NamedTuple):
    """`labels` holds the token that follows each of `inputs`, or -1 if it is not counted."""

    inputs: np.ndarray
    labels: np.ndarray


class Batches:
    """Global batches of `batch_size` rows, for `fit` or for an `Evaluator`.

    With `shuffle` they never end, and each depends on nothing but its step and the seed. An epoch
    has every example once, and a batch may span two epochs. Without it they are one pass, whose
    last batch is filled with rows that count nothing.

    Attributes:
        lengths: The lengths that a batch may have: multiples of `multiple`, or `max_length`.
    """

    def __init__(
        self,
        examples: Examples,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        multiple: int = 16,
    ) -> None:
        self._examples, self.batch_size = examples, batch_size
        self._seed, self._shuffle = seed, shuffle
        needed = np.minimum(-(-(examples.lengths - 1) // multiple) * multiple, examples.max_length)
        self.lengths = _choose_lengths(np.sort(needed)[::-batch_size])
        self._buckets = np.searchsorted(self.lengths, needed).astype(np.int8)
        self._epoch = (-1, np.arange(0))

    def __iter__(self) -> Iterator[Batch]:
        if self._shuffle:
            return _Steps(self)
        order, size = _longest_first(np.arange(len(self._buckets)), self._buckets), self.batch_size
        return (self._batch(order[start : start + size]) for start in range(0, len(order), size))

    def at(self, step: int) -> Batch:
        """The training batch of a step, counted from 0."""
        places = range(step * self.batch_size, (step + 1) * self.batch_size)
        pairs = (divmod(place, len(self._examples)) for place in places)
        return self._batch(np.array([self._order(epoch)[index] for epoch, index in pairs]))

    def _order(self, epoch: int) -> np.ndarray:
        known = self._epoch  # Read once, since another thread may replace it.
        if known[0] != epoch:
            known = self._epoch = (epoch, self._shuffled(epoch))
        return known[1]

    def _shuffled(self, epoch: int) -> np.ndarray:
        """A random order, in which the batches that lie within the epoch are sorted by bucket.

        What a bucket has left over shares a batch with the next, so no batch is short.
        """
        random, size = np.random.default_rng([self._seed, epoch]), self.batch_size
        order = random.permutation(len(self._examples))
        if epoch == 0:  # A longest batch comes first, so that a lack of memory shows at once.
            longest = self._buckets[order].argmax()
            order[[0, longest]] = order[[longest, 0]]
        within = order[-epoch * len(order) % size :]
        within = within[: len(within) // size * size]
        batches = _longest_first(within, self._buckets).reshape(-1, size)
        random.shuffle(batches[1:] if epoch == 0 else batches)
        within[:] = batches.ravel()
        return order

    def _batch(self, indices: np.ndarray) -> Batch:
        shape = (self.batch_size, self.lengths[self._buckets[indices].max()])
        inputs, labels = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
        for row, index in enumerate(indices):
            ids, counted = self._examples[index]
            inputs[row, : len(ids) - 1] = ids[:-1]
            labels[row, : len(ids) - 1] = np.where(counted, ids, -1)[1:]
        return Batch(inputs, labels)


class _Steps(Iterator[Batch]):
    """Training batches, with a position that `fit` saves and restores."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self._step = batches, 0

    def __next__(self) -> Batch:
        self._step += 1
        return self._batches.at(self._step - 1)

    def get_state(self) -> int:
        return self._step

    def set_state(self, step: int) -> None:
        self._step = step


def _longest_first(indices: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    return indices[np.argsort(-buckets[indices], kind="stable")]


def _choose_lengths(needed: np.ndarray) -> tuple[int, ...]:
    """A few lengths that pad little, given the length that each batch needs."""
    options, counts = np.unique(needed, return_counts=True)

    def work(lengths: list[int]) -> int:
        return int(np.take(lengths, np.searchsorted(lengths, options)) @ counts)

    chosen = [int(options[-1])]
    for _ in range(_MOST_LENGTHS - 1):
        best = min((sorted([*chosen, int(option)]) for option in options), key=work)
        if work(best) <= (1 - _LEAST_SAVING) * work(chosen):
            chosen = best
    return tuple(chosen)

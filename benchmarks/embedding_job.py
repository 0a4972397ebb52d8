"""The job that `embedding.py` times: a matrix factorisation with one table, and Adagrad."""

from typing import Any, NamedTuple

import numpy as np

WIDTH = 32
BATCH_SIZE = 1024
BATCHES = 4
LEARNING_RATE = 0.05
INITIAL_ACCUMULATOR = 0.1


class Data(NamedTuple):
    """The initial table, and the batches of (users, items, ratings) that steps take in turn."""

    table: np.ndarray
    batches: list[tuple[np.ndarray, np.ndarray, np.ndarray]]

    @classmethod
    def draw(cls, rows: int) -> "Data":
        """A quarter of the ids are of 128 popular rows, and the others of any row.

        So ids repeat within a lookup, between the two lookups, and across replicas and batches.
        """
        numbers, shape = np.random.default_rng(0), (BATCHES, 2, BATCH_SIZE)
        popular = numbers.choice(numbers.integers(0, rows, 128), shape)
        ids = np.where(numbers.random(shape) < 0.25, popular, numbers.integers(0, rows, shape))
        ratings = numbers.integers(1, 6, (BATCHES, BATCH_SIZE)).astype(np.float32)
        batches = [(*pair, own) for pair, own in zip(ids.astype(np.int32), ratings, strict=True)]
        return cls(numbers.random((rows, WIDTH), np.float32) - 0.5, batches)

    def grown(self, factor: int) -> "Data":
        """The same problem, with the same losses, spread over `factor` times the rows."""
        batches = [(users * factor, items * factor, own) for users, items, own in self.batches]
        return Data(self.table.repeat(factor, axis=0), batches)


def squared_error(users: Any, items: Any, ratings: Any) -> Any:
    """The loss of looked-up rows, in JAX or PyTorch. Its mean over replicas is the batch's sum.

    With the batch's mean, squared gradients would vanish beside the initial accumulator, and
    losses would agree even if a contender kept its accumulator wrongly.
    """
    return (((users * items).sum(-1) - ratings) ** 2).mean() * BATCH_SIZE


def loss(table: Any, users: Any, items: Any, ratings: Any) -> Any:
    return squared_error(table[users], table[items], ratings)

"""What a config asks the loop to do."""

import abc
from collections.abc import Sequence
from typing import Any

import jax

import jaxvars as jv
from jaxvars._train.data.preparing import Batch
from jaxvars._train.loop import Hook


class RootMean(jv.metrics.Mean):
    def compute(self, total: Any, count: Any) -> Any:
        return super().compute(total, count) ** 0.5


class Task(abc.ABC):
    """One model's steps. `step`, `measure` and `predict` are written for one replica."""

    #: What `measure` updates.
    metrics: Sequence[Any] = ()
    hooks: Sequence[Hook] = ()

    @abc.abstractmethod
    def step(self, batch: Batch, mask: jax.Array) -> jax.Array:
        """Train on a batch, and return the loss."""

    @abc.abstractmethod
    def measure(self, batch: Batch, mask: jax.Array) -> None: ...

    @abc.abstractmethod
    def predict(self, features: jax.Array) -> dict[str, jax.Array]:
        """The columns of a prediction, for a batch of any size. A class is given by its number."""

    def can_evaluate(self) -> bool:
        """Whether training, once it has been traced, left a model to measure."""
        return True

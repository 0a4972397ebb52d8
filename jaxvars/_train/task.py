"""What a config asks the loop to do."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxvars as jv
from jaxvars._train.data.preparing import Batch
from jaxvars._train.loop import Hook


class RootMean(jv.metrics.Mean):
    def compute(self, total: Any, count: Any) -> Any:
        return super().compute(total, count) ** 0.5


class Task(abc.ABC):
    """One model's steps. `step`, `measure` and `outputs` are written for one replica."""

    #: What `measure` updates.
    metrics: Sequence[Any] = ()
    hooks: Sequence[Hook] = ()

    @abc.abstractmethod
    def step(self, batch: Batch, mask: jax.Array) -> jax.Array:
        """Train on a batch, and return the loss."""

    @abc.abstractmethod
    def measure(self, batch: Batch, mask: jax.Array) -> None: ...

    @abc.abstractmethod
    def outputs(self, features: jax.Array) -> Any: ...

    @abc.abstractmethod
    def decode(self, outputs: Any) -> dict[str, np.ndarray]:
        """The columns of a prediction, from the `outputs` for all rows."""

    def can_evaluate(self) -> bool:
        """Whether training, once it has been traced, left a model to measure."""
        return True

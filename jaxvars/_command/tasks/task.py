"""What a config asks the loop to do."""

import abc
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxvars._command.data.preparing import Batch
from jaxvars._command.tasks.adapting import Adapter
from jaxvars._command.tasks.quantizing import Quantizer
from jaxvars._core.specs.spec import Spec
from jaxvars._loop.probe import Probe
from jaxvars._loop.progress import Hook
from jaxvars.metrics import Mean

#: The key of a checkpoint's metadata that holds a reading of `Task.probe`.
OUTPUTS = "outputs"


class MeanInUnits(Mean):
    """The `power` mean of standardised errors, such as the root mean square, in the label's units.

    `update` takes the errors raised to `power`. The result is multiplied by `unit` only at the end,
    because the square of `unit` may overflow float32.
    """

    def __init__(self, name: str, unit: float, power: int = 1) -> None:
        super().__init__(name=name)
        self._unit, self._power = unit, power

    def compute(self, total: Any, count: Any) -> Any:
        return super().compute(total, count) ** (1 / self._power) * self._unit


class Perplexity(Mean):
    """The exponential of the mean loss."""

    def compute(self, total: Any, count: Any) -> Any:
        return np.exp(super().compute(total, count))


class Task(abc.ABC):
    """One model's steps. `step`, `measure` and `predict` are written for one replica."""

    #: What `measure` updates.
    metrics: Sequence[Any] = ()
    hooks: Sequence[Hook] = ()
    #: The config's LoRA, if it has one.
    adapter: Adapter | None = None
    quantizer: Quantizer | None = None

    def resume(self, read: Callable[[], Collection[Spec]]) -> None:
        """Adapt and quantise the same variables as the run whose saved ones `read` gives."""
        if parts := [x for x in (self.adapter, self.quantizer) if x]:
            saved = read()
            for part in parts:
                part.resume(saved)

    @abc.abstractmethod
    def step(self, batch: Batch, mask: jax.Array) -> Any:
        """Train on a batch, and return the loss, or a dict of scalars with a "loss"."""

    def will_measure(self, rows: Batch) -> None:  # noqa: B027
        """Called with the rows to evaluate on, or a stream's first batch, before `measure`."""

    @abc.abstractmethod
    def measure(self, batch: Batch, mask: jax.Array) -> None: ...

    @abc.abstractmethod
    def predict(self, features: jax.Array) -> dict[str, jax.Array]:
        """The columns of a prediction, for a batch of any size. A class is given by its number."""

    def can_evaluate(self) -> bool:
        """Whether the traced training step called the model. A user's `model.step` may not."""
        return True

    def probe(self, features: np.ndarray) -> Probe | None:
        """What tells whether the model's code has changed, if that code is the user's."""
        return None

    def mixes_rows(self, features: np.ndarray) -> bool:
        """Whether the model, training on rows like these, sums over them without the mask."""
        return False

    def ignores_model(self, features: np.ndarray) -> bool:
        """Whether the training step, traced on rows like these, is seen never to call the model."""
        return False

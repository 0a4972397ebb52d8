"""`Evaluator` computes metrics over a data set, and `Evaluation` says when `fit` does so."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import jaxvars._api as jv
from jaxvars._distribute.strategy import Strategy, get_strategy
from jaxvars._train.loop.dataset import Dataset
from jaxvars._train.loop.feeds import check_is_stream, each_once
from jaxvars._train.support import memory


class Evaluator:
    """A function from a state to `{metric name: value}`, in which each row of `data` counts once.

    Args:
        measure: `measure(rows, mask)` updates the metrics from one replica's rows. The mask is
            false for rows that only pad the batch.
        data: The rows to evaluate on, or an iterable of global batches. Each evaluation reads it
            anew, so a generator serves for only one.
        metrics: The metrics that `measure` updates. Each must have a scalar result.
        strategy: The strategy that runs `measure`. By default, the current one.
    """

    def __init__(
        self,
        measure: Callable[[Any, jax.Array], Any],
        data: Dataset | Iterable[Any],
        metrics: Sequence[Any],
        strategy: Strategy | None = None,
    ) -> None:
        if not isinstance(data, Dataset):
            check_is_stream(data)
        self._data, self._metrics = data, metrics
        self._strategy = chosen = strategy or get_strategy()

        def measure_block(block: Any, mask: jax.Array) -> None:
            measure(jax.tree.map(lambda x: x[0], block), mask)

        def evaluate(batch: tuple[Any, Any]) -> None:
            chosen.run(measure if isinstance(data, Dataset) else measure_block, batch)

        self._transformed = jv.transform(evaluate)
        self._apply = jax.jit(self._transformed.apply, donate_argnums=0)
        self._is_known_to_fit = False

    def __call__(self, state: jv.State) -> dict[str, float]:
        """Return each metric's value for `state`, which is not changed."""
        data, strategy = self._data, self._strategy
        batches = data.once(strategy) if isinstance(data, Dataset) else each_once(data, strategy)
        for number, batch in enumerate(batches):
            if not number:
                trained, state = state, self._transformed.init_from(state, jax.random.key(0), batch)
                for metric in self._metrics:  # Reset any that training also updates.
                    if any(name.startswith(f"{metric.name}/") for name in trained):
                        state = metric.reset(state)
            if not self._is_known_to_fit:
                memory.check_program(
                    self._apply.trace(state, batch),
                    len(self._strategy.local_replica_ids),
                    f"Evaluating {getattr(data, 'batch_size', 'a batch of')} rows at once",
                    "Lower eval.batch_size, or the batch size of the evaluator's data.",
                )
                self._is_known_to_fit = True
            _, state = jax.block_until_ready(self._apply(state, batch))
        return {metric.name: float(np.asarray(metric.result(state))) for metric in self._metrics}


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """When `fit` evaluates, and what it does with the result.

    Attributes:
        evaluate: A function from a state to `{name: value}`, such as an `Evaluator`.
        every: The number of steps between evaluations. By default, the only one is at the end.
        metric: The name of the metric that decides which evaluation is best.
        mode: `"min"` if a lower value of that metric is better, or `"max"` if a higher one is.
        patience: Stop after this many periodic evaluations in a row that are not the best so far.
        keep_best: Whether to save the state of the best periodic evaluation in `<out>/best`.
        at_start: Whether to evaluate before the first step too, as a record of step 0.
    """

    evaluate: Callable[[jv.State], Mapping[str, float]]
    every: int | None = None
    _: dataclasses.KW_ONLY
    metric: str = "loss"
    mode: str = "min"
    patience: int | None = None
    keep_best: bool = True
    at_start: bool = False

    def __post_init__(self) -> None:
        check_positive(every=self.every, patience=self.patience)
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode is 'min' or 'max', not {self.mode!r}.")
        if self.patience and not self.every:
            raise ValueError("`patience` counts periodic evaluations, so it needs `every`.")
        data = self.evaluate._data if isinstance(self.evaluate, Evaluator) else None
        if isinstance(data, Iterator) and (self.every or self.at_start):
            raise ValueError(
                "The Evaluator's data is an iterator, which is used up by the first evaluation. "
                "Give it a list, or an object whose `__iter__` starts anew."
            )


def check_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise ValueError(f"{name} must be a positive integer, not {count!r}.")

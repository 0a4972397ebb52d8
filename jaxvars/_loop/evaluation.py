"""`Evaluator` computes metrics over a data set, and `Evaluation` says when `fit` does so."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import jaxvars._api as jv
from jaxvars._core.state.blocks import Block
from jaxvars._core.state.layout import Layout, assemble
from jaxvars._core.state.state import arrays_of, layout_of, stored_in, with_owners
from jaxvars._distribute.strategy import Strategy, get_strategy
from jaxvars._ir.program import cut
from jaxvars._loop import room
from jaxvars._loop.dataset import Dataset
from jaxvars._loop.feeds import check_is_stream, each_once

#: Some arrays of a state, by the numbers of their blocks.
_Arrays = dict[int, jax.Array]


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
        self._start = jax.jit(self._own_blocks)
        self._apply = jax.jit(self._writes, static_argnums=0, donate_argnums=1)
        self._is_known_to_fit = False

    def __call__(self, state: jv.State) -> dict[str, float]:
        """Return each metric's value for `state`, which is neither changed nor copied."""
        data, strategy = self._data, self._strategy
        batches = data.once(strategy) if isinstance(data, Dataset) else each_once(data, strategy)
        first = next(batches)
        # Nothing flows back into `state`, so `measure` cannot disturb the objects of training.
        unowned = with_owners(state, {}) if isinstance(state, jv.State) else state
        layout, own, borrowed = self._begin(unowned, first)
        if not self._is_known_to_fit:
            room.check_program(
                self._apply.trace(layout, own, borrowed, first),
                len(self._strategy.local_replica_ids),
                f"Evaluating {getattr(data, 'batch_size', 'a batch of')} rows at once",
                "Lower eval.batch_size, or the batch size of the evaluator's data.",
            )
            self._is_known_to_fit = True
        for batch in itertools.chain([first], batches):
            own, written = jax.block_until_ready(self._apply(layout, own, borrowed, batch))
            borrowed |= written
        state = _joined(layout, own | borrowed)
        return {metric.name: float(np.asarray(metric.result(state))) for metric in self._metrics}

    def _begin(self, state: jv.State, batch: Any) -> tuple[Layout, _Arrays, _Arrays]:
        """The state to evaluate: its layout, its own arrays, and those that `state` lends it."""
        if not isinstance(state, jv.State):  # Plain values, as `checkpoint.load` gives them.
            return self._copied(state, batch)
        start = layout_of(self._start.eval_shape(state, batch))
        if start.mesh != layout_of(state).mesh:
            return self._copied(self._without_unread_slots(state, batch), batch)
        made, places = arrays_of(self._start(state, batch)), layout_of(state).places
        own, borrowed = _Arrays(), _Arrays()
        for number, (block, array) in enumerate(made.items()):
            if array is None:
                borrowed[number] = arrays_of(state)[places[block.specs[0].name]]
            else:
                own[number] = array
        return start, own, borrowed

    def _copied(self, state: jv.State, batch: Any) -> tuple[Layout, _Arrays, _Arrays]:
        started = self._started(state, batch)
        return layout_of(started), dict(enumerate(jax.tree.leaves(started))), {}

    def _started(self, state: jv.State, batch: Any) -> jv.State:
        """A copy of `state`, with the variables that `measure` adds and its metrics at zero."""
        started = self._transformed.init_from(state, jax.random.key(0), batch)
        for metric in self._metrics:  # Reset any that training also updates.
            if any(name.startswith(f"{metric.name}/") for name in state):
                started = metric.reset(started)
        return started

    def _own_blocks(self, state: jv.State, batch: Any) -> jv.State:
        """Like `_started`, with None for each array that `state` has. Compiled, it copies none."""
        started, trained = self._started(state, batch), layout_of(state)
        if layout_of(started).mesh != trained.mesh:
            return started
        scopes = tuple(f"{metric.name}/" for metric in self._metrics)
        specs, kept = dict(layout_of(started).specs), set()
        for name, old in trained.specs.items():
            was, wanted = old.placement, specs[name].placement
            if was.mesh is not None and not (was.per_replica or wanted.per_replica):
                # `measure` may not ask for the sharding that training did. It computes the same.
                specs[name] = dataclasses.replace(specs[name], placement=was)
            if specs[name].placement == was and not name.startswith(scopes):
                kept.add(name)
        layout = Layout(specs.values(), trained.mesh)

        def stored(name: str) -> jax.Array:
            return stored_in(state if name in kept else started, name)

        def array(block: Block) -> Any:
            names = block.index
            if kept.issuperset(names) and trained.places[block.specs[0].name].index == names:
                return None
            return assemble(block, stored, layout.mesh)

        return jv.State(layout, list(map(array, layout.blocks)))

    def _without_unread_slots(self, state: jv.State, batch: Any) -> jv.State:
        """What is worth moving to other devices. It shares the arrays of `state`."""

        def evaluate(state: jv.State) -> list[jax.Array]:
            _, after = self._transformed.apply(self._started(state, batch), batch)
            return [
                after[x.name] for x in layout_of(after).specs.values() if x.belongs_to("metric")
            ]

        trace = jax.make_jaxpr(evaluate)(state)
        read = set(cut(trace, range(len(trace.out_avals)), initial=False).positions)
        kept = {
            block: array
            for number, (block, array) in enumerate(arrays_of(state).items())
            if number in read or not all(spec.belongs_to("optimizer") for spec in block.specs)
        }
        by_first = {block.specs[0].name: array for block, array in kept.items()}
        layout = Layout((spec for block in kept for spec in block.specs), layout_of(state).mesh)
        return jv.State(layout, [by_first[block.specs[0].name] for block in layout.blocks])

    def _writes(
        self, layout: Layout, own: _Arrays, borrowed: _Arrays, batch: Any
    ) -> tuple[_Arrays, _Arrays]:
        """The own arrays after a batch, and new ones for the borrowed that it writes."""
        _, after = self._transformed.apply(_joined(layout, own | borrowed), batch)
        new = jax.tree.leaves(after)
        written = {number: new[number] for number, x in borrowed.items() if new[number] is not x}
        return {number: new[number] for number in own}, written


def _joined(layout: Layout, arrays: _Arrays) -> jv.State:
    return jv.State(layout, [arrays[number] for number in range(len(arrays))])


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

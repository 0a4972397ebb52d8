"""Training and evaluating a classifier on mirrored replicas."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

import jaxvars as jv
from jaxvars._train.data import Dataset, Rows, prefetched, shuffled
from jaxvars._train.models import MLP, make_optimizer
from jaxvars._train.schema import Config

#: The most steps that one dispatch takes.
STEPS_PER_DISPATCH = 100


class Diverged(ArithmeticError):
    """The loss stopped being finite."""


class Trainer:
    """One run of `config` on `data`."""

    def __init__(self, config: Config, data: Dataset, strategy: jv.MirroredStrategy) -> None:
        self._config, self._data, self._strategy = config, data, strategy
        self._model = jv.from_flax(MLP(tuple(config.model.hidden), data.classes))
        self._key = jax.random.key(config.seed)

    def train(self, report: Callable[[int, float], None]) -> jv.State:
        """Train, calling `report(step, mean loss since the last call)` every `log_every` steps."""
        config, strategy = self._config, self._strategy
        optimizer = make_optimizer(config.optimizer, config.steps)

        def loss_fn(x: jax.Array, y: jax.Array, mask: jax.Array) -> jax.Array:
            return jv.global_mean(_cross_entropy(self._model(x), y), mask)

        @jv.transform
        def train(*batches: jax.Array) -> jax.Array:
            losses = strategy.run_steps(lambda *batch: optimizer.minimize(loss_fn, *batch), batches)
            return strategy.reduce("mean", losses)

        state = train.init(self._key, *next(self._batches([1])))
        apply = jax.jit(train.apply, donate_argnums=0)
        step, recent = 0, []
        for batches in prefetched(self._batches(self._dispatch_sizes())):
            losses, state = apply(state, *batches)
            finite = np.isfinite(losses)
            if not finite.all():
                raise Diverged(
                    f"The loss is not finite at step {step + finite.argmin() + 1}. Try a lower "
                    "optimizer.learning_rate."
                )
            step += len(losses)
            recent += losses.tolist()
            if step % config.log_every == 0 or step == config.steps:
                report(step, float(np.mean(recent)))
                recent = []
        return state

    def evaluate(self, state: jv.State) -> dict[str, float]:
        """The accuracy and the loss on the held-out rows, each of which counts once."""
        strategy, rows = self._strategy, self._data.holdout
        accuracy, loss = jv.metrics.Accuracy(), jv.metrics.Mean(name="loss")

        def measure(batch: Rows, mask: jax.Array) -> None:
            logits = self._model(batch.features)
            accuracy.update(batch.labels, logits.argmax(-1), mask)
            loss.update(_cross_entropy(logits, batch.labels), mask)

        evaluate = jv.transform(
            lambda batch: strategy.run(measure, strategy.distribute_batch(batch))
        )
        size = 128 * strategy.num_replicas_in_sync
        batches = [
            strategy.pad_batch(Rows(*(column[start : start + size] for column in rows)), size)
            for start in range(0, len(rows.labels), size)
        ]
        state = evaluate.init_from(state, self._key, batches[0])
        apply = jax.jit(evaluate.apply, donate_argnums=0)
        for batch in batches:
            _, state = apply(state, batch)
        results = {metric.name: float(metric.result(state)) for metric in (accuracy, loss)}
        if not np.isfinite(results["loss"]):
            raise Diverged("The held-out loss is not finite. Try a lower optimizer.learning_rate.")
        return results

    def _dispatch_sizes(self) -> Iterator[int]:
        steps, interval = self._config.steps, self._config.log_every
        for start in range(0, steps, interval):
            length = min(interval, steps - start)
            for done in range(0, length, STEPS_PER_DISPATCH):
                yield min(STEPS_PER_DISPATCH, length - done)

    def _batches(self, sizes: Any) -> Iterator[tuple[jax.Array, ...]]:
        """For each size, that many batches of features, labels and mask, stacked."""
        rows, batch_size = self._data.train, self._config.batch_size
        order = shuffled(len(rows.labels), self._config.seed)
        # Any batch size works on any number of replicas, as padding has no weight in the loss.
        positions, mask = self._strategy.pad_batch(np.arange(batch_size))
        for size in sizes:
            chosen = np.fromiter(itertools.islice(order, size * batch_size), int)
            chosen = chosen.reshape(size, batch_size)[:, positions]
            stacked = (rows.features[chosen], rows.labels[chosen], np.tile(mask, (size, 1)))
            yield jax.device_put(stacked)


def _cross_entropy(logits: jax.Array, labels: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

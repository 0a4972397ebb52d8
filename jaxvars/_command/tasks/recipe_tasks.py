"""The recipes, as tasks for the loop."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars import metrics, recipes
from jaxvars._command.config.schema import RECIPES, Config
from jaxvars._command.data.preparing import Batch, Preprocessing
from jaxvars._command.tasks.task import MeanInUnits, Task
from jaxvars._loop.progress import Progress
from jaxvars._support.reported import ConfigError
from jaxvars._tables.encoding.entries import EntryFeatures
from jaxvars._tables.encoding.labels import Quantity


class _StopWhenConverged:
    every = 1

    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe

    def __call__(self, now: Progress) -> None:
        now.stopped |= bool(self._recipe.converged(now.state))


class _RecipeTask(Task):
    def __init__(self, config: Config, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        keys = set(RECIPES[config.model.name].split())
        options = config.model.model_dump(include=keys, exclude_none=True)
        try:
            self._recipe = self._make(config, options)
        except ValueError as error:
            raise ConfigError(f"model.{error}") from None
        self.hooks = [_StopWhenConverged(self._recipe)]

    @abc.abstractmethod
    def _make(self, config: Config, options: dict[str, Any]) -> Any: ...

    def step(self, batch: Batch, mask: jax.Array) -> jax.Array:
        return self._recipe.step(self._rows(batch.features), mask)

    def _outputs(self, features: Any) -> Any:
        return self._recipe.predict(self._rows(features))

    def _rows(self, features: Any) -> jax.Array:
        return self._preprocessing.features.on_device(features).reshape(features.shape[0], -1)


class Clustering(_RecipeTask):
    def _make(self, config: Config, options: dict[str, Any]) -> Any:
        self.metrics = [metrics.Sum(name="inertia"), metrics.Mean(name="loss")]
        return recipes.KMeans(mini_batch=config.batch_size != "all", **options)

    def measure(self, batch: Batch, mask: jax.Array) -> None:
        distances = self._outputs(batch.features)[1]
        for metric in self.metrics:
            metric.update(distances, mask)

    def predict(self, features: jax.Array) -> dict[str, jax.Array]:
        outputs = self._outputs(features)
        return {"prediction": outputs[0], "distance": outputs[1]}


class Mixture(_RecipeTask):
    def _make(self, config: Config, options: dict[str, Any]) -> Any:
        self.metrics = [metrics.Mean(name="log_likelihood"), metrics.Mean(name="loss")]
        return recipes.GaussianMixture(**options)

    def measure(self, batch: Batch, mask: jax.Array) -> None:
        log_likelihood = self._outputs(batch.features)[1]
        for metric, sign in zip(self.metrics, (1, -1), strict=True):
            metric.update(sign * log_likelihood, mask)

    def predict(self, features: jax.Array) -> dict[str, jax.Array]:
        shares, log_likelihood = self._outputs(features)
        chosen = {"prediction": shares.argmax(1), "probability": shares.max(1)}
        return {**chosen, "log_likelihood": log_likelihood}


class Factorisation(_RecipeTask):
    def _make(self, config: Config, options: dict[str, Any]) -> Any:
        features, target = self._preprocessing.features, self._preprocessing.target
        assert isinstance(features, EntryFeatures)
        assert isinstance(target, Quantity)
        self._target = target
        self.metrics = [MeanInUnits("rmse", target.scale, power=2), metrics.Mean(name="loss")]
        rows, columns = (len(ids.values) for ids in features.columns)
        return recipes.WALS((rows, columns), **options)

    def step(self, batch: Batch, mask: jax.Array) -> jax.Array:
        return self._recipe.step(*self._rows(batch.features).T, batch.labels, mask)

    def _outputs(self, features: Any) -> jax.Array:
        return self._recipe.predict(*self._rows(features).T)

    def measure(self, batch: Batch, mask: jax.Array) -> None:
        squares = (self._outputs(batch.features) - jnp.asarray(batch.labels)) ** 2
        for metric in self.metrics:
            metric.update(squares, mask)

    def predict(self, features: jax.Array) -> dict[str, jax.Array]:
        return self._target.decode(self._outputs(features)[:, None])


TASKS: dict[str, Callable[[Config, Preprocessing], Task]] = {
    "kmeans": Clustering,
    "gmm": Mixture,
    "wals": Factorisation,
}

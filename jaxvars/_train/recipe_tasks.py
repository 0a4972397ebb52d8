"""The recipes, as tasks for the loop."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars as jv
from jaxvars._train.data.entries import EntryFeatures
from jaxvars._train.data.labels import Quantity
from jaxvars._train.data.preparing import Batch, Preprocessing
from jaxvars._train.loop import Progress
from jaxvars._train.schema import Config, ConfigError
from jaxvars._train.task import RootMean, Task


class _StopWhenConverged:
    every = 1

    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe

    def __call__(self, now: Progress) -> None:
        now.stopped |= bool(self._recipe.converged(now.state))


class _RecipeTask(Task):
    def __init__(self, config: Config, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        try:
            self._recipe = self._make(config)
        except ValueError as error:
            raise ConfigError(f"model.{error}") from None
        self.hooks = [_StopWhenConverged(self._recipe)]

    @abc.abstractmethod
    def _make(self, config: Config) -> Any: ...

    def step(self, batch: Batch, mask: jax.Array) -> jax.Array:
        return self._recipe.step(self._rows(batch.features), mask)

    def outputs(self, features: Any) -> Any:
        return self._recipe.predict(self._rows(features))

    def _rows(self, features: Any) -> jax.Array:
        return self._preprocessing.features.on_device(features).reshape(len(features), -1)


class Clustering(_RecipeTask):
    def _make(self, config: Config) -> Any:
        self.metrics = [jv.metrics.Sum(name="inertia"), jv.metrics.Mean(name="loss")]
        options = config.model.model_dump(include={"init", "starts", "distance", "tolerance"})
        return jv.recipes.KMeans(config.model.k, mini_batch=config.batch_size != "all", **options)

    def measure(self, batch: Batch, mask: jax.Array) -> None:
        distances = self.outputs(batch.features)[1]
        for metric in self.metrics:
            metric.update(distances, mask)

    def decode(self, outputs: Any) -> dict[str, np.ndarray]:
        return {"prediction": outputs[0], "distance": outputs[1]}


class Mixture(_RecipeTask):
    def _make(self, config: Config) -> Any:
        self.metrics = [jv.metrics.Mean(name="log_likelihood"), jv.metrics.Mean(name="loss")]
        keys = {"covariance", "regularization", "tolerance"}
        options = config.model.model_dump(include=keys, exclude_none=True)
        return jv.recipes.GaussianMixture(config.model.k, **options)

    def measure(self, batch: Batch, mask: jax.Array) -> None:
        log_likelihood = self.outputs(batch.features)[1]
        for metric, sign in zip(self.metrics, (1, -1), strict=True):
            metric.update(sign * log_likelihood, mask)

    def decode(self, outputs: Any) -> dict[str, np.ndarray]:
        shares, log_likelihood = outputs
        chosen = {"prediction": shares.argmax(1), "probability": shares.max(1)}
        return {**chosen, "log_likelihood": log_likelihood}


class Factorisation(_RecipeTask):
    def _make(self, config: Config) -> Any:
        self.metrics = [RootMean(name="rmse"), jv.metrics.Mean(name="loss")]
        features = self._preprocessing.features
        assert isinstance(features, EntryFeatures)
        rows, columns = (len(ids.values) for ids in features.columns)
        keys = {"regularization", "unobserved_weight", "row_weights", "column_weights", "tolerance"}
        options = config.model.model_dump(include=keys, exclude_none=True)
        return jv.recipes.WALS((rows, columns), config.model.rank, **options)

    def step(self, batch: Batch, mask: jax.Array) -> jax.Array:
        return self._recipe.step(*self._rows(batch.features).T, batch.labels, mask)

    def outputs(self, features: Any) -> jax.Array:
        return self._recipe.predict(*self._rows(features).T)

    def measure(self, batch: Batch, mask: jax.Array) -> None:
        squares = (self.outputs(batch.features) - jnp.asarray(batch.labels)) ** 2
        for metric in self.metrics:
            metric.update(squares, mask)

    def decode(self, outputs: Any) -> dict[str, np.ndarray]:
        assert isinstance(self._preprocessing.target, Quantity)
        return self._preprocessing.target.decode(outputs[:, None])


TASKS: dict[str, Callable[[Config, Preprocessing], Task]] = {
    "kmeans": Clustering,
    "gmm": Mixture,
    "wals": Factorisation,
}

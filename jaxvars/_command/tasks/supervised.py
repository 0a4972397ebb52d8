"""Classification and regression by gradient descent."""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxvars._api as jv
from jaxvars import creators, metrics
from jaxvars._command.config import user_code
from jaxvars._command.config.schema import Config
from jaxvars._command.data.preparing import Batch, Preprocessing
from jaxvars._command.data.raw import Numbered
from jaxvars._command.tasks import tracing
from jaxvars._command.tasks.adapting import Adapter
from jaxvars._command.tasks.class_metrics import BalancedAccuracy, ExactAUC
from jaxvars._command.tasks.creating import inside, placing_and_freezing
from jaxvars._command.tasks.models import make_model
from jaxvars._command.tasks.optimizers import make_optimizer
from jaxvars._command.tasks.quantizing import Quantizer
from jaxvars._command.tasks.task import MeanInUnits, Perplexity, Task
from jaxvars._core.variables.lookup import exists
from jaxvars._loop.probe import Probe, made_up
from jaxvars._support.reported import ConfigError
from jaxvars._tables.encoding.labels import Classes
from jaxvars._tables.encoding.rich import RichFeatures


class _RSquared(metrics.Metric):
    """R squared: the share of the labels' variance that the predictions explain.

    The labels must be centred, or their variance is lost in the rounding of their squares.
    """

    def measure(self, labels: Any, errors: Any, weights: Any) -> dict[str, Any]:
        terms = {"count": 1.0, "total": labels, "squares": labels**2, "errors": errors**2}
        return {name: (weights * term).sum() for name, term in terms.items()}

    def compute(self, count: Any, total: Any, squares: Any, errors: Any) -> Any:
        variation = squares - total**2 / count
        return 1 - errors / variation if variation > 1e-6 * squares else 0.0


class Supervised(Task):
    def __init__(self, config: Config, preprocessing: Preprocessing) -> None:
        assert preprocessing.target is not None
        self._config, self._features = config, preprocessing.features
        self._target = target = preprocessing.target
        self._input_dtype, self._label_mean = preprocessing.input_dtype(config.precision), 0.0
        shape = getattr(self._features, "expanded_shape", self._features.shape)
        self._model = make_model(config.model, shape, target.outputs)
        self._optimizer, self._called = make_optimizer(config), False
        self._average = None if config.average is None else creators.MovingAverage(config.average)
        self._own_step = config.model.step and user_code.checked(
            "model.step", config.model.step, "model", "optimizer", "x", "y", "mask"
        )
        self._rules, self._by_class = preprocessing.rules, list[Any]()
        loss = metrics.Mean(name="loss")
        self._is_sequence = isinstance(target, Numbered) and target.per_position
        self.adapter = Adapter(config.lora, self._rules) if config.lora.rank else None
        self.quantizer = Quantizer(config) if config.quantize else None
        if isinstance(target, Classes | Numbered):
            perplexity = [Perplexity(name="perplexity")] if self._is_sequence else []
            self.metrics = [metrics.Accuracy(), *perplexity, loss]
        else:
            errors = [MeanInUnits("rmse", target.scale, power=2), MeanInUnits("mae", target.scale)]
            self.metrics = [*errors, _RSquared(name="r2"), loss]

    def step(self, batch: Batch, mask: jax.Array) -> Any:
        x, (y, mask) = self._inputs(batch.features), self._labels(batch, mask)
        with self._creators():
            updates = self._updates() if self._average else None
            if self._own_step:
                loss = self._own_step(self._limited(self._call), self._optimizer, x, y, mask)
                scalar = loss.get("loss") if isinstance(loss, Mapping) else loss
                if getattr(scalar, "shape", None) != ():
                    raise ConfigError(
                        "model.step must return its loss, a scalar, or a dict of scalars with a "
                        f"'loss', not {loss!r}."
                    )
            else:
                loss = self._optimizer.minimize(
                    self._limited(lambda: jv.global_mean(self._losses(self._call(x), y), mask))
                )
            if self._average:
                self._update_average(self._average, updates)
        if self.quantizer:
            self.quantizer.check_trains()
        return loss

    def _limited(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return jv.limit_memory(fn, self._config.memory)

    def _updates(self) -> jax.Array | None:
        """How many updates the optimizer has applied, or None if the step has not used it."""
        counted = exists(f"{self._optimizer.name}/iterations")
        return self._optimizer.iterations.read_value() if counted else None

    def _update_average(self, average: creators.MovingAverage, before: jax.Array | None) -> None:
        """Update the average if the optimizer's count of updates has grown since `before`."""
        due: Any = True
        if (period := self._config.optimizer.accumulate) > 1:
            due = jv.global_step().assign_add(1) % period == 0
        # A `model.step` may change the weights by itself. Then only the steps can be counted.
        if (updates := self._updates()) is not None:
            due = updates > (0 if before is None else before)
        jv.cond(due, lambda: average.update(updates), lambda: None)

    def will_measure(self, rows: Batch) -> None:
        labels = np.asarray(rows.labels)
        self._label_mean = float(labels.mean(dtype=np.float64))
        if isinstance(self._target, Classes) and self._rules.scores_by_class:
            self._by_class = [BalancedAccuracy(self._target.outputs)]
            if self._target.outputs == len(np.unique(labels)) == 2:
                self._by_class.append(ExactAUC(len(labels)))
            self.metrics = [self.metrics[0], *self._by_class, self.metrics[-1]]

    def measure(self, batch: Batch, mask: jax.Array) -> None:
        self._limited(self._measure)(batch, mask)

    def _measure(self, batch: Batch, mask: jax.Array) -> None:
        outputs, (y, mask) = self._outputs(jnp.asarray(batch.features)), self._labels(batch, mask)
        losses = self._losses(outputs, y)
        if isinstance(self._target, Classes | Numbered):
            self.metrics[0].update(y, outputs.argmax(-1), mask)
            if self._is_sequence:
                self.metrics[1].update(losses, mask)
            for metric in self._by_class:
                metric.update(y, outputs, mask)
        else:
            rmse, mae, r2, _ = self.metrics
            errors = outputs[:, 0] - y
            rmse.update(errors**2, mask)
            mae.update(jnp.abs(errors), mask)
            r2.update(y - self._label_mean, errors, mask)
        self.metrics[-1].update(losses, mask)

    def _outputs(self, features: jax.Array) -> jax.Array:
        with self._creators(), self._average.scope() if self._average else contextlib.nullcontext():
            # This tells `limit_memory` that nothing is kept for a gradient.
            return jax.lax.stop_gradient(self._call(self._inputs(features), train=False))

    def predict(self, features: jax.Array) -> dict[str, jax.Array]:
        return self._limited(lambda: self._target.decode(self._outputs(features)))()

    def can_evaluate(self) -> bool:
        return self._called

    def probe(self, features: np.ndarray) -> Probe | None:
        if ":" not in self._config.model.name:
            return None
        rows = made_up((4, *features.shape[1:]), features.dtype)
        model = functools.partial(self._bare, train=False)
        # With the quantizer, so that a reading never expands all the weights at once.
        return Probe(jv.with_creator(model, self.quantizer) if self.quantizer else model, (rows,))

    def mixes_rows(self, features: np.ndarray) -> bool:
        if ":" not in self._config.model.name:  # The built-in models treat each row alone.
            return False
        # A model may be traceable only as its own step calls it. That step is given the mask.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return tracing.sums_over_rows(lambda x: self._bare(x, train=True), features)
        return False

    def _bare(self, features: jax.Array, *, train: bool) -> Any:
        """The model's result in float32, without the creators that the config asks for."""
        x = self._features.on_device(features)
        x = self._features.expand(x) if isinstance(self._features, RichFeatures) else x
        return self._model(x if self._input_dtype == "int32" else x.astype(jnp.float32), train)

    def ignores_model(self, features: np.ndarray) -> bool:
        if not self._own_step:
            return False
        size = self._config.batch_size if isinstance(self._config.batch_size, int) else 1
        x = features[np.zeros(-(-size // self._config.replicas), int)]
        dtype = np.int32 if isinstance(self._target, Classes | Numbered) else np.float32
        batch = Batch(x, np.zeros(x.shape[: 1 + self._is_sequence], dtype))
        step = jv.transform(
            lambda: jv.get_strategy().run(self.step, (batch, np.ones(len(x), bool)))
        )
        # A step may need more than its config tells, and must not keep its model from being used.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            jax.eval_shape(step.init, jax.random.key(0))
            return not self._called
        return False

    def _labels(self, batch: Batch, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The labels, and a mask of their shape that leaves out padding and negative numbers."""
        y = jnp.asarray(batch.labels)
        if not isinstance(self._target, Numbered):
            return y, mask
        return jnp.maximum(y, 0), (y >= 0) & mask.reshape(-1, *[1] * (y.ndim - 1))

    def _inputs(self, features: Any) -> jax.Array:
        return self._features.on_device(features).astype(self._input_dtype)

    def _call(self, x: jax.Array, train: bool = True) -> jax.Array:
        self._called, wanted = True, (x.shape[0], self._target.outputs)
        if isinstance(self._features, RichFeatures):
            x = self._features.expand(x).astype(self._config.precision)
        outputs = self._model(x, train)
        shape = getattr(outputs, "shape", None)
        if self._is_sequence:
            if shape is None or len(shape) != 3 or shape[::2] != wanted:
                raise ConfigError(
                    f"The model must return an array of shape [rows, time, {wanted[1]}], but for "
                    f"inputs of shape {list(x.shape)} it returned {outputs!r:.80}."
                )
            return outputs.astype(jnp.float32)
        if shape != wanted and (*(shape or ()), 1) != wanted:
            raise ConfigError(
                f"The model must return an array of shape [rows, {wanted[1]}], but for {wanted[0]} "
                f"rows of shape {list(x.shape[1:])} it returned {outputs!r:.80}."
            )
        return outputs.reshape(wanted).astype(jnp.float32)

    def _losses(self, outputs: jax.Array, y: Any) -> jax.Array:
        if self._is_sequence and outputs.shape[:2] != y.shape:
            raise ConfigError(
                f"The model gives {outputs.shape[1]} positions for {y.shape[1]} labels."
            )
        if isinstance(self._target, Classes | Numbered):
            return optax.softmax_cross_entropy_with_integer_labels(outputs, y)
        return (outputs[:, 0] - y) ** 2

    @contextlib.contextmanager
    def _creators(self) -> Iterator[None]:
        config = self._config
        declared: dict[str, None] = {}

        def noting(next_creator: Any, **keywords: Any) -> Any:
            declared[keywords["name"]] = None
            return next_creator(**keywords)

        with inside(
            self.quantizer,
            *placing_and_freezing(config, config.partition),
            self._average,
            config.precision != "float32" and creators.cast(config.precision),
            *(self.adapter.creators if self.adapter else ()),
            (self.adapter or config.init.freeze) and noting,
        ):
            try:
                yield
            except ValueError as error:
                if "has a constraint, which LoRA" in str(error) and self.adapter:
                    message = re.sub(r"`(train|match)`", r"lora.\1", str(error))
                    raise ConfigError(message) from None
                has_nothing = str(error).startswith("There is nothing to differentiate")
                if has_nothing and self.quantizer and self.quantizer.frozen:
                    raise self.quantizer.nothing_to_train() from None
                if has_nothing and declared:
                    raise ConfigError(
                        "lora.match and init.freeze leave nothing to train. LoRA adapts weights "
                        f"with two or more axes. The model has: {', '.join(declared)}."
                    ) from None
                raise

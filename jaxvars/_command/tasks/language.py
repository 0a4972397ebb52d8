"""Predicting the next token with a pretrained language model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxvars._api as jv
from jaxvars import creators, metrics
from jaxvars._command.config.schema import Config
from jaxvars._command.tasks.creating import inside, placing_and_freezing
from jaxvars._command.tasks.optimizers import make_optimizer
from jaxvars._command.tasks.quantizing import kind_for
from jaxvars._command.tasks.task import Perplexity, Task
from jaxvars._support.convert import wide
from jaxvars._support.matching import matcher
from jaxvars._support.reported import ConfigError
from jaxvars.creators._quantizing import is_base_matrix
from jaxvars.creators._support import is_weight
from jaxvars.recipes import LanguageModel

#: The Hub stores a matrix as `(outputs, inputs)`.
_AXES = "oi"


class NextToken(Task):
    """A batch is `(inputs, labels)`, in which a label of -1 does not count."""

    def __init__(self, config: Config, model: LanguageModel) -> None:
        self._config, self._model, self._optimizer = config, model, make_optimizer(config)
        self.metrics = [Perplexity(name="perplexity"), metrics.Mean(name="loss")]
        keys, self.lora = config.lora, None
        if keys.rank:
            match = keys.match or model.PROJECTIONS
            self.lora = creators.LoRA(keys.rank, keys.alpha, match, axes=_AXES, train=keys.train)

    def step(self, batch: Any, mask: jax.Array) -> dict[str, jax.Array]:
        def loss() -> jax.Array:
            return jv.global_mean(*self._losses(batch, mask))

        with self.creators():
            value = self._optimizer.minimize(self._limited(loss))
        # Only padding follows a row's last label. The loop takes the mean over replicas.
        is_read = jax.lax.cummax((batch.labels >= 0) * mask[:, None].astype(int), 1, reverse=True)
        return {"loss": value, "tokens": is_read.sum() * jv.get_strategy().num_replicas_in_sync}

    def measure(self, batch: Any, mask: jax.Array) -> None:
        def update() -> None:
            losses, counted = jax.lax.stop_gradient(self._losses(batch, mask))
            for metric in self.metrics:
                metric.update(losses, counted)

        with self.creators():
            self._limited(update)()

    def _limited(self, fn: Callable[[], Any]) -> Callable[[], Any]:
        budget = self._config.memory
        # A CPU computes a decoder's values again in less time than it takes to keep them.
        takes_least = budget == "auto" and jax.default_backend() == "cpu"
        return jv.limit_memory(fn, 0 if takes_least else budget)

    def logits(self, tokens: jax.Array) -> jax.Array:
        with self.creators():
            return self._model(tokens)

    def predict(self, features: jax.Array, key: jax.Array | None = None) -> dict[str, jax.Array]:
        """The tokens that follow prompts, in which negative numbers are padding."""
        options = self._config.generate.model_dump()
        steps = min(options.pop("max_tokens"), self._model.max_length - features.shape[1])
        with self.creators():
            tokens = self._model.generate(features, steps, key=key, stop=self.ends, **options)
        return {"prediction": tokens}

    def _losses(self, batch: Any, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The loss of each token, and whether it counts."""
        logits, labels = self._model(batch.inputs), jnp.maximum(batch.labels, 0)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses, (batch.labels >= 0) & mask[:, None]

    @functools.cached_property
    def ends(self) -> list[int]:
        """The tokens that end an answer. A model may not list the one that its template has."""
        tokenizer = self._model.tokenizer
        ends = {*self._model.end_ids, tokenizer.end_id}
        chat = [{"role": role, "content": "Hi"} for role in ("user", "assistant")]
        with contextlib.suppress(ValueError):  # No template, or one that ends no turn with a token.
            ids, counted = tokenizer.chat_example(chat)
            last = np.compress(counted, ids)[-1:]
            ends |= set() if tokenizer.decode(last) else {*last.tolist()}
        return sorted(end for end in ends if end is not None)

    def _stored(self, next_creator: Any, **kwargs: Any) -> Any:
        """A weight is kept as it was saved, unless it trains or the config quantises it.

        A `quantize` that names no scope is for the projections.
        """
        name, config = kwargs["name"], self._config
        is_meant = isinstance(config.quantize, dict) or matcher(self._model.PROJECTIONS)(name)
        kind = is_meant and kind_for(config, name)
        if is_weight(kwargs) or (kind and is_base_matrix(kwargs)):
            kwargs["dtype"] = wide(kwargs["dtype"])
        if kind:
            return creators.quantize(kind, axes=_AXES)(next_creator, **kwargs)
        return next_creator(**kwargs)

    @contextlib.contextmanager
    def creators(self) -> Iterator[None]:
        config = self._config
        partition = config.partition or (config.tensor_parallel > 1 and self._model.partition) or {}
        try:
            with inside(
                self._stored,
                *placing_and_freezing(config, partition),
                creators.cast(config.precision),
                self.lora,
            ):
                yield
        except ValueError as error:
            if str(error).startswith("There is nothing to differentiate"):
                raise ConfigError(
                    "lora.match and init.freeze leave nothing to train. LoRA adapts matrices, and "
                    "a pattern must fit a whole name, as '*q_proj*' does."
                ) from None
            raise

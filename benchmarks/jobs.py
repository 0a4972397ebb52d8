"""The jobs that `step.py` times: a tanh MLP with cross-entropy and Adam."""

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

LEARNING_RATE = 1e-3
# Optax adds this after the bias correction, and jaxvars and TensorFlow before. It is tiny so that
# all compute the same steps, which lets their losses be compared tightly.
EPSILON = 1e-12


class Job(NamedTuple):
    widths: tuple[int, ...]
    batch_size: int

    def weights(self) -> dict[str, np.ndarray]:
        """The initial values, the same for every contender."""
        numbers, weights = np.random.default_rng(0), {}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.widths)):
            kernel = numbers.normal(0, inputs**-0.5, (inputs, outputs))
            weights[f"layer{layer:02}/w"] = kernel.astype(np.float32)
            weights[f"layer{layer:02}/b"] = np.zeros(outputs, np.float32)
        return weights

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        numbers = np.random.default_rng(1)
        x = numbers.normal(size=(self.batch_size, self.widths[0])).astype(np.float32)
        return x, numbers.integers(0, self.widths[-1], self.batch_size, np.int32)


JOBS = {
    "small": Job((64, 128, 128, 10), 64),
    "deep": Job((*[32] * 49, 10), 32),
    "heavy": Job((784, 1024, 1024, 10), 512),
}


def loss(weights: dict[str, Any], x: Any, y: Any) -> Any:
    for layer in range(len(weights) // 2):
        x = jnp.tanh(x) if layer else x
        x = x @ weights[f"layer{layer:02}/w"] + weights[f"layer{layer:02}/b"]
    return cross_entropy(x, y)


def cross_entropy(logits: Any, y: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

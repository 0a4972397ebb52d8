"""The jobs that `step.py` times: three kinds of model, each with cross-entropy and Adam.

A job gives initial weights and a batch, the same for every contender, and its loss in JAX.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

LEARNING_RATE = 1e-3
# Optax and PyTorch add this after the bias correction, and jaxvars and TensorFlow before. It is
# tiny so that all compute the same steps, which lets their losses be compared tightly.
EPSILON = 1e-12

Weights = dict[str, np.ndarray]
Batch = tuple[np.ndarray, np.ndarray]


def cross_entropy(logits: Any, y: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def _layer(numbers: np.random.Generator, name: str, *shape: int) -> Weights:
    """A kernel whose last axis is the outputs, and a bias."""
    kernel = numbers.normal(0, math.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)
    return {f"{name}/w": kernel, f"{name}/b": np.zeros(shape[-1], np.float32)}


def _dense(weights: dict[str, Any], name: str, x: Any) -> Any:
    return x @ weights[f"{name}/w"] + weights[f"{name}/b"]


def _norm(weights: dict[str, Any], name: str, x: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}/w"] + weights[f"{name}/b"]


class Mlp(NamedTuple):
    """Dense layers with tanh between them."""

    widths: tuple[int, ...]
    batch_size: int

    def weights(self) -> Weights:
        numbers, weights = np.random.default_rng(0), {}
        for layer, shape in enumerate(itertools.pairwise(self.widths)):
            weights |= _layer(numbers, f"layer{layer:02}", *shape)
        return weights

    def batch(self) -> Batch:
        numbers = np.random.default_rng(1)
        x = numbers.normal(size=(self.batch_size, self.widths[0])).astype(np.float32)
        return x, numbers.integers(0, self.widths[-1], self.batch_size, np.int32)

    def loss(self, weights: dict[str, Any], x: Any, y: Any) -> Any:
        for layer in range(len(self.widths) - 1):
            x = _dense(weights, f"layer{layer:02}", jnp.tanh(x) if layer else x)
        return cross_entropy(x, y)


class Transformer(NamedTuple):
    """A causal language model with learned positions, and layer norm before each branch."""

    layers: int
    width: int
    heads: int
    vocabulary: int
    length: int
    batch_size: int

    def weights(self) -> Weights:
        numbers, width = np.random.default_rng(0), self.width

        def norm(name: str) -> Weights:
            return {f"{name}/w": np.ones(width, "f4"), f"{name}/b": np.zeros(width, "f4")}

        weights = {
            "tokens/w": numbers.standard_normal((self.vocabulary, width), np.float32),
            "positions/w": numbers.standard_normal((self.length, width), np.float32),
        }
        for block in (f"blocks/{layer}" for layer in range(self.layers)):
            weights |= norm(f"{block}/norm1") | norm(f"{block}/norm2")
            weights |= _layer(numbers, f"{block}/qkv", width, 3 * width)
            weights |= _layer(numbers, f"{block}/out", width, width)
            weights |= _layer(numbers, f"{block}/up", width, 4 * width)
            weights |= _layer(numbers, f"{block}/down", 4 * width, width)
        return weights | norm("norm") | _layer(numbers, "head", width, self.vocabulary)

    def batch(self) -> Batch:
        shape = (self.batch_size, self.length + 1)
        text = np.random.default_rng(1).integers(0, self.vocabulary, shape, np.int32)
        return text[:, :-1].copy(), text[:, 1:].copy()

    def loss(self, weights: dict[str, Any], x: Any, y: Any) -> Any:
        x = weights["tokens/w"][x] + weights["positions/w"]
        for block in (f"blocks/{layer}" for layer in range(self.layers)):
            qkv = _dense(weights, f"{block}/qkv", _norm(weights, f"{block}/norm1", x))
            q, k, v = jnp.unstack(qkv.reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += _dense(weights, f"{block}/out", attended.reshape(x.shape))
            hidden = _dense(weights, f"{block}/up", _norm(weights, f"{block}/norm2", x))
            x += _dense(weights, f"{block}/down", jax.nn.gelu(hidden))
        return cross_entropy(_dense(weights, "head", _norm(weights, "norm", x)), y)


class ConvNet(NamedTuple):
    """3x3 convolutions, each with ReLU and 2x2 max pooling, and then a dense layer."""

    side: int
    channels: tuple[int, ...]
    classes: int
    batch_size: int

    @property
    def features(self) -> int:
        """The inputs of the dense layer."""
        return (self.side // 2 ** (len(self.channels) - 1)) ** 2 * self.channels[-1]

    def weights(self) -> Weights:
        numbers, weights = np.random.default_rng(0), {}
        for layer, shape in enumerate(itertools.pairwise(self.channels)):
            weights |= _layer(numbers, f"convs/{layer}", 3, 3, *shape)
        return weights | _layer(numbers, "head", self.features, self.classes)

    def batch(self) -> Batch:
        numbers = np.random.default_rng(1)
        x = numbers.random((self.batch_size, self.side, self.side, self.channels[0]), np.float32)
        return x, numbers.integers(0, self.classes, self.batch_size, np.int32)

    def loss(self, weights: dict[str, Any], x: Any, y: Any) -> Any:
        axes, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
        for layer in range(len(self.channels) - 1):
            kernel = jnp.asarray(weights[f"convs/{layer}/w"])
            x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=axes)
            x = jax.nn.relu(x + weights[f"convs/{layer}/b"])
            x = lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
        return cross_entropy(_dense(weights, "head", x.reshape(len(x), -1)), y)


Job = Mlp | Transformer | ConvNet

JOBS: dict[str, Job] = {
    "small": Mlp((64, 128, 128, 10), 64),
    "deep": Mlp((*[32] * 49, 10), 32),
    "heavy": Mlp((784, 1024, 1024, 10), 512),
    "transformer": Transformer(
        layers=2, width=128, heads=4, vocabulary=2048, length=64, batch_size=16
    ),
    "conv": ConvNet(side=28, channels=(1, 16, 32), classes=10, batch_size=64),
}

"""The models that a config can name."""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import linen

from jaxvars._bridges import from_flax
from jaxvars._command.config import user_code
from jaxvars._command.config.schema import ModelConfig
from jaxvars._support.reported import ConfigError

#: `model(x, train)` gives the outputs for a batch.
Model = Callable[[jax.Array, bool], jax.Array]


class Network(linen.Module):
    """Blocks of a 3x3 convolution and 2x2 pooling, if there are `channels`, then dense layers."""

    channels: Sequence[int]
    hidden: Sequence[int]
    outputs: int
    activation: str
    dropout: float

    @linen.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        activate = getattr(linen, self.activation)
        for channels in self.channels:
            x = activate(_max_pool(linen.Conv(channels, (3, 3))(x)))
        x = x.reshape(x.shape[0], -1)
        for width in self.hidden:
            x = activate(linen.Dense(width)(x))
            x = linen.Dropout(self.dropout, deterministic=not train)(x)
        return linen.Dense(self.outputs)(x)


def _max_pool(x: jax.Array) -> jax.Array:
    # By reshaping: on CPU, the gradient of `max_pool` can take as long as the convolution's.
    rows, height, width, channels = x.shape
    down, across = min(2, height), min(2, width)
    x = x[:, : height - height % down, : width - width % across]
    return x.reshape(rows, height // down, down, width // across, across, channels).max((2, 4))


def make_model(config: ModelConfig, shape: Sequence[int], outputs: int) -> Model:
    """The model for rows of this `shape`."""
    if config.name in ("mlp", "cnn"):
        channels = tuple(config.channels) if config.name == "cnn" else ()
        sizes = (channels, tuple(config.hidden), outputs)
        network = from_flax(Network(*sizes, config.activation, config.dropout))
        inner = _image_shape(shape) if channels else shape

        def model(x: jax.Array, train: bool) -> jax.Array:
            if math.prod(x.shape[1:]) != math.prod(shape):  # A stream's rows may have any length.
                raise ConfigError(f"The model takes rows like {shape}, not {list(x.shape[1:])}.")
            return network(x.reshape(x.shape[0], *inner), train)

        return model
    made = user_code.call("model.name", config.name, outputs, **config.options)
    if not callable(made):
        raise ConfigError(
            f"model.name: {config.name} is given the number of outputs, and must return a Flax "
            f"module or a function of a batch, not {made!r:.60}."
        )
    return _adapt_user_model(made)


def _image_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        return (math.isqrt(shape[0]), math.isqrt(shape[0]), 1)
    if len(shape) not in (2, 3):
        raise ConfigError(
            f"model.name=cnn needs images, but the rows have shape {list(shape)}. Give them the "
            "shape [height, width] or [height, width, channels], or use model.name=mlp."
        )
    return (*shape, 1)[:3]


def _adapt_user_model(made: Any) -> Model:
    """A user's model as a `Model`. It gets whichever training flags its signature has."""
    nnx: Any = sys.modules.get("flax.nnx")  # Not imported here, since a new JAX may break it.
    is_nnx = nnx is not None and isinstance(made, nnx.Module)
    is_module = is_nnx or isinstance(made, linen.Module)
    parameters = inspect.signature(made.__call__ if is_module else made).parameters
    flags = {"train": True, "training": True, "is_training": True, "deterministic": False}
    if is_nnx:
        (evaluating := nnx.clone(made)).eval()
        models = {True: from_flax(made), False: from_flax(evaluating)}
    else:
        models = dict.fromkeys((True, False), from_flax(made) if is_module else made)
    return lambda x, train: models[train](
        x, **{name: value == train for name, value in flags.items() if name in parameters}
    )

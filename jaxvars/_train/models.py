"""The models and optimizers that a config can name."""

from collections.abc import Sequence

import jax
import optax
from flax import linen

from jaxvars import optim
from jaxvars._train.schema import OptimizerConfig


class MLP(linen.Module):
    hidden: Sequence[int]
    classes: int

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.hidden:
            # Smooth: at a ReLU's kink, rounding would set runs on 1 and N replicas apart.
            x = linen.gelu(linen.Dense(width)(x))
        return linen.Dense(self.classes)(x)


def make_optimizer(config: OptimizerConfig, steps: int) -> optim.Optimizer:
    peak = config.learning_rate
    rate = (
        optim.schedules.cosine_decay(peak, max(steps, 1)) if config.schedule == "cosine" else peak
    )
    if config.name == "adam":
        return optim.AdamW(rate, beta1=config.momentum, weight_decay=config.weight_decay)
    decay = optax.add_decayed_weights(config.weight_decay)
    steps_down = optax.scale_by_learning_rate(rate)
    return optim.Optimizer(optax.chain(optax.trace(config.momentum), decay, steps_down))

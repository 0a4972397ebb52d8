"""The models and optimizers that a config can name."""

from collections.abc import Sequence

import jax
from flax import linen

from jaxvars import optim
from jaxvars._train.schema import OptimizerConfig


class MLP(linen.Module):
    hidden: Sequence[int]
    classes: int

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.hidden:
            x = linen.relu(linen.Dense(width)(x))
        return linen.Dense(self.classes)(x)


def make_optimizer(config: OptimizerConfig, steps: int) -> optim.Optimizer:
    peak = config.learning_rate
    rate = (
        optim.schedules.cosine_decay(peak, max(steps, 1)) if config.schedule == "cosine" else peak
    )
    rule = {"adam": optim.Adam, "adamw": optim.AdamW, "sgd": optim.SGD}[config.name]
    return rule(rate, **config.model_dump(include={"momentum", "weight_decay"}, exclude_none=True))

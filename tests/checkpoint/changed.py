"""A program whose variables changed between format versions 1 and 2.

`data/checkpoint-v1-changed` and `data/checkpoint-v2` each hold its state after `CALLS` calls on
four replicas, in the middle of an accumulation.
"""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxvars as jv

CALLS = 3
#: One batch for each call, and one to complete the second update.
BATCHES = np.arange(32, dtype=np.float32).reshape(4, 8) ** 2 / 64


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("losses", "sum", 1.0, reduce_fn=jnp.add, init_fn=lambda: 0.0)
        self.perturb("nudge", jnp.zeros(3))
        return x * self.param("gain", nn.initializers.ones, ())


class Hooked(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.ones(()), on_get_value=lambda _, w: w.astype(jnp.bfloat16))

    def __call__(self):
        return self.w.get_value()


def program(strategy):
    by_rows = jv.optim.SGD(1.0, accumulate=2, name="by_rows")
    by_mean = jv.optim.SGD(1.0, accumulate=2, name="by_mean")
    half = jv.optim.Optimizer(optax.sgd(0.5, momentum=0.5), name="half")
    average, model = jv.creators.MovingAverage(0.5), jv.from_flax(Sowing())
    hooked = jv.from_flax(Hooked(), "hooked")

    def step(x):
        by_rows.minimize(lambda x: (jv.variable(0.0, name="a") * x).mean(), x)
        by_mean.minimize(lambda x: jv.global_mean(jv.variable(0.0, name="b") * x), x)
        half.minimize(lambda: jv.variable(jnp.zeros(6, jnp.bfloat16), name="h", sharded=True).sum())
        with jv.variable_creator_scope(average):
            jv.variable(1.0, name="real")
            jv.variable(1 + 1j, name="z").assign_add(1j)
        average.update()
        model(x), hooked()

    return lambda x: strategy.run(step, (strategy.distribute_batch(x),))

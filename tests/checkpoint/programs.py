"""Programs whose state is hard to save."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars as jv

ODD = {
    "half": np.array([1.5, -0.0, np.nan], jnp.bfloat16),
    "flags": np.array([[True, False]]),
    "empty": np.zeros((0, 3), np.float32),
    "no/columns": np.zeros((3, 0), np.int8),
    "complex": np.array(1 + 2j, np.complex64),
    "large": np.arange(5000, dtype=np.uint16),
    "a": np.int32(-1),
    "A": np.int32(2),
    "a/b": np.int32(3),
    "a.b": np.int32(4),
    "../.>-_//": np.int32(5),
}


def odd(scale=1):
    """Declares `ODD` and two kinds of key. With a scale of 0, all are zeros."""
    for name, value in ODD.items():
        jv.variable(value if scale else np.zeros_like(value), name=name)
    jv.variable(jax.random.key(7 * scale), name="key")
    jv.variable(jax.random.split(jax.random.key(scale, impl="rbg"), 2), name="keys")


def training(strategy, *creators):
    """A step with dropout, a dynamic loss scale, accumulation, an average and a metric."""
    scale = jv.optim.DynamicLossScale(8.0, growth_interval=2)
    optimizer = jv.optim.Adam(0.1, loss_scale=scale, accumulate=2)
    average, seen = jv.creators.MovingAverage(0.5), jv.metrics.Sum(name="seen")

    def loss(x):
        seen.update(x[:, 0].astype(int))
        hidden = x @ jv.get_variable("net/w", (7, 3))
        return (hidden**2 * jax.random.bernoulli(jv.next_key(), 0.5, hidden.shape)).mean()

    def step(x):
        optimizer.minimize(loss, x, global_step=jv.global_step())
        average.update()

    def train(x):
        strategy.run(step, (strategy.distribute_batch(x),))

    for creator in (average, *creators):
        train = jv.with_creator(train, creator)
    return train


ROWS = np.arange(28, dtype=np.float32).reshape(4, 7)

#: Two of them are large enough for a base. Neither axis divides among replicas.
TABLE = np.arange(1021 * 131, dtype=np.float32).reshape(1021, 131)
CHANGED_TABLE = np.where(TABLE.max() == TABLE, -1, TABLE)


def frozen_tables(strategy):
    with strategy.scope(), jv.variable_creator_scope(jv.creators.freeze("*")):
        jv.variable(TABLE, name="mirrored")
        jv.variable(TABLE, name="sharded", sharded=True)


def assert_identical(values, expected):
    assert list(values) == list(expected)
    for name, value in values.items():
        assert (value.dtype, value.shape) == (expected[name].dtype, expected[name].shape), name
        assert value.tobytes() == expected[name].tobytes(), name

"""Random chains of operations on a large value give what plain JAX gives.

`--programs N` draws N of them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.helpers import KEY
from tests.rewrites.memory.cases import check, rounded


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--programs")))


def positions(x, axis):
    return lax.broadcasted_iota(x.dtype, x.shape, axis) / x.shape[axis]


def merged(x, axis):
    return x.reshape(*x.shape[: axis - 1], -1, *x.shape[axis + 1 :]) if axis and x.ndim > 2 else x


def parted(x, axis):
    size = next((n for n in (2, 3, 5) if x.shape[axis] % n == 0), 1)
    return x.reshape(*x.shape[:axis], size, -1, *x.shape[axis + 1 :])


def mixed(x, axis):
    matrix = np.random.default_rng(0).normal(size=(x.shape[axis],) * 2)
    return jnp.tensordot(x, matrix / len(matrix) ** 0.5, (axis, 0))


def ids(x, axis):
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return np.random.default_rng(0).integers(x.shape[axis], size=shape)


def from_row(x, axis, start=0, stop=None):
    return x if x.shape[axis] < 4 else lax.slice_in_dim(x, start, stop, axis=axis)


#: Its backward rule is not linear, so it must see each cotangent whole, and once.
stretched = jax.custom_vjp(lambda x: x)
stretched.defvjp(lambda x: (x, None), lambda _, g: (g + jnp.sin(g) ** 2,))

#: Each takes the value and one of its axes.
STEPS = [
    lambda x, axis: jnp.tanh(x) + x * positions(x, axis),
    lambda x, axis: 9 * jax.nn.softmax(x, axis),
    lambda x, axis: x - jax.nn.logsumexp(x, axis, keepdims=True),
    lambda x, axis: from_row(x, axis, start=2),
    lambda x, axis: from_row(x, axis, start=1) - from_row(x, axis, stop=-1) / 2,
    lambda x, axis: jnp.moveaxis(x, axis, 0),
    lambda x, axis: jnp.flip(x, axis) + x.cumsum(axis) / x.shape[axis],
    lambda x, axis: jnp.concatenate([x, jnp.sin(x)], axis),
    lambda x, axis: jnp.stack([x, x**2 / 4], axis),
    lambda x, axis: jnp.pad(x, [(i == axis, 0) for i in range(x.ndim)] * np.ones(1, int)),
    lambda x, axis: x * jax.random.bernoulli(KEY, np.float32(0.7), x.shape),
    lambda x, axis: x.at[(slice(None),) * axis + (0,)].add(2),
    lambda x, axis: x + jnp.take_along_axis(x, ids(x, axis), axis),
    lambda x, axis: x + rounded(lax.stop_gradient(positions(x, axis)) / 9 + x / 99),
    lambda x, axis: jax.checkpoint(lambda x: jax.nn.gelu(x) + x.mean(axis, keepdims=True))(x),
    lambda x, axis: x * stretched(jnp.sin(x).mean(axis, keepdims=True)),
    merged,
    merged,
    parted,
    mixed,
]
ENDS = [
    lambda x, axis: jnp.sin(x).sum(),
    lambda x, axis: jnp.sin(x.mean(axis)).sum(),
    lambda x, axis: jnp.sin(jax.nn.logsumexp(x, axis)).sum() + (x**2).mean(),
    lambda x, axis: jnp.sin(jnp.take_along_axis(x, ids(x, axis), axis)).sum(),
    lambda x, axis: jnp.sin(x[tuple(np.arange(40) * 7 % n for n in x.shape)]).sum(),
    lambda x, axis: jnp.tanh(jnp.tensordot(x, x, [[*range(1, x.ndim)]] * 2) / x.size).sum(),
]


@pytest.mark.filterwarnings("ignore:The function and its gradient need")
@pytest.mark.slow_after_first
def test_a_random_function_matches_plain_jax(seed):
    numbers = np.random.default_rng(seed)
    shapes = [(*numbers.integers([1, 9], [5, 40]), 3), (3, numbers.integers(30, 70))]
    values = {k: numbers.normal(0, 0.7, x) for k, x in zip("hw", shapes, strict=True)}
    chain = [*numbers.choice(STEPS, numbers.integers(2, 7)), numbers.choice(ENDS)]
    axes, way = numbers.integers(60, size=len(chain)), numbers.integers(3)

    def layer(h, w):
        steps = zip(chain, axes.tolist(), strict=True)
        return functools.reduce(lambda x, step: step[0](x, step[1] % x.ndim), steps, h @ w)

    def loss(h, w):
        if way == 1:
            return lax.scan(lambda h, _: (jnp.cos(h), layer(h, w)), h, length=2)[1].sum()
        return layer(h, w) + (layer(jnp.cos(h), w) if way else 0)

    with jax.enable_x64():  # So that rounding cannot hide a small error.
        check(loss, int(numbers.choice([0, 0, 40_000])), values, tolerance=1e-9)

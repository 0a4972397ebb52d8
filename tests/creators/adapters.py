"""A small model for the tests of adapters, and its numbers by NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars as jv
from tests.helpers import KEY

X = np.random.default_rng(0).normal(size=(8, 4)).astype("f")


def model(x):
    hidden = jnp.tanh(x @ jv.get_variable("body/w", (4, 4)) + jv.get_variable("body/b", (4,)))
    return hidden @ jv.get_variable("head/w", (4, 2))


def by_hand(weights, x=X):
    return jnp.tanh(x @ weights["body/w"] + weights["body/b"]) @ weights["head/w"]


def within(fn, *creators):
    """`fn` inside the creators, of which the first is the innermost."""
    for creator in creators:
        fn = jv.with_creator(fn, creator)
    return fn


def started(fn, *args):
    """The state of `fn`, in which every `b` factor is random, as after training."""
    state = jv.transform(fn).init(KEY, *args)
    names = [name for name in state if name.endswith("_b")]
    rng = np.random.default_rng(1)
    return state.replace({name: 0.3 * rng.normal(size=state[name].shape) for name in names})


def trained(fn, steps=2):
    """The states before and after some steps of SGD on the square of `fn(X)`."""
    optimizer = jv.optim.SGD(0.1)
    train = jv.transform(lambda: optimizer.minimize(lambda: (fn(X) ** 2).mean()))
    before = after = train.init(KEY)
    step = jax.jit(train.apply)
    for _ in range(steps):
        after = step(after)[1]
    return before, after


def output(fn, state, *args):
    return jv.transform(fn).apply(state, *(args or (X,)))[0]


def update(state, weight, scale=1.0, name="lora"):
    return scale * np.asarray(state[f"{weight}/{name}_a"]) @ np.asarray(state[f"{weight}/{name}_b"])


def changed(before, after):
    names = (name for name in before if not name.startswith("optimizer"))
    return {name for name in names if not np.array_equal(before[name], after[name])}


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)

"""The named rules in NumPy, and a way to give an optimizer a stream of gradients."""

import jax
import numpy as np

import jaxvars as jv
from tests.helpers import KEY

RATE = 0.01


def adam(g, slots, t, amsgrad=False):
    m = slots["m"] = 0.9 * slots.get("m", 0) + 0.1 * g
    v = slots["v"] = 0.999 * slots.get("v", 0) + 0.001 * g**2
    if amsgrad:
        v = slots["vhat"] = np.maximum(slots.get("vhat", 0), v)
    return np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-8)


def nadam(g, slots, t):
    adam(g, slots, t)
    momenta = 0.9 * (1 - 0.5 * 0.96 ** (0.004 * np.arange(1, t + 2)))
    (now, later), products = momenta[-2:], np.cumprod(momenta)
    ahead = (1 - now) / (1 - products[-2]) * g + later / (1 - products[-1]) * slots["m"]
    return ahead / (np.sqrt(slots["v"] / (1 - 0.999**t)) + 1e-7)


def momentum(g, slots, t):
    slots["momentum"] = 0.9 * slots.get("momentum", 0) + g
    return slots["momentum"]


def adagrad(g, slots, t):
    slots["accumulator"] = slots.get("accumulator", 0.1) + g**2
    return g / np.sqrt(slots["accumulator"])


def rmsprop(g, slots, t):
    slots["rms"] = 0.9 * slots.get("rms", 1) + 0.1 * g**2
    return momentum(RATE * g / np.sqrt(slots["rms"] + 1e-10), slots, t) / RATE


def by_numpy(rule, gradients):
    """The weights, which start at zero, and the slots."""
    weights, slots = 0, {}
    for t, gradient in enumerate(gradients, 1):
        weights = weights - RATE * rule(np.float64(gradient), slots, t)
    return weights, slots


def stepping(optimizer, **declared):
    def step(gradient):
        jv.get_variable("w", gradient.shape, initializer=0.0, **declared)
        optimizer.apply_gradients({"w": gradient})

    return jv.transform(step)


def by_jaxvars(optimizer, gradients, state=None, **declared):
    """The state after a step on each gradient."""
    step = stepping(optimizer, **declared)
    state = step.init(KEY, gradients[0]) if state is None else state
    return jax.lax.scan(lambda state, g: step.apply(state, g)[::-1], state, gradients)[0]


def noisy(steps, *shape):
    """Gradients whose sizes differ from weight to weight, and that have a trend."""
    numbers = np.random.default_rng(0)
    sizes = np.exp(numbers.normal(size=shape))
    return np.float32(sizes * numbers.normal(0.3, 1, (steps, *shape)))


def error(actual, expected):
    """The norm of the difference, as a share of the expected norm."""
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)


def same_bits(first, second):
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


def in_codes(state):
    """The number of 32-bit words that hold codes and their scales."""
    return sum(x.size for x in jax.tree.leaves(state) if x.dtype == np.uint32)

"""TensorFlow's learning-rate schedules. Each returns a function of the step.

Named rules and Optax both accept them.

>>> halving = jv.optim.schedules.exponential_decay(1.0, decay_steps=10, decay_rate=0.5)
>>> float(halving(20))
0.25
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxvars._support.promotion import usual_promotion

__all__ = [
    "cosine_decay",
    "cosine_decay_restarts",
    "exponential_decay",
    "inverse_time_decay",
    "natural_exp_decay",
    "piecewise_constant",
    "polynomial_decay",
]

_Schedule = Callable[[Any], jax.Array]


def exponential_decay(
    learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> _Schedule:
    """`learning_rate * decay_rate ** (step / decay_steps)`. `staircase` rounds the power down."""
    periods = _periods(decay_steps, staircase)
    return lambda step: learning_rate * decay_rate ** periods(step)


def natural_exp_decay(
    learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> _Schedule:
    """`learning_rate * exp(-decay_rate * step / decay_steps)`."""
    periods = _periods(decay_steps, staircase)
    return lambda step: learning_rate * jnp.exp(-decay_rate * periods(step))


def inverse_time_decay(
    learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> _Schedule:
    """`learning_rate / (1 + decay_rate * step / decay_steps)`."""
    periods = _periods(decay_steps, staircase)
    return lambda step: learning_rate / (1 + decay_rate * periods(step))


def polynomial_decay(
    learning_rate: float,
    decay_steps: int,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
) -> _Schedule:
    """Falls to `end_learning_rate` at `decay_steps`, or with `cycle` at its next multiple."""
    _check_positive(decay_steps=decay_steps)

    @usual_promotion()
    def schedule(step: Any) -> jax.Array:
        step = jnp.asarray(step)
        end = decay_steps * jnp.maximum(1, -(-step // decay_steps)) if cycle else decay_steps
        remaining = jnp.maximum(end - step, 0) / end
        return (learning_rate - end_learning_rate) * remaining**power + end_learning_rate

    return schedule


def piecewise_constant(boundaries: Sequence[int], values: Sequence[float]) -> _Schedule:
    """`values[0]` up to and including step `boundaries[0]`, then `values[1]`, and so on."""
    if len(values) != len(boundaries) + 1 or any(a >= b for a, b in itertools.pairwise(boundaries)):
        raise ValueError(
            "piecewise_constant needs increasing boundaries and one more value than boundaries, "
            f"not {boundaries} and {values}."
        )
    return lambda step: jnp.asarray(values)[jnp.searchsorted(jnp.asarray(boundaries), step)]


def cosine_decay(
    learning_rate: float,
    decay_steps: int,
    alpha: float = 0.0,
    *,
    warmup_target: float | None = None,
    warmup_steps: int = 0,
) -> _Schedule:
    """Half a cosine, from `learning_rate` to `alpha` times that at `decay_steps`.

    With a warm-up, as in Keras, the rate first rises in a line from `learning_rate` to
    `warmup_target` over `warmup_steps`. The cosine then starts there, and takes `decay_steps` more.
    """
    _check_positive(decay_steps=decay_steps)
    if warmup_steps < 0 or (warmup_steps and warmup_target is None):
        raise ValueError("A warm-up needs `warmup_target`, and `warmup_steps` of at least 0.")
    peak = learning_rate if warmup_target is None else warmup_target
    cosine = optax.cosine_decay_schedule(peak, decay_steps, alpha)
    if warmup_steps:
        rise = optax.linear_schedule(learning_rate, peak, warmup_steps)
        cosine = optax.join_schedules([rise, cosine], [warmup_steps])
    return usual_promotion()(cosine)


def cosine_decay_restarts(
    learning_rate: float,
    first_decay_steps: int,
    t_mul: float = 2.0,
    m_mul: float = 1.0,
    alpha: float = 0.0,
) -> _Schedule:
    """Cosine decays in a row, each `t_mul` times as long and `m_mul` times as high as the last."""
    _check_positive(first_decay_steps=first_decay_steps, t_mul=t_mul)

    def start_of(cycle: jax.Array) -> jax.Array:
        return first_decay_steps * (1 - t_mul**cycle) / (1 - t_mul)

    @usual_promotion()
    def schedule(step: Any) -> jax.Array:
        step = jnp.asarray(step)
        if t_mul == 1:
            cycle = step // first_decay_steps
            progress = step % first_decay_steps / first_decay_steps
        else:
            # On the step of a restart, the logarithm may round to either side of a whole number.
            nearest = jnp.round(jnp.log1p(step / first_decay_steps * (t_mul - 1)) / math.log(t_mul))
            cycle = jnp.where(step >= start_of(nearest) * (1 - 1e-6), nearest, nearest - 1)
            progress = (step - start_of(cycle)) / (first_decay_steps * t_mul**cycle)
        height = m_mul**cycle * (1 + jnp.cos(jnp.pi * progress)) / 2
        return learning_rate * ((1 - alpha) * height + alpha)

    return schedule


def _periods(decay_steps: int, staircase: bool) -> _Schedule:
    _check_positive(decay_steps=decay_steps)
    divide = usual_promotion()(jnp.floor_divide if staircase else jnp.divide)
    return lambda step: divide(step, decay_steps).astype(float)


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, not {value!r}.")

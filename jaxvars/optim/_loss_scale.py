"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

import dataclasses
import math
import numbers
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxvars._inner import current_frame, read_copy, write_copy
from jaxvars._support.errors import user_line
from jaxvars.optim._slots import Slots


@dataclasses.dataclass(frozen=True)
class DynamicLossScale:
    """A loss scale that grows while gradients are finite, and shrinks when they are not.

    Attributes:
        initial_scale: The scale of the first step.
        growth_interval: After this many finite steps in a row, the scale is multiplied by `up`.
        backoff_interval: After this many non-finite steps since the scale last changed, it is
            multiplied by `down`, but stays at least 1.
        up: The factor of growth.
        down: The factor of shrinking.
    """

    initial_scale: float = 2.0**15
    growth_interval: int = 2000
    backoff_interval: int = 2
    up: float = 2.0
    down: float = 0.8

    def __post_init__(self) -> None:
        _check_scale(self.initial_scale)
        if (
            min(self.growth_interval, self.backoff_interval) < 1
            or not 0 < self.down <= 1 <= self.up
        ):
            raise ValueError(f"{self} needs intervals of at least 1, and 0 < down <= 1 <= up.")


LossScale = float | DynamicLossScale


def checked_loss_scale(loss_scale: LossScale | str | None) -> LossScale | None:
    if loss_scale is None or isinstance(loss_scale, DynamicLossScale):
        return loss_scale
    return DynamicLossScale() if loss_scale == "dynamic" else _check_scale(loss_scale)


def _check_scale(scale: object) -> float:
    if (
        isinstance(scale, bool)
        or not isinstance(scale, numbers.Real)
        or not 0 < float(scale) < math.inf
    ):
        raise ValueError(
            f"{scale!r} is not a loss scale. Use a positive number, 'dynamic', or a "
            "`jv.optim.DynamicLossScale`."
        )
    return float(scale)


def current_scale(scaling: LossScale, slots: Slots) -> jax.Array:
    """The scale for this step. It is float32, since float16 ends at 65,504."""
    if isinstance(scaling, DynamicLossScale):
        return read_copy(slots.scalar("loss_scale", jnp.float32, scaling.initial_scale))
    return jnp.float32(scaling)


def adjust_scale(scaling: LossScale, slots: Slots, finite: jax.Array) -> None:
    """Record whether this step's gradients were finite."""
    if not isinstance(scaling, DynamicLossScale):
        return
    variables = (
        slots.scalar("loss_scale", jnp.float32, scaling.initial_scale),
        slots.scalar("good_steps", jnp.int32),
        slots.scalar("bad_steps", jnp.int32),
    )
    scale, good, bad = map(read_copy, variables)
    grows = finite & (good + 1 >= scaling.growth_interval)
    shrinks = ~finite & (bad + 1 >= scaling.backoff_interval)
    scale = jnp.where(grows & jnp.isfinite(scale * scaling.up), scale * scaling.up, scale)
    scale = jnp.where(shrinks, jnp.maximum(1.0, scale * scaling.down), scale)
    good = jnp.where(finite & ~grows, good + 1, 0)
    bad = jnp.where(grows | shrinks, 0, jnp.where(finite, bad, bad + 1))
    for variable, value in zip(variables, (scale, good, bad), strict=True):
        write_copy(variable, value)


def keep_statistics_finite(overwritten: Mapping[str, jax.Array], finite: jax.Array) -> None:
    """If this step is skipped, undo each write that made an element of a statistic non-finite."""
    frame = current_frame()
    for name, old in overwritten.items():
        new = frame.get(name)
        frame.put(name, jnp.where(finite | jnp.isfinite(new), new, old), user_line())

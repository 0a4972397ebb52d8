"""The levels of an optimizer's 8-bit slots, and the rounding that lets them change slowly.

A level is a power of its code, so levels are 3% apart near a block's largest value, and reach down
over many decades. A second moment changes by 0.1% a step, so the nearest level would be the old one
for ever. A value is therefore rounded up with the frequency that makes it right on average.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BLOCK = 256

#: A row may grow by this share to end on a block, so that each shard of rows has its own words.
MAX_PADDING = 0.5

#: The code of a value that is not finite. The others of its block are scaled without it.
OVERFLOW = 255


@dataclasses.dataclass(frozen=True)
class Levels:
    """Magnitude 0 is zero, and magnitude `k` is `((k + offset) / (top + offset)) ** 2**roots`."""

    #: Whether a code is `top` plus or minus the magnitude. Otherwise it is the magnitude.
    signed: bool
    offset: int
    roots: int
    #: How far a value's threshold moves with each update, around the interval from 0 to 1.
    stride: float

    @property
    def top(self) -> int:
        return 127 if self.signed else 254

    def level_of(self, codes: jax.Array) -> jax.Array:
        k = codes.astype(jnp.float32) - (self.top if self.signed else 0)
        return jnp.where(codes == OVERFLOW, jnp.inf, jnp.sign(k) * self._level(jnp.abs(k)))

    def code_of(self, ratios: jax.Array) -> jax.Array:
        """That of the nearest level."""
        return self._codes(ratios, jnp.float32(1), jnp.float32(0.5))

    def dithered(
        self, blocks: jax.Array, places: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The codes and the scales of `blocks`, whose values have these `places` in their slot.

        Nothing else decides the rounding, so it is the same after a restore, and on any devices.
        """
        is_finite = jnp.isfinite(blocks)
        largest = jnp.where(is_finite, jnp.abs(blocks), 0).max(-1)
        scales = jnp.maximum(largest, np.finfo(np.float32).tiny)
        # Irrational strides fill the interval more evenly than random draws, so errors cancel
        # sooner. No threshold is within float32's error of a level, so a value on one stays there.
        turn = places * _fraction(math.pi) + step.astype(jnp.uint32) * _fraction(self.stride)
        thresholds = ((turn >> 16).astype(jnp.float32) + 0.5) * 2.0**-16
        codes = self._codes(blocks, scales[..., None], jnp.clip(thresholds, 2e-5, 1 - 2e-5))
        return jnp.where(is_finite, codes, OVERFLOW), scales

    def _codes(self, values: jax.Array, scales: jax.Array, thresholds: jax.Array) -> jax.Array:
        """The upper level is taken if a value is past this share of the way to it."""
        root = ratios = (jnp.abs(values) if self.signed else jnp.maximum(values, 0)) / scales
        for _ in range(self.roots):
            root = jnp.sqrt(root)
        below = jnp.clip(jnp.floor(root * (self.top + self.offset)) - self.offset, 0, self.top - 1)
        low, high = self._level(below), self._level(below + 1)
        k = jnp.where(ratios - low > thresholds * (high - low), below + 1, below)
        # A rule divides by an unsigned slot. Too large, it shortens a step; zero would blow it up.
        sign = jnp.sign(values)
        codes = self.top + sign * k if self.signed else jnp.maximum(k, sign)
        return codes.astype(jnp.uint32)

    def _level(self, k: jax.Array) -> jax.Array:
        root = (k + self.offset) * np.float32(1 / (self.top + self.offset))
        # The top level is exact, or a block's scale would creep each time that it is stored.
        return jnp.where(
            k == self.top, 1, jnp.where(k > 0, lax.integer_pow(root, 2**self.roots), 0)
        )


def _fraction(number: float) -> np.uint32:
    """The fractional part, in units of `2**-32`."""
    return np.uint32(number % 1 * 2**32)


#: The lowest signed level, 9e-7, is the root of the lowest unsigned one. So a first moment and the
#: second one that divides it run out of range together.
SLOT_LEVELS = {
    "signed8": Levels(signed=True, offset=3, roots=2, stride=math.sqrt(2)),
    "unsigned8": Levels(signed=False, offset=7, roots=3, stride=(1 + math.sqrt(5)) / 2),
}

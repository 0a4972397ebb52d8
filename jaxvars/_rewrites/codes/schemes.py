"""Schemes: how a value's ratio to the largest of its block becomes a code, and back."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._rewrites.codes.slots import BLOCK, MAX_PADDING, OVERFLOW, SLOT_LEVELS


class Scheme(NamedTuple):
    bits: int
    #: So many values share a scale.
    block: int
    #: From float32 ratios in [-1, 1] to unsigned codes, and from codes to float32 ratios.
    code_of: Callable[[jax.Array], jax.Array]
    level_of: Callable[[jax.Array], jax.Array]
    #: The code of a value that is not finite. Without one, its block gets a scale of NaN.
    overflow: int | None = None
    #: Rows are padded to whole blocks if that lengthens them by at most this share.
    max_padding: float = 0


#: Quantiles of the normal distribution, from "QLoRA" (Dettmers et al., 2023), appendix E.
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036),
        *(0.0, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)


def _nf4_code(ratios: jax.Array) -> jax.Array:
    """That of the nearest level. As in bitsandbytes, a tie goes to the lower one."""
    midpoints = (NF4_LEVELS[:-1] + NF4_LEVELS[1:]) / 2
    return jnp.asarray(sum((ratios > midpoint).astype(jnp.uint8) for midpoint in midpoints))


def _nf4_level(codes: jax.Array) -> jax.Array:
    return jnp.asarray(NF4_LEVELS).at[codes].get(mode="promise_in_bounds")


def _int8_code(ratios: jax.Array) -> jax.Array:
    return (jnp.round(ratios * 127) + 128).astype(jnp.uint8)


def _int8_level(codes: jax.Array) -> jax.Array:
    # The ends are exactly 1, so that a block's scale survives being quantised again.
    step = np.nextafter(np.float32(1 / 127), np.float32(1))
    return jnp.clip((codes.astype(jnp.float32) - 128) * step, -1, 1)


#: By the name that is saved with the codes. What a name means must never change.
SCHEMES = {
    "nf4": Scheme(4, 64, _nf4_code, _nf4_level),
    "int8": Scheme(8, 64, _int8_code, _int8_level),
    **{
        kind: Scheme(8, BLOCK, x.code_of, x.level_of, OVERFLOW, MAX_PADDING)
        for kind, x in SLOT_LEVELS.items()
    },
}

"""Finding out whether a narrower float type would change what some rows say."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError


def in_float64(x: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of `x` as float64, a few at a time, so that there is never a wide copy of all."""
    rows = max(1, 2**20 // x[0].size)
    return (x[start : start + rows].astype(np.float64) for start in range(0, len(x), rows))


def rounded(x: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return x.astype(jnp.dtype(dtype)).astype(np.float64)


def holds(dtype: str, x: np.ndarray) -> bool:
    """Whether `dtype` keeps the whole numbers in `x` exact, as IDs need, and overflows on none."""
    if np.fmin.reduce(x, None) >= -256 and np.fmax.reduce(x, None) <= 256:
        return True  # Even bfloat16 holds these.
    for part in in_float64(x):
        narrow = rounded(part, dtype)
        if ((narrow != part) & ((part == np.trunc(part)) | np.isinf(narrow))).any():
            return False
    return True


def check_stay_apart(what: str, x: np.ndarray) -> None:
    """Refuse unscaled whole numbers, such as IDs or times, that float32 would make the same."""
    if holds("float32", x):
        return
    large = np.unique(x[(np.abs(x.astype(float)) >= 2**24) & np.isfinite(rounded(x, "float32"))])
    large = large[large == np.trunc(large)]
    # A few of many amounts, such as populations, fall together without harm.
    if 100 * (len(large) - len(np.unique(rounded(large, "float32")))) > len(large):
        raise ConfigError(
            f"{what} has whole numbers beyond 16,777,216 that float32 cannot tell apart, and "
            "data.scale is false. Set data.scale=true, or number IDs from 0."
        )


def note_if_rounded(what: str, x: np.ndarray) -> None:
    """Say so if float32, the widest type that a model is given, cannot hold unscaled values."""
    if not holds("float32", x):
        note(
            f"{what} has whole numbers beyond 16,777,216, which reach the model rounded to "
            "float32. Set data.scale=true, or number IDs from 0."
        )

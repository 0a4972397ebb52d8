"""Checking what a loaded function is given, and converting it to what its program takes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._support.convert import convert_unmoved


class Parameters:
    """The arguments that the function `name` takes, after its weights."""

    def __init__(self, name: str, exported: jax.export.Exported) -> None:
        (_, *self._wanted), _ = exported.in_tree.unflatten(exported.in_avals)
        self._name = name
        #: The dtype of each argument. One that holds several arrays has a mark that equals none.
        self.dtypes = [getattr(like, "dtype", ...) for like in self._wanted]

    def fitted(self, args: Sequence[Any]) -> list[Any]:
        """`args` as arrays of the program's dtypes. What is on the host stays there."""
        if len(args) != len(self._wanted):
            count = len(self._wanted)
            raise TypeError(f"{self._name!r} takes {count} argument(s), not {len(args)}.")
        return jax.tree.map(self._fitted, self._wanted, list(args))

    def _fitted(self, like: Any, value: Any) -> Any:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
        sizes = zip(like.shape, array.shape, strict=False)
        fits = array.ndim == like.ndim and all(a == b or not isinstance(a, int) for a, b in sizes)
        if not fits or (
            jnp.issubdtype(array.dtype, jnp.inexact) > jnp.issubdtype(like.dtype, jnp.inexact)
        ):
            raise ValueError(
                f"{self._name!r} takes {like.str_short()}, not {array.dtype}{list(array.shape)}."
            )
        if like.dtype == bool or jnp.issubdtype(like.dtype, jnp.integer):
            return convert_unmoved(array, like.dtype, self._name, cast=True)  # Nothing may wrap.
        if isinstance(array, np.ndarray):
            return array.astype(like.dtype)
        return jnp.asarray(array, like.dtype)

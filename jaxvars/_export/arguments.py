"""Checking what a loaded function is given, and converting it to what its program takes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._support.convert import convert_unmoved

#: The kinds of dtype to which NumPy converts a Python scalar rightly, or else raises.
_HOLDS = {bool: "b", int: "iuf", float: "f"}


class Parameters:
    """The arguments that the function `name` takes, after its weights."""

    def __init__(self, name: str, exported: Any) -> None:
        (_, *self._wanted), _ = exported.in_tree.unflatten(exported.in_avals)
        self._name = name
        self.tree: Any = jax.tree.structure(tuple(self._wanted))
        self._likes = jax.tree.leaves(self._wanted)
        self._dtypes = [like.dtype for like in self._likes]

    def fitted(self, args: Sequence[Any]) -> list[Any]:
        """The arrays in `args`, with the program's dtypes. What is on the host stays there."""
        if len(args) != len(self._wanted):
            count = len(self._wanted)
            raise TypeError(f"{self._name!r} takes {count} argument(s), not {len(args)}.")
        return list(map(self._fitted, self._likes, self.tree.flatten_up_to(tuple(args))))

    def placed(self, args: tuple[Any, ...], where: jax.sharding.Sharding) -> list[Any]:
        """Like `fitted`, for a call on `where`. It is quick, as it leaves shapes to the trace."""
        try:
            leaves = self.tree.flatten_up_to(args)
            for position, dtype in enumerate(self._dtypes):
                x = leaves[position]
                if type(x) is np.ndarray and x.dtype is dtype:
                    leaves[position] = x.copy()  # Its owner may change it before JAX reads it.
                elif getattr(x, "sharding", None) == where:
                    if x.dtype is not dtype:
                        break
                elif type(x) is dtype.type or dtype.kind in _HOLDS.get(type(x), ""):
                    leaves[position] = np.asarray(x, dtype)
                else:
                    break
            else:
                return leaves
        except (ValueError, OverflowError, AttributeError):
            pass  # `fitted` says what is wrong, if anything is.
        arrays = self.fitted(args)
        return [jax.device_put(x, where) if isinstance(x, jax.Array) else x for x in arrays]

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

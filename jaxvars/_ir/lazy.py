"""Lazy values: pytrees that stand for an array, and the rules that all kinds of them share.

A kind of lazy value says how it is cast, transposed, reshaped and sliced, if it can be. The rules
here turn JAX's many primitives for those into the four methods.
"""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
from jax.extend import core

from jaxvars._ir import walk

#: Is called with an equation and its operands. Returns the result, or None to decline.
Rule = Callable[..., Any]
#: By the name of the primitive.
Rules = Mapping[str, Rule]


class Lazy(abc.ABC):
    """A subclass is a pytree of arrays and of other lazy values. A method declines with None."""

    #: For the other equations that have such a value among their operands.
    rules: ClassVar[Rules] = {}

    @property
    @abc.abstractmethod
    def like(self) -> Any:
        """Something that has the shape and the dtype of the array."""

    @abc.abstractmethod
    def materialize(self) -> jax.Array:
        """The array that it stands for."""

    @property
    def cost(self) -> str | None:
        """What to tell the user when it has to be materialized, if anything."""
        return None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.like.shape

    @property
    def dtype(self) -> Any:
        return self.like.dtype

    def cast(self, dtype: Any) -> "Lazy | None":
        return None

    def transposed(self, order: Sequence[int]) -> "Lazy | None":
        return None

    def reshaped(self, shape: Sequence[int]) -> "Lazy | None":
        return None

    def sliced(self, place: Sequence[slice]) -> "Lazy | None":
        """A part of it, given a slice for each of its first axes."""
        return None

    def by_rows(self) -> "Lazy | None":
        """The same value, in a form whose leaves all have its first axis, to be scanned over."""
        return None


def materialized(x: Any) -> Any:
    return x.materialize() if isinstance(x, Lazy) else x


# These take an array too, so a lazy value need not know what kind its parts are.


def cast(x: Any, dtype: Any) -> Any:
    return x.cast(dtype) if isinstance(x, Lazy) else x.astype(dtype)


def transposed(x: Any, order: Sequence[int]) -> Any:
    return x.transposed(order) if isinstance(x, Lazy) else x.transpose(order)


def reshaped(x: Any, shape: Sequence[int]) -> Any:
    return x.reshaped(shape) if isinstance(x, Lazy) else x.reshape(shape)


def sliced(x: Any, place: Sequence[slice]) -> Any:
    return x.sliced(place) if isinstance(x, Lazy) else x[tuple(place)]


def by_rows(x: Any) -> Any:
    return x.by_rows() if isinstance(x, Lazy) else x


def _reshape(eqn: core.JaxprEqn, x: Lazy) -> Lazy | None:
    """Also `squeeze`, and a `broadcast_in_dim` that only adds axes of size 1."""
    result = walk.aval(eqn.outvars[0])
    is_reordered = eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    if is_reordered or result.size != math.prod(x.shape) or not result.size:
        return None
    return x.reshaped(result.shape)


def _slice(eqn: core.JaxprEqn, x: Lazy) -> Lazy | None:
    starts, limits, strides = (eqn.params[k] for k in ("start_indices", "limit_indices", "strides"))
    return x.sliced(list(map(slice, starts, limits, strides or [1] * len(starts))))


def _split(eqn: core.JaxprEqn, x: Lazy) -> list[Lazy] | None:
    axis, parts, start = eqn.params["axis"], [], 0
    for result in map(walk.aval, eqn.outvars):
        size = 1 if eqn.primitive.name == "unstack" else result.shape[axis]
        part = x.sliced([*[slice(None)] * axis, slice(start, start + size)])
        if part is not None and part.shape != result.shape:
            part = part.reshaped(result.shape)
        if part is None:
            return None
        parts.append(part)
        start += size
    return parts


SHARED_RULES: Rules = {
    "copy": lambda eqn, x: x,
    "convert_element_type": lambda eqn, x: x.cast(eqn.params["new_dtype"]),
    "transpose": lambda eqn, x: x.transposed(eqn.params["permutation"]),
    "slice": _slice,
    **dict.fromkeys(["reshape", "squeeze", "broadcast_in_dim"], _reshape),
    **dict.fromkeys(["split", "unstack"], _split),
}

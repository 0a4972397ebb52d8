"""Telling the partitioner what it cannot find out: that a part of a value is enough."""

from typing import Self

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core


class _Hint(str):
    """A name that carries axes. Its text has them too, since JAX's caches compare names."""

    axes: tuple[int, int | None]

    @classmethod
    def of(cls, axis: int, model_axis: int | None) -> Self:
        hint = cls(f"jaxvars_shards:{axis}:{model_axis}")
        hint.axes = axis, model_axis
        return hint


def needed_in_shards(x: jax.Array, axis: int | None, model_axis: int | None) -> jax.Array:
    """`x`. If it comes of a sum over replicas, each is given only its part along `axis`."""
    return x if axis is None else checkpoint_name(x, _Hint.of(axis, model_axis))


def hinted_axes(eqn: core.JaxprEqn) -> tuple[int, int | None] | None:
    """The axes that `needed_in_shards` was given, if it made `eqn`."""
    name = eqn.params.get("name")
    return name.axes if isinstance(name, _Hint) else None

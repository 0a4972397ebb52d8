"""Telling the partitioner what it cannot find out: that a part of a value is enough."""

import re

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

_HINT = re.compile(r"jaxvars_shards:(\d+):(\d+|None)")


def needed_in_shards(x: jax.Array, axis: int | None, model_axis: int | None) -> jax.Array:
    """`x`. If it comes of a sum over replicas, each is given only its part along `axis`."""
    return x if axis is None else checkpoint_name(x, f"jaxvars_shards:{axis}:{model_axis}")


def hinted_axes(eqn: core.JaxprEqn) -> tuple[int, int | None] | None:
    """The axes that `needed_in_shards` was given, if it made `eqn`."""
    found = eqn.primitive.name == "name" and _HINT.fullmatch(str(eqn.params["name"]))
    return (int(found[1]), None if found[2] == "None" else int(found[2])) if found else None

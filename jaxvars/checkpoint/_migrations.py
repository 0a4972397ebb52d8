"""Fitting the variables of format version 1 to what the same program declares today.

Each rule needs both the saved variable and its declaration, so all apply while restoring.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp

from jaxvars._core.convert import is_half
from jaxvars._core.spec import WEIGHED_BY_ROWS, Spec
from jaxvars.checkpoint._format import Entry


def dtype_for(entry: Entry, target: Spec) -> Any:
    """The dtype of a saved value once upgraded.

    Optax's slots had the dtype of their weight, and NNX variables the one that their hooks gave.
    """
    affected = any(x == "optimizer" or x.startswith("flax/") for x in entry.spec.collections)
    widens = entry.version == 1 and affected and is_half(entry.spec.dtype)
    return target.dtype if widens and target.dtype == jnp.float32 else entry.spec.dtype


def is_changed(entry: Entry, target: Spec) -> bool:
    return dtype_for(entry, target) != entry.spec.dtype or _counted_one_replica(entry, target)


def upgraded(stored: Any, entry: Entry, target: Spec) -> Any:
    """A saved value, with the meaning and the dtype that `target` has."""
    if _counted_one_replica(entry, target):
        return stored * entry.spec.replicas
    return stored.astype(target.dtype) if is_changed(entry, target) else stored


def _counted_one_replica(entry: Entry, target: Spec) -> bool:
    """Whether micro-batches were weighed by one replica's rows, where they now are by all rows."""
    return entry.version == 1 and target.belongs_to(WEIGHED_BY_ROWS)


def is_dropped(entry: Entry) -> bool:
    """Whether a saved variable may be a value that a Flax module sowed, and so not state."""
    kinds = {kind for kind in entry.spec.collections if kind.startswith("flax/")}
    return entry.version == 1 and bool(kinds - {"flax/params", "flax/batch_stats"})


def start_for(
    name: str, collections: Iterable[str] | None, entries: Mapping[str, Entry]
) -> Entry | None:
    """For the moving average of a complex weight, which had none: the weight, to start from."""
    if name in entries or "moving_average" not in (collections or ()):
        return None
    parts = name.split("/")
    for start in range(1, len(parts)):
        if weight := entries.get("/".join(parts[start:])):
            is_complex = jnp.issubdtype(weight.spec.dtype, jnp.complexfloating)
            return weight if weight.version == 1 and is_complex else None
    return None

"""Converting between the values that users see and the form in which variables are stored."""

from typing import Any

import jax
import numpy as np

from jaxvars._core.specs import rules
from jaxvars._core.specs.modes import Aggregation, Synchronization
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.moving import portable, uncommitted
from jaxvars._core.support.convert import convert_unmoved, is_key


def plain_value(spec: Spec, stored: np.ndarray) -> np.ndarray:
    """A copy of a stored value, as `to_dict` gives it. A PRNG key's is its data."""
    if not spec.placement.per_replica or spec.aggregation is Aggregation.NONE:
        return np.array(stored)
    if is_key(spec.dtype):
        # Its one aggregation takes the first copy, and its data has an axis more.
        return np.take(stored, 0, stored.ndim - 1 - len(spec.stored_shape))
    return np.array(rules.aggregate(spec, stored))  # type: ignore[arg-type]


def stored_value(spec: Spec, value: Any, leading: tuple[int, ...] = ()) -> Any:
    """A value from outside, checked and converted to the form in which `spec` is stored."""
    array = convert_unmoved(value, spec.dtype, spec.name, cast=True)
    array = (
        uncommitted(array)
        if spec.placement.shard_axis is None
        else portable(array, spec.placement.mesh)
    )
    if spec.aggregation is Aggregation.NONE and array.shape == (*leading, *spec.stored_shape):
        return array
    if array.shape != (*leading, *spec.shape):
        raise ValueError(
            f"The value for {spec.name!r} has shape {array.shape}, but the variable's shape is "
            f"fixed at {(*leading, *spec.shape)}."
        )

    def with_copies(array: jax.Array) -> jax.Array:
        return (
            rules.as_stored(spec, array)
            if array.shape == spec.shape
            else jax.vmap(with_copies)(array)
        )

    return with_copies(array) if spec.placement.per_replica else array


def is_movable(source: Spec, target: Spec) -> bool:
    """Whether a value stored for `source` has a counterpart for the replicas of `target`."""
    apart = source.synchronization is Synchronization.ON_READ
    return _keeps_copies(source, target) or not (apart and source.aggregation is Aggregation.NONE)


def moved(stored: Any, source: Spec, target: Spec) -> Any:
    """A value stored for `source`, as it is stored for the replicas of `target`."""
    if not (source.placement.per_replica or target.placement.per_replica):
        return stored
    leading = stored.shape[: stored.ndim - len(source.stored_shape)]
    if _keeps_copies(source, target):
        return stored.reshape((*leading, *target.stored_shape))
    if not is_movable(source, target):
        raise ValueError(
            f"Cannot move {source.name!r} from {source.placement.replicas} replica(s) to "
            f"{target.placement.replicas}: it has one copy per replica and aggregation 'none'. "
            "Keep the replica count, or pass `init_from` a dict without it."
        )
    value = rules.aggregate(source, stored) if source.placement.per_replica else stored
    return stored_value(target, value, leading)


def _keeps_copies(source: Spec, target: Spec) -> bool:
    if source.placement.replicas != target.placement.replicas:
        return False
    modes = [(spec.synchronization, spec.aggregation) for spec in (source, target)]
    return source.placement.replicas == 1 or modes[0] == modes[1]

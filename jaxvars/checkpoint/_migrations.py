"""All that is done for checkpoints of earlier formats, and for the variables of other libraries.

Version 2 gave each variable a version, and version 3 added bases and adapters' roles. The other
rules need both the saved variable and its declaration, so they apply while restoring.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxvars._core.specs.spec import WEIGHED_BY_ROWS, Spec
from jaxvars._support.errors import library_depth
from jaxvars.checkpoint._format import Entry

#: Collections that a reader gives its entries. The first marks all that another library saved.
FOREIGN = "foreign"
#: A program need not have a variable for it.
OPTIONAL = "foreign/optional"
#: The file does not hold it, but it follows from what the file holds.
IMPLIED = "foreign/implied"


def upgraded_manifest(content: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a manifest of any version, with those that it lacks."""
    variables = {name: {"version": 1, **fields} for name, fields in content["variables"].items()}
    return {"bases": {}, "left_out": {}, **content, "variables": variables}


def dtype_for(entry: Entry, target: Spec) -> Any:
    """The dtype of a saved value once upgraded.

    Any value may widen. TensorFlow counts in int64, which JAX by default lacks. In version 1, NNX
    variables had the dtype that their hooks gave.
    """
    saved = entry.spec
    is_adapted = _is_wide_integer(entry, target) or _is_plain_total(entry, target)
    if is_adapted or _widens(saved.dtype, target.dtype):
        return target.dtype
    floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (saved, target))
    is_hooked = any(kind.startswith("flax/") for kind in saved.collections)
    return target.dtype if entry.version == 1 and floats and is_hooked else saved.dtype


def shape_for(entry: Entry, target: Spec) -> tuple[int, ...]:
    return target.shape if _is_plain_total(entry, target) else entry.spec.shape


def is_changed(entry: Entry, target: Spec) -> bool:
    recounted = _counted_one_replica(entry, target) or _may_count_one_replica(entry, target)
    return recounted or dtype_for(entry, target) != entry.spec.dtype


def upgraded(stored: Any, entry: Entry, target: Spec) -> Any:
    """A saved value, with the meaning and the dtype that `target` has."""
    if _may_count_one_replica(entry, target):
        return -stored  # By this sign, the optimizer knows to go on in the same unit.
    if _counted_one_replica(entry, target):
        return stored * entry.spec.placement.replicas
    if _is_plain_total(entry, target):
        # A metric's total is the sum of three parts. Its next update sorts the value into them.
        return np.stack([np.zeros_like(stored), np.zeros_like(stored), stored]).astype(target.dtype)
    if _is_wide_integer(entry, target) and (stored.astype(target.dtype) != stored).any():
        raise ValueError(
            f"{target.name!r} is {target.dtype}, but its saved {stored.dtype} value does not fit "
            "in that, so nothing was restored. Turn on JAX's `jax_enable_x64` and declare it as "
            "it was saved, or read it with `jv.checkpoint.load`."
        )
    return stored.astype(target.dtype) if is_changed(entry, target) else stored


def _widens(saved: Any, target: Any) -> bool:
    """Whether `target` is of the same kind, and holds every value of `saved`."""
    if all(jnp.issubdtype(dtype, jnp.integer) for dtype in (saved, target)):
        old, new = jnp.iinfo(saved), jnp.iinfo(target)
        return new.min <= old.min and old.max <= new.max
    if all(jnp.issubdtype(dtype, jnp.floating) for dtype in (saved, target)):
        was, now = jnp.finfo(saved), jnp.finfo(target)
        reaches = now.maxexp >= was.maxexp and now.minexp <= was.minexp
        return now.bits > was.bits and now.nmant >= was.nmant and reaches
    return (str(saved), str(target)) == ("complex64", "complex128")


def _is_wide_integer(entry: Entry, target: Spec) -> bool:
    pair = (str(entry.spec.dtype), str(target.dtype))
    return entry.spec.belongs_to(FOREIGN) and pair in [("int64", "int32"), ("uint64", "uint32")]


def _is_plain_total(entry: Entry, target: Spec) -> bool:
    saved, is_total = entry.spec, target.belongs_to("metric") and target.aggregation == "sum"
    return saved.belongs_to(FOREIGN) and is_total and target.shape == (3, *saved.shape)


def _counted_one_replica(entry: Entry, target: Spec) -> bool:
    """Whether micro-batches were weighed by one replica's rows, where they now are by all rows."""
    return entry.version == 1 and target.belongs_to(WEIGHED_BY_ROWS)


def _may_count_one_replica(entry: Entry, target: Spec) -> bool:
    """Whether this may be one replica's rows under the caller's own axis, whose size is unknown."""
    is_count = target.belongs_to(WEIGHED_BY_ROWS) and target.name.endswith("/accumulated_weight")
    has_no_strategy = entry.spec.placement.mesh is None and target.placement.mesh is None
    return is_count and has_no_strategy and not entry.spec.belongs_to(WEIGHED_BY_ROWS)


def is_dropped(entry: Entry) -> bool:
    """Whether a saved variable may be a value that a Flax module sowed, and so not state."""
    kinds = {kind for kind in entry.spec.collections if kind.startswith("flax/")}
    return entry.version == 1 and bool(kinds - {"flax/params", "flax/batch_stats"})


def warn_of_dropped(path: Path, names: Sequence[str]) -> None:
    if names:
        warnings.warn(
            f"{path} has the Flax values {list(names)}, which the model does not declare, so they "
            "were left out. That is right for sown values, which format version 1 saved too. If "
            "they are state, the model is not the one that was saved.",
            stacklevel=library_depth(),
        )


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

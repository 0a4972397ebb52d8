"""What changed between two states."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxvars._api import State
from jaxvars._inner import spec_in, stored_in
from jaxvars._support.convert import is_key
from jaxvars._support.hosts import to_host


class _Changes(dict[str, str]):
    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:{width}}  {x}" for name, x in self.items()) or "No change."


def diff(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """For each variable that differs, how. The result prints one to a line.

    Each side is a state, or a dict such as `jv.checkpoint.load` gives. NaN equals NaN.

    >>> jv.debug.diff({"a": [1.0, 2.0], "b": 0}, {"a": [1.0, 2.5], "b": 0, "c": 1})
    a  1 of 2 elements changed, by up to 0.5
    c  added
    """
    old, new, changes = _plain(before), _plain(after), _Changes()
    for name in sorted({*old, *new}):
        if name not in old or name not in new:
            changes[name] = "added" if name in new else "removed"
        elif change := _change(old[name], new[name]) or _change_of_copies(name, before, after):
            changes[name] = change
    return changes


def _plain(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if isinstance(values, State):
        return values.to_dict()
    if not isinstance(values, Mapping):
        raise TypeError(
            f"`diff` compares states or dicts, such as `store.state`, not {type(values)}."
        )
    return {name: _array(value) for name, value in values.items()}


def _array(value: Any) -> np.ndarray:
    keys = isinstance(value, jax.Array) and is_key(value.dtype)
    return to_host(jax.random.key_data(value) if keys else value)


def _change(old: np.ndarray, new: np.ndarray) -> str:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return f"was {old.dtype}{list(old.shape)}, is {new.dtype}{list(new.shape)}"
    with np.errstate(invalid="ignore", over="ignore"):
        differs = (old != new) & ((old == old) | (new == new))
        if not differs.any():
            return ""
        wide = complex if np.iscomplexobj(old) else np.longdouble
        sizes = np.abs(new[differs].astype(wide) - old[differs].astype(wide)).astype(float)
    text, finite = f"{differs.sum():,} of {old.size:,} elements changed", np.isfinite(sizes)
    text += f", by up to {sizes[finite].max():.3g}" if finite.any() else ""
    return text if finite.all() else f"{text}; {(~finite).sum():,} to or from NaN or infinity"


def _change_of_copies(name: str, *sides: Mapping[str, Any]) -> str:
    """A change that a cross-replica read hides, such as one on replica 1 alone."""
    states = [x for x in sides if isinstance(x, State) and spec_in(x, name).placement.per_replica]
    if len(states) < 2 or len({spec_in(state, name).placement.replicas for state in states}) > 1:
        return ""
    change = _change(*(_array(stored_in(state, name)) for state in states))
    return change and f"reads the same, but over its copies {change}"

"""Separating a pytree's arrays from the rest of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class Handle:
    """The base of `Variable`: all that the modules below it, such as the frames, know of one."""

    __slots__ = ()
    name: str
    trainable: bool


def is_handle(leaf: Any) -> bool:
    return isinstance(leaf, Handle)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array)


def is_data(leaf: Any) -> bool:
    """Whether `jax.jit` would trace this leaf."""
    return is_array(leaf) or type(leaf) in (bool, int, float, complex)


def values_of(tree: Any) -> Any:
    """`tree`, with each handle replaced by its current value."""
    return jax.tree.map(lambda leaf: leaf, tree)


_HOLE = object()


class Skeleton(NamedTuple):
    """A pytree with `count` of its leaves taken out."""

    treedef: Any
    leaves: tuple[Any, ...]
    count: int  # type: ignore[assignment]

    def fill(self, values: Sequence[Any]) -> Any:
        if self.count == len(self.leaves):
            return self.treedef.unflatten(values)
        remaining = iter(values)
        return self.treedef.unflatten(next(remaining) if x is _HOLE else x for x in self.leaves)


def partition(
    tree: Any, take: Callable[[Any], bool], is_leaf: Callable[[Any], bool] | None = is_handle
) -> tuple[list[Any], Skeleton]:
    """The leaves that `take` selects, and the skeleton that they leave. Handles stay handles."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf=is_leaf)
    taken, rest = [], []
    for leaf in leaves:
        if take(leaf):
            taken.append(leaf)
            leaf = _HOLE
        rest.append(leaf)
    return taken, Skeleton(treedef, tuple(rest), len(taken))

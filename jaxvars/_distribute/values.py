"""`PerReplica`: one value for each replica."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp

from jaxvars._support.trees import is_data, is_handle


@jax.tree_util.register_pytree_node_class
class PerReplica:
    """One array for each replica, as `run`, `distribute_batch` and `distribute_values` give.

    Combine them with `strategy.reduce`, take them apart with `strategy.local_results`, or pass
    them to `strategy.run`. As a pytree it has one leaf: the arrays, stacked.
    """

    __slots__ = ("_array", "_local")

    def __init__(self, array: Any, local: bool = False) -> None:
        # Inside `merge_call` the program still runs on each replica, which holds only its own.
        self._array, self._local = array, local

    @property
    def values(self) -> tuple[jax.Array, ...]:
        """Each replica's array."""
        if self._local:
            raise ValueError("Inside `merge_call`, use `strategy.local_results(value)`.")
        return jnp.unstack(self._array)

    def tree_flatten(self) -> tuple[tuple[Any], bool]:
        return (self._array,), self._local

    @classmethod
    def tree_unflatten(cls, local: bool, leaves: Sequence[Any]) -> Self:
        return cls(leaves[0], local)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A PerReplica holds one value for each replica, so it cannot act as a single one. "
            "Combine them with `strategy.reduce`, or take them apart with `strategy.local_results`."
        )

    __bool__ = __array__ = __float__ = __int__ = _refuse

    def __eq__(self, other: object) -> bool:
        return self._refuse() if is_data(other) else self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"PerReplica({self._array!r})"


def stack_of(value: PerReplica) -> jax.Array | None:
    """All replicas' arrays, stacked. None inside `merge_call`, where each has only its own."""
    return None if value._local else value._array


def is_value(node: Any) -> bool:
    """Whether a pytree node is one value to a strategy: a `PerReplica` or a handle."""
    return isinstance(node, PerReplica) or is_handle(node)


def map_values(fn: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(fn, tree, is_leaf=is_value)

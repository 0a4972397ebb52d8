"""The bridge to any model that is a pytree of arrays, as Equinox's, Haiku's and Keras's are."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._bridges.base import Bridge
from jaxvars._core.support.trees import is_array
from jaxvars._core.variables.lookup import claim


def from_pytree(tree: Any, name: str = "model") -> Any:
    """Declare each array in `tree` as the variable `<name>/<path>`, and return the current values.

    Call it inside the step. The arrays are the initial values, and the floats among them are
    trainable. Other leaves come back as they are. In a name, a character that names cannot hold is
    written as its hexadecimal code between two `>`.

    >>> weights = {"dense": {"w": jnp.ones(2)}, "activation": jnp.tanh}
    >>> gradients = jv.grad(lambda: jv.from_pytree(weights)["dense"]["w"].sum())()
    >>> list(gradients), jv.to_pytree(weights)["dense"]["w"].tolist()
    (['model/dense/w'], [1.0, 1.0])
    """
    claim(name, tree)
    return _Pytree(tree, name).declare()


def to_pytree(tree: Any, state: Mapping[str, Any] | None = None, name: str = "model") -> Any:
    """`tree`, with the values that its variables have in `state`, or else in the current store."""
    return _Pytree(tree, name).export(state)


class _Pytree(Bridge):
    _EXPORT = "to_pytree"

    def __init__(self, tree: Any, name: str) -> None:
        super().__init__(name)
        self._structure: Any
        self._pairs, self._structure = jax.tree.flatten_with_path(tree)

    def declare(self) -> Any:
        def value(name: str, leaf: Any) -> jax.Array:
            return jnp.asarray(self._declare_leaf(name, leaf, lambda: leaf, "global", "weight"))

        return self._structure.unflatten(value(*x) if x[0] else x[1] for x in self._named())

    def export(self, state: Mapping[str, Any] | None) -> Any:
        leaves = (self._value(state, name) if name else leaf for name, leaf in self._named())
        return self._structure.unflatten(leaves)

    def _named(self) -> Iterator[tuple[str, Any]]:
        """Each leaf, after its variable's name, which is empty if it is no array."""
        counts: dict[str, int] = {}
        for path, leaf in self._pairs:
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise TypeError(f"{self.name!r} needs arrays to start from, not {leaf}.")
            keys = (jax.tree_util.keystr((key,), simple=True) for key in path)
            name = "/".join([self.name, *map(_escaped, keys)])
            counts[name] = count = counts.get(name, 0) + 1
            # Paths may read alike, as those of {"a/b": x, "a": {"b": y}} do.
            yield (name + (f">{count}" if count > 1 else "") if is_array(leaf) else ""), leaf


def _escaped(key: str) -> str:
    return re.sub(r"[^\w./-]", lambda found: f">{ord(found[0]):x}>", key, flags=re.ASCII) or ">>"

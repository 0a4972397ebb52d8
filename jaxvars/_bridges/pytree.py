"""The bridge to any model that is a pytree of arrays, as Equinox's, Haiku's and Keras's are."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._bridges.base import Bridge
from jaxvars._bridges.owner import TreeOwner
from jaxvars._bridges.stacks import Axes, has_creators, stacked_in
from jaxvars._support.trees import is_array


def from_pytree(tree: Any, name: str | None = None) -> Any:
    """Declare each array in `tree` as the variable `<name>/<path>`, and return the current values.

    Call it inside the loss. The arrays are the initial values, and the floats among them are
    trainable. A `jax.ShapeDtypeStruct` does for an array whose value is loaded. Other leaves come
    back as they are. `name` is "model" by default. In a name, a character that names cannot hold is
    written as its hexadecimal code between two `>`.

    >>> weights = {"dense": {"w": jnp.ones(2)}, "activation": jnp.tanh}
    >>> gradients = jv.grad(lambda: jv.from_pytree(weights)["dense"]["w"].sum())()
    >>> list(gradients), jv.to_pytree(weights)["dense"]["w"].tolist()
    (['model/dense/w'], [1.0, 1.0])
    """
    return Pytree(tree, name).declare()


def to_pytree(tree: Any, state: Mapping[str, Any] | None = None, name: str = "model") -> Any:
    """`tree`, with the values that its variables have in `state`, or else in the current store."""
    return Pytree(tree, name).export(state)


class Pytree(Bridge):
    _EXPORT = "to_pytree"

    def __init__(self, tree: Any, name: str | None) -> None:
        super().__init__(TreeOwner(name, lambda: {k: x for k, x in self._named() if k}))
        self._tree = tree
        self._structure: Any
        self._pairs, self._structure = jax.tree.flatten_with_path(tree)

    def declare(self) -> Any:
        def run() -> dict[str, jax.Array]:
            stacks = _stacked_axes(self._tree) if has_creators() else {}
            return {
                name: self._declared(name, leaf, stacks.get(id(leaf), ()))
                for name, leaf in self._named()
                if name
            }

        return self._with(self._as_one_call(run))

    def export(self, state: Mapping[str, Any] | None) -> Any:
        return self._with(self._values(state, (name for name, _ in self._named() if name)))

    def _with(self, values: Mapping[str, Any]) -> Any:
        return self._structure.unflatten(values.get(name, leaf) for name, leaf in self._named())

    def _declared(self, name: str, leaf: Any, stacked: Axes) -> jax.Array:
        def start() -> Any:
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise ValueError(
                    f"{name!r} has only a shape in its tree, and so no initial value. Load one "
                    "with `init_from` or `jv.checkpoint.on_create`."
                )
            return leaf

        return jnp.asarray(
            self._declare_leaf(name, leaf, start, "global", "weight", stacked=stacked)
        )

    def _named(self) -> Iterator[tuple[str, Any]]:
        """Each leaf, after its variable's name, which is empty if it is no array."""
        counts: dict[str, int] = {}
        for path, leaf in self._pairs:
            if not (is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)):
                yield "", leaf
                continue
            keys = (jax.tree_util.keystr((key,), simple=True) for key in path)
            name = "/".join([self.name, *map(_escaped, keys)])
            counts[name] = count = counts.get(name, 0) + 1
            # Paths may read alike, as those of {"a/b": x, "a": {"b": y}} do.
            yield name + (f">{count}" if count > 1 else ""), leaf


def _stacked_axes(tree: Any) -> dict[int, Axes]:
    """By the `id` of each array in one of Equinox's layers."""
    stacks: dict[int, Axes] = {}

    def visit(node: Any) -> bool:
        stacks.update({id(getattr(node, key)): axes for key, axes in stacked_in(node).items()})
        return False

    jax.tree.leaves(tree, is_leaf=visit)
    return stacks


def _escaped(key: str) -> str:
    return re.sub(r"[^\w./-]", lambda found: f">{ord(found[0]):x}>", key, flags=re.ASCII) or ">>"

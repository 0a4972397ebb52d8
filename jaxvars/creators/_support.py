"""What several creators need: telling weights apart, and values derived from variables."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxvars._core.arraylike import ArrayLike


def is_weight(kwargs: dict[str, Any]) -> bool:
    """Whether a declaration is of a trainable float, rather than a slot, a metric or a counter."""
    return bool(kwargs["trainable"]) and jnp.issubdtype(kwargs["dtype"], jnp.floating)


class Derived(ArrayLike):
    """Acts as an array that is computed from variables. Each use reads them anew."""

    def __init__(self, source: Any, dtype: Any, compute: Callable[[], jax.Array]) -> None:
        self.name, self.shape, self.dtype = source.name, source.shape, jnp.dtype(dtype)
        self._source, self._compute = source, compute

    def read_value(self) -> jax.Array:
        return self._compute().astype(self.dtype)

    def __getattr__(self, attribute: str) -> Any:
        if attribute in ("trainable", "synchronization", "aggregation", "sharded", "constraint"):
            return getattr(self._source, attribute)
        if attribute.startswith(("assign", "scatter_")):
            self._refuse_write()
        return super().__getattr__(attribute)

    def _refuse_write(self) -> NoReturn:
        raise AttributeError(
            f"A creator replaced {self.name!r} with a value derived from it, which cannot be "
            "written. Leave it out of the creator's `match`, or declare it with trainable=False."
        )

    def __repr__(self) -> str:
        return f"<Derived from {self.name!r}: {self.dtype}{list(self.shape)}>"


jax.tree_util.register_pytree_node(
    Derived, lambda derived: ((derived.read_value(),), None), lambda _, leaves: leaves[0]
)

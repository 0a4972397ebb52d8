"""What creators put in a variable's place."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxvars._core.frames import context
from jaxvars._core.variables.arraylike import ArrayLike


class Derived(ArrayLike):
    """Acts as an array that is computed from variables. Each use reads them anew."""

    def __init__(
        self, source: Any, dtype: Any, compute: Callable[[], jax.Array], *, writable: bool = False
    ) -> None:
        self.name, self.shape, self.dtype = source.name, source.shape, jnp.dtype(dtype)
        self._source, self._compute, self._writable = source, compute, writable

    def read_value(self) -> jax.Array:
        return self._compute().astype(self.dtype)

    def __getattr__(self, attribute: str) -> Any:
        if attribute in ("trainable", "synchronization", "aggregation", "sharded", "constraint"):
            return getattr(self._source, attribute)
        if attribute.startswith(("assign", "scatter_")):
            return getattr(self._source, attribute) if self._writable else self._refuse_write()
        return super().__getattr__(attribute)

    def _refuse_write(self) -> NoReturn:
        raise AttributeError(
            f"A creator replaced {self.name!r} with a value derived from it, which cannot be "
            "written. Leave it out of the creator's `match`, or declare it with trainable=False."
        )

    def __repr__(self) -> str:
        return f"<Derived from {self.name!r}: {self.dtype}{list(self.shape)}>"


class Held(Derived):
    """Acts as a variable, but ignores the step's writes. Its initial value can still be set."""

    def __init__(self, source: Any) -> None:
        super().__init__(source, source.dtype, source.read_value)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith(("assign", "scatter_")):
            is_initial = context.current().initializing
            return getattr(self._source, attribute) if is_initial else lambda *_, **__: self
        if attribute in ("read_aggregated", "initialized_value"):
            return getattr(self._source, attribute)
        return super().__getattr__(attribute)


for _kind in (Derived, Held):
    jax.tree_util.register_pytree_node(
        _kind, lambda derived: ((derived.read_value(),), None), lambda _, leaves: leaves[0]
    )

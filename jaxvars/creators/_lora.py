"""Low-rank adaptation."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._core.frames.context import Creator
from jaxvars._core.frames.naming import Match
from jaxvars._core.specs.spec import is_bookkeeping
from jaxvars._core.state.state import State, spec_in
from jaxvars._core.support.errors import library_depth
from jaxvars._core.variables.declare import get_variable
from jaxvars.creators._support import Derived, Selector, frozen, is_weight


class LoRA:
    """A creator that freezes each matching weight `w`, and trains `w + alpha / rank * a @ b`.

    It adapts trainables with two or more axes; all but the last count as inputs. The factors are
    `<name>/lora_a` and `<name>/lora_b`, and `b` starts at zero.

    Args:
        rank: The factors' inner dimension.
        alpha: The scale of the update, by default `rank`.
        match: Which weights to adapt.
        freeze_rest: Whether to freeze the trainables that are not adapted, such as biases.

    >>> lora = jv.creators.LoRA(rank=1)
    >>> model = jv.with_creator(lambda: jv.get_variable("w", (4, 4)).sum(), lora)
    >>> state = jv.transform(model).init(jax.random.key(0))
    >>> sorted(state.trainable()), sorted(lora.merge(state))
    (['w/lora_a', 'w/lora_b'], ['w'])
    """

    def __init__(
        self, rank: int, alpha: float | None = None, match: Match = None, freeze_rest: bool = True
    ) -> None:
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"rank must be a positive integer, not {rank!r}.")
        self._rank, self._scale = rank, 1.0 if alpha is None else alpha / rank
        self._selects, self._freeze_rest = Selector(match, "LoRA"), freeze_rest

    def __call__(self, next_creator: Creator, **kwargs: Any) -> Any:
        """As a creator, adapt a matching weight."""
        name, shape, dtype = kwargs["name"], kwargs["shape"], kwargs["dtype"]
        if not (is_weight(kwargs) and len(shape or ()) > 1 and self._selects(name)):
            return next_creator(**(frozen(kwargs) if self._freeze_rest else kwargs))
        base = next_creator(**frozen(kwargs))
        name = base.name  # An outer creator may have tied it to another weight.
        lecun = jax.nn.initializers.lecun_normal()
        a = get_variable(f"{name}/lora_a", (math.prod(shape[:-1]), self._rank), dtype, lecun)
        b = get_variable(f"{name}/lora_b", (self._rank, shape[-1]), dtype, 0.0)
        return Derived(base, base.dtype, lambda: self._adapted(base, a, b))

    def merge(self, state: Mapping[str, Any]) -> dict[str, jax.Array]:
        """The variables with each update added in, for `init_from` of the model without LoRA.

        Of a `State`, optimizer slots are left out with the factors, and so is all else that is
        neither a weight nor a statistic of the model: metrics, counters and the random stream.
        """
        names = [name for name in state if not _is_bookkeeping(state, name)]
        merged = {name: state[name] for name in names if not name.endswith(("/lora_a", "/lora_b"))}
        for name, base in merged.items():
            if f"{name}/lora_a" in state:
                self._check_own(name, jnp.shape(state[f"{name}/lora_a"])[-1])
                merged[name] = self._adapted(base, state[f"{name}/lora_a"], state[f"{name}/lora_b"])
        return merged

    def _check_own(self, name: str, rank: int) -> None:
        """The scale is not stored with the factors, so only the creator that made them knows it."""
        if not self._selects.matches(name):
            warnings.warn(
                f"{name!r} has LoRA factors, but this LoRA does not match it. They are merged with "
                f"its scale, {self._scale:g}. If theirs differs, merge a dict without them.",
                stacklevel=library_depth(),
            )
        elif rank != self._rank:
            raise ValueError(
                f"The factors of {name!r} have rank {rank}, but this LoRA has rank {self._rank}, "
                "so its scale may not be theirs. Merge with the `rank` and `alpha` of the training."
            )

    def _adapted(self, base: Any, a: Any, b: Any) -> jax.Array:
        return base + self._scale * jnp.matmul(a, b).reshape(base.shape)


def _is_bookkeeping(state: Mapping[str, Any], name: str) -> bool:
    return isinstance(state, State) and is_bookkeeping(spec_in(state, name))


def check_merged(name: str, exists: Callable[[str], bool], export: str) -> None:
    """Refuse to give the function `export` a weight without the update that belongs to it."""
    if exists(f"{name}/lora_a"):
        raise ValueError(
            f"{name!r} has a LoRA update that would be left out. Export "
            f"`{export}(lora.merge(state))`."
        )

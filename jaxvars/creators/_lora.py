"""Low-rank adaptation."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._core.frames.context import Creator
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.staging import StagingFrame
from jaxvars._core.jaxprs.low_rank import LowRank, low_rank_p
from jaxvars._core.specs.spec import is_bookkeeping
from jaxvars._core.state.state import State, spec_in
from jaxvars._core.support.convert import wide
from jaxvars._core.support.matching import Match, is_adapter, selects
from jaxvars._core.variables.declare import get_variable
from jaxvars.creators._support import Derived, Selector, frozen, is_frozen_weight, is_weight


class LoRA:
    """A creator that freezes each matching weight `w`, and trains `w + alpha / rank * a @ b`.

    It adapts trainables with two or more axes. The factors are `<name>/lora_a` and `<name>/lora_b`,
    and `b` starts at zero. Inside `minimize`, `jv.grad` or `jv.remat`, a matrix product or a lookup
    uses them as they are, and never forms the sum. For that in inference, transform
    `jv.remat(model)`. The weight keeps its dtype.

    Args:
        rank: The factors' inner dimension.
        alpha: The scale of the update, by default `rank`.
        match: Which weights to adapt.
        freeze_rest: Whether to freeze the trainables that are not adapted, such as biases.
        axes: A letter for each axis of a weight: "i" for an input, "o" for an output, and "s" for
            one along which separate matrices are stacked, as in "sio". Or a dict from matches to
            such strings. By default, the last axis is the output and all others are inputs. A
            weight with no input or no output is not adapted.
        dtype: That of the factors. By default, the weight's, but at least float32.

    >>> lora = jv.creators.LoRA(rank=1)
    >>> model = jv.with_creator(lambda: jv.get_variable("w", (4, 4)).sum(), lora)
    >>> state = jv.transform(model).init(jax.random.key(0))
    >>> sorted(state.trainable()), sorted(lora.merge(state))
    (['w/lora_a', 'w/lora_b'], ['w'])
    """

    def __init__(
        self,
        rank: int,
        alpha: float | None = None,
        match: Match = None,
        freeze_rest: bool = True,
        *,
        axes: str | Mapping[str, str] | None = None,
        dtype: Any = None,
    ) -> None:
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"rank must be a positive integer, not {rank!r}.")
        self._rank, self._scale = rank, 1.0 if alpha is None else alpha / rank
        self._selects, self._freeze_rest = Selector(match, "LoRA"), freeze_rest
        self._axes, self._dtype = {"*": axes} if isinstance(axes, str) else dict(axes or {}), dtype

    def __call__(self, next_creator: Creator, **kwargs: Any) -> Any:
        """As a creator, adapt a matching weight."""
        name, shape = kwargs["name"], kwargs["shape"]
        # A match is not misspelt if another creator has frozen its weight.
        could_train = is_weight(kwargs) or is_frozen_weight(kwargs)
        is_selected = could_train and len(shape or ()) > 1 and self._selects(name)
        is_matrix = is_selected and is_weight(kwargs)
        if not (is_matrix and {"i", "o"} <= set(letters := self._letters(name, len(shape)))):
            return next_creator(**(frozen(kwargs) if self._freeze_rest else kwargs))
        base = next_creator(**frozen(kwargs))
        name = base.name  # An outer creator may have tied it to another weight.
        stack, inputs, outputs = (_sizes(shape, letters, letter) for letter in "sio")
        lecun = jax.nn.initializers.lecun_normal(batch_axis=tuple(range(len(stack))))
        dtype = self._dtype or wide(kwargs["dtype"])
        a = get_variable(f"{name}/lora_a", (*stack, math.prod(inputs), self._rank), dtype, lecun)
        b = get_variable(f"{name}/lora_b", (*stack, self._rank, math.prod(outputs)), dtype, 0.0)

        def adapted() -> jax.Array:
            parts = self._parts(letters, base, a, b)
            is_staged = isinstance(current_frame(), StagingFrame)
            return low_rank_p.bind(parts.base, parts.a, parts.b) if is_staged else parts.whole()

        return Derived(base, base.dtype, adapted)

    def merge(self, state: Mapping[str, Any]) -> dict[str, jax.Array]:
        """The variables with each update added in, for `init_from` of the model without LoRA.

        Of a `State`, optimizer slots are left out with the factors, and so is all else that is
        neither a weight nor a statistic of the model: metrics, counters and the random stream.
        """
        names = [name for name in state if not _is_bookkeeping(state, name)]
        merged = {name: state[name] for name in names if not is_adapter(name)}
        for name, base in merged.items():
            if f"{name}/lora_a" in state:
                a, b = state[f"{name}/lora_a"], state[f"{name}/lora_b"]
                self._check_own(name, jnp.shape(a)[-1])
                # `scan_layers` has added axes that the declaration did not have.
                layers = jnp.ndim(a) - 2 - (self._given_letters(name) or "").count("s")
                letters = "s" * layers + self._letters(name, jnp.ndim(base) - layers)
                merged[name] = self._parts(letters, base, a, b).whole()
        return merged

    def _check_own(self, name: str, rank: int) -> None:
        """The scale is not stored with the factors, so only the creator that made them knows it."""
        if not self._selects.matches(name):
            raise ValueError(
                f"{name!r} has LoRA factors, but this LoRA does not match it, so its scale may not "
                "be theirs. Merge with the LoRA of the training, or merge a dict without them."
            )
        if rank != self._rank:
            raise ValueError(
                f"The factors of {name!r} have rank {rank}, but this LoRA has rank {self._rank}, "
                "so its scale may not be theirs. Merge with the `rank` and `alpha` of the training."
            )

    def _given_letters(self, name: str) -> str | None:
        return next((x for match, x in self._axes.items() if selects(match, name)), None)

    def _letters(self, name: str, count: int) -> str:
        letters = self._given_letters(name) or "i" * (count - 1) + "o"
        if len(letters) != count or not set(letters) <= set("sio"):
            raise ValueError(
                f"LoRA's axes {letters!r} do not fit {name!r}, which has {count} axes. Give one of "
                "'i', 'o' and 's' for each, and use a dict if the weights differ."
            )
        return letters

    def _parts(self, letters: str, base: Any, a: Any, b: Any) -> LowRank:
        base = jnp.asarray(base)

        def spread(factor: jax.Array, kind: str) -> jax.Array:
            """From `[*stack, flat, rank]` to the weight's axes, and then the rank."""
            order = [i for own in ("s", kind) for i, x in enumerate(letters) if x == own]
            if factor.shape[:-1] != (
                *_sizes(base.shape, letters, "s"),
                math.prod(_sizes(base.shape, letters, kind)),
            ):
                raise ValueError(
                    f"A LoRA factor of shape {factor.shape} does not fit its weight of shape "
                    f"{base.shape} with the axes {letters!r}. Use the `axes` of the training."
                )
            order += [i for i in range(base.ndim) if i not in order]
            sizes = [base.shape[i] if letters[i] in ("s", kind) else 1 for i in order]
            return jnp.moveaxis(factor.reshape(*sizes, -1), range(base.ndim), order)

        return LowRank(
            base, spread(jnp.asarray(a), "i"), spread(self._scale * jnp.asarray(b).mT, "o")
        )


def _sizes(shape: Sequence[int], letters: str, letter: str) -> list[int]:
    return [size for size, own in zip(shape, letters, strict=True) if own == letter]


def _is_bookkeeping(state: Mapping[str, Any], name: str) -> bool:
    return isinstance(state, State) and is_bookkeeping(spec_in(state, name))


def check_merged(name: str, exists: Callable[[str], bool], export: str) -> None:
    """Refuse to give the function `export` a weight without the update that belongs to it."""
    if exists(f"{name}/lora_a"):
        raise ValueError(
            f"{name!r} has a LoRA update that would be left out. Export "
            f"`{export}(lora.merge(state))`."
        )

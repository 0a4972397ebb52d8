"""What an adapter makes of each variable, and the plan that a new one's arguments give."""

import abc
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax

from jaxvars._core.specs.adapters import Factor, check_same_meaning, weight_of
from jaxvars._core.specs.spec import Spec
from jaxvars._rewrites.low_rank import Use
from jaxvars._support.convert import wide
from jaxvars._support.matching import Match
from jaxvars.creators._support import Axes, Selector


class Target(NamedTuple):
    """A variable as it is declared."""

    spec: Spec
    #: Whether it would train if there were no adapters.
    adaptable: bool
    #: The axes along which a bridge has stacked layers.
    stacked_axes: tuple[int, ...] = ()


class Planned(NamedTuple):
    """The factors that a weight is to have."""

    factor: Factor
    rank: int
    dtype: Any
    #: What `a` and `b` start from, as `get_variable` takes it.
    initializers: tuple[Any, Any]
    #: Equal for two weights only if one pair of factors can serve both.
    identity: Hashable


class Plan(abc.ABC):
    """Decides for an adapter. It is asked about every variable of the model."""

    #: Whether what belongs to the adapter trains.
    trainable = True

    @abc.abstractmethod
    def update_for(self, target: Target) -> Planned | None:
        """The factors of a weight, or None if it is not adapted."""

    @abc.abstractmethod
    def is_whole(self, spec: Spec) -> bool:
        """Whether a variable belongs to the adapter whole."""

    @abc.abstractmethod
    def meaning_of(self, weight: Spec, a: Any) -> Factor:
        """That of factors which were stored without one, if `a` can be this adapter's."""

    def saved_value(self, spec: Spec) -> Any:
        """The value that a whole variable has in the adapter's file, with all layers, or None."""
        return None

    def values_for(self, base: Mapping[str, Spec]) -> dict[str, Any]:
        """All that the adapter's file has for a base that is not being declared, by name."""
        return {}

    def check_is_own(self, name: str, factor: Factor) -> None:  # noqa: B027
        """Refuse a meaning that contradicts what this adapter was told."""

    def check_use(self, weight: str, use: Use) -> None:  # noqa: B027
        """Refuse a use of an adapted weight for which its factors were not trained."""


class NewPlan(Plan):
    """The plan of `LoRA`'s arguments."""

    def __init__(
        self,
        name: str,
        rank: int,
        alpha: float | None,
        match: Match,
        train: Match,
        axes: str | Mapping[str, str] | None,
        dtype: Any,
    ) -> None:
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"rank must be a positive integer, not {rank!r}.")
        self._name, self._rank, self._dtype = name, rank, dtype
        self._scale = 1.0 if alpha is None else float(alpha) / rank
        self._adapts = Selector(match, "LoRA")
        self._trains = Selector(train or (), "LoRA(train=)")
        self._axes = Axes(axes, "LoRA")

    def is_whole(self, spec: Spec) -> bool:
        self._axes.note(spec.name)
        if is_whole := self._trains(spec.name):
            self._adapts(spec.name)  # `train` goes first, but the match is not misspelt.
        return is_whole

    def update_for(self, target: Target) -> Planned | None:
        spec = target.spec
        is_matrix = len(spec.shape) - len(target.stacked_axes) > 1
        # A match is not misspelt if another creator has frozen its weight.
        is_selected = (spec.trainable or spec.frozen) and is_matrix and self._adapts(spec.name)
        if not (is_selected and target.adaptable):
            return None
        letters = self._axes.letters(spec.name, len(spec.shape), target.stacked_axes)
        if not {"i", "o"} <= set(letters):
            return None
        factor = Factor(self._name, self._scale, letters)
        lecun = jax.nn.initializers.lecun_normal(batch_axis=tuple(range(letters.count("s"))))
        return Planned(factor, self._rank, self._dtype or wide(spec.dtype), (lecun, 0.0), factor)

    def meaning_of(self, weight: Spec, a: Any) -> Factor:
        name, rank = weight.name, a.shape[-1]
        if not self._adapts.matches(name):
            raise ValueError(
                f"{name!r} has LoRA factors, but this LoRA does not match it, so its scale may not "
                "be theirs. Merge with the LoRA of the training, or merge a dict without them."
            )
        if rank != self._rank:
            raise ValueError(
                f"The factors of {name!r} have rank {rank}, but this LoRA has rank {self._rank}, "
                "so its scale may not be theirs. Merge with the `rank` and `alpha` of the training."
            )
        # `scan_layers` has added axes that the declaration did not have.
        layers = a.ndim - 2 - (self._axes.given(name) or "").count("s")
        return Factor(self._name, self._scale, self._axes.letters(name, len(weight.shape) - layers))

    def check_is_own(self, name: str, factor: Factor) -> None:
        if self._adapts.matches(weight := weight_of(name)):
            given = self._axes.given(weight) or "i" * (factor.axes.count("i") or 1) + "o"
            # Stacks are left aside, since a declaration may have had fewer than its weight.
            both = (factor.scale, factor.axes), (self._scale, given)
            check_same_meaning(name, *(Factor(self._name, x, y.replace("s", "")) for x, y in both))

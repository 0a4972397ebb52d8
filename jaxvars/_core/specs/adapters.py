"""What a variable is to an adapter: one of its factors, trained whole beside them, or its base.

The role is part of the variable's spec. So it travels in states and in what is saved from them,
and binds a declaration that the adapter never sees.
"""

import dataclasses
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxvars._rewrites.low_rank import LowRank


@dataclasses.dataclass(frozen=True, slots=True)
class Factor:
    """The meaning of `<weight>/<adapter>_a` and `_b`: the weight gains `scale * a @ b`."""

    adapter: str
    scale: float
    #: A letter for each of the weight's last axes. Any axes before those are stacks.
    axes: str
    #: False if another creator computes what the update is made of, or added to.
    mergeable: bool = True
    #: If they started from an adapter's file: a checksum of its factors.
    origin: int | None = None

    def __post_init__(self) -> None:
        # So that one layer of a stack and the whole stack have the same meaning.
        object.__setattr__(self, "axes", self.axes.lstrip("s"))

    def __str__(self) -> str:
        return f"a scale (alpha / rank) of {self.scale:g} and the axes {self.axes!r}"

    def names(self, weight: str) -> tuple[str, str]:
        return f"{weight}/{self.adapter}_a", f"{weight}/{self.adapter}_b"

    def letters(self, ndim: int) -> str:
        return self.axes.rjust(ndim, "s")

    def shapes(self, weight: Sequence[int], rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the factors, for a weight of that shape."""
        sizes = list(zip(weight, self.letters(len(weight)), strict=False))
        stack, inputs, outputs = ([size for size, x in sizes if x == kind] for kind in "sio")
        return (*stack, math.prod(inputs), rank), (*stack, rank, math.prod(outputs))

    def parts(self, base: jax.Array, a: jax.Array, b: jax.Array) -> LowRank:
        """The adapted weight, with the factors spread over its axes."""
        letters = self.letters(base.ndim)
        if len(letters) != base.ndim or (a.shape, b.shape) != self.shapes(base.shape, a.shape[-1]):
            raise ValueError(
                f"LoRA factors of shapes {a.shape} and {b.shape} do not fit their weight of shape "
                f"{base.shape} with the axes {letters!r}. Use the base and `axes` of the training."
            )

        def spread(factor: jax.Array, kind: str) -> jax.Array:
            """From `[*stack, flat, rank]` to the weight's axes, and then the rank."""
            order = [i for own in ("s", kind) for i, x in enumerate(letters) if x == own]
            order += [i for i in range(base.ndim) if i not in order]
            sizes = [base.shape[i] if letters[i] in ("s", kind) else 1 for i in order]
            return jnp.moveaxis(factor.reshape(*sizes, a.shape[-1]), range(base.ndim), order)

        return LowRank(base, spread(a, "i"), spread(self.scale * b.mT, "o"))


@dataclasses.dataclass(frozen=True, slots=True)
class Whole:
    """A variable that an adapter trains whole, and saves with its factors."""

    adapter: str
    #: Whether its value came from the adapter's file. The base's must then not replace it.
    loaded: bool = False
    #: In a declaration: whether it is a batch statistic of an adapter that is frozen.
    held: bool = dataclasses.field(default=False, compare=False)


@dataclasses.dataclass(frozen=True, slots=True)
class Base:
    """A variable that an adapter has frozen, or that would not train anyway."""

    #: Whether it is a batch statistic, so that the model's writes to it do nothing.
    held: bool = False
    #: Whether it is state that the model does write, so that it may differ from the base's.
    written: bool = False
    #: On a declaration's way through the creators: whether it was trainable until an adapter
    #: froze it, and which of those that it has passed will adapt it.
    adaptable: bool = dataclasses.field(default=False, compare=False)
    adapted_by: tuple[str, ...] = dataclasses.field(default=(), compare=False)


Role = Factor | Whole | Base
_ROLES: dict[str, type[Role]] = {"factor": Factor, "whole": Whole, "base": Base}


def role_to_json(role: Role) -> dict[str, Any]:
    fields = {x.name: getattr(role, x.name) for x in dataclasses.fields(role) if x.compare}
    return {"role": type(role).__name__.lower(), **fields}


def role_from_json(fields: Mapping[str, Any]) -> Role:
    return _ROLES[fields["role"]](**{key: x for key, x in fields.items() if key != "role"})


class FactorName(str):
    """A factor's name that knows its meaning, so that a plain dict of arrays does not lose it."""

    factor: Factor

    @classmethod
    def of(cls, name: str, role: Role | None) -> Self | str:
        if not isinstance(role, Factor):
            return name
        named = cls(name)
        named.factor = role
        return named

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # A user's pickle must not depend on this class.


def role_of(name: str) -> Factor | None:
    """The meaning that the key of a dict carries."""
    return name.factor if isinstance(name, FactorName) else None


def weight_of(factor: str) -> str:
    return factor.rpartition("/")[0]


def adapter_of(name: str, role: Role | None, others: Container[str]) -> str | None:
    """The adapter whose factor a value is, if it is one.

    A value may lack its meaning, as one from NumPy or from a version 2 checkpoint does. Then it is
    a factor if it has the default name, and its weight is among the `others`.
    """
    if role is not None:
        return role.adapter if isinstance(role, Factor) else None
    is_named = name.endswith(("/lora_a", "/lora_b"))
    return "lora" if is_named and weight_of(name) in others else None


def keeps_loaded_value(role: Role | None, adapters: Container[str]) -> bool:
    """Whether a value from an adapter's file stands against saved ones that have `adapters`.

    Without that adapter they are its base, and with it they are a later stage of its training.
    """
    return isinstance(role, Whole) and role.loaded and role.adapter not in adapters


def check_same_meaning(name: str, given: Role | None, declared: Role | None) -> None:
    """Refuse factors that a program would read otherwise than they were trained."""
    if not (isinstance(given, Factor) and isinstance(declared, Factor)):
        return
    if given.axes != declared.axes or not math.isclose(given.scale, declared.scale):
        raise ValueError(
            f"{name!r} was made with {given}, but this LoRA has {declared}, which would give "
            "another model. Use the `rank`, `alpha` and `axes` of the training, or `LoRA.load`."
        )


def not_taken(factor: str, by: str, fix: str) -> ValueError:
    """The error for a trained update that `by` would leave out."""
    return ValueError(
        f"{factor!r} is part of a LoRA update, but no weight in {by} takes it, so the model would "
        f"not be the trained one. {fix}"
    )

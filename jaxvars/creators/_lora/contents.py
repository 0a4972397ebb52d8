"""An adapter apart from any model: what is taken from a state, and what a file holds."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxvars._core.specs.adapters import Base, Factor, Whole, weight_of
from jaxvars._core.specs.spec import Spec, is_bookkeeping
from jaxvars._rewrites.low_rank import Use


class Update(NamedTuple):
    """One weight's factors, as `(*stack, inputs, rank)` and `(*stack, rank, outputs)`."""

    factor: Factor
    a: np.ndarray
    b: np.ndarray
    #: What the update was trained for, if the file says that the weight's transpose is not used.
    use: Use | None = None


@dataclasses.dataclass(frozen=True)
class Contents:
    """All in which an adapted model differs from its base."""

    #: By the name of the weight.
    updates: dict[str, Update]
    #: The values that replace the base's, or that it lacks.
    whole: dict[str, np.ndarray]
    #: What a model need not have, such as what only a loss has used.
    optional: frozenset[str] = frozenset()
    #: Those of `whole` that do not train. They are the base that the rest was trained on.
    fixed: frozenset[str] = frozenset()
    #: Those of `optional` that were trained. A model that has one must take it.
    trained: frozenset[str] = frozenset()
    #: What `scan_layers` has stacked.
    stacks: frozenset[str] = frozenset()

    @functools.cached_property
    def checksum(self) -> int:
        factors = (x for _, update in sorted(self.updates.items()) for x in (update.a, update.b))
        return functools.reduce(lambda crc, x: zlib.crc32(x.tobytes(), crc), factors, 0)

    def rows(self, name: str) -> int:
        """The length of the first axis of what is saved for a variable, or 0 if it has no axes."""
        value = self.updates[name].a if name in self.updates else self.whole[name]
        return len(value) if value.ndim else 0

    @classmethod
    def of(
        cls,
        adapter: str,
        specs: Mapping[str, Spec],
        values: Mapping[str, Any],
        stacks: Iterable[str] = (),
    ) -> "Contents":
        """The contents of `adapter`, from the `values` that `belonging_to` has chosen."""
        updates, whole, optional = {}, {}, set()
        for name in values:
            role = specs[name].role
            if isinstance(role, Factor):
                a, b = (values[own] for own in role.names(weight_of(name)))
                updates[weight_of(name)] = Update(role, a, b)
            else:
                whole[name] = values[name]
                if not (isinstance(role, Whole) and role.adapter == adapter):
                    optional.add(name)
        trained = (name for name in optional if specs[name].trainable)
        stacks = (name if name in whole else weight_of(name) for name in stacks if name in values)
        kinds = (optional, whole.keys() & updates.keys(), trained, stacks)
        return cls(updates, whole, *map(frozenset, kinds))


def belonging_to(adapter: str, specs: Mapping[str, Spec]) -> set[str]:
    """The variables to save: an adapter's factors, and all else of the model that can change."""

    def belongs(spec: Spec) -> bool:
        role = spec.role
        if isinstance(role, Factor):
            return role.adapter == adapter
        is_own = isinstance(role, Whole) and role.adapter == adapter
        can_change = role.written if isinstance(role, Base) else not spec.frozen
        return not is_bookkeeping(spec) and (is_own or can_change)

    return {name for name, spec in specs.items() if belongs(spec)}


def adapters_among(specs: Mapping[str, Spec]) -> list[str]:
    return sorted({x.role.adapter for x in specs.values() if isinstance(x.role, Factor)})


def no_factors(adapter: str, others: list[str]) -> ValueError:
    has = f"It has those of {others}: pass that `name`." if others else "Train inside the LoRA."
    return ValueError(f"The state has no factors of an adapter named {adapter!r}. {has}")

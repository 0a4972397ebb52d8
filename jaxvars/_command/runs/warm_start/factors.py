"""What becomes of the LoRA factors in a run's start: each is taken, merged or refused."""

import dataclasses
import json
import math
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxvars._command.config.schema import LoRAConfig
from jaxvars._command.tasks.adapting import NAME, is_whole
from jaxvars._core.specs.adapters import Factor, weight_of
from jaxvars._core.specs.spec import Spec
from jaxvars._support.convert import wide
from jaxvars._support.matching import matcher
from jaxvars._support.reported import ConfigError
from jaxvars.checkpoint._inner import Entry, factors_in, misfit
from jaxvars.creators._lora.plan import NewPlan

FOR_THE_BASE = """To leave the update out, set init.rename='{"*/%s_*": null}'."""


def with_roles(entries: Mapping[str, Entry], lora: LoRAConfig) -> dict[str, Entry]:
    """The entries of a run that was trained with `lora`, with a role for each factor.

    A run may have saved none, and the average that stands for a factor in an export has none.
    """
    result, plan = dict(entries), NewPlan(NAME, lora.rank, lora.alpha, None, None, lora.axes, None)
    for name in factors_in(entries):
        entry, weight = entries[name], weight_of(name)
        if entry.spec.role is None and (a := entries.get(f"{weight}/{NAME}_a")):
            like = jax.ShapeDtypeStruct(a.spec.shape, a.spec.dtype)
            role = plan.meaning_of(entries[weight].spec.plain, like)
            result[name] = dataclasses.replace(
                entry, spec=dataclasses.replace(entry.spec, role=role)
            )
    return result


def check_renamed_together(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> None:
    """Refuse an `init.rename` that parts a factor from its weight, and does not leave it out."""
    new = {id(entry): name for name, entry in after.items()}
    for name in factors_in(before):
        factor, weight = (new.get(id(before.get(x))) for x in (name, weight_of(name)))
        if factor and weight and weight_of(factor) != weight:
            raise ConfigError(
                f"init.rename makes {weight!r} of {weight_of(name)!r}, but {factor!r} of its LoRA "
                "factor, so the update would be lost. Keep each factor under its weight's name."
            )


class SavedFactors:
    """The factors among the `entries` saved at `path`, for a model that has the variables `specs`.

    `regrouped` are the saved weights that `entries` has only as layers of a stack, or the reverse.
    """

    def __init__(
        self,
        path: Path,
        entries: Mapping[str, Entry],
        specs: Mapping[str, Spec],
        regrouped: Container[str],
    ) -> None:
        self._path, self._entries, self._specs = path, entries, specs
        #: The adapter of each factor. Those of a weight that is left out are left out with it.
        self._adapters: dict[str, str] = {}
        for name, adapter in factors_in(entries, set(map(weight_of, entries))).items():
            if (weight := weight_of(name)) in regrouped and name not in specs:
                raise self._not_taken(name, adapter, "its layers are stacked otherwise here")
            if weight in specs and weight not in entries:
                raise ConfigError(
                    f"{path} has the LoRA factors of {weight!r}, but not that weight. Set "
                    "init.checkpoint to a run or a checkpoint that has the base too. Or set it to "
                    "the base, and wrap your model in `jv.creators.LoRA.load` of this adapter."
                )
            if weight in specs and not misfit(entries[weight], specs[weight]):
                self._adapters[name] = adapter

    def keys_to_restore(self, lora: LoRAConfig) -> Iterator[tuple[str, Any]]:
        """The keys with which `lora` would not read the factors as they were trained."""
        own = (name for name, adapter in self._adapters.items() if lora.rank and adapter == NAME)
        saved = {name: self._entries[name].spec for name in own if name.endswith("_a")}
        saved = {k: x for k, x in saved.items() if not is_whole(self._specs[weight_of(k)])}
        roles = {name: x.role for name, x in saved.items() if isinstance(x.role, Factor)}
        if not saved:
            return
        if (rank := next(iter(saved.values())).shape[-1]) != lora.rank:
            yield "lora.rank", rank
        if lora.alpha is None and len(roles) < len(saved):
            raise ConfigError(
                f"{self._path} has LoRA factors that do not say their scale. Set lora.alpha to "
                f"that of their training, which was {rank} if it was left out, and lora.axes too "
                "if that was set. Or start from their run's folder, whose config has both."
            )
        scales = {role.scale for role in roles.values()}
        if len(scales) == 1 and not math.isclose(alpha := scales.pop() * rank, lora.alpha or rank):
            yield "lora.alpha", f"{alpha:.12g}"
        taken = {name: x.role for name in roles if (x := self._specs.get(name))}
        if any(isinstance(x, Factor) and x.axes != roles[name].axes for name, x in taken.items()):
            yield "lora.axes", self._axes(roles, is_set=bool(lora.axes))
        if not all(map(matcher(lora.match or None), weights := list(map(weight_of, saved)))):
            yield "lora.match", f"'{json.dumps(weights)}'"

    def _axes(self, roles: Mapping[str, Factor], *, is_set: bool) -> str:
        """A value of `lora.axes` that gives these roles."""
        weights = {name: self._specs[weight_of(name)].plain for name in roles}
        letters = {
            x.name: roles[name].letters(len(x.shape) - len(x.placement.stacks))
            for name, x in weights.items()
        }
        if is_set and all(re.fullmatch("i+o", x) for x in letters.values()):
            return "null"
        kinds = set(letters.values())
        return kinds.pop() if len(kinds) == 1 else f"'{json.dumps(letters)}'"

    def to_merge(self) -> dict[str, Factor]:
        """The factors that the model does not take. It refuses those that it cannot add in."""
        merged = {}
        for name, adapter in self._adapters.items():
            entry, weight = self._entries[name], self._specs[weight_of(name)]
            role, declared = entry.spec.role, self._specs.get(name)
            if not all(f"{weight.name}/{adapter}_{x}" in self._entries for x in "ab"):
                raise self._not_taken(name, adapter, "the other factor is missing")
            if declared and (why := misfit(entry, declared)):
                raise self._not_taken(name, adapter, f"it {why}")
            if declared:
                continue
            if not isinstance(role, Factor):
                raise self._not_taken(name, adapter, "it does not say its scale")
            if not role.mergeable:
                raise self._not_taken(name, adapter, "a creator computed more than their sum")
            if weight.coding and self._entries[weight.name].spec.coding:
                raise self._not_taken(name, adapter, "quantising it again would round the sum")
            if (dtype := weight.plain.dtype) != wide(dtype):
                raise self._not_taken(name, adapter, f"{dtype} would round the sum")
            merged[name] = role
        return merged

    def _not_taken(self, name: str, adapter: str, why: str) -> ConfigError:
        return ConfigError(
            f"{name!r} in {self._path} is part of a LoRA update that this model can neither take "
            f"nor add to its weight, as {why}. Set lora.rank and the other lora keys as they were "
            f"in its training. {FOR_THE_BASE % adapter}"
        )

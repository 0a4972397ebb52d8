"""An adapter as PEFT's tensors, and the config that gives them their meaning."""

import collections
import math
import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from jaxvars._core.specs.adapters import Factor
from jaxvars._core.specs.spec import Spec, is_bookkeeping
from jaxvars._core.state.state import State, layout_of
from jaxvars._rewrites.low_rank import Use
from jaxvars.checkpoint._inner import Rename
from jaxvars.creators._lora.contents import Contents
from jaxvars.creators._lora.peft import folder, hub, layouts
from jaxvars.creators._lora.peft.layouts import Module
from jaxvars.creators._lora.peft.naming import Names
from jaxvars.creators._lora.peft.plan import PeftPlan
from jaxvars.creators._lora.peft.reading import FACTORS


def write(
    path: Path,
    contents: Contents,
    state: State,
    uses: Mapping[str, Set[Use]],
    rename: Rename,
    origin: PeftPlan | None,
) -> None:
    """Write `contents`, which are taken from `state`.

    `uses` is what the model was seen to do with each weight, and `origin` is the folder that the
    adapter was read from.
    """
    specs = (spec.plain for spec in layout_of(state).specs.values())
    model = {x.name: x for x in specs if not (is_bookkeeping(x) or isinstance(x.role, Factor))}
    names = Names(model, contents.updates, rename, origin.names if origin else ())
    places = _places(model, names)
    if origin:
        uses = {name: {*uses.get(name, ()), *origin.uses(name)} for name in contents.updates}
    modules = _modules(contents, model, places, uses)
    changed = [own for own, (name, _) in places.items() if name in contents.whole]
    saved = _saved_modules(changed, modules, places, model)
    changed += [own for own in places if own.startswith(tuple(f"{x}." for x in saved))]
    needed = {places[own][0] for own in changed}
    values = state.select(needed.__contains__).to_dict() if needed else {}
    whole = {}
    for own in changed:
        name, index = places[own]
        whole[own] = layouts.whole_for(model[name], own, values[name][index], model)

    tables = (own for own in (*modules, *whole) if hub.is_token_table(own))
    tied = next((x for x in tables if not hub.has_own_head(model[places[x][0]], model)), None)
    if tied in modules:
        modules[hub.TIED_HEAD] = modules[tied].transposed(Use.PRODUCT)
    elif tied:
        whole[hub.TIED_HEAD] = whole[tied]
        saved.append(hub.module_of(hub.TIED_HEAD))
    fields = {
        "peft_type": "LORA",
        **(origin.config.notes if origin else {}),
        **_targets({_module(own): module for own, module in modules.items()}),
        "modules_to_save": saved or None,
        "bias": "all" if any(_is_lone_bias(own, saved) for own in whole) else "none",
        "inference_mode": True,
        **({"ensure_weight_tying": True} if tied else {}),
    }
    folder.save(path, fields, _tensors(modules, whole))


#: For each of the Hub's names: the variable, and the layer of it.
Places = Mapping[str, tuple[str, tuple[int, ...]]]


def _places(model: Mapping[str, Spec], names: Names) -> Places:
    places: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name in model:
        for index, own in names.layers(name):
            if (other := places.setdefault(own, (name, index))) != (name, index):
                raise ValueError(
                    f"Both {other[0]!r} and {name!r} would be {own!r} in PEFT's file. Tell them "
                    "apart with `rename`."
                )
    return places


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _modules(
    contents: Contents, model: Mapping[str, Spec], places: Places, uses: Mapping[str, Set[Use]]
) -> dict[str, Module]:
    """The factors of each layer, by the Hub's name for its weight."""
    modules = {}
    for own, (name, index) in places.items():
        if (update := contents.updates.get(name)) is None:
            continue
        if not (own.endswith(".weight") and update.factor.mergeable):
            why = (
                f"it would be {own!r}, and PEFT adapts only a module's `weight`. Pass `rename`"
                if update.factor.mergeable
                else "a creator outside the LoRA changes it. Put the LoRA outside that creator"
            )
            raise ValueError(f"Cannot write the factors of {name!r}: {why}, or leave out `format`.")
        a, b = update.a[index], update.b[index]
        # A stack is padded with zeros for the ranks and the layers that a loaded adapter lacked.
        if a.ndim == 2:
            is_used = a.any(0) | b.any(1)
            a, b = a[:, is_used], b[is_used]
        if a.size:
            layer, used = update._replace(a=a, b=b), uses.get(name, set())
            modules[own] = layouts.module_for(model[name], own, layer, used, model)
    if not modules:
        raise ValueError("No factors are left to write: `rename` drops them, or all are zero.")
    return modules


def _saved_modules(
    changed: list[str], adapted: Mapping[str, Module], places: Places, model: Mapping[str, Spec]
) -> list[str]:
    """The modules that PEFT must replace whole. A bias can do without that."""
    modules = set()
    for own in changed:
        spec, module = model[places[own][0]], _module(own)
        if own.endswith(".bias") or own in adapted:
            continue
        if not (spec.trainable or spec.frozen):
            why = "is state that the model changes, and PEFT keeps only weights"
        elif not module or any(name.startswith(f"{module}.") for name in adapted):
            why = "is trained whole, but PEFT can save only a whole module with no factors in it"
        else:
            modules.add(module)
            continue
        raise ValueError(
            f"{spec.name!r} {why}. If the Hub's model has no {own!r}, let `rename` give None for "
            "it. Otherwise leave out `format`."
        )
    return sorted(x for x in modules if not any(x.startswith(f"{outer}.") for outer in modules))


def _is_lone_bias(name: str, saved: list[str]) -> bool:
    return name.endswith(".bias") and not any(name.startswith(f"{x}.") for x in saved)


def _targets(modules: Mapping[str, Module]) -> dict[str, Any]:
    """The config's keys that say which modules have factors, and of which rank and scale."""
    # The first pattern that matches a module's ending counts, so the longest names go first.
    order = sorted(modules, key=len, reverse=True)
    ranks = {name: len(modules[name].a) for name in order}
    alphas = {name: _tidy(modules[name].scale * ranks[name]) for name in order}
    # A name in a list matches under any root, where PEFT would only warn that it has no factors.
    has_root = any(hub.without_root(name) != name for name in modules)
    fields: dict[str, Any] = {
        "target_modules": sorted(modules) if has_root else "|".join(map(re.escape, order)),
        "fan_in_fan_out": any(module.fan_in_fan_out for module in modules.values()),
    }
    for key, pattern, values in (
        ("r", "rank_pattern", ranks),
        ("lora_alpha", "alpha_pattern", alphas),
    ):
        counts = collections.Counter(values.values())
        fields |= {key: counts.most_common(1)[0][0], pattern: values if len(counts) > 1 else {}}
    return fields


def _tidy(alpha: float) -> float:
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha


def _tensors(modules: Mapping[str, Module], whole: Mapping[str, Any]) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for name, module in modules.items():
        first, second = FACTORS[module.use]
        tensors |= {_module(name) + first: module.a, _module(name) + second: module.b}
    for name, value in whole.items():
        scope, _, leaf = name.rpartition(".")
        tensors[f"{scope}.base_layer.{leaf}" if f"{scope}.weight" in modules else name] = value
    return {folder.PREFIX + name: value for name, value in tensors.items()}

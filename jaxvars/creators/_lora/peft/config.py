"""`adapter_config.json`: which keys jaxvars computes, and what they say about each module."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

#: They say where an adapter comes from and how PEFT trains it. They are written back as they were.
NOTES = ("auto_mapping", "base_model_name_or_path", "lora_dropout", "revision", "task_type")
#: These change nothing in the trained model, or nothing that its tensors do not show.
_IGNORED = {
    *NOTES,
    *("bias", "eva_config", "inference_mode", "megatron_core", "merge_weights", "peft_type"),
    *("peft_version", "qalora_group_size", "runtime_config", "velora_config"),
    *("astra_config", "corda_config", "loftq_config", "lora_ga_config", "init_lora_weights"),
    "ensure_weight_tying",  # PEFT heeds it only for some names, and then saves the head too.
}
#: The values of `init_lora_weights` that leave the base as it is.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "mica", "nora", "orthogonal")
_REFUSED = {
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow's routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias in the update",
    "target_parameters": "updates of parameters that are not a layer's weight",
    "trainable_token_indices": "single trained tokens",
    "use_bdlora": "BD-LoRA",
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
}

Check = Callable[[Any], bool]


def _is_rank(x: Any) -> bool:
    return type(x) is int and x > 0


def _is_number(x: Any) -> bool:
    return type(x) in (int, float) and math.isfinite(x)


def _is_pattern(x: Any) -> bool:
    try:
        return isinstance(x, str) and bool(re.compile(f"({x})"))
    except re.error:
        return False


def _one_or_list(one: Check, item: Check) -> Check:
    return lambda x: all(map(item, x)) if isinstance(x, list) else one(x)


def _by_pattern(check: Check) -> Check:
    return lambda x: (
        isinstance(x, dict) and all(map(_is_pattern, x)) and all(map(check, x.values()))
    )


def _has_type(kind: type) -> Check:
    return lambda x: type(x) is kind


_FLAG = (_has_type(bool), "true or false")
_MODULES = (_one_or_list(_is_pattern, _has_type(str)), "a regular expression or a list of names")
_COMPUTED: dict[str, tuple[Check, str]] = {
    "r": (_is_rank, "a positive integer"),
    "lora_alpha": (_is_number, "a number"),
    "rank_pattern": (_by_pattern(_is_rank), "a dict from regular expressions to ranks"),
    "alpha_pattern": (_by_pattern(_is_number), "a dict from regular expressions to numbers"),
    "use_rslora": _FLAG,
    "fan_in_fan_out": _FLAG,
    "target_modules": _MODULES,
    "exclude_modules": _MODULES,
    "modules_to_save": (_one_or_list(lambda _: False, _has_type(str)), "a list of names"),
    "layers_to_transform": (_one_or_list(_has_type(int), _has_type(int)), "a list of integers"),
    "layers_pattern": (_one_or_list(_is_pattern, _is_pattern), "a name or a list of names"),
}


class Config:
    """A checked config. Modules have their dotted names in the Hub's model."""

    def __init__(self, file: Path, fields: Mapping[str, Any]) -> None:
        self._fields = fields = {key: x for key, x in fields.items() if x is not None}
        _check_method(file, fields)
        for key, (is_valid, expected) in _COMPUTED.items():
            if not (is_valid(fields[key]) if key in fields else key not in ("r", "lora_alpha")):
                raise ValueError(f"{key!r} in {file} must be {expected}, not {fields.get(key)!r}.")
        self.notes = {key: fields[key] for key in NOTES if key in fields}
        self.fan_in_fan_out: bool = fields.get("fan_in_fan_out", False)

    def rank(self, module: str) -> int:
        return self._by_module("rank_pattern", module, self._fields["r"])

    def scale(self, module: str) -> float:
        alpha = self._by_module("alpha_pattern", module, self._fields["lora_alpha"])
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)

    def adapts(self, module: str) -> bool:
        """Whether PEFT would give factors to a module."""
        targets = self._fields.get("target_modules", "all-linear")
        if _is_among(module, self._fields.get("exclude_modules", ())):
            return False
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or _is_among(module, targets)
        return module in targets or (_is_among(module, targets) and self._has_layer(module))

    def trains_whole(self, name: str) -> bool:
        """Whether a saved value trains on. If not, it is a copy of the base's."""
        is_saved = any(f".{x}." in f".{name}" for x in self._fields.get("modules_to_save", ()))
        return is_saved or name.rpartition(".")[2] == "bias"

    @property
    def may_have_head(self) -> bool:
        """Whether the model may be one that gives logits for its vocabulary."""
        mapping = self._fields.get("auto_mapping")
        kind = mapping.get("base_model_class") if isinstance(mapping, dict) else None
        return bool(re.search("LM|Generation", str(self._fields.get("task_type") or kind or "LM")))

    def _by_module(self, key: str, module: str, default: Any) -> Any:
        values = self._fields.get(key, {})
        found = (x for x in values if re.fullmatch(rf"(?:.*\.)?(?:{x})", module))
        return values.get(next(found, module), default)

    def _has_layer(self, module: str) -> bool:
        if not (layers := _listed(self._fields.get("layers_to_transform", []))):
            return True
        scopes = _listed(self._fields.get("layers_pattern") or r"[^.]+")
        found = (re.search(rf"(?:^|\.)(?:{x})\.(?P<layer>\d+)\.", module) for x in scopes)
        return next((int(x["layer"]) for x in found if x), None) in layers


def _check_method(file: Path, fields: Mapping[str, Any]) -> None:
    merge = "Merge it with PEFT's `merge_and_unload`, and load that model."
    if (kind := fields.get("peft_type")) != "LORA":
        raise ValueError(f"{file} has peft_type={kind!r}, but jaxvars computes 'LORA'. {merge}")
    if str(start := fields.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        raise ValueError(
            f"{file} has init_lora_weights={start!r}, so its factors may be for a base that this "
            "has changed. Save it in PEFT with `path_initial_model_for_weight_conversion`, or "
            "merge it there."
        )
    for key, value in fields.items():
        if key in _IGNORED or key in _COMPUTED or value is False or value in ("", [], {}):
            continue
        what = _REFUSED.get(key, "that option")
        raise ValueError(
            f"{file} has {key}={value!r}, but jaxvars does not compute {what}. {merge}"
        )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_among(module: str, names: str | Iterable[str]) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)

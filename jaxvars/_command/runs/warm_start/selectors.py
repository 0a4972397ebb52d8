"""Checking the keys that select variables, against the variables that a new run has."""

from collections.abc import Mapping

from jaxvars._command.config.schema import Config
from jaxvars._command.tasks.adapting import NAME, is_whole
from jaxvars._command.tasks.quantizing import kinds_by_scope
from jaxvars._core.specs.adapters import Factor, weight_of
from jaxvars._core.specs.spec import Spec
from jaxvars._support.matching import selects
from jaxvars._support.reported import ConfigError
from jaxvars._support.spelling import did_you_mean


def selectors(config: Config) -> dict[str, list[str]]:
    return {
        "init.freeze": config.init.freeze,
        "shard": config.shard if isinstance(config.shard, list) else [],
        "partition": list(config.partition),
        "lora.match": config.lora.match or [],
        "lora.train": config.lora.train,
        "quantize": list(config.quantize) if isinstance(config.quantize, dict) else [],
        "optimizer.decay_match": config.optimizer.decay_match or [],
    }


def check_selectors(config: Config, specs: Mapping[str, Spec]) -> None:
    for key, scopes in selectors(config).items():
        for scope in scopes:
            if not any(selects(scope, name) for name in specs):
                known = sorted({name.rpartition("/")[0] or name for name in specs})
                raise ConfigError(
                    f"{key} names {scope!r}, but no variable is under it."
                    f"{did_you_mean(scope, known)} The model has: {', '.join(known)}."
                )
    if config.lora.rank:
        _check_adapts(config.lora.match or ["*"], specs)


def check_quantizes(config: Config, specs: Mapping[str, Spec]) -> None:
    for scope, kind in kinds_by_scope(config).items():
        if kind and not any(x.coding and selects(scope, name) for name, x in specs.items()):
            raise ConfigError(
                f"quantize finds nothing to store in codes under {scope!r}. It takes the weights "
                "with two or more axes that come from init.checkpoint, unless LoRA trains them "
                "whole. Check those keys, or remove it."
            )


def _check_adapts(scopes: list[str], specs: Mapping[str, Spec]) -> None:
    factors = (x for x in specs.values() if isinstance(x.role, Factor) and x.role.adapter == NAME)
    adapted = {weight_of(spec.name) for spec in factors}
    whole = [name for name, spec in specs.items() if is_whole(spec) and len(spec.shape) > 1]
    for scope in scopes:
        if not any(selects(scope, name) for name in (*adapted, *whole)):
            raise ConfigError(
                f"LoRA adapts nothing that matches {scope!r}. It adapts trainable weights with two "
                "or more axes. Check lora.match, lora.axes and init.freeze."
            )
    if not adapted:
        raise ConfigError(
            f"LoRA has nothing left to adapt. {', '.join(whole)} would be trained whole, as is all "
            "that lora.train names or that init.checkpoint lacks. Check those keys and lora.match, "
            "or remove the lora keys."
        )

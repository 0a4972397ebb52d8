"""The optimizers and schedules that a config can name."""

from typing import Any

import optax

from jaxvars import optim
from jaxvars._command.config import user_code
from jaxvars._command.config.schema import Config, OptimizerConfig
from jaxvars._support.matching import matcher
from jaxvars._support.reported import ConfigError


def make_optimizer(settings: Config) -> optim.Optimizer:
    config = settings.optimizer
    rate = _rate(config, settings.steps // config.accumulate)
    options: dict[str, Any] = {
        "accumulate": config.accumulate,
        "clip_norm": config.clip_norm,
        "shard_slots": config.shard_slots,
        "loss_scale": config.loss_scale or ("dynamic" if settings.precision == "float16" else None),
    }
    if config.name == "adam":
        options.update(weight_decay=config.weight_decay, decay_match=config.decay_match)
        return optim.AdamW(rate, beta1=config.momentum, slot_bits=config.slot_bits, **options)
    if config.name == "sgd":
        matches = matcher(config.decay_match)
        mask = config.decay_match and (lambda weights: {name: matches(name) for name in weights})
        decay = optax.add_decayed_weights(config.weight_decay, mask or None)
        steps = (optax.trace(config.momentum), decay, optax.scale_by_learning_rate(rate))
        return optim.Optimizer(optax.chain(*steps), **options)
    decays = {"weight_decay": config.weight_decay} if config.weight_decay else {}
    tx = user_code.call("optimizer.name", config.name, rate, **{**decays, **config.options})
    if not isinstance(tx, optax.GradientTransformation):
        raise ConfigError(
            f"optimizer.name: {config.name} is given the learning rate, and must return an Optax "
            f"transformation, not {tx!r:.60}."
        )
    return optim.Optimizer(tx, **options)


def _rate(config: OptimizerConfig, updates: int) -> Any:
    peak, warmup = config.learning_rate, config.warmup
    length = max(updates - warmup, 1)
    rate: Any = {
        "constant": peak,
        "cosine": optim.schedules.cosine_decay(peak, length),
        "linear": optax.linear_schedule(peak, 0.0, length),
    }[config.schedule]
    if not warmup:
        return rate
    rest = rate if callable(rate) else optax.constant_schedule(rate)
    return optax.join_schedules(
        [optax.linear_schedule(peak / (warmup + 1), peak, warmup), rest], [warmup]
    )

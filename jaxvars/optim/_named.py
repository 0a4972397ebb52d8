"""Named rules, which give TensorFlow's numbers for TensorFlow's hyperparameters.

Each takes a learning rate, as a number or a function of the step, and the keywords of `Optimizer`.
With `lazy=True`, it changes only the rows of a table that the loss looks up, and their slots. With
`weight_decay`, each weight that `decay_match` selects shrinks by that times the learning rate.
With `slot_bits=8`, large slots are stored in a quarter of the memory.
"""

import dataclasses
import functools
import numbers
from collections.abc import Collection
from typing import Any

import optax

from jaxvars._inner import current_frame
from jaxvars._support.matching import Match, matcher
from jaxvars._support.spelling import did_you_mean
from jaxvars.optim._optimizer import Optimizer
from jaxvars.optim._transformations import (
    Scheduled,
    add_decay,
    scale_by_adam,
    scale_by_nadam,
    scale_by_rate,
)
from jaxvars.optim._update import Traits

_lazy_traits = functools.partial(Traits, elementwise=True, lazy_weights=True, lazy_slots=True)

#: The scheme in which each slot is stored under `slot_bits=8`.
_CODES = {
    **dict.fromkeys(("m", "momentum"), "signed8"),
    **dict.fromkeys(("v", "vhat", "rms", "accumulator"), "unsigned8"),
}


class _Named(Optimizer):
    """Descends along what `steps` make of the gradient. `then` follows the learning rate."""

    def __init__(
        self,
        rate: Scheduled,
        /,
        *steps: Any,
        then: Any = None,
        lazy: bool,
        slot_bits: int | None,
        weight_decay: Scheduled | None = None,
        decay_match: Match = None,
        **options: Any,
    ) -> None:
        if not isinstance(lazy, bool):
            raise TypeError(f"lazy must be True or False, not {lazy!r}.")
        if lazy:
            flags: Any = dict.fromkeys(("lazy_weights", "lazy_slots", "lazy_lookups"), True)
            self._traits = dataclasses.replace(self._traits, **flags)
        if slot_bits == 8:
            self._traits = dataclasses.replace(self._traits, codes=_CODES)
        elif slot_bits is not None:
            raise ValueError(f"slot_bits must be 8, or None for floats, not {slot_bits!r}.")
        _check_scheduled("learning_rate", rate)
        if weight_decay is None and decay_match is not None:
            raise ValueError("decay_match selects the weights to decay, so it needs weight_decay.")
        if not (decay_match is None or isinstance(decay_match, str) or callable(decay_match)):
            decay_match = list(decay_match)
        self._decay_match = decay_match
        steps = (*steps, scale_by_rate(rate), then or optax.identity())
        if weight_decay is not None:
            _check_scheduled("weight_decay", weight_decay)
            steps = (*steps, add_decay(weight_decay, rate))
            self._traits = dataclasses.replace(self._traits, decays=matcher(decay_match))
        super().__init__(optax.chain(*steps, optax.scale(-1)), **options)
        self._rate = rate

    @property
    def learning_rate(self) -> Scheduled:
        return self._rate

    def _check_variables(self, names: Collection[str]) -> None:
        match = self._decay_match
        for entry in match if isinstance(match, list) else [match]:
            if any(map(matcher(entry), names)):
                continue
            # An update may be of a part of the model, which has nothing to decay.
            model = [x.name for x in current_frame().specs() if not x.belongs_to("optimizer")]
            if not any(map(matcher(entry), model)):
                hint = did_you_mean(entry, model) if isinstance(entry, str) else ""
                raise ValueError(
                    f"decay_match has {entry!r}, which selects no variable, so it would decay "
                    f"nothing.{hint} A pattern must fit the whole name, as '*/kernel' does, and "
                    f"the names are like {min(names)!r}. Correct it, or leave it out."
                )


def _check_scheduled(name: str, value: Any) -> None:
    if not (callable(value) or hasattr(value, "dtype") or isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number or a function of the step, not {value!r}.")


def _check_decays(**decays: float) -> None:
    for name, value in decays.items():
        if isinstance(value, numbers.Real) and not 0 <= float(value) < 1:
            raise ValueError(f"{name} must be at least 0 and less than 1, not {value}.")


class SGD(_Named):
    """Gradient descent. With momentum, it has the slot `momentum`."""

    _traits = _lazy_traits(slot_names={"trace": "momentum"})

    def __init__(
        self,
        learning_rate: Scheduled,
        momentum: float = 0.0,
        nesterov: bool = False,
        *,
        lazy: bool = False,
        slot_bits: int | None = None,
        **options: Any,
    ) -> None:
        self._traits = dataclasses.replace(self._traits, ignores_zeros=not momentum)
        steps = [optax.trace(momentum, nesterov)] if momentum else []
        super().__init__(learning_rate, *steps, lazy=lazy, slot_bits=slot_bits, **options)


class Adagrad(_Named):
    """Adagrad, with the slot `accumulator`."""

    _traits = _lazy_traits(slot_names={"sum_of_squares": "accumulator"}, ignores_zeros=True)

    def __init__(
        self,
        learning_rate: Scheduled,
        initial_accumulator_value: float = 0.1,
        *,
        lazy: bool = False,
        slot_bits: int | None = None,
        **options: Any,
    ) -> None:
        scale = optax.scale_by_rss(initial_accumulator_value, eps=0.0)
        super().__init__(learning_rate, scale, lazy=lazy, slot_bits=slot_bits, **options)


class RMSProp(_Named):
    """RMSProp, with the slots `rms` (which starts at 1), `momentum` and, if centered, `mg`."""

    _traits = _lazy_traits(slot_names={"nu": "rms", "mu": "mg", "trace": "momentum"})

    def __init__(
        self,
        learning_rate: Scheduled,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-10,
        centered: bool = False,
        *,
        lazy: bool = False,
        slot_bits: int | None = None,
        **options: Any,
    ) -> None:
        _check_decays(decay=decay)
        if centered and slot_bits is not None:
            raise ValueError(
                "Centered RMSProp cannot have slot_bits: it takes the root of `rms - mg**2`, which "
                "their rounding could make negative. Leave out one of the two."
            )
        scale_by = optax.scale_by_stddev if centered else optax.scale_by_rms
        scale = scale_by(decay, epsilon, initial_scale=1.0)
        super().__init__(
            learning_rate,
            scale,
            then=optax.trace(momentum),
            lazy=lazy,
            slot_bits=slot_bits,
            **options,
        )


class Adam(_Named):
    """Adam, with the slots `m`, `v` and, with `amsgrad`, `vhat`."""

    _traits = Traits(elementwise=True)

    def __init__(
        self,
        learning_rate: Scheduled = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        amsgrad: bool = False,
        *,
        lazy: bool = False,
        slot_bits: int | None = None,
        **options: Any,
    ) -> None:
        _check_decays(beta1=beta1, beta2=beta2)
        scale = scale_by_adam(beta1, beta2, epsilon, amsgrad)
        super().__init__(learning_rate, scale, lazy=lazy, slot_bits=slot_bits, **options)


class Nadam(_Named):
    """Adam with Nesterov momentum, which warms up by `schedule_decay`. Slots: `m` and `v`."""

    _traits = Traits(elementwise=True, lazy_weights=True)

    def __init__(
        self,
        learning_rate: Scheduled = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        schedule_decay: float = 0.004,
        *,
        lazy: bool = False,
        slot_bits: int | None = None,
        **options: Any,
    ) -> None:
        _check_decays(beta1=beta1, beta2=beta2)
        scale = scale_by_nadam(beta1, beta2, epsilon, schedule_decay)
        super().__init__(learning_rate, scale, lazy=lazy, slot_bits=slot_bits, **options)


class AdamW(_Named):
    """Adam, after which each weight also shrinks by `learning_rate * weight_decay` of itself.

    A learning-rate schedule, such as `cosine_decay_restarts`, therefore anneals both together.
    `weight_decay` may be a function of the step too. `decay_match` selects the weights that shrink.
    """

    _traits = Traits(elementwise=True)

    def __init__(
        self,
        learning_rate: Scheduled = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: Scheduled = 0.004,
        amsgrad: bool = False,
        *,
        lazy: bool = False,
        slot_bits: int | None = None,
        **options: Any,
    ) -> None:
        _check_decays(beta1=beta1, beta2=beta2)
        scale = scale_by_adam(beta1, beta2, epsilon, amsgrad)
        super().__init__(
            learning_rate,
            scale,
            weight_decay=weight_decay,
            lazy=lazy,
            slot_bits=slot_bits,
            **options,
        )

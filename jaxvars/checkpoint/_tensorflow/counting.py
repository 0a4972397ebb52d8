"""The number of updates of a v1 optimizer, which keeps no count."""

import math

import numpy as np

#: Below this, repeated multiplication in float32 has lost the power.
_UNDERFLOW = 1e-36
#: A global step that would fit only a lower second beta is taken not to fit.
_LEAST_BETA2 = 0.9


def updates_of_adam(powers: tuple[float, float], global_step: int | None) -> int | None:
    """Adam keeps `beta ** (updates + 1)` for both betas, but not the betas themselves.

    The global step is used only if it fits the powers, since several optimizers may advance it.
    """
    known = [power for power in powers if _UNDERFLOW < power < 1]
    if len(known) == 2:
        guess = round(_exponent(powers[1], 0.999))
        if all(map(_is_power, powers, (0.9, 0.999), (guess, guess))):
            return guess - 1
    if global_step is None or global_step < 0:
        return None
    steps = global_step + 1
    if not _UNDERFLOW < powers[1] < 1:
        return global_step if _LEAST_BETA2**steps <= _UNDERFLOW else None
    # People choose betas of a few digits.
    betas = [round(power ** (1 / steps), 4) for power in known]
    fits = all(_is_power(power, beta, steps) for power, beta in zip(known, betas, strict=True))
    return global_step if fits and betas[-1] >= _LEAST_BETA2 else None


def _exponent(power: float, beta: float) -> float:
    return math.log(power) / math.log(np.float32(beta))


def _is_power(power: float, beta: float, steps: int) -> bool:
    if not 0 < beta < 1 or steps < 1:
        return False
    rounding = 2e-7 * math.sqrt(steps) / -math.log(beta)
    return abs(_exponent(power, beta) - steps) <= rounding

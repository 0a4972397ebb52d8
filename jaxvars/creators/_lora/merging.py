"""Adding an adapter's updates into their weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._core.specs.adapters import Factor, not_taken, role_of, weight_of
from jaxvars._core.specs.spec import Spec, is_bookkeeping
from jaxvars._core.state.state import State, spec_in
from jaxvars._support.convert import wide
from jaxvars.creators._lora.contents import no_factors
from jaxvars.creators._lora.plan import Plan


def merge(adapter: str, plan: Plan, state: Mapping[str, Any], dtype: Any) -> dict[str, jax.Array]:
    """What `LoRA.merge` returns."""
    is_state = isinstance(state, State)
    names = [x for x in state if not (is_state and is_bookkeeping(spec_in(state, x)))]  # type: ignore[arg-type]
    values = {name: state[name] for name in names}
    if not _factors(adapter, values):
        values |= plan.values_for({name: _spec(name, value) for name, value in values.items()})
    if not (factors := _factors(adapter, values)):
        raise no_factors(adapter, sorted({x.adapter for x in map(role_of, values) if x}))
    for weight, name in {weight_of(name): name for name in factors}.items():
        if not {weight, f"{weight}/{adapter}_a", f"{weight}/{adapter}_b"} <= values.keys():
            raise not_taken(name, "the state", "Merge the base and both factors together.")
        a, b = (jnp.asarray(values.pop(f"{weight}/{adapter}_{x}")) for x in "ab")
        base = jnp.asarray(values[weight])
        factor = role_of(name) or plan.meaning_of(_spec(weight, base), a)
        if not is_state:  # A key may have outlived its value, as in `old | new`.
            plan.check_is_own(name, factor)
        _check_mergeable(weight, factor)
        whole = factor.parts(base.astype(wide(base.dtype)), a, b).materialize()
        values[weight] = whole if dtype is None else whole.astype(dtype)
    return values


def _factors(adapter: str, values: Mapping[str, Any]) -> list[str]:
    """An adapter's factors. One that has lost its meaning is known by its name and its weight."""
    named = (name for name in values if name.endswith((f"/{adapter}_a", f"/{adapter}_b")))
    return [name for name in named if role_of(name) or weight_of(name) in values]


def _spec(name: str, value: Any) -> Spec:
    return Spec(name, jnp.shape(value), value.dtype if hasattr(value, "dtype") else None, True)


def _check_mergeable(weight: str, factor: Factor) -> None:
    if not factor.mergeable:
        raise ValueError(
            f"Cannot merge into {weight!r}: a creator outside the LoRA computes a value from it or "
            "from its factors, so the sum would give another model. Keep the adapter apart, with "
            "`lora.save`. To merge, put the LoRA outside that creator."
        )

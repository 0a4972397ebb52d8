"""Running an Optax transformation on variables, and writing what it gives."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxvars._api import Variable
from jaxvars._inner import Arrays, Fuser, read_copy, take_rows, write_copy, write_rows
from jaxvars.optim._accumulation import Step
from jaxvars.optim._coded import coded_slots, rule_for, update_coded
from jaxvars.optim._slots import Place, Slots


@dataclasses.dataclass(frozen=True)
class Traits:
    """What is known about a transformation. Of an arbitrary one, nothing is."""

    #: It treats each element alone, so it may run on joined arrays. It takes the keyword `step`.
    elementwise: bool = False
    #: Whether a sparse gradient leaves the rows that it does not touch as they are: in the
    #: variable, and in its slots. Otherwise those rows have a gradient of zero.
    lazy_weights: bool = False
    lazy_slots: bool = False
    #: Whether the gradient of lookups counts as sparse too. Otherwise only an `IndexedSlices` does.
    lazy_lookups: bool = False
    #: Whether an element whose gradient is zero stays as it is, and so do its slots.
    ignores_zeros: bool = False
    #: Whether it decays the variable of a name, which `ignores_zeros` then does not hold for.
    decays: Callable[[str], bool] | None = None
    #: Slot names for the fields of its state.
    slot_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: For an elementwise rule with `slot_bits`: the scheme in which each large slot is stored.
    codes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: For a rule with `codes`, which sees one piece at a time: the norm to clip to before it runs.
    clip_norm: float | None = None


def clipped(
    tx: optax.GradientTransformation, traits: Traits, norm: float | None
) -> tuple[optax.GradientTransformation, Traits]:
    """The rule and its traits, with the gradients first scaled down to at most a global `norm`."""
    if norm is None:
        return tx, traits
    if not norm > 0:
        raise ValueError(f"clip_norm must be positive, not {norm!r}.")
    if traits.codes:
        return tx, dataclasses.replace(traits, clip_norm=norm)
    return optax.chain(optax.clip_by_global_norm(norm), tx), traits


def update(
    tx: optax.GradientTransformationExtraArgs,
    traits: Traits,
    slots: Slots,
    variables: Mapping[str, Variable],
    fuser: Fuser,
    step: Step,
    iterations: jax.Array,
    extra: dict[str, Any],
    on_demand: Callable[[], dict[str, Any]] | None,
    constrain: bool,
) -> None:
    """Update `variables` and their slots, if the step applies.

    `extra` are keywords for `tx.update`. It gets `on_demand()` instead if it requires more. It
    computes in at least float32, and the new weights are rounded once. Of a table on the row path,
    it sees only the rows that the gradient is for, as if those were the whole variable.
    """

    def current(variable: Variable, owner: str | None) -> jax.Array:
        whole = read_copy(variable)
        return take_rows(whole, step.ids[owner]) if owner in step.ids else whole

    if traits.clip_norm is not None:
        clip = optax.clip_by_global_norm(traits.clip_norm)
        step = step._replace(gradients=clip.update(step.gradients, optax.EmptyState())[0])
    declared = slots.for_state(tx, variables, by_rows={*step.ids, *step.rows})
    if coded := coded_slots(declared):
        shared = {place: read_copy(x) for place, x in declared.items() if place[0] is None}
        for name, own in coded.items():
            decays = bool(traits.decays and traits.decays(name))
            rule = rule_for(tx, slots, name, shared, iterations, decays=decays)
            options = {"lazy": traits.lazy_slots, "constrain": constrain}
            update_coded(rule, variables[name], own, step, iterations, **options)
        variables = {name: x for name, x in variables.items() if name not in coded}
        declared = {place: x for place, x in declared.items() if place[0] not in coded}
        fuser = fuser.without(coded)
    weights = {name: current(variable, name) for name, variable in variables.items()}
    state = {place: current(variable, place[0]) for place, variable in declared.items()}
    if traits.elementwise:
        joined = fuser.join(weights), _by_slot(fuser.join, state)
        decayed = fuser.masks(traits.decays) if traits.decays else {}
        keywords = {"step": iterations, "decayed": decayed}
        new_weights, new_state = slots.run(tx, step.gradients, *joined, keywords)
        new_weights, new_state = fuser.split(new_weights), _by_slot(fuser.split, new_state)
    else:
        gradients = fuser.split(step.gradients, rejoined=False)
        try:
            new_weights, new_state = slots.run(tx, gradients, weights, state, extra)
        except TypeError:
            # Offered only on demand, since some transformations refuse unknown keywords.
            if on_demand is None:
                raise
            offer = {"grad": gradients, **on_demand()}
            new_weights, new_state = slots.run(tx, gradients, weights, state, offer)

    def touched_rows(name: str | None, new: jax.Array, old: jax.Array) -> jax.Array:
        if name not in step.rows:
            return new
        return jnp.where((step.rows[name] > 0).reshape(-1, *[1] * (new.ndim - 1)), new, old)

    def keep(variable: Variable, owner: str | None, new: jax.Array, old: jax.Array) -> None:
        # Selected, not branched on, so that a rule or a constraint may hold collectives.
        new = new if step.applies is None else jnp.where(step.applies, new, old)
        new = jnp.where(step.used[owner], new, old) if owner in step.used else new
        if owner in step.ids:
            write_rows(variable, step.ids[owner], new)
        else:
            write_copy(variable, new)

    for name, variable in variables.items():
        new = touched_rows(name, new_weights[name].astype(variable.dtype), weights[name])
        constraint = variable.constraint if constrain else None
        keep(variable, name, constraint(new) if constraint else new, weights[name])
    for place, variable in declared.items():
        new = touched_rows(place[0] if traits.lazy_slots else None, new_state[place], state[place])
        keep(variable, place[0], new, state[place])


def _by_slot(convert: Any, state: Mapping[Place, jax.Array]) -> dict[Place, jax.Array]:
    """Join or split each kind of slot. Values that belong to no variable pass through."""
    kinds: dict[str, Arrays] = {}
    result: dict[Place, jax.Array] = {}
    for (owner, slot), value in state.items():
        if owner is None:
            result[owner, slot] = value
        else:
            kinds.setdefault(slot, {})[owner] = value
    for slot, arrays in kinds.items():
        result.update({(owner, slot): value for owner, value in convert(arrays).items()})
    return result

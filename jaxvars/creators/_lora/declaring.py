"""What an adapter does with one declaration: freeze it, give it factors, or train it whole."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._core.frames import context
from jaxvars._core.frames.context import Creator
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.layer import own_layer, spec_in_root
from jaxvars._core.frames.staging import StagingFrame
from jaxvars._core.specs.adapters import Base, Factor, Whole, not_taken
from jaxvars._core.specs.spec import (
    Aggregation,
    Spec,
    collection_meant,
    is_bookkeeping,
    is_statistic,
    parse_modes,
)
from jaxvars._core.state.moving import stored_value
from jaxvars._core.variables.declare import get_variable
from jaxvars._core.variables.derived import Derived
from jaxvars._core.variables.roles import give_role
from jaxvars._core.variables.variable import Variable
from jaxvars._rewrites.low_rank import Use
from jaxvars._rewrites.markers import low_rank_p
from jaxvars.creators._lora.plan import Plan, Planned, Target
from jaxvars.creators._support import frozen, is_frozen_weight, is_weight


class Adapter:
    """A creator that carries out a plan."""

    def __init__(self, name: str, plan: Plan, freeze_rest: bool) -> None:
        self.name, self.plan, self._freeze_rest = name, plan, freeze_rest
        #: What the model has been seen to do with each adapted weight.
        self.uses: dict[str, set[Use]] = collections.defaultdict(set)
        #: For each variable: which factors each declaration that is made of it has got.
        self._ties: dict[str, dict[str, Hashable]] = collections.defaultdict(dict)

    def __call__(self, next_creator: Creator, **kwargs: Any) -> Any:
        target = _target(kwargs)
        spec = target.spec
        if isinstance(spec.role, Factor) or is_bookkeeping(spec):
            return next_creator(**kwargs)
        is_whole = self.plan.is_whole(spec_in_root(current_frame(), spec))
        update = None if is_whole else self.plan.update_for(target)
        if is_whole:
            made, declared = _with_declared(self._whole, next_creator, kwargs, target)
        else:
            made, declared = _with_declared(next_creator, **self._frozen(kwargs, target, update))
        _add_constants_to_base(declared)
        name = made.name if _is_variable(made) else spec.name
        if name != spec.name and not (is_whole or update):  # It is tied to another weight.
            tied = dataclasses.replace(spec, name=name)
            update = self.plan.update_for(target._replace(spec=tied))
        self._check_ties(spec, declared, update and (name, update.identity))
        if update is None:
            self._check_has_no_factors(name, declared, kwargs)
            return made
        self._check_can_adapt(name, getattr(made, "constraint", kwargs["constraint"]))
        return self._adapted(name, made, update)

    def _frozen(
        self, kwargs: dict[str, Any], target: Target, update: Planned | None
    ) -> dict[str, Any]:
        """The declaration of a variable of the base."""
        spec = target.spec
        may_train = kwargs["trainable"] or spec.frozen
        if isinstance(spec.role, Whole) or (may_train and not (update or self._freeze_rest)):
            return kwargs
        role = spec.role if isinstance(spec.role, Base) else Base(adaptable=target.adaptable)
        if update and self.name in role.adapted_by:
            raise ValueError(
                f"Two adapters named {self.name!r} adapt {spec.name!r}, so they would share their "
                "factors. Give one of them another `name`."
            )
        if update:
            role = dataclasses.replace(role, adapted_by=(*role.adapted_by, self.name))
        elif self._freeze_rest and not may_train and _is_batch_statistic(spec):
            role = Base(held=True)
        return {**frozen(kwargs), "adapter_role": role}

    def _whole(self, next_creator: Creator, kwargs: dict[str, Any], target: Target) -> Any:
        """Declare a variable that belongs to the adapter."""
        frame, spec = current_frame(), target.spec
        saved = self.plan.saved_value(spec_in_root(frame, spec))
        role = Whole(self.name, loaded=saved is not None)
        if saved is None and isinstance(spec.role, Whole):
            role = spec.role
        is_held = not (self.plan.trainable or isinstance(spec.role, Whole) or spec.frozen)
        role = dataclasses.replace(role, held=is_held and _is_batch_statistic(spec))
        if self.plan.trainable and target.adaptable:
            kwargs = {**kwargs, "trainable": True}
        elif not (self.plan.trainable or isinstance(spec.role, Whole)):
            kwargs = frozen(kwargs)
        if saved is not None:
            kwargs = {**kwargs, "initial_value": lambda: own_layer(frame, spec, saved)}
        kwargs = {key: x for key, x in kwargs.items() if key != "coding"}  # It must be floats.
        before = frame.find(spec.name)
        made = next_creator(**{**kwargs, "adapter_role": role})
        if saved is not None and before and before.role != role == frame.known()[spec.name].role:
            _check_not_followed(spec.name)
            frame.root.start_again(spec.name, functools.partial(stored_value, value=saved))
        return made

    def _adapted(self, name: str, base: Any, update: Planned) -> Derived:
        frame = current_frame()
        names, shapes = update.factor.names(name), update.factor.shapes(base.shape, update.rank)
        if not self.plan.trainable:  # So that outer creators still treat them as weights.
            frame.record.frozen_weights.update(dict.fromkeys(names, True))
        modes: Any = {"trainable": self.plan.trainable, "adapter_role": update.factor}
        a, b = (
            get_variable(own, shape, update.dtype, start, **modes)
            for own, shape, start in zip(names, shapes, update.initializers, strict=True)
        )
        if _is_variable(base):
            give_role(frame, name, Base())
            frame.record.adapted_by.setdefault(name, (self.name,))
        if not all(map(_is_variable, (base, a, b))):
            apart = dataclasses.replace(update.factor, mergeable=False)
            for own in (x for x in names if (spec := frame.find(x)) and spec.role != apart):
                frame.amend(own, role=apart)

        def observe(use: Use) -> None:
            self.plan.check_use(name, use)
            self.uses[name].add(use)

        def adapted() -> jax.Array:
            parts = update.factor.parts(*map(jnp.asarray, (base, a, b)))
            if not isinstance(current_frame(), StagingFrame):
                return parts.materialize()
            return low_rank_p.bind(parts.base, parts.a, parts.b, name=name, observers=(observe,))

        return Derived(base, base.dtype, adapted) if _is_variable(base) else adapted()  # type: ignore[return-value]

    def _check_ties(self, spec: Spec, declared: list[str], factors: Hashable) -> None:
        """Declarations that outer creators make of one weight must all see one update, or none."""
        known = current_frame().known()
        for name in declared:
            own = known[name].plain
            if own.size != math.prod(spec.shape) or len(spec.shape) < 2:
                continue
            if not jnp.issubdtype(own.dtype, jnp.floating):
                continue
            ties = self._ties[name]
            ties[spec.name] = factors
            if other := next((x for x, own in ties.items() if own != factors), None):
                raise ValueError(
                    f"{other!r} and {spec.name!r} are both made of the variable {name!r}, but LoRA "
                    f"would not add one update to both. Let it match {name!r} alone, from outside "
                    "the creator that ties them."
                )

    def _check_has_no_factors(self, name: str, declared: list[str], kwargs: dict[str, Any]) -> None:
        factor, role = f"{name}/{self.name}_a", kwargs.get("adapter_role")
        is_taken = factor in declared or (isinstance(role, Base) and self.name in role.adapted_by)
        existing = current_frame().known().get(factor)
        if existing and isinstance(existing.role, Factor) and not is_taken:
            raise not_taken(
                factor,
                "this LoRA",
                "Use the `match` of the training, and freeze nothing inside the LoRA. For a new "
                "adapter, use another `name`.",
            )

    def _check_can_adapt(self, name: str, constraint: Any) -> None:
        if constraint is not None and self.plan.trainable:
            raise ValueError(
                f"{name!r} has a constraint, which LoRA cannot keep, since a projection of the sum "
                "is not of low rank. Name it in `train`, or leave it out of `match`."
            )


def _target(kwargs: dict[str, Any]) -> Target:
    kinds, role = kwargs["collections"] or (), kwargs.get("adapter_role")
    trains = is_weight(kwargs)
    spec = Spec(
        kwargs["name"],
        tuple(kwargs["shape"] or ()),
        kwargs["dtype"],
        trains,
        *parse_modes(kwargs["synchronization"], kwargs["aggregation"]),
        tuple(map(collection_meant, [kinds] if isinstance(kinds, str) else kinds)),
        frozen=is_frozen_weight(kwargs) and not trains,
        role=role,
    )
    if isinstance(role, Whole):
        adaptable = spec.frozen
    else:
        adaptable = trains or (isinstance(role, Base) and role.adaptable)
    return Target(spec, adaptable, kwargs.get("stacked_axes", ()))


def _with_declared(fn: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, list[str]]:
    """The result of a call, and the variables that it has declared."""
    outer, declared = context.current().declared, list[str]()
    with context.scope("an adapter", declared=declared):
        made = fn(*args, **kwargs)
    if outer is not None:
        outer += declared
    return made, declared


def _add_constants_to_base(declared: list[str]) -> None:
    """What outer creators keep for a weight, such as its mask or its codes, is of the base too."""
    frame = current_frame()
    for spec in map(frame.known().__getitem__, declared):
        if not (spec.role or spec.trainable or spec.frozen or is_bookkeeping(spec)):
            give_role(frame, spec.name, Base())


def _check_not_followed(name: str) -> None:
    for spec in current_frame().root.known().values():
        if spec.start and name in spec.start.sources:
            raise ValueError(
                f"An adapter's file has a value for {name!r}, but {spec.name!r} has started from "
                "the base's. Start from the base's weights alone, without averages or slots."
            )


def _is_variable(value: Any) -> bool:
    """Whether a declaration has given a variable, or what jaxvars' own creators make of one."""
    return isinstance(value, Variable | Derived)


def _is_batch_statistic(spec: Spec) -> bool:
    """A model's other state, such as a cache, must go on changing."""
    is_averaged = spec.aggregation is Aggregation.MEAN and bool(spec.shape)
    is_named = re.search(r"(^|[/._])(mean|var|variance)$", spec.name)
    is_flax = "flax/batch_stats" in spec.collections
    return is_statistic(spec) and bool(is_averaged or is_named or is_flax)

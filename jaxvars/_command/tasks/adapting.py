"""The LoRA that a config asks for."""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxvars import creators
from jaxvars._command.config.schema import LoRAConfig
from jaxvars._command.data.rules import Rules
from jaxvars._core.frames import context
from jaxvars._core.frames.context import Creator
from jaxvars._core.specs.adapters import Base, Whole
from jaxvars._core.specs.spec import Spec
from jaxvars._core.variables.lookup import handle_for
from jaxvars._support.convert import widened

#: The name of a config's adapter.
NAME = "lora"


class Adapter:
    """What it trains whole depends on the run's start, which one of its methods must say first."""

    def __init__(self, config: LoRAConfig, rules: Rules) -> None:
        self._config, self._rules = config, rules
        #: Its creators, the outermost first.
        self.creators: list[Creator] = []

    def survey(self) -> None:
        """For a trace that only lists the variables. One with a constraint may yet prove new."""
        self.creators = [_without_constraints, self._lora([])]

    def begin(self, whole: Sequence[str]) -> None:
        """For a new run, which trains these variables whole beside those of `lora.train`."""
        self.creators = [self._lora(whole)]

    def resume(self, saved: Iterable[Spec]) -> None:
        """For the run that has saved these variables."""
        lora = _unchecked(self._lora([spec.name for spec in saved if is_whole(spec)]))
        outer = [] if self._rules.lora_governs_base else [_leaving_base_alone]
        inner = [] if self._rules.lora_parts_stacks else [_without_stacks]
        self.creators = [*outer, lora, *inner]

    def _lora(self, whole: Sequence[str]) -> Creator:
        keys: Any = self._config.model_dump() | {"train": [*self._config.train, *whole]}
        return creators.LoRA(**keys, name=NAME)


def is_whole(spec: Spec) -> bool:
    return isinstance(spec.role, Whole) and spec.role.adapter == NAME


def _unchecked(creator: Creator) -> Creator:
    """A run's matches were checked when it began, and may name what only training declares."""

    def unchecked(next_creator: Creator, **kwargs: Any) -> Any:
        with context.scope("a creator", creator_checks={}):
            return creator(next_creator, **kwargs)

    return unchecked


def _without_constraints(next_creator: Creator, **kwargs: Any) -> Any:
    return next_creator(**{**kwargs, "constraint": None})


def _leaving_base_alone(next_creator: Creator, **kwargs: Any) -> Any:
    """Batch statistics go on changing, and no constraint or regularizer sees an update."""
    role, penalty = kwargs.get("adapter_role"), kwargs.get("regularizer")
    if isinstance(role, Base) and role.held:
        del kwargs["adapter_role"]
    elif isinstance(role, Base) and role.adapted_by:
        kwargs["constraint"] = None
        if penalty:
            kwargs["regularizer"] = lambda _: penalty(widened(handle_for(kwargs["name"])[...]))
    return next_creator(**kwargs)


def _without_stacks(next_creator: Creator, **kwargs: Any) -> Any:
    """The layers that Flax has stacked are adapted as one weight."""
    kwargs.pop("stacked_axes", None)
    return next_creator(**kwargs)

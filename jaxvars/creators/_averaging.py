"""Moving averages of weights."""

import contextlib
from typing import Any

import jax.numpy as jnp

from jaxvars._core.frames import context
from jaxvars._core.frames.context import Creator
from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.naming import Match, full_name
from jaxvars._core.support.convert import wide
from jaxvars._core.variables.declare import library_variable
from jaxvars._core.variables.lookup import claim, collection, handle_for
from jaxvars._core.variables.variable import Variable, spec_of
from jaxvars.creators._support import Selector


class MovingAverage:
    """A creator that gives each matching trainable a shadow, `<name>/<variable>`.

    A shadow starts at its variable's initial value, and `update` moves it.

    >>> average = jv.creators.MovingAverage(decay=0.75)
    >>> with jv.variable_creator_scope(average):
    ...     w = jv.variable(0.0, name="w")
    >>> _ = w.assign(8.0), average.update()
    >>> with average.scope():
    ...     float(w)
    2.0
    """

    def __init__(self, decay: float, name: str = "ema", match: Match = None) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be between 0 and 1, not {decay!r}.")
        self._decay, self._selects = decay, Selector(match, "MovingAverage")
        self._prefix = full_name("", name) + "/"

    def __call__(self, next_creator: Creator, **kwargs: Any) -> Any:
        """As a creator, give a matching trainable its shadow."""
        made = next_creator(**kwargs)
        is_weight = kwargs["trainable"] and jnp.issubdtype(kwargs["dtype"], jnp.inexact)
        if self._selects(kwargs["name"]) and is_weight:
            variable = handle_for(getattr(made, "name", kwargs["name"]))
            claim(self._prefix, self)
            library_variable(
                self._prefix + variable.name,
                variable.shape,
                # In bfloat16, a step of (1 - decay) would round to nothing.
                wide(variable.dtype),
                variable.initialized_value,
                beside=variable,
                synchronization=variable.synchronization,
                aggregation=variable.aggregation
                if spec_of(variable).placement.per_replica
                else "none",
                collections=("global", "moving_average"),
            )
        return made

    def update(self, num_updates: Any = None) -> None:
        """Move each shadow by `1 - decay` of the way to its variable.

        Given `num_updates`, such as `optimizer.iterations`, the decay is at most
        `(1 + num_updates) / (10 + num_updates)`, so that the initial value is soon forgotten.
        """

        def move() -> None:
            share: Any = 1 - self._decay
            if num_updates is not None:
                share = jnp.maximum(share, 9 / (10 + jnp.asarray(num_updates, float)))
            shadows = [v for v in collection("moving_average") if v.name.startswith(self._prefix)]
            if not shadows:
                raise ValueError(
                    f"There are no averages under {self._prefix!r} to update. Declare the model's "
                    "variables with this creator first, using `jv.with_creator`."
                )
            for shadow in shadows:
                variable = handle_for(shadow.name.removeprefix(self._prefix))
                shadow.assign(shadow + jnp.asarray(share, shadow.dtype) * (variable - shadow))

        atomic(move)

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """A scope in which the averaged variables read as their shadows, and cannot be written."""
        return context.scope("a moving average's scope", stand_in=self._shadow_of)

    def _shadow_of(self, variable: Variable) -> Variable | None:
        if current_frame().find(self._prefix + variable.name) is not None:
            return handle_for(self._prefix + variable.name)
        if variable.trainable and self._selects.matches(variable.name):
            raise ValueError(
                f"{variable.name!r} has no moving average to read. Declare it with this creator in "
                "training, and evaluate on that state; or leave it out of `match`."
            )
        return None

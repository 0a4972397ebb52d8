"""Moving averages of weights."""

import contextlib
from typing import Any

import jax.numpy as jnp

from jaxvars._api import Owner, Variable, collection
from jaxvars._inner import (
    Creator,
    Start,
    atomic,
    context,
    current_frame,
    handle_for,
    library_variable,
    spec_of,
)
from jaxvars._support.convert import wide
from jaxvars._support.matching import Match
from jaxvars.creators._support import Selector


class MovingAverage:
    """A creator that gives each matching trainable a shadow, `<name>/<variable>`.

    A shadow starts at its variable's initial value, and `update` moves it.

    Args:
        decay: The share of its old value that a shadow keeps in an update.
        name: The prefix of the shadows, by default "ema".
        match: Which trainables to average.
        num_updates: What `update` takes by default: a variable, or a function that gives one, such
            as `jv.global_step`.
        non_trainables: Which other float variables to average, such as batch norm's statistics.

    >>> average = jv.creators.MovingAverage(decay=0.75)
    >>> with jv.variable_creator_scope(average):
    ...     w = jv.variable(0.0, name="w")
    >>> _ = w.assign(8.0), average.update()
    >>> with average.scope():
    ...     float(w)
    2.0
    """

    def __init__(
        self,
        decay: float,
        name: str | None = None,
        match: Match = None,
        *,
        num_updates: Any = None,
        non_trainables: Match = (),
    ) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be between 0 and 1, not {decay!r}.")
        self._decay, self._selects = decay, Selector(match, "MovingAverage")
        self._owner = Owner(name, "ema")
        self._prefix, self._num_updates = f"{self._owner.name}/", num_updates
        self._selects_other = Selector(non_trainables or (), "MovingAverage")

    def __call__(self, next_creator: Creator, **kwargs: Any) -> Any:
        """As a creator, give a matching trainable its shadow."""
        made = next_creator(**kwargs)
        as_trainable, as_other = self._selects(kwargs["name"]), self._selects_other(kwargs["name"])
        is_chosen = as_trainable if kwargs["trainable"] else as_other
        if is_chosen and jnp.issubdtype(kwargs["dtype"], jnp.inexact):
            variable = handle_for(getattr(made, "name", kwargs["name"]))
            if spec_of(variable).coding:  # It never changes, and its shadow would be floats.
                return made
            self._owner.claim()
            library_variable(
                self._prefix + variable.name,
                variable.shape,
                # In bfloat16, a step of (1 - decay) would round to nothing.
                wide(variable.dtype),
                variable.initialized_value,
                find_start=lambda: Start.copy_of(variable.name, len(variable.shape)),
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
            self._owner.check()
            share: Any = 1 - self._decay
            count = self._num_updates if num_updates is None else num_updates
            if count is not None:
                count = count() if callable(count) else count
                share = jnp.maximum(share, 9 / (10 + jnp.asarray(count, float)))
            shadows = [v for v in collection("moving_average") if v.name.startswith(self._prefix)]
            if not shadows:
                raise ValueError(
                    f"There are no averages under {self._prefix!r} to update. Declare the model's "
                    "variables with this creator first, using `jv.with_creator`."
                )
            for shadow in shadows:
                variable = handle_for(shadow.name.removeprefix(self._prefix))
                gap = variable.astype(shadow.dtype) - shadow
                shadow.assign(shadow + jnp.asarray(share, shadow.dtype) * gap)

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

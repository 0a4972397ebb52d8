"""What several creators need: selecting declarations, and values derived from variables."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxvars._inner import Frame, context, current_frame
from jaxvars._support.errors import library_depth
from jaxvars._support.matching import Match, matcher, scopes_of, selects
from jaxvars._support.spelling import did_you_mean


class Selector:
    """A creator's `match`, which reports a scope in it that has selected no declaration.

    That is an error, since the step would train or average other weights than were meant. It is
    only a warning if the creator `saves` time or memory and no more.
    """

    def __init__(self, match: Match, creator: str, *, saves: bool = False) -> None:
        if not (match is None or callable(match)):
            match = [match] if isinstance(match, str) else list(match)
        self.matches, self._creator = matcher(match), creator
        self._unused: list[Any] = [] if match is None else [match] if callable(match) else match
        self._only_warns = saves
        self._seen: set[str] = set()

    def __call__(self, name: str) -> bool:
        """Whether to act on the declaration of `name`."""
        selected = self.matches(name)
        if self._unused and (checks := context.current().creator_checks) is not None:
            checks[self._report_unused] = None
            self._seen.add(name)
            if selected:
                self._unused = [x for x in self._unused if not (callable(x) or selects(x, name))]
        return selected

    def _report_unused(self, frame: Frame) -> None:
        for match in list(self._unused):
            fits = matcher(match)
            if any(map(fits, frame.known())) and not any(map(fits, frame.record.reads)):
                continue  # It names a part of the model that this call does not run.
            message = (
                f"`{self._creator}` does nothing for {match!r}, which matches no variable that it "
                f"could act on.{did_you_mean(match, scopes_of(self._seen))} A match is a whole "
                "name or scope, from the top: 'net/encoder', not 'encoder'. A pattern must fit the "
                "whole name, as '*encoder*' does. The variable must be declared inside the "
                "creator's scope."
            )
            if not self._only_warns:
                raise ValueError(message)
            self._unused.remove(match)
            warnings.warn(message, stacklevel=library_depth())


class Axes:
    """A creator's `axes`, which give each axis of a weight a letter: input, output or stack."""

    def __init__(self, axes: str | Mapping[str, str] | None, creator: str) -> None:
        self._axes = {"*": axes} if isinstance(axes, str) else dict(axes or {})
        self._creator = creator
        #: Is to be called with each name that is declared, so that a misspelt key is found.
        self.note = Selector(list(self._axes), f"{creator}(axes=)")

    def given(self, name: str) -> str | None:
        return next((x for match, x in self._axes.items() if selects(match, name)), None)

    def letters(self, name: str, count: int, stacked: tuple[int, ...] = ()) -> str:
        """For a weight of `count` axes, along some of which a bridge has `stacked` layers."""
        letters = list(self.given(name) or "i" * (count - len(stacked) - 1) + "o")
        for axis in sorted(stacked) if len(letters) + len(stacked) == count else ():
            letters.insert(axis, "s")
        if len(letters) != count or not set(letters) <= set("sio"):
            raise ValueError(
                f"{self._creator}'s axes {''.join(letters)!r} do not fit {name!r}, which has "
                f"{count} axes. Give one of 'i', 'o' and 's' for each, and use a dict if the "
                "weights differ."
            )
        return "".join(letters)


def frozen(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A declaration made not trainable. Outer creators can still tell that it is a weight."""
    if is_weight(kwargs):
        current_frame().record.frozen_weights[kwargs["name"]] = True
    return {**kwargs, "trainable": False}


def is_frozen_weight(kwargs: dict[str, Any]) -> bool:
    return kwargs["name"] in current_frame().record.frozen_weights


def is_weight(kwargs: dict[str, Any]) -> bool:
    """Whether a declaration is of a trainable float, rather than a slot, a metric or a counter."""
    return bool(kwargs["trainable"]) and jnp.issubdtype(kwargs["dtype"], jnp.floating)

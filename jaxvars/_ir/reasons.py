"""Why a pass gave up on a saving, for whoever is listening."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend import core, source_info_util

from jaxvars._ir import walk
from jaxvars._ir.primitives import is_known


class Reason(NamedTuple):
    """A saving that a step goes without."""

    cost: str  #: What the step does instead.
    why: str  #: Which operation makes it do so.
    line: str  #: Where that is in the user's code.

    def __str__(self) -> str:
        return f"{self.cost}, because {self.why}, at {self.line or 'an unknown line'}."


_heard = contextvars.ContextVar[dict[Reason, None] | None]("reasons", default=None)


@contextlib.contextmanager
def listening() -> Iterator[dict[Reason, None]]:
    """Gives an ordered set, which gains the reasons of the passes that run within this."""
    token = _heard.set(heard := dict[Reason, None]())
    try:
        yield heard
    finally:
        _heard.reset(token)


def give_up(cost: str, eqn: core.JaxprEqn, source_info: Any = None) -> None:
    """Record that `eqn` has this cost. Its own line is replaced by that of `source_info`."""
    if (heard := _heard.get()) is None:
        return
    why = f"`{eqn.primitive.name}` needs the whole array"
    if not (is_known(eqn) or walk.expands(eqn)):
        why = f"jaxvars does not know this form of `{eqn.primitive.name}`"
    # The call of a custom derivative has no line, but its body has.
    inner = (e.source_info for body in walk.bodies(eqn) for e in body.eqns)
    lines = map(source_info_util.summarize, (source_info or eqn.source_info, *inner))
    heard[Reason(cost, why, next(filter(None, lines), ""))] = None

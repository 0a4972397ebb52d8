"""What the passes saved, and why they gave up on a saving, for whoever is listening."""

import contextlib
import contextvars
import sysconfig
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend import core, source_info_util

from jaxvars._ir import walk
from jaxvars._ir.primitives import is_known

_INSTALLED = tuple(map(sysconfig.get_path, ("purelib", "platlib", "stdlib")))


class Reason(NamedTuple):
    """A saving that a step goes without."""

    cost: str  #: What the step does instead.
    why: str  #: Which operation makes it do so.
    line: str  #: Where that is in the user's code.

    def __str__(self) -> str:
        return f"{self.cost}, because {self.why}, at {self.line or 'an unknown line'}."


class Saving(NamedTuple):
    """Something that a step does to need less memory."""

    what: str
    line: str  #: Where that is in the user's code.
    times: int  #: How often the line was traced, as in a Python loop over layers.

    def __str__(self) -> str:
        often = f", {self.times} times" if self.times > 1 else ""
        return f"{self.what}, at {self.line or 'an unknown line'}{often}."


_heard = contextvars.ContextVar[dict[Reason | Saving, None] | None]("reasons", default=None)


@contextlib.contextmanager
def listening() -> Iterator[dict[Reason | Saving, None]]:
    """Gives an ordered set, which gains the reports of the passes that run within this."""
    token = _heard.set(heard := dict[Reason | Saving, None]())
    try:
        yield heard
    finally:
        _heard.reset(token)


def report(news: Reason | Saving) -> None:
    if (heard := _heard.get()) is not None:
        heard[news] = None


def give_up(cost: str, eqn: core.JaxprEqn, source_info: Any = None) -> None:
    """Record that `eqn` has this cost. Its own line is replaced by that of `source_info`."""
    if _heard.get() is not None:
        report(Reason(cost, why_whole(eqn), line_of(eqn, source_info)))


def why_whole(eqn: core.JaxprEqn) -> str:
    if is_known(eqn) or walk.expands(eqn):
        return f"`{eqn.primitive.name}` needs the whole array"
    return f"jaxvars does not know this form of `{eqn.primitive.name}`"


def line_of(eqn: core.JaxprEqn, source_info: Any = None) -> str:
    """The user's own line if it has one, and otherwise that in a library such as Flax."""
    # The call of a custom derivative has no line, but its body has.
    inner = (e.source_info for body in walk.bodies(eqn) for e in body.eqns)
    stacks = (source_info_util.summarize(x, 99) for x in (source_info or eqn.source_info, *inner))
    lines = next(filter(None, stacks), "").split("\n")[::-1]
    return next((line for line in lines if not line.startswith(_INSTALLED)), lines[0])

"""What the wrappers share: reaching each replica's copies, and numbering steps."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._api import State, Variable
from jaxvars._inner import Frame, Search, Spec, atomic, current_frame
from jaxvars._support.convert import is_key
from jaxvars._support.matching import Match, matcher
from jaxvars._support.spelling import did_you_mean

P = ParamSpec("P")
T = TypeVar("T")

#: Where a step's number comes from: a variable, a function that reads one, or a count of calls.
Step = Variable | Callable[[], Any] | None


def wrap(fn: Callable[P, T], around: Callable[[Frame, Callable[[], T]], T]) -> Callable[P, T]:
    """`fn`, called through `around(frame, call)` as one transformation."""

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        check_not_apply(args)
        return atomic(lambda: around(current_frame(), lambda: fn(*args, **kwargs)))

    return wrapped


def check_not_apply(args: Sequence[Any]) -> None:
    if args and isinstance(args[0], State):
        raise TypeError(
            "A jv.debug wrapper cannot see inside `apply`. Wrap the function that is given to "
            "`jv.transform` or to `strategy.run`."
        )


def selected(frame: Frame, match: Match) -> list[Spec]:
    """The variables that `match` selects. Checking none would pass unnoticed, so that raises."""
    matches = matcher(match)
    if specs := [spec for spec in frame.specs(Search.BY_USER) if matches(spec.name)]:
        return specs
    hint = did_you_mean(match, (spec.name for spec in frame.specs()))
    raise ValueError(f"There is nothing to look at: no variable matches {match!r}.{hint}")


def copies(frame: Frame, spec: Spec) -> jax.Array:
    """The copies of a variable that `frame` sees, along a leading axis."""
    value = frame.floats(spec, frame.get(spec.name))
    value = jax.random.key_data(value) if is_key(spec.dtype) else value
    return value if spec.placement.per_replica and frame.axis is None else value[None]


def replica_id(frame: Frame) -> Any:
    return 0 if frame.axis is None else lax.axis_index(frame.axis)


class Clock:
    """Numbers the steps of one wrapper. Without a source, it counts each replica's from 1."""

    def __init__(self, source: Step) -> None:
        self._source = source
        self._counts: dict[int, Any] = collections.defaultdict(lambda: itertools.count(1))

    def read(self) -> Any:
        """In the step: what to send to the host."""
        source = self._source
        return None if source is None else jnp.asarray(source() if callable(source) else source)

    def number(self, sent: Any, replica: Any) -> int:
        """On the host."""
        return next(self._counts[int(replica)]) if sent is None else int(sent)

"""Saying how a step's optimizers update each variable."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxvars._inner import context, current_frame, stage
from jaxvars.debug._probes import check_not_apply


class UpdatePath(NamedTuple):
    """How an optimizer updates one variable."""

    path: str  #: "rows" if it touches only the rows that the step used, or else "dense".
    reason: str  #: Why, as a sentence.


def update_paths(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, UpdatePath]:
    """For each variable that `fn(*args, **kwargs)` would update: by rows or whole, and why.

    `fn` is a step as you would give it to `jv.transform` or `jv.function`. It is traced and not
    run, so no variable is created or changed.

    >>> loss = lambda ids: jv.get_variable("table", (1000, 8))[ids].sum()
    >>> jv.debug.update_paths(jv.optim.SGD(0.1).minimize, loss, jnp.arange(4))["table"].path
    'rows'
    >>> print(jv.debug.update_paths(jv.optim.Adam().minimize, loss, jnp.arange(4))["table"].reason)
    The update is dense because the rule may change rows that have no gradient.
    """
    check_not_apply(args)
    frame = current_frame()
    with frame.lock, context.scope("update_paths", reporting=True):
        staged = stage(frame, lambda: fn(*args, **kwargs), keep_handles=True)
    return {
        name: UpdatePath("rows", "Only the rows in its gradient are exchanged and updated.")
        if why is None
        else UpdatePath("dense", f"The update is dense because {why}.")
        for name, why in sorted(staged.frame.record.why_dense.items())
    }

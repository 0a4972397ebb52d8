"""Runs that name their frozen weights, and do not save them."""

from collections.abc import Callable
from typing import NamedTuple

import jax

import jaxvars._api as jv
from jaxvars._core.frames.pure import Donated
from jaxvars._core.state.state import layout_of
from jaxvars.checkpoint._inner import is_unchanging


class Pretrained(NamedTuple):
    """An `init` for a step whose weights start from files of their own.

    Checkpoints leave out the frozen ones, and a run that resumes takes those from the files again.
    """

    #: What checkpoints say of where they are.
    origin: str
    #: It is given the state's shapes before any weight is read.
    check: Callable[[jv.State], None]


def saved_part(shapes: jv.State) -> jv.State:
    """The variables that the checkpoints of such a run have."""
    specs = layout_of(shapes).specs
    return shapes.select(lambda name: not is_unchanging(specs[name]))


def donated(state: jv.State) -> jv.State:
    """`state`, for an `init_from` that adds the frozen weights without copying the others."""
    return Donated(layout_of(state), jax.tree.leaves(state))

"""Telling whether a jaxpr is linear in its last inputs, as a true derivative is."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jaxvars._ir import walk
from jaxvars._ir.primitives import REARRANGING, is_known
from jaxvars._ir.propagate import Analysis

#: These are linear in their first operand, given the others.
_IN_FIRST = REARRANGING | {"convert_element_type", "copy", "div", "gather", "neg", "reduce_sum"}


class Kind(enum.Enum):
    ZERO = enum.auto()
    #: It does not depend on those inputs.
    FIXED = enum.auto()
    LINEAR = enum.auto()
    OTHER = enum.auto()


def kinds_of(jaxpr: core.Jaxpr, fixed: int) -> list[Kind]:
    """What each output is, in the inputs that follow the first `fixed`."""
    inputs = [Kind.FIXED if i < fixed else Kind.LINEAR for i in range(len(jaxpr.invars))]
    return _Kinds().propagate(jaxpr, inputs)


class _Kinds(Analysis[Kind]):
    nothing = Kind.FIXED

    def __getitem__(self, atom: Any) -> Kind:
        is_zero = isinstance(atom, core.Literal) and not np.any(atom.val)
        return Kind.ZERO if is_zero else super().__getitem__(atom)

    def transfer(self, eqn: core.JaxprEqn, inputs: list[Kind]) -> Sequence[Kind]:
        if eqn.primitive.name == "jit" and isinstance(call := walk.opened(eqn), walk.Call):
            return self.enter(call, inputs)
        return [_kind(eqn.primitive.name if is_known(eqn) else "", inputs)] * len(eqn.outvars)


def _kind(name: str, inputs: list[Kind]) -> Kind:
    if name in ("broadcast_in_dim", "convert_element_type"):
        return inputs[0]
    if {Kind.ZERO, Kind.FIXED}.issuperset(inputs):
        return Kind.FIXED
    if Kind.OTHER in inputs:
        return Kind.OTHER
    is_alone = inputs.count(Kind.LINEAR) == 1
    if name in ("mul", "dot_general") or name in _IN_FIRST:
        is_linear = is_alone and (name not in _IN_FIRST or inputs[0] is Kind.LINEAR)
    elif name == "select_n":
        is_linear = inputs[0] is not Kind.LINEAR and Kind.FIXED not in inputs[1:]
    else:
        is_linear = name in ("add", "add_any", "sub", "concatenate") and Kind.FIXED not in inputs
    return Kind.LINEAR if is_linear else Kind.OTHER

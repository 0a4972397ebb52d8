"""Marks in a trace, from which parameter servers learn where to cut a step.

A mark is the identity. In any other trace, none is made.
"""

import enum
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxvars._core.frames import context


class Mark(enum.Enum):
    #: A loss or a gradient. A worker computes it once, and no server computes it again.
    PUSH = enum.auto()
    #: The ids of the rows that a write changes, each row by itself.
    ROWS = enum.auto()
    #: A value that is written. It shows which variables the body of a loop writes.
    WRITE = enum.auto()


#: Its parameters are a `Mark` as `kind`, and the `name` of the variable that it concerns.
mark_p = core.Primitive("jaxvars_mark")
mark_p.def_impl(lambda x, **_: x)
mark_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(mark_p, lambda _, x, **params: [x])
batching.defvectorized(mark_p)
ad.primitive_jvps[mark_p] = lambda xs, tangents, **params: (mark_p.bind(*xs, **params), *tangents)


def marked(kind: Mark, name: str, tree: Any) -> Any:
    """`tree`, with a mark on each array if the step is being traced for parameter servers."""
    if not context.current().workers:
        return tree
    return jax.tree.map(lambda x: mark_p.bind(x, kind=kind, name=name), tree)

"""`Start`: how a slot's or an average's initial value is computed from other variables.

A state remembers it, so that weights which arrive later can take those variables along.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import jax

from jaxvars._ir.program import Program
from jaxvars._support.convert import is_traced


@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """A pure function of the variables `sources`, as one replica and one layer see them."""

    sources: tuple[str, ...]
    #: The number of axes of each source, and of the result.
    ranks: tuple[int, ...]
    rank: int
    #: For a copy of one source: the dtypes that it is cast to, in turn.
    casts: tuple[Any, ...] | None
    #: For anything else: the function, or None if it cannot be kept.
    function: Callable[..., Any] | None = None

    @classmethod
    def of(cls, program: Program, sources: Sequence[str]) -> Self | None:
        """From a program with one output, whose inputs after its constants are `sources`."""
        if not sources:
            return None
        jaxpr = program.jaxpr
        atoms = (*jaxpr.invars[len(program.consts) :], *jaxpr.outvars)
        *ranks, rank = (cast(Any, atom.aval).ndim for atom in atoms)
        fields = (tuple(sources), tuple(ranks), rank)
        if all(eqn.primitive.name in ("convert_element_type", "copy") for eqn in jaxpr.eqns):
            return cls(*fields, tuple(cast(Any, eqn.outvars[0].aval).dtype for eqn in jaxpr.eqns))
        if any(map(is_traced, program.consts)):  # They would outlive their trace.
            return cls(*fields, None)
        return cls(*fields, None, functools.partial(_evaluate, jaxpr, *program.consts))

    @classmethod
    def copy_of(cls, source: str, rank: int) -> Self:
        return cls((source,), (rank,), rank, ())

    @property
    def is_known(self) -> bool:
        return self.casts is not None or self.function is not None

    def __call__(self, *values: Any) -> Any:
        if self.function is not None:
            return self.function(*values)
        return functools.reduce(lambda x, dtype: x.astype(dtype), self.casts or (), values[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.sources, self.ranks, self.rank, self.casts)  # A jaxpr cannot be.

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _evaluate(jaxpr: Any, *inputs: Any) -> Any:
    return jax.core.eval_jaxpr(jaxpr, (), *inputs)[0]

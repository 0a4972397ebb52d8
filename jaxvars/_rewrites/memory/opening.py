"""Laying a function open, so that each oversized value stands beside all that makes and uses it.

Calls of `jit` are inlined. A value that has *grown* from much smaller ones by cheap steps, such as
a mask, is made anew for each use. So it ties no two layers together, and enters a scan as its
small sources.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util

from jaxvars._ir import walk
from jaxvars._ir.interpret import Interpreter
from jaxvars._ir.lazy import Lazy, Rule, materialized
from jaxvars._ir.rebuild import can_rebuild
from jaxvars._rewrites.memory.cutting.axes import PRODUCTS, has_rule
from jaxvars._rewrites.memory.estimating import size_of

#: A grown value has at least this many times the elements of its sources.
_GROWTH = 8
#: The most equations that are repeated for one use.
_LONGEST = 128

_numbers = itertools.count()


def opened(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> core.ClosedJaxpr:
    def run(*inputs: Any) -> list[Any]:
        return list(map(materialized, _Opener({}).run(walk.Body(jaxpr, (), ()), inputs)))

    return jax.make_jaxpr(run)(*inputs)


def grows(eqn: core.JaxprEqn, sources: int) -> bool:
    """Whether the result of `eqn` has grown, if what it comes from has so many elements."""
    if len(eqn.outvars) != 1 or size_of(eqn.outvars[0]) < _GROWTH * max(sources, 2):
        return False
    return has_rule(eqn) and eqn.primitive.name not in PRODUCTS | {"name"}


class _Step(NamedTuple):
    """Each value has a number, and a step's is higher than those of its operands."""

    result: int
    eqn: core.JaxprEqn
    operands: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Grown(Lazy):
    sources: dict[int, Any]
    steps: tuple[_Step, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def by(cls, eqn: core.JaxprEqn, operands: Sequence[Any]) -> "_Grown":
        sources, steps, numbers = dict[int, Any](), set[_Step](), []
        for x in operands:
            numbers.append(x.steps[-1].result if isinstance(x, _Grown) else next(_numbers))
            sources |= x.sources if isinstance(x, _Grown) else {numbers[-1]: x}
            steps.update(x.steps if isinstance(x, _Grown) else ())
        return cls(sources, (*sorted(steps), _Step(next(_numbers), eqn, tuple(numbers))))

    @property
    def like(self) -> Any:
        return walk.aval(self.steps[-1].eqn.outvars[0])

    def materialize(self) -> jax.Array:
        known = dict(self.sources)
        for result, eqn, operands in self.steps:
            with walk.as_written(eqn):
                (known[result],) = walk.listed(eqn, walk.bind(eqn, *map(known.get, operands)))
        return known[result]


class _Opener(Interpreter):
    def apply(self, eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if self.caller:
            eqn = eqn.replace(source_info=eqn.source_info.replace(traceback=self.caller.traceback))
        with source_info_util.user_context(eqn.source_info.traceback):
            return self._opened(eqn, operands)

    def _opened(self, eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if grows(eqn, sources=0):
            value = _Grown.by(eqn, operands)
            sources = sum(math.prod(np.shape(x)) for x in value.sources.values())
            if len(value.steps) <= _LONGEST and grows(eqn, sources):
                return [value]
        # As in `jnp.diag`. The first branch is for Pallas kernels, where variables cannot be.
        if eqn.params.get("branches_platforms") == (("mosaic",), None):
            return self.run(walk.body_of(eqn.params["branches"][1], ()), operands[1:])
        if self.enters(eqn):
            # The body of one of JAX's own functions has none of the user's lines.
            inner = _Opener({}, eqn.source_info) if walk.calls_jax(eqn) else self
            return inner.enter(eqn, self._admitted(eqn, operands))
        return super().apply(eqn, operands)

    def rules_for(self, eqn: core.JaxprEqn, operands: Sequence[Any]) -> Iterator[Rule]:
        return iter(())

    def enters(self, eqn: core.JaxprEqn) -> bool:
        """Not a `jit` that says where its values lie."""
        places = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
        return can_rebuild(eqn) and not any(isinstance(x, jax.sharding.Sharding) for x in places)

"""Laying a function open, so that each oversized value stands beside all that makes and uses it.

Calls of `jit` are inlined. A value that has *grown* from much smaller ones by cheap steps, such as
a mask, is made anew for each use. So it ties no two layers together, and enters a scan as its
small sources.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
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
_LONGEST = 64


def opened(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> core.ClosedJaxpr:
    def run(*inputs: Any) -> list[Any]:
        return list(map(materialized, _Opener({}).run(walk.Body(jaxpr, (), ()), inputs)))

    return jax.make_jaxpr(run)(*inputs)


def grows(eqn: core.JaxprEqn, sources: int) -> bool:
    """Whether the result of `eqn` has grown, if what it comes from has so many elements."""
    if len(eqn.outvars) != 1 or size_of(eqn.outvars[0]) < _GROWTH * max(sources, 2):
        return False
    return has_rule(eqn) and eqn.primitive.name not in PRODUCTS | {"name"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Grown(Lazy):
    operands: list[Any]
    eqn: core.JaxprEqn = dataclasses.field(metadata={"static": True})
    sources: int = dataclasses.field(metadata={"static": True})
    steps: int = dataclasses.field(metadata={"static": True})

    @property
    def like(self) -> Any:
        return walk.aval(self.eqn.outvars[0])

    def materialize(self) -> jax.Array:
        operands = list(map(materialized, self.operands))
        with walk.as_written(self.eqn):
            return walk.listed(self.eqn, walk.bind(self.eqn, *operands))[0]


class _Opener(Interpreter):
    def apply(self, eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if self.caller:
            eqn = eqn.replace(source_info=eqn.source_info.replace(traceback=self.caller.traceback))
        with source_info_util.user_context(eqn.source_info.traceback):
            return self._opened(eqn, operands)

    def _opened(self, eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        pairs = zip(eqn.invars, operands, strict=True)
        sources = sum(x.sources if isinstance(x, _Grown) else size_of(atom) for atom, x in pairs)
        steps = 1 + sum(x.steps for x in operands if isinstance(x, _Grown))
        if steps <= _LONGEST and grows(eqn, sources):
            return [_Grown(operands, eqn, sources, steps)]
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

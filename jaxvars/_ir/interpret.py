"""Evaluating a jaxpr with lazy values.

An equation that has a lazy operand goes to the rules. If they decline, and it has bodies that can
be rebuilt, the lazy values go into those. Otherwise they are materialized, and the reason is kept.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import walk
from jaxvars._ir.lazy import SHARED_RULES, Lazy, Rule, Rules, by_rows, materialized
from jaxvars._ir.primitives import is_known
from jaxvars._ir.reasons import give_up
from jaxvars._ir.rebuild import can_rebuild, rebuilt


def interpret(body: walk.Body, inputs: Sequence[Any], rules: Rules) -> list[Any]:
    """The outputs of `body` as arrays. `rules` are for the markers that make lazy values."""
    return list(map(materialized, Interpreter(rules).run(body, inputs)))


def apply(eqn: core.JaxprEqn, *operands: Any) -> Any:
    """The one result of `eqn`, for a rule whose own operand has a part that may be lazy too."""
    (result,) = Interpreter({}).apply(eqn, list(operands))
    return result


@dataclasses.dataclass(frozen=True)
class Interpreter:
    markers: Rules
    #: The place in the user's code of the outermost `jit` around the body that is being run.
    caller: Any = None

    def run(self, body: walk.Body, inputs: Sequence[Any]) -> list[Any]:
        return walk.evaluate(body, inputs, self.apply)

    def apply(self, eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if marker := self.markers.get(eqn.primitive.name):
            return [marker(eqn, *operands)]
        if any(isinstance(x, Lazy) for x in operands):
            for rule in self.rules_for(eqn, operands) if is_known(eqn) else ():
                if (results := rule(eqn, *operands)) is not None:
                    return walk.listed(eqn, results)
            if self.enters(eqn):
                inner = dataclasses.replace(self, caller=caller_of(eqn, self.caller))
                return inner.enter(eqn, self._admitted(eqn, operands))
            operands = [self.given_up(eqn, x) for x in operands]
        return walk.listed(eqn, walk.bind(eqn, *operands))

    def rules_for(self, eqn: core.JaxprEqn, operands: Sequence[Any]) -> Iterator[Rule]:
        kinds = dict.fromkeys(type(x) for x in operands if isinstance(x, Lazy))
        tables = [kind.rules for kind in kinds]
        # A type that names a sharding would be lost on the way through a lazy value's parts.
        if not any(walk.is_explicitly_sharded(x.aval) for x in eqn.outvars):
            tables.append(SHARED_RULES)
        return (table[eqn.primitive.name] for table in tables if eqn.primitive.name in table)

    def enters(self, eqn: core.JaxprEqn) -> bool:
        return can_rebuild(eqn)

    def enter(self, eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        """A lazy value may come out of a call. What a loop or a branch gives is an array."""
        if eqn.primitive not in walk.CONTROL_FLOW:
            return rebuilt(eqn, self.run, operands)

        def run(body: walk.Body, inputs: list[Any]) -> list[Any]:
            return [self.given_up(eqn, x) for x in self.run(body, inputs)]

        return rebuilt(eqn, run, operands)

    def given_up(self, eqn: core.JaxprEqn, x: Any) -> Any:
        """`x` as an array, which `eqn` needs."""
        if isinstance(x, Lazy) and x.cost:
            give_up(x.cost, eqn, self.caller)
        return materialized(x)

    def _admitted(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        """A loop's carry changes, so it is an array. So are rows that cannot be scanned lazily."""
        if not isinstance(loop := walk.opened(eqn), walk.Loop):
            return operands
        start, stop = loop.carry.start, loop.carry.stop
        rows = (self.given_up(eqn, x) if (y := by_rows(x)) is None else y for x in operands[stop:])
        return [*operands[:start], *(self.given_up(eqn, x) for x in operands[start:stop]), *rows]


def caller_of(eqn: core.JaxprEqn, outer: Any) -> Any:
    """JAX shares one `jit` body between all its callers, so the lines in it may be another's."""
    return outer or (eqn.source_info if eqn.primitive is primitives.jit_p else None)

"""Finding the values that a gradient passes through."""

from collections.abc import Sequence

from jax.extend import core

from jaxvars._ir import walk
from jaxvars._ir.propagate import Analysis
from jaxvars._ir.slicing import variables_in
from jaxvars._ir.walk import is_inexact
from jaxvars._rewrites import custom_rules, rows


class Trained(Analysis[bool]):
    """Follows the inputs that may be differentiated, as far as they lead to an output."""

    nothing = False

    def __init__(self) -> None:
        super().__init__()
        self.found: set[core.Var] = set()

    def propagate(self, jaxpr: core.Jaxpr, inputs: Sequence[bool]) -> list[bool]:
        outputs = super().propagate(jaxpr, inputs)
        self.found.update(filter(self.__getitem__, variables_in(jaxpr.outvars)))
        for eqn in reversed(jaxpr.eqns):
            if not self.found.isdisjoint(eqn.outvars):
                self.found.update(filter(self.__getitem__, variables_in(eqn.invars)))
        return outputs

    def transfer(self, eqn: core.JaxprEqn, inputs: list[bool]) -> Sequence[bool]:
        if not any(inputs) or eqn.primitive.name == "stop_gradient":
            return ()
        inputs = [x and is_inexact(atom) for x, atom in zip(inputs, eqn.invars, strict=True)]
        results = self.enter(bodies, inputs) if (bodies := walk.opened(eqn)) else None
        # A custom rule may give a gradient where the function itself has none.
        if results is None or custom_rules.mode_of(eqn):
            return [any(inputs) and is_inexact(var) for var in eqn.outvars]
        return results


def with_whole_gradients(jaxpr: core.Jaxpr, names: Sequence[str | None]) -> set[str]:
    """Which of the named inputs would get a gradient of their own size, and not one of rows."""
    (facts := Trained()).propagate(jaxpr, list(map(bool, names)))
    names = [
        name if var in facts.found else None for var, name in zip(jaxpr.invars, names, strict=True)
    ]
    return set(rows.Uses(jaxpr, names).whole)

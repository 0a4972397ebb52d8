"""Choosing the cheapest of the ways to save memory that fits a budget."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxvars._ir.reasons import Reason
from jaxvars._rewrites.memory.cutting.axes import PRODUCTS, shape_of
from jaxvars._rewrites.memory.estimating import Estimator, at_most, size_of
from jaxvars._rewrites.memory.opening import opened
from jaxvars._rewrites.memory.recomputing import Keeps, Recomputer, with_remats
from jaxvars._rewrites.memory.regions import ABOUT, Blocker
from jaxvars._rewrites.memory.reporting import report_obstacle, report_savings
from jaxvars._rewrites.memory.trained import Trained

#: Where nothing fits, this much above the least counts as the least, if it is faster.
_SLACK = 1.05
#: A value with less than this share of the peak's bytes is not worth a loop.
_NEGLIGIBLE = 1 / 64
#: How many ways there are to recompute only the first layers.
_SHARES = 16


class Fitted(NamedTuple):
    trace: core.ClosedJaxpr
    #: The estimate, in bytes.
    peak: int
    #: If that is over the budget: the largest value that is left whole, and why.
    obstacle: Reason | None = None


def fitted(
    jaxpr: core.Jaxpr, inputs: Sequence[Any], trained: Sequence[bool], budget: int
) -> Fitted | None:
    """`jaxpr`, changed as little as fits it and its gradient into `budget` bytes, or nearly.

    None if it fits as it is. `trained` says which of its inputs may be differentiated.
    """
    if _has_symbolic_shapes(jaxpr) or at_most(jaxpr) <= budget:
        return None
    trace = opened(jaxpr, inputs)
    planner = _Planner(trace.jaxpr, trained)
    if planner.peak(trace.jaxpr) <= budget:
        return None
    levels = dict(planner.levels(trace.jaxpr, budget))
    least = min(levels.values())
    aim = budget if least <= budget else least * _SLACK
    options = (planner.cheapest(level, aim) for level, peak in levels.items() if peak <= aim)
    best = min(options, key=lambda option: planner.estimator.of(option).repeated)
    report_savings(best, planner.blocker)
    obstacle = report_obstacle(best, planner.blocker) if least > budget else None
    return Fitted(trace.replace(jaxpr=with_remats(best)), planner.peak(best), obstacle)


def _has_symbolic_shapes(jaxpr: core.Jaxpr) -> bool:
    """As when it is exported for any batch size. Then there is nothing to count."""
    shapes = (shape_of(var) for eqn in jaxpr.eqns for var in (*eqn.invars, *eqn.outvars))
    return any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape)


class _Planner:
    def __init__(self, jaxpr: core.Jaxpr, trained: Sequence[bool]) -> None:
        (facts := Trained()).propagate(jaxpr, trained)
        self.estimator = Estimator(facts.found, is_cpu=jax.default_backend() == "cpu")
        self.blocker = blocker = Blocker(facts)
        self._recomputer = Recomputer(self.estimator, blocker.enters)
        #: What a `remat` may keep, from the fastest choice to the smallest.
        self._choices: list[Keeps] = [
            lambda eqn: blocker.is_loop(eqn) or eqn.primitive.name in PRODUCTS,
            blocker.is_loop,
            lambda eqn: False,
        ]

    def peak(self, jaxpr: core.Jaxpr) -> int:
        return self.estimator.of(jaxpr).peak

    def levels(self, jaxpr: core.Jaxpr, budget: int) -> Iterator[tuple[core.Jaxpr, int]]:
        """`jaxpr` with ever smaller values in blocks, and its peak if all else is recomputed."""
        least, loops = self.peak(jaxpr), -1
        while True:
            if loops < (loops := len(self.blocker.placed)):
                smallest = self._recomputer.recomputed(jaxpr, self._choices[-1])
                yield jaxpr, (peak := min(self.peak(jaxpr), self.peak(smallest)))
                least = min(least, peak)
            largest = max(map(size_of, self.blocker.untried(jaxpr)), default=0)
            if self.peak(jaxpr) <= budget or 4 * largest <= _NEGLIGIBLE * max(least, budget):
                return
            jaxpr = self.blocker.in_blocks(jaxpr, ABOUT * largest)

    def cheapest(self, jaxpr: core.Jaxpr, aim: float) -> core.Jaxpr:
        """`jaxpr`, with no more recomputed than it takes for its peak to be at most `aim`."""

        @functools.cache
        def option(keeps: Keeps, count: int) -> core.Jaxpr:
            return self._recomputer.recomputed(jaxpr, keeps, share=count / _SHARES)

        def fits(keeps: Keeps, count: int = _SHARES) -> bool:
            return self.peak(option(keeps, count)) <= aim

        if self.peak(jaxpr) <= aim:
            return jaxpr
        keeps = next(filter(fits, self._choices))
        return option(keeps, bisect.bisect(range(_SHARES), False, key=lambda n: fits(keeps, n)))

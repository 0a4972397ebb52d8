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
#: Blocks are made so many times smaller than is fast, if that fits the budget or leaves at
#: most this share of the peak.
_FINER, _WORTH_SLOWING = (4, 16), 0.7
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
    (facts := Trained()).propagate(trace.jaxpr, trained)
    estimator = Estimator(facts.found, is_cpu=jax.default_backend() == "cpu")
    if estimator.of(trace.jaxpr).peak <= budget:
        return None
    planner = _Planner(trace.jaxpr, budget, estimator, Blocker(facts, fineness=1))
    for fineness in _FINER:
        if planner.least <= budget or not planner.has_large_blocks():
            break
        finer = _Planner(trace.jaxpr, budget, estimator, Blocker(facts, fineness))
        if finer.least > max(budget, _WORTH_SLOWING * planner.least):
            break
        planner = finer
    best, least = planner.best(), planner.least
    report_savings(best, planner.blocker)
    obstacle = report_obstacle(best, planner.blocker) if least > budget else None
    return Fitted(trace.replace(jaxpr=with_remats(best)), estimator.of(best).peak, obstacle)


def _has_symbolic_shapes(jaxpr: core.Jaxpr) -> bool:
    """As when it is exported for any batch size. Then there is nothing to count."""
    shapes = (shape_of(var) for eqn in jaxpr.eqns for var in (*eqn.invars, *eqn.outvars))
    return any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape)


class _Planner:
    """The options for one function, with one fineness of blocks."""

    def __init__(
        self, jaxpr: core.Jaxpr, budget: int, estimator: Estimator, blocker: Blocker
    ) -> None:
        self._budget, self._estimator, self.blocker = budget, estimator, blocker
        self._recomputer = Recomputer(estimator, blocker.enters)
        #: What a `remat` may keep, from the fastest choice to the smallest.
        self._choices: list[Keeps] = [
            lambda eqn: blocker.is_loop(eqn) or eqn.primitive.name in PRODUCTS,
            blocker.is_loop,
            lambda eqn: False,
        ]
        self._levels = dict(self._find_levels(jaxpr))
        self.least = min(self._levels.values())

    def best(self) -> core.Jaxpr:
        aim = self._budget if self.least <= self._budget else self.least * _SLACK
        options = (self._cheapest(x, aim) for x, peak in self._levels.items() if peak <= aim)
        return min(options, key=lambda option: self._estimator.of(option).repeated)

    def has_large_blocks(self) -> bool:
        needs = (self._estimator.cost(eqn).scratch for eqn in self.blocker.placed)
        return max(needs, default=0) > (1 - _WORTH_SLOWING) * self.least

    def _peak(self, jaxpr: core.Jaxpr) -> int:
        return self._estimator.of(jaxpr).peak

    def _find_levels(self, jaxpr: core.Jaxpr) -> Iterator[tuple[core.Jaxpr, int]]:
        """`jaxpr` with ever smaller values in blocks, and its peak if all else is recomputed."""
        least, is_new = self._peak(jaxpr), True
        while True:
            if is_new:
                smallest = self._recomputer.recomputed(jaxpr, self._choices[-1])
                yield jaxpr, (peak := min(self._peak(jaxpr), self._peak(smallest)))
                least = min(least, peak)
            largest = max(map(size_of, self.blocker.untried(jaxpr)), default=0)
            is_negligible = 4 * largest <= _NEGLIGIBLE * max(least, self._budget)
            if is_negligible or self._peak(jaxpr) <= self._budget:
                return
            loops = len(self.blocker.placed)
            jaxpr = self.blocker.in_blocks(jaxpr, ABOUT * largest)
            is_new = len(self.blocker.placed) > loops

    def _cheapest(self, jaxpr: core.Jaxpr, aim: float) -> core.Jaxpr:
        """`jaxpr`, with no more recomputed than it takes for its peak to be at most `aim`."""

        @functools.cache
        def option(keeps: Keeps, count: int) -> core.Jaxpr:
            return self._recomputer.recomputed(jaxpr, keeps, share=count / _SHARES)

        def fits(keeps: Keeps, count: int = _SHARES) -> bool:
            return self._peak(option(keeps, count)) <= aim

        if self._peak(jaxpr) <= aim:
            return jaxpr
        keeps = next(filter(fits, self._choices))
        first_to_fit = bisect.bisect_left(range(_SHARES), True, key=lambda n: fits(keeps, n))
        return option(keeps, first_to_fit)

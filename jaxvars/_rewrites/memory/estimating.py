"""What a jaxpr and its gradient will hold, and how much they will compute, without compiling.

The forward pass *keeps* some values for the backward pass. At any equation, either pass holds what
has been kept so far, the values in flight or their cotangents, and the equation's own scratch.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import walk
from jaxvars._ir.primitives import REARRANGING, SCATTERS
from jaxvars._ir.slicing import last_uses, needed, variables_in
from jaxvars._ir.walk import is_inexact
from jaxvars._rewrites import custom_rules
from jaxvars._rewrites.codes.paced import paced_p
from jaxvars._rewrites.memory.cutting.axes import PRODUCTS, shape_of
from jaxvars._rewrites.memory.cutting.repeating import recomputed_p

#: The name of the `jit` around a region's loops.
IN_BLOCKS = "jaxvars_in_blocks"

#: The gradients of these need no operand but an index or a condition.
_LINEAR = REARRANGING.union(
    SCATTERS,
    "add add_any concatenate convert_element_type copy cumsum dynamic_update_slice gather name "
    "neg pad psum pvary reduce_precision reduce_sum reduce_window_sum rev select_n "
    "sharding_constraint split stack sub tile unstack".split(),
)
#: XLA makes no copy of an input for these, unless a product asks for one.
_VIEWS = frozenset(["copy", "reshape", "squeeze", "stop_gradient", "transpose"])
#: An operation on an element waits for memory, and takes as long as so many in a product.
_WORK_PER_ELEMENT = 10


def is_old_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.__version_info__ < (0, 12)


def size_of(atom: Any) -> int:
    return math.prod(shape_of(atom))


def bytes_of(atoms: Iterable[Any]) -> int:
    arrays = (atom.aval for atom in atoms if isinstance(atom.aval, jax.core.ShapedArray))
    return sum(x.size * x.dtype.itemsize for x in arrays)


def work_of(jaxpr: core.Jaxpr) -> float:
    """The operations of one forward pass."""
    return Estimator().of(jaxpr).work


def at_most(jaxpr: core.Jaxpr) -> int:
    """A quick bound on the peak: all values at once, each with a derivative and a cotangent."""

    def within(eqn: core.JaxprEqn) -> int:
        bodies = walk.bodies(eqn)
        if not bodies:
            return 3 * max(4 * size_of(x) + bytes_of([x]) for x in (*eqn.invars, *eqn.outvars))
        times = eqn.params["length"] if eqn.primitive is primitives.scan_p else 1
        return 3 * bytes_of([*eqn.invars, *eqn.outvars]) + times * sum(map(at_most, bodies))

    return sum(within(eqn) for eqn in jaxpr.eqns if eqn.outvars)


class Cost(NamedTuple):
    """Of an equation, or of a jaxpr. Sizes are in bytes."""

    #: The operands and results that are kept for the backward pass.
    saved: Sequence[core.Var] = ()
    #: What else is kept.
    kept: int = 0
    #: What it needs beyond that, while it runs.
    scratch: int = 0
    work: float = 0
    #: The work that the backward pass does again.
    repeated: float = 0
    #: What its loops over blocks will fill. A CPU allocates all that first, even for later layers.
    early: int = 0

    @property
    def peak(self) -> int:
        return self.kept + self.scratch + self.early


class Profile(NamedTuple):
    """A jaxpr's cost, and its bytes before each equation and after the last."""

    cost: Cost
    kept: list[int]
    in_flight: list[int]


class Estimator:
    """Remembers what it has estimated, since the options for one function share most equations."""

    def __init__(self, trained: Set[core.Var] = frozenset(), *, is_cpu: bool = False) -> None:
        self._trained, self._is_cpu = trained, is_cpu
        #: What crosses into a loop or a `remat` is stored in its own dtype, even on a CPU.
        self._stored = Estimator(trained) if is_cpu else self
        self.profile = functools.cache(self._profile)
        self.cost = functools.cache(self._cost)
        self._bytes_of = functools.cache(self._bytes_in_use)

    def of(self, jaxpr: core.Jaxpr) -> Cost:
        return self.profile(jaxpr).cost

    def _bytes_in_use(self, var: core.Var) -> int:
        # On a CPU, XLA computes half-precision values in float32.
        is_widened = self._is_cpu and is_inexact(var)
        return max(bytes_of([var]), 4 * size_of(var) * is_widened)

    def _profile(self, jaxpr: core.Jaxpr) -> Profile:
        last, given = last_uses(jaxpr), {*jaxpr.constvars, *jaxpr.invars}
        saved, live, views = set[core.Var](), dict[core.Var, int](), dict[Any, Any]()
        kept, in_flight, peak, costs = [0], [0], 0, list(map(self.cost, jaxpr.eqns))
        for place, (eqn, cost) in enumerate(zip(jaxpr.eqns, costs, strict=True)):
            held, now = kept[-1] + cost.kept, in_flight[-1]
            if eqn.primitive.name in _VIEWS and given.intersection(variables_in(eqn.invars)):
                given.update(eqn.outvars)
                views.update(dict.fromkeys(eqn.outvars, views.get(eqn.invars[0], eqn.invars[0])))
            for var in cost.saved:
                held += 0 if var in saved or var in given else self._bytes_of(var)
                saved.add(views.get(var, var))
            for var in eqn.outvars:
                if var in last and var not in given:
                    now += live.setdefault(var, self._bytes_of(var))
            peak = max(peak, held + now + cost.scratch)
            for var in variables_in(eqn.invars):
                now -= live.pop(var, 0) if last[var] == place else 0
            kept.append(held)
            in_flight.append(now)
        results = saved.intersection(variables_in(jaxpr.outvars)) - given
        inside = kept[-1] - sum(map(self._bytes_of, results))
        work, repeated = sum(x.work for x in costs), sum(x.repeated for x in costs)
        early = sum(x.early for x in costs)
        cost = Cost([*(saved & given), *results], inside, peak - inside, work, repeated, early)
        return Profile(cost, kept, in_flight)

    def _cost(self, eqn: core.JaxprEqn) -> Cost:
        is_trained = not self._trained.isdisjoint(eqn.outvars)
        if eqn.primitive is recomputed_p:
            return self._remat(eqn, eqn.params["jaxpr"], eqn.params["keeps"], is_trained)
        match walk.opened(eqn):
            case walk.Call(body) if eqn.primitive is primitives.remat_p:
                return self._remat(eqn, body.jaxpr, _keeps_of(eqn), is_trained)
            case walk.Call(body) if eqn.primitive is paced_p:
                inner = self.of(body.jaxpr)
                return Cost(scratch=inner.peak, work=inner.work)
            case walk.Call(body) if is_trained and custom_rules.mode_of(eqn) == "vjp":
                return self.of(body.jaxpr)._replace(saved=[*variables_in(eqn.invars), *eqn.outvars])
            case walk.Call(body) if self._is_cpu and eqn.params.get("name") == IN_BLOCKS:
                results = bytes_of(eqn.outvars)
                trained = (bytes_of([x]) for x in self._trained & set(variables_in(eqn.invars)))
                early = 2 * results + sum(size for size in trained if size <= results)
                return self._call(eqn, body)._replace(early=early)
            case walk.Call(body):
                return self._call(eqn, body)
            case walk.Cond(branches):  # Each branch gives zeros for what the others keep.
                costs = [self._call(eqn, body) for body in branches]
                saved, kept, *rest = zip(*costs, strict=True)
                return Cost([x for own in saved for x in own], sum(kept), *map(max, rest))
            case walk.Loop() as loop:
                return self._loop(eqn, loop)
        return self._primitive(eqn, is_trained)

    def _call(self, eqn: core.JaxprEqn, body: walk.Body) -> Cost:
        cost, jaxpr = self.of(body.jaxpr), body.jaxpr
        inner, outer = [*jaxpr.invars, *jaxpr.outvars], [*body.inputs(eqn.invars), *eqn.outvars]
        ids = set(map(id, cost.saved))
        saved = [x for var, x in zip(inner, outer, strict=True) if id(var) in ids]
        return cost._replace(saved=list(variables_in(saved)))

    def _remat(
        self, eqn: core.JaxprEqn, body: core.Jaxpr, keeps: Callable[..., Any], is_trained: bool
    ) -> Cost:
        cost = self.of(body)
        if not is_trained:
            return cost
        spared = {var for inner in filter(keeps, body.eqns) for var in inner.outvars}
        costs = zip(body.eqns, map(self.cost, body.eqns), strict=True)
        wanted = [var for e, own in costs for var in (e.outvars if own.kept else own.saved)]
        again, used = needed(body.eqns, wanted, given=spared)
        repeated = cost.repeated + sum(self.cost(inner).work for inner in again)
        saved = list(variables_in(eqn.invars))
        kept, scratch = bytes_of(spared & used), cost.kept + cost.scratch
        return Cost(saved, kept, scratch, cost.work, repeated, cost.early)

    def _loop(self, eqn: core.JaxprEqn, loop: walk.Loop) -> Cost:
        body, times = loop.body.jaxpr, eqn.params.get("length", 1)
        cost, stored = self._call(eqn, loop.body), self._stored.profile(body)
        start = list(loop.body.operands).index(loop.carry.start) if loop.carry else loop.carry.start
        carry, changing = body.invars[start:][: len(loop.carry)], set(body.invars[start:])
        each = bytes_of(set(carry).intersection(stored.cost.saved))
        for inner, (before, after) in zip(body.eqns, itertools.pairwise(stored.kept), strict=True):
            saved = self.cost(inner).saved
            if not changing.isdisjoint(variables_in(inner.invars)):
                changing.update(inner.outvars)
            # What is the same in each iteration is kept once.
            if self.cost(inner).kept or not changing.isdisjoint(saved):
                each += after - before
        # The gradients of its constants are summed, and a row of each stack is copied out.
        sums = self._trained & set(body.invars[:start])
        scratch = cost.peak + sum(map(self._bytes_of, [*body.invars[start:], *sums]))
        if self._is_cpu and is_old_cpu():  # XLA copies whole stacks as float32.
            rows = [x for x in body.invars[start:] if self._bytes_of(x) > bytes_of([x])]
            scratch += times * sum(map(self._bytes_of, rows))
        return Cost(cost.saved, times * each, scratch, times * cost.work, times * cost.repeated)

    def _primitive(self, eqn: core.JaxprEqn, is_trained: bool) -> Cost:
        name, operands = eqn.primitive.name, list(variables_in(eqn.invars))
        cost = Cost(work=_WORK_PER_ELEMENT * max(map(size_of, eqn.outvars), default=0))
        if name in PRODUCTS:  # An operand may have to be copied into another layout.
            copy = max(map(self._bytes_of, operands), default=0)
            cost = Cost(scratch=copy, work=_work_of_product(eqn))
        if not is_trained:
            return cost
        if name in _LINEAR:
            return cost._replace(saved=[x for x in operands if not is_inexact(x)])
        if name == "exp":
            return cost._replace(saved=eqn.outvars)
        if name in PRODUCTS or name in ("mul", "div"):  # Each is needed for the other's gradient.
            others = (not self._trained.isdisjoint(variables_in([x])) for x in eqn.invars[::-1])
            return cost._replace(
                saved=list(variables_in([*itertools.compress(eqn.invars, others)]))
            )
        return cost._replace(kept=max(map(self._bytes_of, [*operands, *eqn.outvars])))


def _keeps_of(remat: core.JaxprEqn) -> Callable[[core.JaxprEqn], bool]:
    def keeps(eqn: core.JaxprEqn) -> bool:
        return policy(eqn.primitive, *(x.aval for x in eqn.invars), **eqn.params) is True

    return keeps if (policy := remat.params["policy"]) else lambda eqn: False


def _work_of_product(eqn: core.JaxprEqn) -> float:
    numbers, right = eqn.params["dimension_numbers"], shape_of(eqn.invars[1])
    summed = numbers[0][1] if eqn.primitive is primitives.dot_general_p else numbers.rhs_spec[1:]
    return 2 * size_of(eqn.outvars[0]) * math.prod(right[axis] for axis in summed)

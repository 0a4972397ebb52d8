"""Finding the regions around oversized values, and putting loops over blocks in their place.

A *region* has the equations that make or use a large value, or one of about its size that is
connected to it, and all that lie between two of those. No pattern is matched, so logits and
attention's scores are found however they were written.
"""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from jax.extend import core

from jaxvars._ir import rebuild, slicing, walk
from jaxvars._ir.slicing import variables_in
from jaxvars._rewrites.memory.cutting.axes import PRODUCTS
from jaxvars._rewrites.memory.cutting.strips import Uncuttable
from jaxvars._rewrites.memory.estimating import IN_BLOCKS, size_of
from jaxvars._rewrites.memory.loops import Loop, loops_for
from jaxvars._rewrites.memory.opening import grows
from jaxvars._rewrites.memory.sharing import keyer
from jaxvars._rewrites.memory.trained import Trained

#: Values are of about one size if the smaller has more than this share of the larger's elements.
ABOUT = 0.45
#: A region with more results than this spans many layers, and would take long to plan.
_MOST_RESULTS = 16


class Value(NamedTuple):
    var: core.Var
    maker: core.JaxprEqn


class Blocker:
    """Puts loops into a jaxpr, for ever smaller values. Equal regions share one traced loop."""

    def __init__(self, trained: Trained, fineness: int) -> None:
        self._trained, self._fineness, self._key = trained, fineness, keyer()
        self._found: dict[Hashable, tuple[list[Loop], Callable[..., Any]]] = {}
        #: For each value that stays whole: the equation that needs it so. None if it is returned.
        self.refused: dict[core.Var, core.JaxprEqn | None] = {}
        #: The values that some loop does without.
        self.avoidable: set[core.Var] = set()
        #: For each call that was put in: the value that it avoids, and its loops.
        self.placed: dict[core.JaxprEqn, tuple[Value, list[Loop]]] = {}

    def is_loop(self, eqn: core.JaxprEqn) -> bool:
        return eqn in self.placed

    def enters(self, eqn: core.JaxprEqn) -> bool:
        return rebuild.can_rebuild(eqn) and not self.is_loop(eqn)

    def untried(self, jaxpr: core.Jaxpr) -> Iterator[core.Var]:
        """The values that might yet be computed in blocks, in bodies too."""
        yield from (value.var for value in self._own(_Graph(jaxpr)))
        for eqn in filter(self.enters, jaxpr.eqns):
            for body in walk.bodies(eqn):
                yield from self.untried(body)

    def in_blocks(self, jaxpr: core.Jaxpr, least: float) -> core.Jaxpr:
        """`jaxpr`, which computes in blocks what it can of the values of over `least` elements."""

        def within(body: core.ClosedJaxpr) -> core.ClosedJaxpr:
            return body.replace(jaxpr=self.in_blocks(body.jaxpr, least))

        graph = _Graph(jaxpr)
        seeds = [value for value in self._own(graph) if size_of(value.var) > least]
        for seed in sorted(seeds, key=lambda value: -size_of(value.var)):
            if seed.var in graph.makers and seed.var not in self.refused:
                self._replace(graph, seed)
        eqns = [
            eqn.replace(params=rebuild.with_bodies(eqn.params, within)) if self.enters(eqn) else eqn
            for eqn in slicing.needed(graph.eqns, jaxpr.outvars, effects=True)[0]
        ]
        return jaxpr.replace(eqns=eqns)

    def _own(self, graph: "_Graph") -> Iterator[Value]:
        for eqn in graph.eqns:
            for var in () if self.is_loop(eqn) else eqn.outvars:
                if var not in self.refused and var not in graph.given:
                    yield Value(var, eqn)

    def _replace(self, graph: "_Graph", seed: Value) -> None:
        members, large = graph.region(seed.var)
        eqns = [graph.eqns[place] for place in sorted(members)]
        made = (var for eqn in eqns for var in eqn.outvars)
        results = [x for x in made if x in graph.returned or graph.users[x] - members]
        try:
            if large & graph.returned or not results:
                self.refused |= dict.fromkeys(large)
                return
            for eqn in eqns:
                if eqn.effects or len(results) > _MOST_RESULTS:
                    raise Uncuttable(eqn)
            region = slicing.enclosed(graph.jaxpr, graph.with_sources(members), results)
            loops, call = self._loops(region, size_of(seed.var))
        except Uncuttable as refusal:
            self.refused |= dict.fromkeys(large, refusal.eqn)
            return
        ends: dict[str, Any] = {"invars": region.invars, "outvars": results}
        eqn = rebuild.computed_by(seed.maker.replace(**ends), call)
        self._trained.transfer(eqn, [var in self._trained.found for var in region.invars])
        self.placed[eqn] = seed, loops
        self.avoidable |= large
        graph.replace(members, eqn)

    def _loops(self, region: core.Jaxpr, largest: int) -> tuple[list[Loop], Callable[..., Any]]:
        trained = tuple(i for i, var in enumerate(region.invars) if var in self._trained.found)
        if (key := (self._key(region), trained)) not in self._found:
            loops = loops_for(region, largest, self._fineness)

            def call(*inputs: Any) -> list[Any]:
                found = {var: x for loop in loops for var, x in loop(inputs, trained).items()}
                return [found[var] for var in variables_in(region.outvars)]

            call.__name__ = IN_BLOCKS
            self._found[key] = loops, call
        return self._found[key]


class _Graph:
    """The equations of one jaxpr, each known by its place."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.jaxpr, self.eqns = jaxpr, list(jaxpr.eqns)
        self.returned = set(variables_in(jaxpr.outvars))
        #: The inputs, and what is made of them alone without growing, such as a cast of a weight.
        self.given = {*jaxpr.constvars, *jaxpr.invars}
        #: For each value that has grown: its sources.
        self._grown: dict[core.Var, set[core.Var]] = {}
        for eqn in self.eqns:
            operands = list(variables_in(eqn.invars))
            sources = {var for x in operands for var in self._grown.get(x, [x])}
            if grows(eqn, sum(map(size_of, sources))):
                self._grown[eqn.outvars[0]] = sources
            elif self.given.issuperset(operands) and eqn.primitive.name not in PRODUCTS:
                most = max(map(size_of, operands), default=0)
                self.given.update(var for var in eqn.outvars if size_of(var) <= most)
        self.makers: dict[core.Var, int] = {}
        self.users = collections.defaultdict[core.Var, set[int]](set)
        self._index(range(len(self.eqns)))

    def region(self, seed: core.Var) -> tuple[set[int], set[core.Var]]:
        """The places of the region around `seed`, and its large values."""
        members, large, new = set[int](), set[core.Var](), {seed}

        def large_at(places: Iterable[int]) -> set[core.Var]:
            eqns = (self.eqns[place] for place in places)
            used = variables_in([x for eqn in eqns for x in (*eqn.invars, *eqn.outvars)])
            return {x for x in used if size_of(x) > ABOUT * size_of(seed)} - self.given - large

        while new:
            large |= new
            added = {place for var in new for place in (self.makers[var], *self.users[var])}
            members |= added
            if not (new := large_at(added)):
                members |= (added := self._after(members) & self._before(members))
                new = large_at(added)
        return members, large

    def with_sources(self, members: set[int]) -> list[core.JaxprEqn]:
        """The equations at these places, and those by which their operands have grown."""
        places, new = set[int](), members
        while new:
            places |= new
            operands = (x for place in new for x in variables_in(self.eqns[place].invars))
            new = {self.makers[var] for var in operands if var in self._grown} - places
        return [self.eqns[place] for place in sorted(places)]

    def replace(self, members: set[int], eqn: core.JaxprEqn) -> None:
        """Put `eqn` in place of the members, after all that they need and before their users."""
        span, later = _span(members), self._after(members)
        for place in span:
            for var in variables_in(self.eqns[place].invars):
                self.users[var].discard(place)
            for var in self.eqns[place].outvars:
                del self.makers[var]
        # Places must not shift, so empty equations hold the spare ones until `needed` drops them.
        gaps = [eqn.replace(invars=[], outvars=[], params={})] * (len(members) - 1)
        before = [self.eqns[place] for place in span if place not in later]
        after = [self.eqns[place] for place in sorted(later - members)]
        self.eqns[span.start : span.stop] = [*before, *gaps, eqn, *after]
        self._index(span)

    def _index(self, places: range) -> None:
        for place in places:
            self.makers.update(dict.fromkeys(self.eqns[place].outvars, place))
            for var in variables_in(self.eqns[place].invars):
                self.users[var].add(place)

    def _after(self, members: set[int]) -> set[int]:
        """The members, and the places among theirs that must come after one of them."""
        return self._reached(members, _span(members), lambda eqn: (eqn.invars, eqn.outvars))

    def _before(self, members: set[int]) -> set[int]:
        return self._reached(members, _span(members)[::-1], lambda eqn: (eqn.outvars, eqn.invars))

    def _reached(self, members: set[int], order: range, ends: Callable[..., Any]) -> set[int]:
        reached, values, has_effects = set[int](), set[core.Var](), False
        for place in order:
            eqn = self.eqns[place]
            near, far = map(variables_in, ends(eqn))
            # Effects happen in their order, as if each handed a value to the next.
            if place in members or not values.isdisjoint(near) or (has_effects and eqn.effects):
                reached.add(place)
                values.update(far)
                has_effects |= bool(eqn.effects)
        return reached


def _span(places: set[int]) -> range:
    return range(min(places), max(places) + 1)

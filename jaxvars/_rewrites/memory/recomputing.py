"""Computing values again for the gradient, in place of keeping them.

A jaxpr is split at its *narrow places*, where few bytes are in flight, as between two layers. Only
those bytes are kept, and each stretch between them goes under a `remat`. The body of a scan is
split in the same way, and is usually one stretch.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import rebuild, slicing, walk
from jaxvars._rewrites.memory.cutting.repeating import can_repeat, recomputed_p
from jaxvars._rewrites.memory.estimating import Estimator, Profile
from jaxvars._rewrites.memory.sharing import keyer

Keeps = Callable[[core.JaxprEqn], bool]
#: The place of its first equation, and that after its last.
Stretch = tuple[int, int]

_KEPT = "jaxvars_kept"
POLICY = jax.checkpoint_policies.save_only_these_names(_KEPT)
_ENTERED = (primitives.scan_p, primitives.cond_p)


class Recomputer:
    """Marks stretches with `recomputed_p`. `enters` says whose bodies may change."""

    def __init__(self, estimator: Estimator, enters: Callable[[core.JaxprEqn], bool]) -> None:
        self._estimator, self._enters = estimator, enters
        # One function is tried with many options, and each has much in common with the others.
        self._stretches = functools.cache(self._find_stretches)
        self._entered = functools.cache(self._enter)
        self._marked = functools.cache(_marked)
        self._can_repeat = functools.cache(can_repeat)

    def recomputed(
        self, jaxpr: core.Jaxpr, keeps: Keeps, times: int = 1, share: float = 1
    ) -> core.Jaxpr:
        """`jaxpr`, which runs so many `times`, with the first `share` of its stretches marked.

        `keeps` says whether an equation's results are too dear to compute again.
        """
        eqns = [self._entered(x, keeps, times) for x in jaxpr.eqns]
        jaxpr = jaxpr if eqns == list(jaxpr.eqns) else jaxpr.replace(eqns=eqns[:])
        stretches = self._stretches(jaxpr, times)
        for start, stop, body in reversed(stretches[: round(share * len(stretches))]):
            eqns[start:stop] = [self._marked(body, keeps)]
        return jaxpr.replace(eqns=eqns)

    def _enter(self, eqn: core.JaxprEqn, keeps: Keeps, times: int) -> core.JaxprEqn:
        def within(body: core.ClosedJaxpr) -> core.ClosedJaxpr:
            often = times * eqn.params.get("length", 1)
            return body.replace(jaxpr=self.recomputed(body.jaxpr, keeps, often))

        if eqn.primitive not in _ENTERED or not self._enters(eqn):
            return eqn
        return eqn.replace(params=rebuild.with_bodies(eqn.params, within))

    def _find_stretches(self, jaxpr: core.Jaxpr, times: int) -> list[tuple[int, int, core.Jaxpr]]:
        profile, last = self._estimator.profile(jaxpr), slicing.last_uses(jaxpr)
        kept, count, found = profile.kept, len(jaxpr.eqns), []

        def stays_outside(place: int) -> bool:
            eqn = jaxpr.eqns[place]
            # A scan over all layers has been dealt with. A `remat` would only run it once more.
            is_main = times == 1 and 4 * (kept[place + 1] - kept[place]) > kept[-1]
            is_done = is_main and eqn.primitive is primitives.scan_p
            return is_done or eqn.primitive is primitives.remat_p or not self._can_repeat(eqn)

        fixed = [-1, *filter(stays_outside, range(count)), count]
        runs = [range(a + 1, b) for a, b in itertools.pairwise(fixed) if b - a > 1]
        for start, stop in _best_split(runs, profile, times):
            # Without a loop around it, the backward pass starts with the last stretch anyway.
            is_last = times == 1 and kept[stop] == kept[-1]
            if not is_last and kept[stop] - kept[start] > profile.in_flight[start]:
                eqns = jaxpr.eqns[start:stop]
                results = [var for eqn in eqns for var in eqn.outvars if last.get(var, 0) >= stop]
                found.append((start, stop, slicing.enclosed(jaxpr, eqns, results)))
        return found


def _marked(body: core.Jaxpr, keeps: Keeps) -> core.JaxprEqn:
    params = {"jaxpr": body, "keeps": keeps}
    ends: dict[str, Any] = {"invars": body.invars, "outvars": body.outvars}
    return body.eqns[0].replace(primitive=recomputed_p, params=params, **ends)


def _best_split(runs: Sequence[range], profile: Profile, times: int) -> list[Stretch]:
    """The stretches for which the bytes kept between them, and within the largest, are fewest."""
    kept, width = profile.kept, profile.in_flight
    narrow = [
        [run.start, *(i for i in run[1:] if width[i - 1] > width[i] <= width[i + 1]), run.stop]
        for run in runs
    ]

    def split(most: float) -> list[Stretch]:
        return [pair for places in narrow for pair in _cheapest(places, profile, most)]

    def peak(stretches: list[Stretch]) -> float:
        largest = max((kept[stop] - kept[start] for start, stop in stretches), default=0)
        return times * sum(width[start] for start, _ in stretches) + largest

    steps = range(2 * sum(map(len, narrow)).bit_length() + 1)
    return min((split(kept[-1] / 2 ** (step / 2)) for step in steps), key=peak)


def _cheapest(places: list[int], profile: Profile, most: float) -> list[Stretch]:
    """The split at some of `places` that keeps least, if no stretch holds more than `most`."""
    totals, before = {places[0]: 0}, {}
    window = collections.deque([places[0]])  # The starts within reach, with the cheapest first.
    for place in places[1:]:
        while len(window) > 1 and profile.kept[place] - profile.kept[window[0]] > most:
            window.popleft()
        before[place] = window[0]
        totals[place] = totals[window[0]] + profile.in_flight[place]
        while window and totals[window[-1]] > totals[place]:
            window.pop()
        window.append(place)
    ends = [places[-1]]
    while ends[-1] in before:
        ends.append(before[ends[-1]])
    return list(itertools.pairwise(reversed(ends)))


def with_remats(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """`jaxpr`, with a `remat` for each mark. Equal stretches share one, which JAX traces once."""
    shared, key = dict[Hashable, Callable[..., Any]](), keyer()

    @functools.cache
    def substitute(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
        if eqn.primitive is not recomputed_p:
            return None
        body = rebuild.substituted(eqn.params["jaxpr"], substitute)
        return shared.setdefault(key(body), _remat(body, eqn.params["keeps"]))

    return rebuild.substituted(jaxpr, substitute)


def _remat(body: core.Jaxpr, keeps: Keeps) -> Callable[..., Any]:
    def apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        results = walk.listed(eqn, walk.bind(eqn, *operands))
        return checkpoint_name(results, _KEPT) if keeps(eqn) else results

    def recomputed(*inputs: Any) -> list[Any]:
        return walk.evaluate(walk.Body(body, (), ()), inputs, apply)

    return jax.checkpoint(recomputed, policy=POLICY)

"""Taps: places inside a jaxpr where a rule takes a value from outside, and hands one out.

However deep in calls and scans a tap lies, the caller sees one value for it, with a leading axis
for each scan around it. `Survey` lists the taps without running anything, in the order in which
`Tapped` meets them. Neither enters a `cond` or a `while`, where a tap runs an unknown number of
times.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import rebuild, walk
from jaxvars._ir.interpret import Interpreter, caller_of
from jaxvars._ir.lazy import Lazy, Rule
from jaxvars._ir.primitives import is_known
from jaxvars._ir.program import cut
from jaxvars._ir.propagate import Analysis
from jaxvars._support.trees import partition


def _enters(eqn: core.JaxprEqn) -> bool:
    return rebuild.can_rebuild(eqn) and eqn.primitive not in (primitives.cond_p, primitives.while_p)


class Tap(NamedTuple):
    #: The name of the input that it reads.
    name: str
    eqn: core.JaxprEqn
    #: The length of each scan around it.
    lengths: tuple[int, ...]
    #: Where the user's code made it.
    source_info: Any


class Survey(Analysis[str | None], abc.ABC):
    """Follows named inputs as far as they stay lazy. A subclass knows what its rules do."""

    nothing = None

    def __init__(self, jaxpr: core.Jaxpr, names: Sequence[str | None]) -> None:
        super().__init__()
        self.taps: list[Tap] = []
        #: For each input that is needed as an array, the first place that needs it.
        self.whole: dict[str, Tap] = {}
        self._lengths: tuple[int, ...] = ()
        self._caller: Any = None
        #: The inputs that are outputs too.
        self.returned = set(filter(None, self.propagate(jaxpr, names)))

    @staticmethod
    @abc.abstractmethod
    def is_tap(eqn: core.JaxprEqn) -> bool:
        """Whether `eqn` is a tap, if only its first operand is lazy."""

    @abc.abstractmethod
    def keeps_lazy(self, eqn: core.JaxprEqn) -> bool:
        """Whether the result of `eqn` is as lazy as its one operand."""

    def is_harmless(self, eqn: core.JaxprEqn) -> bool:
        """Whether `eqn` may take an input as an array without being listed in `whole`."""
        return False

    def transfer(self, eqn: core.JaxprEqn, inputs: list[str | None]) -> Sequence[str | None]:
        if not any(inputs):
            return ()
        if is_known(eqn) and self.keeps_lazy(eqn):
            return inputs
        if is_known(eqn) and inputs[0] and not any(inputs[1:]) and self.is_tap(eqn):
            self.taps.append(self._here(inputs[0], eqn))
        elif _enters(eqn):
            return self._enter(eqn, inputs)
        elif not self.is_harmless(eqn):
            self._needs(eqn, inputs)
        return ()

    def _enter(self, eqn: core.JaxprEqn, inputs: list[str | None]) -> Sequence[str | None]:
        outer, bodies = (self._lengths, self._caller), walk.opened(eqn)
        assert isinstance(bodies, walk.Call | walk.Loop)
        self._caller = caller_of(eqn, self._caller)
        if is_loop := isinstance(bodies, walk.Loop):
            self._needs(eqn, inputs[(start := bodies.carry.start) :])
            inputs[start:] = [None] * (len(inputs) - start)
            self._lengths += (eqn.params["length"],)
        outputs = self.propagate(bodies.body.jaxpr, inputs)
        self._lengths, self._caller = outer
        if is_loop:
            self._needs(eqn, outputs)
        return () if is_loop else outputs

    def _needs(self, eqn: core.JaxprEqn, names: Sequence[str | None]) -> None:
        for name in filter(None, names):
            self.whole.setdefault(name, self._here(name, eqn))

    def _here(self, name: str, eqn: core.JaxprEqn) -> Tap:
        return Tap(name, eqn, self._lengths, self._caller or eqn.source_info)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tapped(Interpreter):
    """One evaluation, in which each tap takes the next of `given`, and adds to `found`."""

    survey: type[Survey]
    #: Is called with this, the equation of a tap and its operands. It calls `exchange` once.
    rule: Rule
    given: Iterator[Any]
    #: Whether `given` has the values themselves, as an earlier evaluation found them.
    replay: bool = False
    found: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)

    def exchange(self, key: Any, compute: Callable[[Any], Any]) -> Any:
        """A tap's value, which `compute` makes of what it is given. `key` is handed out with it."""
        given = next(self.given)
        self.found.append((key, value := given if self.replay else compute(given)))
        return value

    def only_found(self, body: walk.Body, inputs: Sequence[Any]) -> list[tuple[Any, Any]]:
        """What the taps in `body` find, without computing its results or having its effects."""
        given = self._given_for(body, inputs)

        def flat() -> list[jax.Array]:
            inner = self._anew(given)
            inner.run(body, inputs)
            return [array for pair in inner.found for array in pair]

        arrays = cut(jax.make_jaxpr(flat)(), range(2 * len(given)), initial=True)({})
        return list(zip(arrays[::2], arrays[1::2], strict=True))

    def rules_for(self, eqn: core.JaxprEqn, operands: Sequence[Any]) -> Iterator[Rule]:
        is_alone = not any(isinstance(x, Lazy) for x in operands[1:])
        if is_alone and self.survey.is_tap(eqn):
            yield lambda *args: self.rule(self, *args)
        yield from super().rules_for(eqn, operands)

    def enters(self, eqn: core.JaxprEqn) -> bool:
        return _enters(eqn)

    def enter(self, eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        match walk.opened(eqn):
            case walk.Loop(body):
                return self._scan(eqn, body, operands)
            case walk.Call(body) if eqn.primitive is primitives.remat_p:
                return self._remat(eqn, body, operands)
        return super().enter(eqn, operands)

    def _scan(self, eqn: core.JaxprEqn, body: walk.Body, operands: list[Any]) -> Sequence[Any]:
        def run(body: walk.Body, inputs: list[Any]) -> list[Any]:
            inner = self._anew(inputs.pop())
            return [*(self.given_up(eqn, x) for x in inner.run(body, inputs)), inner.found]

        *results, found = rebuild.rebuilt(eqn, run, [*operands, self._given_for(body, operands)])
        self.found.extend(found)
        return results

    def _remat(self, eqn: core.JaxprEqn, body: walk.Body, operands: list[Any]) -> Sequence[Any]:
        """The taps run beforehand, so that no lazy value goes in, nor into the backward pass."""
        self.found.extend(found := self.only_found(body, operands))
        lazy: Any = None

        def rest(_: Any) -> list[Any]:
            nonlocal lazy
            outputs = self._anew([value for _, value in found], replay=True).run(body, operands)
            is_lazy = lambda x: isinstance(x, Lazy)  # noqa: E731
            arrays, lazy = partition(outputs, lambda x: not is_lazy(x), is_lazy)
            return arrays

        arrays = rebuild.remat(eqn.params, rest, ())
        return lazy.fill(arrays)

    def _anew(self, given: Sequence[Any], **changes: Any) -> "Tapped":
        return dataclasses.replace(self, given=iter(given), found=[], **changes)

    def _given_for(self, body: walk.Body, operands: Sequence[Any]) -> list[Any]:
        names = ["lazy" if isinstance(x, Lazy) else None for x in operands]
        return [next(self.given) for _ in self.survey(body.jaxpr, names).taps]

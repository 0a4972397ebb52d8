"""Following a cut backwards through a jaxpr, to learn how a block of its values is computed."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import rebuild, walk
from jaxvars._rewrites import custom_rules
from jaxvars._rewrites.codes.paced import paced, paced_p
from jaxvars._rewrites.memory.cutting import axes
from jaxvars._rewrites.memory.cutting.axes import Cuts, shape_of
from jaxvars._rewrites.memory.cutting.cuts import Block, Cut
from jaxvars._rewrites.memory.cutting.linearity import Kind, kinds_of
from jaxvars._rewrites.memory.cutting.repeating import can_repeat

#: A value and where it is cut. With None, it is the whole value.
Piece = tuple[Any, Cut | None]
#: A value is computed once for each cut. Layers that each shift it would need ever more.
_MOST_CUTS = 4


class Uncuttable(ValueError):
    """An equation needs more of a value than a block has."""

    def __init__(self, eqn: core.JaxprEqn) -> None:
        super().__init__(
            f"`limit_memory` cannot compute `{eqn.primitive.name}` in blocks, as a higher "
            "derivative of a custom rule now needs. Take that derivative without `limit_memory`."
        )
        self.eqn = eqn


class _Step(NamedTuple):
    eqn: core.JaxprEqn
    cut: Cut | None
    operands: Cuts
    #: Is called with the block and the operands.
    compute: Callable[..., Sequence[Any]]


class Strip:
    """The equations of `body` that give the `wanted` pieces. One that serves two cuts runs twice.

    Args:
        body: A jaxpr, with its constants.
        wanted: The pieces to compute.
        limit: No value of this many elements may be computed whole.
        in_rule: Whether `body` is a custom derivative's rule. One that calls its own function has
            no end, so the rules in it are followed only when JAX asks for them.

    Raises:
        Uncuttable: If the cuts do not run through.
    """

    def __init__(
        self, body: walk.Body, wanted: Sequence[Piece], limit: float, *, in_rule: bool = False
    ) -> None:
        self._body, self._wanted, self._limit, self._in_rule = body, wanted, limit, in_rule
        self._steps: list[_Step] = []
        needs = collections.defaultdict[Any, dict[Cut | None, Any]](dict)

        def need(atom: Any, cut: Cut | None, by: core.JaxprEqn | None) -> None:
            if not isinstance(atom, core.Literal):
                needs[atom].setdefault(cut, by)
                if by and len(needs[atom]) > _MOST_CUTS:
                    raise Uncuttable(by)

        for piece in wanted:
            need(*piece, None)
        for eqn in reversed(body.jaxpr.eqns):
            for cut, by in {k: x for var in eqn.outvars for k, x in needs[var].items()}.items():
                self._steps.append(step := self._step(eqn, cut, by or eqn))
                for piece in zip(eqn.invars, step.operands, strict=True):
                    need(*piece, eqn)
        for var in body.jaxpr.constvars:
            for cut, by in needs[var].items():
                if cut:
                    raise Uncuttable(by or body.jaxpr.eqns[0])
        #: The pieces that it needs, each as the position of an input and a cut.
        self.inputs = [(i, cut) for i, var in enumerate(body.jaxpr.invars) for cut in needs[var]]

    def __call__(self, block: Block, inputs: Sequence[Any]) -> list[Any]:
        jaxpr, pairs = self._body.jaxpr, zip(self.inputs, inputs, strict=True)
        known: dict[Piece, Any] = {(jaxpr.invars[i], cut): x for (i, cut), x in pairs}
        known.update(
            {(v, None): x for v, x in zip(jaxpr.constvars, self._body.consts, strict=True)}
        )

        def find(atom: Any, cut: Cut | None) -> Any:
            return atom.val if isinstance(atom, core.Literal) else known[atom, cut]

        for eqn, cut, operands, compute in reversed(self._steps):
            with walk.as_written(eqn):
                results = compute(block, *map(find, eqn.invars, operands))
            known.update({(var, cut): x for var, x in zip(eqn.outvars, results, strict=True)})
        return [find(*piece) for piece in self._wanted]

    def _step(self, eqn: core.JaxprEqn, cut: Cut | None, by: core.JaxprEqn) -> _Step:
        if eqn.effects:
            raise Uncuttable(eqn)
        if cut is None:
            if any(np.prod(shape_of(var)) >= self._limit for var in eqn.outvars):
                raise Uncuttable(by)
            # Each block repeats it, and a backward rule would see only that block's cotangent.
            modes = map(custom_rules.mode_of, (eqn, *walk.inside(eqn)))
            if "vjp" in modes or not can_repeat(eqn):
                raise Uncuttable(eqn)
            compute = lambda _, *operands: walk.listed(eqn, walk.bind(eqn, *operands))  # noqa: E731
            return _Step(eqn, cut, [None] * len(eqn.invars), compute)
        if (cuts := axes.operand_cuts(eqn, cut)) is not None:
            return _Step(eqn, cut, cuts, functools.partial(axes.on_block, eqn, cut))
        if eqn.primitive is paced_p:
            return _paced_step(eqn, cut)
        call = _Call(eqn, cut, self._limit, in_rule=self._in_rule)
        return _Step(eqn, cut, call.cuts, call)


def _paced_step(eqn: core.JaxprEqn, cut: Cut) -> _Step:
    """Each block of a product's input gets the whole weight, however large that is."""
    body = walk.body_of(eqn.params["jaxpr"], ())
    strip = Strip(body, [(body.jaxpr.outvars[0], cut)], limit=np.inf)
    (_, of_words), *of_input = strip.inputs
    if of_words or len(of_input) != 1:
        raise Uncuttable(eqn)

    def compute(block: Block, *operands: Any) -> list[Any]:
        # No operation of a product asks where its block starts.
        return [paced(lambda *inputs: strip(Block(jnp.int32(0), block.size), inputs)[0], *operands)]

    return _Step(eqn, cut, [None, of_input[0][1]], compute)


class _Call:
    """A `jit`, a `remat` or a custom derivative, whose results are all cut in one place."""

    def __init__(self, eqn: core.JaxprEqn, cut: Cut, limit: float, *, in_rule: bool) -> None:
        call, self._mode = walk.opened(eqn), custom_rules.mode_of(eqn)
        sizes = {shape_of(var)[cut.axis : cut.axis + 1] for var in eqn.outvars}
        is_open = self._mode or rebuild.can_rebuild(eqn) or eqn.primitive.name == "eval_jaxpr"
        if not (is_open and isinstance(call, walk.Call) and len(sizes) == 1):
            raise Uncuttable(eqn)
        self._eqn, self._cut, self._limit = eqn, cut, limit
        wanted = [(atom, cut) for atom in call.body.jaxpr.outvars]
        self._body = Strip(call.body, wanted, limit, in_rule=in_rule)
        self.cuts: Cuts = [dict(self._body.inputs).get(i) for i in range(len(eqn.invars))]
        self._check(self._body, self.cuts)
        if self._mode and not in_rule:
            _ = self._rule

    def __call__(self, block: Block, *operands: Any) -> Sequence[Any]:
        """The block's start is passed as an operand, since a rule may not close over a tracer."""

        def run(strip: Strip, start: jax.Array, inputs: Sequence[Any]) -> list[Any]:
            return strip(Block(start, block.size), [inputs[i] for i, _ in strip.inputs])

        def function(start: jax.Array, operands: Sequence[Any]) -> list[Any]:
            return run(self._body, start, operands)

        if self._eqn.primitive is primitives.remat_p:
            return rebuild.remat(
                self._eqn.params, functools.partial(function, block.start), operands
            )
        if self._mode == "jvp":
            (with_jvp := jax.custom_jvp(function)).defjvp(functools.partial(self._jvp, run))
            return with_jvp(block.start, operands)
        if self._mode == "vjp":
            (with_vjp := jax.custom_vjp(function)).defvjp(
                lambda *inputs: (run(self._forward, *inputs), inputs),
                functools.partial(self._backward, run),
            )
            return with_vjp(block.start, operands)
        return function(block.start, operands)

    def _jvp(self, run: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
        (start, operands), (_, moved) = primals, tangents
        (free, smooth), count = custom_rules.differentiable(self._eqn), len(self._eqn.outvars)
        outputs = run(self._rule, start, [*operands, *(moved[i] for i in free)])
        found = dict(zip(smooth, outputs[count:], strict=True))
        zeros = (np.zeros(x.shape, jax.dtypes.float0) for x in outputs[:count])
        return outputs[:count], [found.get(i, zero) for i, zero in enumerate(zeros)]

    def _backward(self, run: Callable[..., Any], inputs: Any, cotangents: Any) -> tuple[None, Any]:
        (start, operands), (free, smooth) = inputs, custom_rules.differentiable(self._eqn)
        outputs = run(self._rule, start, [*operands, *(cotangents[i] for i in smooth)])
        are_cut = (i for i in free if self.cuts[i])
        found = dict(zip(are_cut, outputs[len(self._eqn.outvars) :], strict=True))
        return None, tuple(map(found.get, range(len(operands))))

    @functools.cached_property
    def _trace(self) -> walk.Body:
        try:
            trace = custom_rules.derivative(self._eqn)
        except Exception:  # The call may never be differentiated.
            raise Uncuttable(self._eqn) from None
        if trace.effects or self._would_lose_a_rule(trace.jaxpr):
            raise Uncuttable(self._eqn)
        return walk.body_of(trace, ())

    def _would_lose_a_rule(self, rule: core.Jaxpr) -> bool:
        """Before JAX 0.12, a scan's second derivative ignores a `custom_jvp` that a rule calls."""
        inner = (eqn for eqn in walk.all_equations(rule) if custom_rules.mode_of(eqn) == "jvp")
        return jax.__version_info__ < (0, 12) and not all(map(custom_rules.is_jaxs_own, inner))

    @functools.cached_property
    def _forward(self) -> Strip:
        results = self._trace.jaxpr.outvars[: len(self._eqn.outvars)]
        return Strip(self._trace, [(x, self._cut) for x in results], self._limit, in_rule=True)

    @functools.cached_property
    def _rule(self) -> Strip:
        """Gives the results, and then their tangents, or the cotangents of the cut operands."""
        jaxpr, count = self._trace.jaxpr, len(self._eqn.outvars)
        free, smooth = custom_rules.differentiable(self._eqn)
        of_free = [self.cuts[i] for i in free]
        wanted: list[Piece] = [(atom, self._cut) for atom in jaxpr.outvars]
        if self._mode == "vjp":
            # A row may be computed twice or not at all, and only a linear rule cannot tell.
            pieces = list(zip(jaxpr.outvars[count:], of_free, strict=True))
            kinds = kinds_of(jaxpr, len(self.cuts))[count:]
            for (_, cut), kind in zip(pieces, kinds, strict=True):
                if kind is not Kind.ZERO and not (cut and kind is Kind.LINEAR):
                    raise Uncuttable(self._eqn)
            wanted[count:] = [piece for piece in pieces if piece[1]]
        rule = Strip(self._trace, wanted, self._limit, in_rule=True)
        given = of_free if self._mode == "jvp" else [self._cut] * len(smooth)
        self._check(rule, [*self.cuts, *given])
        return rule

    def _check(self, strip: Strip, cuts: Cuts) -> None:
        if any(cuts[position] != cut for position, cut in strip.inputs):
            raise Uncuttable(self._eqn)

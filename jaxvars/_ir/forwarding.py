"""Finding the outputs of a jaxpr that are only its inputs, passed along unchanged."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.extend.core import primitives

from jaxvars._ir import walk
from jaxvars._ir.primitives import is_known
from jaxvars._ir.propagate import Analysis

#: Other calls, such as `shard_map` and `custom_vmap_call`, may do more than their body shows.
_PLAIN_CALLS = ("jit", "remat2", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call")


def output_sources(jaxpr: Any) -> list[Any]:
    """For each output, the earliest variable or literal in `jaxpr` that has the same value."""
    return _Same().propagate(jaxpr, jaxpr.invars)


class _Same(Analysis[Any]):
    """The fact about a value is the earliest atom that has it."""

    def __init__(self) -> None:
        super().__init__()
        #: For each result of transposes: what they started from, and the order of its axes.
        self._transposed: dict[Any, tuple[Any, Sequence[int]]] = {}

    def __getitem__(self, atom: Any) -> Any:
        return atom if isinstance(atom, core.Literal) else self.known.get(atom, atom)

    def transfer(self, eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        if not (is_known(eqn) or walk.expands(eqn)):
            return list(eqn.outvars)
        if eqn.primitive is primitives.transpose_p and not isinstance(x := inputs[0], core.Literal):
            # To map or scan over another axis, Flax moves it to the front and then back.
            start, order = self._transposed.get(x, (x, range(x.aval.ndim)))
            order = [order[axis] for axis in eqn.params["permutation"]]
            self._transposed[eqn.outvars[0]] = start, order
            return [start] if order == sorted(order) else eqn.outvars
        results = list(eqn.outvars)
        for place, options in enumerate(_forwarded(eqn)):
            picked = [None if option is None else inputs[option] for option in options]
            if picked[0] is not None and all(atom is picked[0] for atom in picked):
                results[place] = picked[0]
        return results


def _forwarded(eqn: core.JaxprEqn) -> Sequence[Sequence[int | None]]:
    """For each result, the positions of the operands that it may be. None is any other value."""
    if eqn.primitive is primitives.select_n_p:  # What `cond` becomes under `vmap`.
        return [range(1, len(eqn.invars))]
    match walk.opened(eqn):
        case walk.Call(body, expanded) if expanded or eqn.primitive.name in _PLAIN_CALLS:
            return [[position] for position in _operands_returned(body)]
        case walk.Cond(branches):
            return list(zip(*map(_operands_returned, branches), strict=True))
        case walk.Loop(body, carry):
            returned = _operands_returned(body)
            # A carry ends as it started, or as what the body returns, if that is itself or a
            # constant. Another part of the carry may start as the same array, and then change.
            carried = [
                [own, x if x is not None and (x == own or x < carry.start) else None]
                for own, x in zip(carry, returned, strict=False)
            ]
            stacked = [[None if x is None or x < carry.stop else x] for x in returned[len(carry) :]]
            return [*carried, *stacked]
    return []


def _operands_returned(body: walk.Body) -> list[int | None]:
    """For each output of `body`, the position of the equation's operand that it is, or None."""
    positions = dict(zip(map(id, body.jaxpr.invars), body.operands, strict=True))
    return [positions.get(id(atom)) for atom in output_sources(body.jaxpr)]

"""The gradient of a table that is only looked up: one row for each id, and no more."""

import collections
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from jaxvars._core.frames.staging import Staged, Values
from jaxvars._core.specs.rows import Rows
from jaxvars._ir import walk
from jaxvars._ir.primitives import is_known
from jaxvars._ir.program import cut
from jaxvars._ir.reasons import give_up
from jaxvars._ir.taps import Tap
from jaxvars._rewrites.order import rows
from jaxvars._support.collectives import varying
from jaxvars._support.convert import widened


class Use(NamedTuple):
    """How a function uses a variable."""

    #: The number of rows that it looks up.
    rows: int
    #: If it also needs the whole variable: where.
    whole: Tap | None = None

    @property
    def why_whole(self) -> str | None:
        if self.whole is None:
            return None
        line = source_info_util.summarize(self.whole.source_info)
        return f"the loss needs it whole, for the `{self.whole.eqn.primitive.name}` at {line}"

    def report(self, name: str) -> None:
        """Say why a variable that would gain from a gradient of rows gets none, if so."""
        if place := self.whole:
            give_up(f"The gradient of {name!r} has all rows", place.eqn, place.source_info)


def input_names(staged: Staged, names: Collection[str]) -> list[str | None]:
    """For each input of a staged function: which of `names` it is, if any."""
    return staged.main.by_input(lambda key: key if key in names else None)


def uses_of(staged: Staged, names: Collection[str]) -> dict[str, Use]:
    """The use of each of `names` that a function looks up, whose first output is a loss."""
    jaxpr, inputs = staged.main.jaxpr, input_names(staged, set(names))
    found = rows.Uses(jaxpr, inputs)
    whole, counts = found.whole, collections.Counter[str]()
    if whole:  # A use that does not reach the loss, as in a metric, adds nothing to a gradient.
        loss = cut(core.ClosedJaxpr(jaxpr, ()), [0], initial=True)
        inputs = [*[None] * len(loss.consts), *(inputs[position] for position in loss.positions)]
        whole = rows.Uses(loss.jaxpr, inputs).whole
    for lookup in found.taps:
        counts[lookup.name] += math.prod(rows.shape_of(lookup))
    for name, place in whole.items():  # It may be looked up where that is not followed.
        eqns = [*walk.inside(place.eqn), *([] if is_known(place.eqn) else [place.eqn])]
        if any(eqn.primitive.name in ("gather", "dynamic_slice") for eqn in eqns):
            counts.setdefault(name, 0)
    return {name: Use(count, whole.get(name)) for name, count in counts.items()}


class Tables:
    """Evaluates a staged function so that it can be differentiated by the rows of some tables."""

    def __init__(self, staged: Staged, names: Collection[str]) -> None:
        self._staged, self._names = staged, input_names(staged, names)
        self._lookups = rows.Uses(staged.main.jaxpr, self._names).taps if names else []

    def offsets(self) -> list[jax.Array]:
        """Zeros to add to the rows of each lookup, and to differentiate."""
        specs = (self._staged.spec(lookup.name) for lookup in self._lookups)
        return [
            varying(
                jnp.zeros((*rows.shape_of(lookup), *spec.shape[1:]), spec.dtype),
                self._staged.frame.axis,
            )
            for lookup, spec in zip(self._lookups, specs, strict=True)
        ]

    def evaluate(self, values: Values, offsets: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The function's flat outputs, and the ids and the rows of each lookup."""
        main = self._staged.main
        if not self._lookups:
            return main(values), []
        outputs, found = rows.evaluate(main.jaxpr, main.inputs(values, ()), self._names, offsets)
        return list(map(jnp.asarray, outputs)), found

    def gradients(self, found: Sequence[Any], of_offsets: Sequence[Any]) -> dict[str, Rows]:
        """Each table's gradient, in at least float32."""
        parts: dict[str, list[Rows]] = {}
        for lookup, (ids, taken), values in zip(self._lookups, found, of_offsets, strict=True):
            length, *row = self._staged.spec(lookup.name).shape
            ids = _after(taken, jnp.clip(ids, 0, length - 1) if rows.clips(lookup) else ids)
            part = Rows(ids.reshape(-1), widened(values).reshape(ids.size, *row))
            parts.setdefault(lookup.name, []).append(part)
        return {name: Rows(*map(jnp.concat, zip(*x, strict=True))) for name, x in parts.items()}


def _after(taken: jax.Array, ids: jax.Array) -> jax.Array:
    """`ids`, seemingly computed from the rows that were `taken`.

    XLA copies a table unless it can tell that each lookup comes before the update.
    """
    first = taken.ravel()[:1].real.sum()
    return jnp.where((first < 0) & (first > 0), -1, ids)

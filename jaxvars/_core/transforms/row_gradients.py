"""The gradient of a table that is only looked up: one row for each id, and no more."""

import collections
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from jaxvars._core.frames.staging import Staged, Values
from jaxvars._core.jaxprs import lookups, walk
from jaxvars._core.jaxprs.program import cut
from jaxvars._core.support.collectives import varying
from jaxvars._core.support.convert import widened


class Rows(NamedTuple):
    """A gradient that is the sum of `values[i]` in row `ids[i]`. An id out of range has none."""

    ids: jax.Array
    values: jax.Array


class Use(NamedTuple):
    """How a function uses a variable."""

    #: The number of rows that it looks up.
    rows: int
    #: If it also needs the whole variable: for what, in words.
    whole: str | None = None


def input_names(staged: Staged, names: Collection[str]) -> list[str | None]:
    """For each input of a staged function without arguments: which of `names` it is, if any."""
    main = staged.main
    return [*[None] * len(main.consts), *(key if key in names else None for key in main.keys)]


def uses_of(staged: Staged, names: Collection[str]) -> dict[str, Use]:
    """The use of each of `names` that a function looks up, whose first output is a loss."""
    jaxpr, inputs = staged.main.jaxpr, input_names(staged, set(names))
    found = lookups.find_uses(jaxpr, inputs)
    if found.whole:  # One that does not reach the loss, as in a metric, adds nothing to a gradient.
        loss = cut(core.ClosedJaxpr(jaxpr, ()), [0], initial=True)
        inputs = [*[None] * len(loss.consts), *(inputs[position] for position in loss.positions)]
        found = found._replace(whole=lookups.find_uses(loss.jaxpr, inputs).whole)
    counts = collections.Counter[str]()
    for lookup in found.lookups:
        counts[lookup.table] += math.prod(lookup.shape)

    def describe(eqn: Any) -> str:
        return f"`{eqn.primitive.name}` at {source_info_util.summarize(eqn.source_info)}"

    for name, eqn in found.whole.items():  # It may be looked up where that is not followed.
        inner = (e for body in walk.bodies(eqn) for e in walk.all_equations(body))
        if any(e.primitive.name in ("gather", "dynamic_slice") for e in inner):
            counts.setdefault(name, 0)
    whole = {name: describe(found.whole[name]) for name in counts if name in found.whole}
    return {name: Use(count, whole.get(name)) for name, count in counts.items()}


class Tables:
    """Evaluates a staged function so that it can be differentiated by the rows of some tables."""

    def __init__(self, staged: Staged, names: Collection[str]) -> None:
        self._staged, self._names = staged, input_names(staged, names)
        self._lookups = lookups.find_uses(staged.main.jaxpr, self._names).lookups if names else []

    def offsets(self) -> list[jax.Array]:
        """Zeros to add to the rows of each lookup, and to differentiate."""
        specs = (self._staged.spec(lookup.table) for lookup in self._lookups)
        return [
            varying(
                jnp.zeros((*lookup.shape, *spec.shape[1:]), spec.dtype), self._staged.frame.axis
            )
            for lookup, spec in zip(self._lookups, specs, strict=True)
        ]

    def evaluate(self, values: Values, offsets: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The function's flat outputs, and the ids and the rows of each lookup."""
        main = self._staged.main
        if not self._lookups:
            return main(values), []
        outputs, found = lookups.evaluate(main.jaxpr, main.inputs(values, ()), self._names, offsets)
        return list(map(jnp.asarray, outputs)), found

    def gradients(self, found: Sequence[Any], of_offsets: Sequence[Any]) -> dict[str, Rows]:
        """Each table's gradient, in at least float32."""
        parts: dict[str, list[Rows]] = {}
        for lookup, (ids, rows), values in zip(self._lookups, found, of_offsets, strict=True):
            length, *row = self._staged.spec(lookup.table).shape
            ids = _after(rows, jnp.clip(ids, 0, length - 1) if lookup.clips else ids)
            part = Rows(ids.reshape(-1), widened(values).reshape(ids.size, *row))
            parts.setdefault(lookup.table, []).append(part)
        return {name: Rows(*map(jnp.concat, zip(*x, strict=True))) for name, x in parts.items()}


def _after(rows: jax.Array, ids: jax.Array) -> jax.Array:
    """`ids`, seemingly computed from `rows`.

    XLA copies a table unless it can tell that each lookup comes before the update.
    """
    first = rows.ravel()[:1].real.sum()
    return jnp.where((first < 0) & (first > 0), -1, ids)

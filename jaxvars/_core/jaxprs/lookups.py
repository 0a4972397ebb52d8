"""Finding where a jaxpr looks up rows of its inputs, and evaluating it without whole tables.

A *lookup* takes single rows, or parts of them, along an array's first axis. A table is followed
through casts, `jit`, `remat` and `scan`. A cast is put off until the rows have been taken.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxvars._core.jaxprs import walk
from jaxvars._core.jaxprs.program import cut
from jaxvars._core.support.convert import widened
from jaxvars._core.support.trees import partition

_MODE = lax.GatherScatterMode


class Lookup(NamedTuple):
    table: str
    #: The shape of its ids, after one axis for each `scan` around it.
    shape: tuple[int, ...]
    #: The equation that takes the rows.
    eqn: core.JaxprEqn
    #: Where the user's code made it.
    source_info: Any

    @property
    def clips(self) -> bool:
        """Whether an id out of range stands for the nearest row, in the gradient too."""
        return self.eqn.params.get("mode", _MODE.CLIP) == _MODE.CLIP


class Uses(NamedTuple):
    """What a jaxpr does with some of its inputs."""

    #: In the order in which they are evaluated.
    lookups: list[Lookup]
    #: For each input that is also used in another way, the first equation that does so.
    whole: dict[str, core.JaxprEqn]
    #: The inputs that are outputs too.
    returned: set[str]


def find_uses(jaxpr: core.Jaxpr, names: Sequence[str | None]) -> Uses:
    """The uses of the inputs that have a name in `names`."""
    uses = Uses([], {}, set())
    uses.returned.update(filter(None, _follow(jaxpr, names, uses, (), None)))
    return uses


def _follow(
    jaxpr: core.Jaxpr, names: Sequence[str | None], uses: Uses, outer: tuple[int, ...], caller: Any
) -> list[str | None]:
    """Add to `uses`, and return for each output the table that it is, if any."""
    tables: dict[Any, str | None] = dict(zip(jaxpr.invars, names, strict=True))

    def find(atoms: Sequence[Any]) -> list[str | None]:
        return [None if isinstance(x, core.Literal) else tables.get(x) for x in atoms]

    for eqn in jaxpr.eqns:
        if not any(operands := find(eqn.invars)):
            continue
        results: Sequence[str | None] = ()
        match _treatment(eqn, operands):
            case "cast":
                results = operands
            case "lookup":
                shape = (*outer, *_shape_of_ids(eqn))
                uses.lookups.append(
                    Lookup(operands[0] or "", shape, eqn, caller or eqn.source_info)
                )
            case walk.Call(body):
                # JAX shares one `jit` body between all its callers, so its lines may be another's.
                line = caller or (eqn.source_info if eqn.primitive is primitives.jit_p else None)
                results = _follow(body.jaxpr, operands, uses, outer, line)
            case walk.Loop(body):
                inner = (*outer, eqn.params["length"])
                for name in filter(None, _follow(body.jaxpr, operands, uses, inner, caller)):
                    uses.whole.setdefault(name, eqn)
            case _ if eqn.primitive.name != "stop_gradient":
                for name in filter(None, operands):
                    uses.whole.setdefault(name, eqn)
        tables.update(zip(eqn.outvars, results, strict=False))
    return find(jaxpr.outvars)


def _treatment(eqn: core.JaxprEqn, is_table: Sequence[Any]) -> str | walk.Call | walk.Loop | None:
    """How to get past an equation that has tables among its operands. None if it needs all rows."""
    primitive, params = eqn.primitive, eqn.params
    if primitive in (primitives.jit_p, primitives.remat_p, primitives.scan_p):
        match walk.opened(eqn):
            case walk.Call() as call:
                return call
            case walk.Loop() as loop if not any(is_table[loop.carry.start :]):
                return loop
    elif primitive is primitives.convert_element_type_p:
        return "cast" if jnp.issubdtype(params["new_dtype"], jnp.inexact) else None
    elif primitive.name in ("copy", "pvary"):
        return "cast"
    elif not any(is_table[1:]) and _takes_rows(eqn) and 0 not in _shape_of_ids(eqn):
        return "lookup"
    return None


def _takes_rows(eqn: core.JaxprEqn) -> bool:
    params = eqn.params
    if eqn.primitive is primitives.gather_p:
        numbers = params["dimension_numbers"]
        by_row = 0 in numbers.start_index_map and params["slice_sizes"][0] == 1
        known = params["mode"] in (_MODE.CLIP, _MODE.FILL_OR_DROP, _MODE.PROMISE_IN_BOUNDS)
        return by_row and known and not numbers.operand_batching_dims
    if eqn.primitive is primitives.dynamic_slice_p:
        return tuple(params["slice_sizes"][:1]) == (1,)
    is_slice = eqn.primitive is primitives.slice_p and bool(params["start_indices"])
    return is_slice and params["limit_indices"][0] - params["start_indices"][0] == 1


def _shape_of_ids(eqn: core.JaxprEqn) -> tuple[int, ...]:
    return walk.aval(eqn.invars[1]).shape[:-1] if eqn.primitive is primitives.gather_p else ()


@dataclasses.dataclass(frozen=True)
class _Table:
    array: jax.Array
    casts: tuple[core.JaxprEqn, ...] = ()

    def cast(self, part: jax.Array) -> jax.Array:
        for eqn in self.casts:
            is_cast = eqn.primitive is primitives.convert_element_type_p
            part = part.astype(eqn.params["new_dtype"]) if is_cast else part
        return part


def evaluate(
    jaxpr: core.Jaxpr, inputs: Sequence[Any], names: Sequence[str | None], offsets: Sequence[Any]
) -> tuple[list[Any], list[tuple[jax.Array, jax.Array]]]:
    """The outputs of `jaxpr`, and the ids and the rows of each lookup that `find_uses` lists.

    Each lookup's rows have one of `offsets` added. If those are zeros, nothing changes, and their
    gradients are those of the rows.
    """
    run = _Run(iter(offsets))
    outputs = run.evaluate(walk.Body(jaxpr, (), ()), _with_tables(inputs, names))
    return list(map(_whole, outputs)), run.found


def replay(
    jaxpr: core.Jaxpr, inputs: Sequence[Any], names: Sequence[str | None], rows: Sequence[Any]
) -> list[Any]:
    """The outputs of `jaxpr`, given the rows of each lookup. The tables are not read."""
    run = _Run(iter(rows), replay=True)
    return run.evaluate(walk.Body(jaxpr, (), ()), _with_tables(inputs, names))


def ids_of(jaxpr: core.Jaxpr, inputs: Sequence[Any], names: Sequence[str | None]) -> list[Any]:
    """The ids of each lookup. It computes nothing else."""
    offsets = [None] * len(find_uses(jaxpr, names).lookups)
    found = _only_lookups(walk.Body(jaxpr, (), ()), _with_tables(inputs, names), offsets)
    return [ids for ids, _ in found]


class _Run:
    """One evaluation. Each lookup takes the next of `given`, and adds its ids and rows to `found`.

    What is given is an offset or None. With `replay`, it is the rows themselves.
    """

    def __init__(self, given: Iterator[Any], *, replay: bool = False) -> None:
        self._given, self._replay = given, replay
        self.found: list[tuple[jax.Array, jax.Array]] = []

    def evaluate(self, body: walk.Body, inputs: Sequence[Any]) -> list[Any]:
        return walk.evaluate(body, inputs, self._apply)

    def _apply(self, eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        is_table = [isinstance(x, _Table) for x in operands]
        match any(is_table) and _treatment(eqn, is_table):
            case "cast":
                return [_Table(operands[0].array, (*operands[0].casts, eqn))]
            case "lookup":
                return [self._look_up(eqn, *operands)]
            case walk.Call(body) if eqn.primitive is primitives.remat_p:
                return self._remat(eqn, body, operands)
            case walk.Call(body):
                return self.evaluate(body, operands)
            case walk.Loop() as loop:
                return self._scan(eqn, loop, operands)
        results = walk.bind(eqn, *map(_whole, operands))
        return results if eqn.primitive.multiple_results else [results]

    def _look_up(self, eqn: core.JaxprEqn, table: _Table, *indices: Any) -> jax.Array:
        ids, given = _ids(eqn, *indices), next(self._given)
        rows = given if self._replay else take_rows(table.array, ids)
        rows = rows if self._replay or given is None else rows + given
        self.found.append((ids, rows))
        return _from_rows(eqn, table.cast(rows), ids, *indices)

    def _remat(self, eqn: core.JaxprEqn, body: walk.Body, operands: list[Any]) -> Sequence[Any]:
        """Take the rows beforehand, so that no table goes in and the backward pass needs none."""
        given = self._given_for(body, operands)
        found = _only_lookups(body, operands, given, replay=self._replay)
        self.found += found
        tables: Any = None

        def rest() -> list[Any]:
            nonlocal tables
            outputs = _Run((rows for _, rows in found), replay=True).evaluate(body, operands)
            arrays, tables = partition(outputs, lambda x: not isinstance(x, _Table))
            return arrays

        arrays = walk.checkpoint_like(eqn.params, rest)()
        return tables.fill(arrays)

    def _scan(self, eqn: core.JaxprEqn, loop: walk.Loop, operands: list[Any]) -> Sequence[Any]:
        start, stop, count = loop.carry.start, loop.carry.stop, len(loop.carry)

        def step(carry: list[Any], items: tuple[list[Any], list[Any]]) -> Any:
            run = _Run(iter(items[1]), replay=self._replay)
            outputs = run.evaluate(loop.body, [*operands[:start], *carry, *items[0]])
            outputs = list(map(_whole, outputs))
            return outputs[:count], (outputs[count:], run.found)

        items = (operands[stop:], self._given_for(loop.body, operands))
        carry, (stacked, found) = walk.scan_like(eqn, step, operands[start:stop], items)
        self.found += found
        return [*carry, *stacked]

    def _given_for(self, body: walk.Body, operands: list[Any]) -> list[Any]:
        names = ["table" if isinstance(x, _Table) else None for x in operands]
        return [next(self._given) for _ in find_uses(body.jaxpr, names).lookups]


def _only_lookups(
    body: walk.Body, inputs: Sequence[Any], given: Sequence[Any], *, replay: bool = False
) -> list[tuple[jax.Array, jax.Array]]:
    """The ids and the rows of each lookup in `body`, without its other results or its effects."""

    def flat() -> list[jax.Array]:
        run = _Run(iter(given), replay=replay)
        run.evaluate(body, inputs)
        return [array for pair in run.found for array in pair]

    arrays = cut(jax.make_jaxpr(flat)(), range(2 * len(given)), initial=True)({})
    return list(zip(arrays[::2], arrays[1::2], strict=True))


def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, in which an id out of range gives the nearest row."""
    rows = jnp.asarray(table).at[ids.reshape(-1)].get(mode="clip", wrap_negative_indices=False)
    return rows.reshape(*ids.shape, *table.shape[1:])


def _ids(eqn: core.JaxprEqn, *indices: Any) -> jax.Array:
    if eqn.primitive is primitives.slice_p:
        return jnp.asarray(eqn.params["start_indices"][0], int)
    ids = jnp.asarray(indices[0])
    if eqn.primitive is primitives.gather_p:
        ids = ids[..., eqn.params["dimension_numbers"].start_index_map.index(0)]
    if ids.dtype.kind == "u" and ids.dtype.itemsize >= 4:  # The largest would turn negative.
        ids = jnp.minimum(ids, 2**31 - 1)
    return ids.astype(int)


def _from_rows(eqn: core.JaxprEqn, rows: jax.Array, ids: jax.Array, *indices: Any) -> jax.Array:
    """The result of a lookup, from the rows that it names."""
    params, (length, *row) = eqn.params, walk.aval(eqn.invars[0]).shape
    if eqn.primitive is primitives.slice_p:
        ends = {"start_indices": 0, "limit_indices": 1}
        return walk.bind(eqn, rows[None], **{k: (x, *params[k][1:]) for k, x in ends.items()})
    if eqn.primitive is primitives.dynamic_slice_p:
        return walk.bind(eqn, rows[None], jnp.zeros_like(indices[0]), *indices[1:])
    numbers, inside = params["dimension_numbers"], (ids >= 0) & (ids < length)
    fills = params["mode"] == _MODE.FILL_OR_DROP
    plain = numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
    in_order = tuple(numbers.offset_dims) == tuple(range(ids.ndim, rows.ndim))
    if plain and in_order and list(params["slice_sizes"][1:]) == row:
        if not fills:
            return rows
        # In float32, since on some CPUs XLA aborts when it broadcasts a bfloat16 argument here.
        inside, wide = inside.reshape(*ids.shape, *[1] * len(row)), widened(rows)
        return jnp.where(inside, wide, jnp.array(params["fill_value"], wide.dtype)).astype(
            rows.dtype
        )
    # The same gather, on the rows in place of the table.
    places = jnp.arange(ids.size).reshape(ids.shape)
    places = jnp.where(inside, places, ids.size) if fills else places
    moved = jnp.asarray(indices[0], int).at[..., numbers.start_index_map.index(0)].set(places)
    return walk.bind(eqn, rows.reshape(ids.size, *row), moved, indices_are_sorted=False)


def _with_tables(inputs: Sequence[Any], names: Sequence[str | None]) -> list[Any]:
    return [_Table(x) if name else x for x, name in zip(inputs, names, strict=True)]


def _whole(value: Any) -> Any:
    return value.cast(value.array) if isinstance(value, _Table) else value

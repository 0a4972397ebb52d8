"""The programs that workers and servers run."""

import bisect
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxvars._core.frames.marks import Mark
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.state.blocks import is_small
from jaxvars._core.variables.keys import branch_stream
from jaxvars._ir import walk
from jaxvars._ir.program import Program
from jaxvars._ir.rebuild import substituted
from jaxvars._ir.slicing import conditions, inputs_needed
from jaxvars._rewrites.order import rows
from jaxvars._servers.cutting import Cut, cut_step
from jaxvars._servers.placing import Homes, own_ids, place
from jaxvars._servers.portable import Portable, shapes_of
from jaxvars._servers.tracing import Trace, check_can_be_sent, is_mark, line_of
from jaxvars._support.errors import library_depth

#: Is folded into each step's stream, so that its keys are none that a serial run splits off.
_SALT = 0x7073


class Work(NamedTuple):
    """What a worker does in a step."""

    #: Gives the results, the worker's own variables, the messages, and whether `rare` was needed.
    compute: Portable
    #: Gives the ids that `compute` looks up in each table, whose rows it takes in its place.
    find_ids: Portable | None
    #: The other shared variables that it takes: those that the step writes, and the others.
    pulls: list[str]
    constants: list[str]
    #: For each server, the keys of its messages.
    pushes: list[list[str]]
    #: The pulls and the messages that matter only in steps in which some `cond` is true.
    rare: frozenset[str]


class Commit(NamedTuple):
    """What a server does with a step's messages."""

    compute: Portable
    writes: list[str]


def plan(
    trace: Trace, on: Sequence[str], servers: Sequence[Sequence[str]]
) -> tuple[Homes, Work, list[Commit]]:
    """Where the variables go, and the programs.

    Args:
        trace: The step.
        on: The workers' platforms. There are none if they are in this process.
        servers: The same for each server.
    """
    if on:
        check_can_be_sent(trace)
    parts = cut_step(trace)
    own = [name for name in trace.writes if name in trace.own]
    outputs = [*trace.jaxpr.outvars, *(trace.writes[name] for name in own), *parts.messages]
    program = trace.program(outputs, trace.inputs)
    tables = _PulledRows(trace, program)
    whole = [key for key in program.keys if trace.is_shared(key) and key not in tables.names]
    pulls = [name for name in whole if name in trace.writes]
    homes = place(trace, parts, len(servers), set(whole))
    commits = [_commit(trace, parts, homes, i, there) for i, there in enumerate(servers)]
    rare, tests = _rarely_needed(trace, parts, program, set(pulls))
    program = trace.program([*outputs, *tests], trace.inputs)

    def compute(values: dict[str, Any]) -> Any:
        flat = iter(tables.evaluate(program, _with_stream(values)))
        results = [next(flat) for _ in trace.jaxpr.outvars]
        kept, sent = ({key: next(flat) for key in keys} for keys in (own, parts.messages.values()))
        return results, kept, sent, jnp.array([test.astype(bool) for test in flat], bool).any()

    work = Work(
        Portable.of(compute, _types(program) | tables.row_types(), on),
        tables.id_program(program, on),
        pulls,
        [name for name in whole if name not in trace.writes],
        [[key for key in x.compute.inputs if key not in trace.specs] for x in commits],
        rare,
    )
    return homes, work, commits


def _commit(trace: Trace, parts: Cut, homes: Homes, server: int, on: Sequence[str]) -> Commit:
    names = [name for name in parts.written if server in homes.servers[name]]
    program = trace.program([trace.writes[x] for x in names], trace.inputs | parts.messages)
    types = _types(program) | {name: trace.specs[name] for name in names}
    for name in homes.split.keys() & types.keys():
        own, spec = homes.rows(name, server), trace.specs[name]
        types[name] = jax.ShapeDtypeStruct((own.stop - own.start, *spec.shape[1:]), spec.dtype)

    def substitute(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
        if is_mark(eqn, Mark.ROWS) and eqn.params["name"] in homes.split:
            return functools.partial(own_ids, rows=homes.rows(eqn.params["name"], server))
        return None

    program = dataclasses.replace(program, jaxpr=substituted(program.jaxpr, substitute))
    return Commit(Portable.of(program, types, on), names)


def _rarely_needed(
    trace: Trace, parts: Cut, worker: Program, pulls: set[str]
) -> tuple[frozenset[str], list[Any]]:
    """The keys of what need not be moved unless one of some tests is true, and those tests."""
    writes = [trace.writes[name] for name in parts.written]
    servers = trace.program(writes, trace.inputs | parts.messages)
    rare = {
        trace.inputs[var]: tests
        for var, tests in conditions(worker.jaxpr).items()
        if trace.inputs.get(var) in pulls
    }
    for var, tests in conditions(servers.jaxpr).items():
        known = all(isinstance(test, core.Var) and test in parts.messages for test in tests)
        if var in parts.messages and known:
            rare[parts.messages[var]] = tests
    distinct = {id(test): test for tests in rare.values() for test in tests}
    return frozenset(rare), list(distinct.values())


class _PulledRows:
    """The shared variables of which a worker needs only the rows that it looks up."""

    def __init__(self, trace: Trace, program: Program) -> None:
        self._trace = trace
        self.names = {
            key
            for key in filter(trace.is_shared, program.keys)
            if not (is_small(trace.specs[key]) or trace.specs[key].belongs_to("optimizer"))
        }
        uses = rows.Uses(program.jaxpr, self._input_names(program))
        # A table behind `stop_gradient` in a loop is not followed to its lookups.
        eqns = walk.all_equations(program.jaxpr)
        hidden = {walk.aval(e.invars[0]).shape for e in eqns if e.primitive.name == "stop_gradient"}
        self._counts = dict.fromkeys(self.names, 0)
        for lookup in uses.taps:
            self._counts[lookup.name] += math.prod(rows.shape_of(lookup))
        for name, count in self._counts.items():
            spec = trace.specs[name]
            is_whole = name in uses.whole or name in uses.returned or spec.shape in hidden
            if is_whole or not 0 < count < spec.shape[0]:
                self.names.remove(name)
            if (place := uses.whole.get(name)) and place.eqn.primitive.name.startswith("scat"):
                warnings.warn(
                    f"The step reads {name!r} after writing it at {line_of(place.eqn)}, so "
                    "each worker pulls the whole table. Look up its rows before the write.",
                    stacklevel=library_depth(),
                )
        self._lookups = [lookup for lookup in uses.taps if lookup.name in self.names]

    def row_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        specs = (self._trace.specs[name] for name in self.names)
        return {
            x.name: jax.ShapeDtypeStruct((self._counts[x.name], *x.shape[1:]), x.dtype)
            for x in specs
        }

    def evaluate(self, program: Program, values: Mapping[str, Any]) -> list[Any]:
        """`program`, given each table's rows in the order of `id_program`."""
        taken, parts = dict.fromkeys(self.names, 0), []
        for lookup in self._lookups:
            table, shape = lookup.name, rows.shape_of(lookup)
            start, taken[table] = taken[table], taken[table] + math.prod(shape)
            part = values[table][start : taken[table]]
            parts.append(part.reshape(*shape, *part.shape[1:]))
        inputs = program.inputs(values, ())
        return rows.replay(program.jaxpr, inputs, self._input_names(program), parts)

    def id_program(self, program: Program, on: Sequence[str]) -> Portable | None:
        if not self.names:
            return None
        names, types = sorted(self.names), _types(program)

        def find(given: dict[str, Any]) -> dict[str, jax.Array]:
            values = {key: jnp.zeros(x.shape, x.dtype) for key, x in types.items()} | given
            inputs = program.inputs(_with_stream(values), ())
            found = rows.ids_of(program.jaxpr, inputs, self._input_names(program))
            ids: dict[str, list[jax.Array]] = {name: [] for name in names}
            for lookup, own in zip(self._lookups, found, strict=True):
                length = self._trace.specs[lookup.name].shape[0]
                ids[lookup.name].append(jnp.clip(own.ravel(), 0, length - 1))
            return {name: jnp.concat(parts) for name, parts in ids.items()}

        # A dict's keys are traced in sorted order.
        keys, jaxpr = sorted(types), jax.make_jaxpr(find)(shapes_of(types)).jaxpr

        def needed_by(count: int) -> list[str]:
            """The keys that the ids of the first `count` tables depend on."""
            wanted = [i < count for i in range(len(names))]
            return list(itertools.compress(keys, inputs_needed(jaxpr, wanted)))

        def shared_in(count: int) -> str:
            return next(filter(self._trace.is_shared, needed_by(count)), "")

        needed = needed_by(len(names))
        if any(map(self._trace.is_shared, needed)):
            first = bisect.bisect(range(len(names)), False, key=lambda i: bool(shared_in(i + 1)))
            raise ValueError(
                f"The ids of the rows of {names[first]!r} depend on the variable "
                f"{shared_in(first + 1)!r}, but a worker must know them before it pulls. Compute "
                "them from the batch alone."
            )
        return Portable.of(find, {key: types[key] for key in needed}, on)

    def _input_names(self, program: Program) -> list[str | None]:
        return program.by_input(lambda key: key if key in self.names else None)


def _with_stream(values: dict[str, Any]) -> dict[str, Any]:
    if STREAM not in values:
        return values
    return {**values, STREAM: branch_stream(values[STREAM], jnp.uint32(_SALT))}


def _types(program: Program) -> dict[str, Any]:
    avals = map(walk.aval, program.jaxpr.invars[len(program.consts) :])
    return dict(zip(program.keys, avals, strict=True))

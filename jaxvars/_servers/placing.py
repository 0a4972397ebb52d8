"""Which server holds each shared variable."""

import dataclasses
import itertools
from collections.abc import Collection

import jax
from jax.extend import core

from jaxvars._core.frames.marks import Mark
from jaxvars._core.state.blocks import is_small
from jaxvars._ir.slicing import variables_in
from jaxvars._servers.cutting import Cut
from jaxvars._servers.tracing import Trace, is_mark


@dataclasses.dataclass(frozen=True)
class Homes:
    """A variable is on one server, or split by rows over all, or is a counter that all keep."""

    count: int
    servers: dict[str, tuple[int, ...]]
    #: The number of rows of each variable that is split.
    split: dict[str, int]

    def rows(self, name: str, server: int) -> slice:
        """The rows that a server has of a split variable."""
        length = self.split[name]
        return slice(length * server // self.count, length * (server + 1) // self.count)


def place(trace: Trace, cut: Cut, count: int, pulled_whole: Collection[str]) -> Homes:
    """Spread the variables over `count` servers, so that each holds about as many bytes."""
    shared = list(filter(trace.is_shared, trace.specs))
    everywhere = _counters(trace, cut)
    groups = {name: {name} for name in shared if name not in everywhere}
    ties = list(trace.beside.items())
    for need in cut.needs:
        writes, values = (names - everywhere for names in need)
        ties += itertools.pairwise([*writes, *values] if writes and values else [])
    for a, b in ties:
        if a in groups and b in groups and groups[a] is not groups[b]:
            smaller, larger = sorted((groups[a], groups[b]), key=len)
            larger |= smaller
            groups.update(dict.fromkeys(smaller, larger))

    def size(group: Collection[str]) -> int:
        return sum(trace.specs[name].size * trace.specs[name].dtype.itemsize for name in group)

    homes, share = Homes(count, {}, {}), size(shared) / count
    loads, every = [0.0] * count, tuple(range(count))
    distinct = {id(group): group for group in groups.values()}.values()
    for group in sorted(distinct, key=size, reverse=True):
        is_large = size(group) > share and group.isdisjoint(pulled_whole)
        if is_large and _can_split(trace, cut, group, count):
            homes.split.update({name: trace.specs[name].shape[0] for name in group})
            homes.servers.update(dict.fromkeys(group, every))
        else:
            server = loads.index(min(loads))
            loads[server] += size(group)
            homes.servers.update(dict.fromkeys(group, (server,)))
    homes.servers.update(dict.fromkeys(everywhere, every))
    return homes


def _counters(trace: Trace, cut: Cut) -> set[str]:
    """The scalars that every server can keep up for itself, such as an optimizer's count.

    Each update needs them, so on one server they would tie all variables to it.
    """
    specs, tied = trace.specs, {*trace.beside, *trace.beside.values()}
    scalars = {name for name in cut.written if not (specs[name].shape or specs[name].trainable)}
    scalars -= tied
    while dependent := {
        name for need in cut.needs if not need.values <= scalars for name in need.writes & scalars
    }:
        scalars -= dependent
    return scalars


def _can_split(trace: Trace, cut: Cut, group: set[str], count: int) -> bool:
    """Whether these are tables of one length, in which each write changes each row by itself."""
    specs = [trace.specs[name] for name in group]
    if any(is_small(x) and x.slot is None for x in specs if x.beside is None):
        return False
    if len({x.shape[:1] for x in specs}) > 1 or not specs[0].shape or specs[0].shape[0] < count:
        return False
    writes = [trace.writes[name] for name in cut.written if name in group]
    tables = {var for var, key in trace.inputs.items() if key in group}
    ids: set[core.Var] = set()
    for eqn in trace.program(writes, trace.inputs | cut.messages).jaxpr.eqns:
        name, operands = eqn.primitive.name, list(variables_in(eqn.invars))
        if not tables.isdisjoint(operands):
            by_rows = (name == "gather" or name.startswith("scatter")) and operands[1] in ids
            if not (by_rows and tables.isdisjoint(operands[1:])):
                return False
            tables.update(eqn.outvars if name != "gather" else ())
        elif is_mark(eqn, Mark.ROWS) or not ids.isdisjoint(operands):
            ids.update(eqn.outvars)
    return all(not isinstance(x, core.Literal) and x in tables for x in writes)


def own_ids(ids: jax.Array, rows: slice) -> jax.Array:
    """`ids` within the part of a table that has `rows`. Those of other rows are out of range."""
    return jax.numpy.where((ids >= rows.start) & (ids < rows.stop), ids, rows.stop) - rows.start

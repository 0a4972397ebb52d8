"""Counting the collectives of a compiled program. XLA offers them only as the text of its HLO."""

import collections
import functools
import math
import re
from typing import NamedTuple

import numpy as np

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|collective-broadcast"
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z-]+)\((.*)$", re.MULTILINE)
_CALLED = re.compile(r"(?:body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.-]+)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"


class Traffic(NamedTuple):
    """What one kind of collective moves in a step."""

    kind: str  #: XLA's name for it, such as "all-gather".
    axis: str  #: "replica" between replicas, "model" within each, or "both".
    calls: int  #: How often it runs.
    bytes: int  #: The size of its results on one device, over all calls.


def traffic_in(hlo: str, devices_per_replica: int, devices: int) -> tuple[Traffic, ...]:
    """A `while_loop` of unknown length counts once, and so does each branch of a `cond`."""
    found = list(_COMPUTATION.finditer(hlo))
    bodies = {match[2]: match[3] for match in found}

    @functools.cache
    def count(computation: str) -> collections.Counter[tuple[str, str, str]]:
        totals = collections.Counter[tuple[str, str, str]]()
        instructions = _INSTRUCTION.findall(bodies.get(computation, ""))
        # An asynchronous collective has its groups where it starts, and its result where it ends.
        ends = {
            _names(rest)[0]: result for _, result, op, rest in instructions if op.endswith("-done")
        }
        for name, result, operation, rest in instructions:
            if collective := re.fullmatch(f"({_KINDS})(-start)?", operation):
                if axis := _axis(_first_group(rest, devices), devices_per_replica):
                    totals[collective[1], axis, "calls"] += 1
                    totals[collective[1], axis, "bytes"] += _bytes(ends.get(name, result))
                continue
            trips = re.search(r"known_trip_count\W+n\W+(\d+)", rest)
            for called in _names(" ".join(_CALLED.findall(rest))):
                for key, amount in count(called).items():
                    totals[key] += amount * (int(trips[1]) if trips else 1)
        return totals

    totals = count(next(match[2] for match in found if match[1]))
    kinds = sorted({key[:2] for key in totals})
    return tuple(Traffic(*x, totals[*x, "calls"], totals[*x, "bytes"]) for x in kinds)


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.-]+)", text)


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _bytes(result: str) -> int:
    arrays = _ARRAY.findall(result)
    return sum(math.prod(_numbers(shape)) * int(bits or 8) for _, bits, shape in arrays) // 8


def _axis(group: list[int], devices_per_replica: int) -> str | None:
    """None for a group of one device, which moves nothing."""
    replicas, places = map(set, np.divmod(group, devices_per_replica))
    names = {(True, False): "replica", (False, True): "model", (True, True): "both"}
    return names.get((len(replicas) > 1, len(places) > 1))


def _first_group(attributes: str, devices: int) -> list[int]:
    """The devices of one group of a collective. XLA has three ways to write the groups."""
    if pairs := re.search(r"source_target_pairs=\{(.*?)\}\}", attributes):
        return next((x for x in map(_numbers, pairs[1].split("},")) if x[0] != x[1]), [0])
    groups = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return _numbers(listed[1])
    if iota := re.match(rf"\[\d+,(\d+)\]<={_IOTA}", groups):
        return _ids(iota[2], iota[3])[: int(iota[1])].tolist()
    if mesh := re.match(rf"mesh\[(.*?)\](?:, device_ids=\({_IOTA}\))? \{{(.*?)\}}", groups):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
        ids = _ids(mesh[2] or str(devices), mesh[3]).reshape(list(sizes.values()))
        places = {name: np.zeros(1, int) for name in sizes}
        # `'x':(2)4` is the part of size 4 of the axis x, after a part of size 2.
        for name, before, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", mesh[4]):
            count = int(size or sizes[name])
            steps = np.arange(count) * (sizes[name] // int(before or 1) // count)
            places[name] = np.add.outer(places[name], steps).ravel()
        return ids[np.ix_(*places.values())].ravel().tolist()
    if groups.startswith("{}") or not groups:
        return list(range(devices))
    raise ValueError(f"This version of XLA writes its groups in an unknown way: {groups[:80]}")


def _ids(shape: str, order: str | None) -> np.ndarray:
    ids = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return (ids.transpose(_numbers(order)) if order else ids).ravel()

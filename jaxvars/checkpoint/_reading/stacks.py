"""Restoring a stack of layers from one variable for each layer, and the other way round."""

import functools
import itertools
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._reading.fitting import (
    as_part_of,
    check_rounded_once,
    fitted,
    fitted_stack,
    is_recoded,
    regrouped,
    stacked,
)
from jaxvars.checkpoint._reading.source import Source


def restacked(source: Source, entries: Mapping[str, Entry], targets: Iterable[Spec]) -> Source:
    """A source of `entries`, which has its layers stacked or apart as `targets` have them.

    Only values that fit no target by name are regrouped, and only if the layers are complete.
    """
    specs = {spec.name: spec for spec in targets}
    saved = {name: x for name, x in entries.items() if name not in specs and not x.leading}
    missing = specs.keys() - entries.keys()
    result = _Restacked(source, entries)
    for name in sorted(missing):
        stack = specs[name]
        for layers in layers_of(name, saved):
            if not are_layers([result.entries.get(layer) for layer in layers], stack):
                continue
            if why := miscounted(len(layers), stack):
                result.hints[name] = f"{name!r} {why}."
            elif name not in result.entries:
                result.stack(name, layers)
    for name in sorted(saved):
        for layers in layers_of(name, missing):
            shapes = {(len(layers), *specs[layer].plain.shape) for layer in layers}
            if name in result.entries and shapes == {saved[name].spec.plain.shape}:
                result.unstack(name, [specs[layer] for layer in layers])
    return result


def layers_of(stack: str, names: Container[str]) -> Iterator[list[str]]:
    """Each run of `names` that is the name `stack` with 0, 1, 2 and so on put in.

    For "layers/w", a run may start with "layers/0/w", "layers_0/w" or "layers.0.w".
    """
    for gap in re.finditer("[/.]", stack):
        head, tail = stack[: gap.start()], stack[gap.end() :]
        for before, after in itertools.product("/_.", dict.fromkeys([gap[0], "."])):
            layers: list[str] = []
            while (name := f"{head}{before}{len(layers)}{after}{tail}") in names:
                layers.append(name)
            if layers:
                yield layers


def are_layers(entries: Sequence[Entry | None], stack: Spec) -> bool:
    """Whether the entries are all there and alike, and have the shape of one layer of `stack`."""
    specs = [x.spec.plain for x in entries if x and not x.leading]
    forms = {(spec.shape, spec.dtype, spec.placement, spec.role) for spec in specs}
    is_complete = len(specs) == len(entries) and len(forms) == 1
    return is_complete and bool(stack.shape) and specs[0].shape == stack.plain.shape[1:]


def miscounted(layers: int, stack: Spec) -> str | None:
    """Why that many saved layers cannot be those of `stack`, if they cannot."""
    if layers == (length := stack.plain.shape[0]):
        return None
    return f"does not fit: {layers} layers are saved, and the stack has {length}"


class _Restacked(Source):
    def __init__(self, source: Source, entries: Mapping[str, Entry]) -> None:
        super().__init__(source.path, dict(entries))
        self.description, self.hints = source.description, dict(source.hints)
        self.not_numbers, self._source = source.not_numbers, source
        #: For each new entry, by its spec's name: the entries it is made of, and which row it is.
        self._made: dict[str, tuple[list[Entry], int | None]] = {}
        #: For each stack that is taken apart: its layers' variables, and their values in codes.
        self._layers: dict[str, list[Spec]] = {}
        self._recoded: dict[str, Any] = {}

    def stack(self, name: str, layers: list[str]) -> None:
        parts = [self.entries.pop(layer) for layer in layers]
        self._add(name, (len(parts), *parts[0].spec.plain.shape), parts, None)

    def unstack(self, name: str, layers: list[Spec]) -> None:
        stack = self.entries.pop(name)
        self._layers[stack.spec.name] = layers
        for row, layer in enumerate(layers):
            check_rounded_once(stack, layer)
            self._add(layer.name, stack.spec.plain.shape[1:], [stack], row)

    def verify(self) -> None:
        self._source.verify()

    def read(self, entries: Mapping[str, Entry], placed: Any = None) -> dict[str, Any]:
        made = {k: self._made[x.spec.name] for k, x in entries.items() if x.spec.name in self._made}
        plain = {name: entry for name, entry in entries.items() if name not in made}
        parts = {f":{x.spec.name}": x for own, _ in made.values() for x in own}
        values = self._source.read(
            plain | parts, {k: x for k, x in (placed or {}).items() if k in plain}
        )
        for name, (own, row) in made.items():
            layers = [(x, functools.partial(values.get, f":{x.spec.name}")) for x in own]
            if row is None:
                values[name] = stacked(layers, entries[name])
            else:
                whole = as_part_of(entries[name], own[0], values[f":{own[0].spec.name}"])
                values[name] = _row(whole, own[0], row)
        return {name: values[name] for name in entries}

    def read_for(self, entry: Entry, target: Spec, *, as_one: bool = False) -> Any:
        if entry.spec.name not in self._made:
            return self._source.read_for(entry, target, as_one=as_one)
        parts, row = self._made[entry.spec.name]
        if row is None:
            layers = [(part, functools.partial(self._read_part, part)) for part in parts]
            return fitted_stack(layers, entry, target, as_one=as_one)
        if target.name not in self._recoded:
            # All its layers now, so that the stack is neither held nor read again.
            whole = as_part_of(entry, parts[0], self._read_part(parts[0]))
            for row, layer in enumerate(self._layers[parts[0].spec.name]):
                if layer.name == target.name or is_recoded(entry, layer):
                    value = _row(whole, parts[0], row)
                    self._recoded[layer.name] = fitted(value, entry, layer, as_one=as_one)
        return self._recoded.pop(target.name)

    def place_of(self, entry: Entry) -> tuple[Path, int] | None:
        return None if entry.spec.name in self._made else self._source.place_of(entry)

    def _read_part(self, part: Entry) -> Any:
        return self._source.read({part.spec.name: part})[part.spec.name]

    def _add(self, name: str, shape: tuple[int, ...], parts: list[Entry], row: int | None) -> None:
        # No saved name has a colon, so this cannot be taken for a renamed entry's own.
        self.entries[name] = regrouped(parts, f":{name}", shape)
        self._made[f":{name}"] = (parts, row)


def _row(value: Any, stack: Entry, row: int) -> np.ndarray:
    return np.asarray(np.take(value, row, int(stack.spec.placement.per_replica)))

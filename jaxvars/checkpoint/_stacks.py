"""Restoring a stack of layers from one variable for each layer, and the other way round."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._source import Source

#: A layer's number in a name, as in "layers/3/w", "layers_3/w" or "layers.3.w".
_NUMBER = re.compile(r"[/_.](0|[1-9]\d{0,5})(?=[/.])")


def restacked(source: Source, entries: Mapping[str, Entry], targets: Iterable[Spec]) -> Source:
    """A source of `entries`, which has its layers stacked or apart as `targets` have them.

    Only values that fit no target by name are regrouped, and only if the layers are complete.
    """
    specs = {spec.name: spec for spec in targets}
    saved = {name: x for name, x in entries.items() if name not in specs and not x.leading}
    missing = specs.keys() - entries.keys()
    result = _Restacked(source, entries)
    for name, layers in _layers_among(saved).items():
        forms = {
            (saved[x].spec.shape, saved[x].spec.dtype, saved[x].spec.placement) for x in layers
        }
        fits = name in missing and specs[name].shape == (len(layers), *saved[layers[0]].spec.shape)
        if fits and len(forms) == 1 and all(layer in result.entries for layer in layers):
            result.stack(name, layers)
    for name, layers in _layers_among(missing).items():
        shapes = {(len(layers), *specs[layer].shape) for layer in layers}
        if name in saved and name in result.entries and shapes == {saved[name].spec.shape}:
            result.unstack(name, layers)
    return result


def _layers_among(names: Iterable[str]) -> dict[str, list[str]]:
    """For each name with a number taken out: the names that have 0, 1, 2 and so on there."""
    found: dict[tuple[str, int, str], dict[int, str]] = collections.defaultdict(dict)
    for name in sorted(names):
        for number in _NUMBER.finditer(name):
            rest = name[: number.start()] + name[number.end() :]
            found[rest, number.start(), number[0][0]][int(number[1])] = name
    whole = {key: x for key, x in found.items() if max(x) == len(x) - 1}
    return {rest: [x[i] for i in range(len(x))] for (rest, *_), x in whole.items()}


class _Restacked(Source):
    def __init__(self, source: Source, entries: Mapping[str, Entry]) -> None:
        super().__init__(source.path, dict(entries))
        self.description, self.hints = source.description, source.hints
        self.not_numbers, self._source = source.not_numbers, source
        #: For each new entry, by its spec's name: the entries it is made of, and which row it is.
        self._made: dict[str, tuple[list[Entry], int | None]] = {}

    def stack(self, name: str, layers: list[str]) -> None:
        parts = [self.entries.pop(layer) for layer in layers]
        self._add(name, (len(parts), *parts[0].spec.shape), parts, None)

    def unstack(self, name: str, layers: list[str]) -> None:
        stack = self.entries.pop(name)
        for row, layer in enumerate(layers):
            self._add(layer, stack.spec.shape[1:], [stack], row)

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
            axis, keys = int(own[0].spec.placement.per_replica), [f":{x.spec.name}" for x in own]
            if row is None:
                values[name] = np.stack([values[key] for key in keys], axis)
            else:
                values[name] = np.asarray(np.take(values[keys[0]], row, axis))
        return {name: values[name] for name in entries}

    def _add(self, name: str, shape: tuple[int, ...], parts: list[Entry], row: int | None) -> None:
        # No saved name has a colon, so this cannot be taken for a renamed entry's own.
        spec = dataclasses.replace(parts[0].spec, name=f":{name}", shape=shape)
        self.entries[name] = dataclasses.replace(parts[0], spec=spec)
        self._made[spec.name] = (parts, row)

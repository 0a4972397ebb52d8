"""Reading a run's start onto the devices, so that it is held once."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._core.frames.pure import Donated
from jaxvars._core.specs.adapters import Factor, weight_of
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.coded import decoded
from jaxvars._core.state.layout import Layout
from jaxvars._support.convert import wide
from jaxvars.checkpoint._inner import Entry, Filling, Source

#: The scope of the averages that a config's `average` keeps.
AVERAGES = "ema/"


def read_into(
    layout: Layout, source: Source, found: Mapping[str, Entry], merged: Mapping[str, Factor]
) -> Donated:
    """A state of the entries `found`, with the update of the `merged` factors in their weights."""
    shapes = {x: jax.ShapeDtypeStruct(x.shape, x.specs[0].dtype) for x in layout.blocks}
    ready = _Ready(source, found, merged)
    filling = Filling(ready, shapes, layout.mesh, partial=False, weights_only=True)
    return Donated(layout, tuple(filling.new_arrays().values()))


class _Ready(Source):
    """Adds the updates in as it reads, and gives an average the dtype that its entry says."""

    def __init__(
        self, source: Source, found: Mapping[str, Entry], merged: Mapping[str, Factor]
    ) -> None:
        super().__init__(source.path, dict(found))
        self._source, self.reads_singly = source, source.reads_singly
        self._updates = list(dict.fromkeys((weight_of(name), x) for name, x in merged.items()))
        #: The weights that get an update, as they are saved. With it, they are floats.
        self._bases = {weight: found[weight] for weight, _ in self._updates if weight in found}
        for name, entry in self._bases.items():
            self.entries[name] = dataclasses.replace(entry, spec=entry.spec.plain)

    def verify(self) -> None:
        self._source.verify()

    def read(self, entries: Mapping[str, Entry], placed: Any = None) -> dict[str, Any]:
        updates = [(weight, factor) for weight, factor in self._updates if weight in entries]
        factors = {k: self._source.entries[k] for name, x in updates for k in x.names(name)}
        averages = [name for name, x in entries.items() if x.spec.name.startswith(AVERAGES)]
        bases = {name: x for name, x in self._bases.items() if name in entries}
        changed = {*averages, *bases}
        placed = {name: x for name, x in (placed or {}).items() if name not in changed}
        values = self._source.read({**entries, **bases, **factors}, placed)
        for name, entry in bases.items():
            values[name] = decoded(entry.spec, values[name])
        for name in averages:
            values[name] = values[name].astype(entries[name].spec.dtype, copy=False)
        for weight, factor in updates:
            a, b = (jnp.asarray(values.pop(name)) for name in factor.names(weight))
            base = jnp.asarray(values[weight], wide(values[weight].dtype))
            values[weight] = np.asarray(factor.parts(base, a, b).materialize())
        return values

    def read_for(self, entry: Entry, target: Spec, *, as_one: bool = False) -> Any:
        if target.name in self._bases or entry.spec.name.startswith(AVERAGES):
            return super().read_for(entry, target, as_one=as_one)
        return self._source.read_for(entry, target, as_one=as_one)

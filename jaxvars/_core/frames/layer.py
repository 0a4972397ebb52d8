"""The frame of the body of `scan_layers` or a named `vmap`, which sees one row of each stack."""

import abc
import collections
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._core.frames.frame import Frame, Loader
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.staging import StagingFrame, outside_replicas
from jaxvars._core.specs.spec import Spec
from jaxvars._support.matching import in_scope


class LayerFrame(StagingFrame):
    #: The layer's number, which is traced. The body sets it first of all.
    index: Any = None

    def __init__(self, scope: str, length: int, parent: Frame, *args: Any) -> None:
        super().__init__(parent, *args)
        self.scope, self.length = scope, length
        self._known = collections.ChainMap(self.created, _OneLayer(self))  # type: ignore[arg-type]

    def is_stacked(self, name: str) -> bool:
        """Whether each layer has its own of a variable that exists."""
        if name in self.created:
            return self._would_stack(self.created[name])
        return self.parent.known()[name].placement.stacks[:1] == (self.scope,)

    def outside(self, spec: Spec) -> Spec:
        """The spec that a variable which is declared here has in the parent frame."""
        return spec.stacked(self.scope, self.length) if self._would_stack(spec) else spec

    def saved_initial(self, spec: Spec) -> jax.Array | None:
        saved = self.parent.saved_initial(self.outside(spec))
        if saved is None or not self._would_stack(spec):
            return saved
        with outside_replicas(self):
            return jnp.asarray(saved)[self.index]

    def redeclare(self, spec: Spec) -> None:
        if spec.name not in self.created:
            self.parent.redeclare(self.outside(spec) if self.is_stacked(spec.name) else spec)

    def vary_by_layer(self, name: str, key: jax.Array) -> jax.Array:
        key, owner = self.parent.vary_by_layer(name, key), name.partition(":")[0]
        if not (in_scope(owner, self.scope) or name.startswith(f"{STREAM}:")):
            return key
        with outside_replicas(self):
            return jax.random.fold_in(key, self.index)

    def release(self) -> list[jax.Array]:
        self.index = None
        return super().release()

    def _would_stack(self, spec: Spec) -> bool:
        """Those under the scope are stacked, and what a creator keeps for each of those."""
        if spec.name.startswith(f"{self.scope}/"):
            return True
        owners = [spec.beside] if spec.beside else []
        if spec.belongs_to("optimizer"):  # Its name is `<optimizer>/<variable>/<slot>`.
            parts = spec.name.split("/")
            owners += ["/".join(parts[start:-1]) for start in range(1, len(parts) - 1)]
        return next((self.is_stacked(name) for name in owners if name in self._known), False)


class LaneFrame(LayerFrame):
    """Its layers are lanes, which run at once. So none can write what they all share."""

    is_lane = True

    def create(self, spec: Spec, value: jax.Array) -> None:
        if (spec.trainable or spec.frozen) and not self._would_stack(spec):
            raise ValueError(
                f"{spec.name!r} is first declared in a lane of {self.scope!r}, but under another "
                "scope, so all lanes would have the same weights. For its own in each, name it "
                "under that scope, as in `jv.from_flax(module, f'{jv.get_variable_scope()}/net')` "
                "inside the function. To share it, declare it before the `vmap`."
            )
        super().create(spec, value)

    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        if name != STREAM and not self.is_stacked(name):
            raise ValueError(
                f"Cannot write {name!r} at {line}: all lanes of `vmap(name={self.scope!r})` share "
                "it. Return the values, and write their reduction outside. For one in each lane, "
                f"declare it inside with a name under {self.scope!r}, as with an optimizer's or a "
                f"metric's `name='{self.scope}/...'`."
            )
        super().put(name, value, line)


def layer_scopes(frame: Frame) -> list[str]:
    """The scope of each `scan_layers` or named `vmap` whose body `frame` is in."""
    return [outer.scope for outer in frame.lineage() if isinstance(outer, LayerFrame)]


def spec_in_root(frame: Frame, spec: Spec) -> Spec:
    """The spec that a variable which is declared in `frame` has outside all stacks' bodies."""
    for outer in frame.lineage():
        spec = outer.outside(spec) if isinstance(outer, LayerFrame) else spec
    return spec


def own_layer(frame: Frame, spec: Spec, stack: Any) -> jax.Array:
    """The part of a value for `spec_in_root(frame, spec)` that belongs to the current layer."""
    indices: list[Any] = []
    for outer in frame.lineage():
        if isinstance(outer, LayerFrame) and (wider := outer.outside(spec)) is not spec:
            spec, indices = wider, [outer.index, *indices]
    with outside_replicas(frame):
        return jnp.asarray(stack)[tuple(indices)]


class Stackable(abc.ABC):
    """A `Loader` whose value may turn out to be one layer of a stack."""

    @staticmethod
    @abc.abstractmethod
    def regroup(saved: dict[str, Loader], stack: Spec) -> None:
        """If `saved` has the layers of `stack` apart, put one loader in their place."""


def stack_saved_layers(frame: Frame, spec: Spec) -> None:
    """Let a new variable find its saved value, even if that was saved layer by layer."""
    saved = frame.root.saved
    first = next(iter(saved.values()), None)
    if spec.name not in saved and isinstance(first, Stackable):
        first.regroup(saved, spec_in_root(frame, spec))


class _OneLayer(Mapping[str, Spec]):
    """The parent frame's variables, as a layer sees them."""

    def __init__(self, frame: LayerFrame) -> None:
        self._frame = frame

    def __getitem__(self, name: str) -> Spec:
        frame = self._frame
        spec = frame.parent.known()[name]
        return spec.one_layer() if spec.placement.stacks[:1] == (frame.scope,) else spec

    def __iter__(self) -> Iterator[str]:
        return iter(self._frame.parent.known())

    def __len__(self) -> int:
        return len(self._frame.parent.known())

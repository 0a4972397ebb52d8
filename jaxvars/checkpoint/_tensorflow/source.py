"""A TensorFlow checkpoint as a `Source`, with its optimizers' state under jaxvars' names."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._migrations import FOREIGN, IMPLIED, OPTIONAL
from jaxvars.checkpoint._reading.source import Source
from jaxvars.checkpoint._tensorflow.bundle import Bundle
from jaxvars.checkpoint._tensorflow.counting import updates_of_adam
from jaxvars.checkpoint._tensorflow.graph import SavedOptimizer, contents_of, owner_in

_AVERAGE = "/ExponentialMovingAverage"
#: An optimizer's scalars that are state, and our names for them.
_SCALARS = {
    **dict.fromkeys(["_u_product", "_m_cache", "momentum_cache"], "momentum_product"),
    **dict.fromkeys(["current_loss_scale", "dynamic_scale"], "loss_scale"),
    **dict.fromkeys(["good_steps", "step_counter"], "good_steps"),
}


class TensorFlowSource(Source):
    def __init__(self, prefix: Path) -> None:
        super().__init__(prefix.absolute(), {})
        self._bundle = Bundle(self.path)
        self._contents = contents = contents_of(self._bundle)
        self.description, self.not_numbers = "TensorFlow checkpoint", contents.skipped
        self._readers: dict[str, Callable[[], np.ndarray]] = {}
        #: The keys that are not yet entries, by name.
        self._left = {name: key for key, name in contents.names.items()}
        self._step_key = self._left.get("global_step")
        self._step_is_used = False
        for optimizer in contents.optimizers:
            name = "optimizer" if len(contents.optimizers) == 1 else optimizer.path
            self._add_optimizer(name, optimizer)
        if not contents.optimizers and (step := self._global_step()) is not None:
            self._add_count("optimizer", step, OPTIONAL, IMPLIED)  # Plain SGD saves nothing.
        self._add_rest()

    def read(self, entries: Mapping[str, Entry], placed: Any = None) -> dict[str, Any]:
        return {name: self._readers[entry.spec.name]() for name, entry in entries.items()}

    def verify(self) -> None:
        for key in self._contents.names:
            self._bundle.read(key)

    def _add(self, name: str, like: Any, read: Callable[[], Any], *collections: str) -> bool:
        """Add an entry with the shape and the dtype of `like`, unless its name is taken."""
        if name in self.entries or name in self._left:
            return False
        spec = Spec(name, like.shape, like.dtype, collections=(FOREIGN, *collections))
        self.entries[name], self._readers[name] = Entry(spec, (), None, None), read
        return True

    def _move(self, key: str, name: str, *collections: str, factor: float | None = None) -> None:
        """Make a tensor an entry. It keeps its own name if `name` is taken."""

        def read() -> np.ndarray:
            value = self._bundle.read(key)
            return value if factor is None else np.asarray(value * factor, value.dtype)

        own = self._contents.names[key]
        if own in self._left:
            del self._left[own]
            if not self._add(name, self._bundle.tensors[key], read, *collections):
                self._left[own] = key

    def _add_optimizer(self, name: str, saved: SavedOptimizer) -> None:
        kinds, factor = {slot for _, slot in saved.slots.values()}, None
        slots = saved.slots
        if saved.count and kinds == {"momentum"}:
            # Keras's SGD keeps its last move, where TensorFlow's v1 and jaxvars sum gradients.
            rate = self._number(
                saved.scalars.get("learning_rate") or saved.scalars.get("_learning_rate")
            )
            rate = None if self._number(saved.scalars.get("decay")) else rate
            factor, slots = (-1 / rate, slots) if rate else (None, {})
            if not rate:
                self.hints[name] = (
                    "Keras's momentum is scaled by the last learning rate, which under a schedule "
                    "the checkpoint lacks. So the momentum cannot be recovered."
                )
        for key, (owner, slot) in slots.items():
            stem = f"{name}/{self._contents.names[owner]}"
            self._move(key, f"{stem}/{slot}", "optimizer", factor=factor)
            if (
                slot == "rms" and "momentum" not in kinds
            ):  # Ours has the slot even without momentum.
                like = self._bundle.tensors[key]
                zeros = functools.partial(np.zeros, like.shape, like.dtype)
                self._add(f"{stem}/momentum", like, zeros, "optimizer", OPTIONAL, IMPLIED)
        for attribute, key in saved.scalars.items():
            if key == saved.count:
                self._move(key, f"{name}/iterations", "optimizer")
            elif field := _SCALARS.get(attribute):
                self._move(key, f"{name}/{field}", "optimizer")
                if field == "good_steps":  # Keras lowers its scale at the first bad step.
                    zero = np.array(0, np.int32)
                    self._add(f"{name}/bad_steps", zero, zero.copy, "optimizer", OPTIONAL, IMPLIED)
            else:  # A hyperparameter, which is an argument of the rule and no variable.
                self._move(key, self._contents.names[key], "optimizer", OPTIONAL)
        if not saved.count:
            self._recover_count(name, saved)

    def _recover_count(self, name: str, saved: SavedOptimizer) -> None:
        step = self._global_step() if len(self._contents.optimizers) == 1 else None
        count = step or None  # At 0, it may never have been given to the optimizer.
        if "v" in {slot for _, slot in saved.slots.values()}:
            first, second = (self._number(saved.scalars.get(f"beta{i}_power")) for i in (1, 2))
            known = first is not None and second is not None
            count = updates_of_adam((first or 0, second or 0), step) if known else None
        if count is not None:
            self._add_count(name, count)
            return
        self.hints[f"{name}/iterations"] = (
            "The optimizer's step count cannot be recovered: a v1 optimizer keeps none, and the "
            "checkpoint has no `global_step` that fits its state. Schedules and Adam's bias "
            f"correction depend on it. Restore with `partial=True`, and set '{name}/iterations'."
        )

    def _add_count(self, name: str, count: float, *collections: str) -> None:
        value = np.array(count, np.int64)
        self._add(f"{name}/iterations", value, value.copy, "optimizer", *collections)
        self._step_is_used |= count == self._global_step()

    def _add_rest(self) -> None:
        names = set(self._left)
        for name, key in list(self._left.items()):
            if name.endswith(_AVERAGE) and (owner := owner_in(name.removesuffix(_AVERAGE), names)):
                self._move(key, f"ema/{owner}", "moving_average")
            if key == self._step_key:
                self._move(key, name, "global_step", *[OPTIONAL] * self._step_is_used)
            elif name == "save_counter":
                self._move(key, name, "local", OPTIONAL)
            else:
                self._move(key, name, "local" if key in self._contents.metrics else "global")

    def _global_step(self) -> int | None:
        step = self._number(self._step_key)
        return int(step) if step is not None and 0 <= step < 2**63 else None

    def _number(self, key: str | None) -> float | None:
        if key is None or (tensor := self._bundle.tensors[key]).shape:
            return None
        return None if tensor.dtype.kind == "c" else float(self._bundle.read(key))

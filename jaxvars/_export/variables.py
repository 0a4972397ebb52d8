"""One copy of the variables that an export's functions write."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.layout import Layout
from jaxvars._core.state.state import State, layout_of, stored_in
from jaxvars._export.keys import unwrapped, wrapped
from jaxvars._support.traces import is_untraced


class Variables:
    """Arrays on one device, which nothing else refers to, so that calls may donate them.

    Each variable has an array to itself, so a call touches only those that it uses.
    """

    def __init__(
        self, specs: Iterable[Spec], start: Mapping[str, np.ndarray], where: jax.sharding.Sharding
    ) -> None:
        self.specs, self.where, self._start = {spec.name: spec for spec in specs}, where, start
        self.lock = threading.Lock()
        #: Empty until `prepare`, so that a copy that is never used takes no memory.
        self.arrays: dict[str, jax.Array] = {}
        #: The last call that wrote in place, if it may still fail: its name, and one new array.
        self.running: tuple[str, jax.Array] | None = None
        self._loss: str | None = None

    def prepare(self) -> None:
        """Make `arrays` fit for use, or raise if they are lost. The caller holds the lock."""
        if self.running:
            try:
                self.running[1].block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                raise RuntimeError(self._lose(self.running[0])) from error
            self.running = None
        if not self.arrays:
            if self._loss:
                raise RuntimeError(self._loss)
            copies = {name: np.array(self._start[name]) for name in self.specs}
            self.arrays.update(jax.device_put(copies, self.where))

    def recover(
        self, error: BaseException, function: str, written: Sequence[str], new: Sequence[Any]
    ) -> None:
        """Deal with a call that raised. `new` has its writes, if it got as far as to start."""
        if not any(self.arrays[name].is_deleted() for name in written):
            return
        if not new:
            error.add_note(self._lose(function))
            return
        self.running = (function, new[0])
        self.arrays.update(zip(written, new, strict=False))
        error.add_note(f"{function!r} had begun to write in place, so the call took effect.")

    def _lose(self, function: str) -> str:
        self._loss = (
            f"The values of {_listed(sorted(self.specs))} are lost: a call of {function!r} failed "
            "while it wrote in place. Make a new `instance()`, or assign a saved state to `.state`."
        )
        self.arrays.clear()
        self.running = None
        return self._loss

    def read(self) -> State:
        _check_untraced()
        layout = Layout(self.specs.values())
        with self.lock:
            self.prepare()
            return State(layout, layout.pack(lambda x: wrapped(self.arrays[x], self.specs[x])))

    def write(self, state: State) -> None:
        _check_untraced()
        if not isinstance(state, State):
            raise TypeError(f"`state` must be a State, not a {type(state).__name__}.")
        given = layout_of(state).specs
        values = {name: stored_in(state, name) for name in self.specs if name in given}
        unlike = given.keys() ^ self.specs.keys() or [
            name
            for name, spec in self.specs.items()
            if (values[name].shape, values[name].dtype, given[name].coding)
            != (spec.shape, spec.dtype, spec.coding)
        ]
        if unlike:
            raise ValueError(
                f"This state does not fit the export: {_listed(sorted(unlike))} are missing, "
                "extra, or of another shape or dtype. To convert it, save it, and restore it with "
                "`jv.checkpoint.restore(path, instance.state)`."
            )
        arrays = jax.device_put({name: unwrapped(x) for name, x in values.items()}, self.where)
        with self.lock:
            self.running = None
            self.arrays.update(arrays)


def _check_untraced() -> None:
    if not is_untraced():
        raise RuntimeError(
            "An export's `state` changes from call to call, so under a transformation such as jit "
            "it would be stale, or hold traced values. Read it and assign it outside."
        )


def _listed(names: Sequence[str]) -> str:
    return f"{list(names[:5])}" + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")

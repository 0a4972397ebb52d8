"""The root frame of `apply`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxvars._core.frames.frame import RootFrame
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.staging import stage
from jaxvars._core.jaxprs.compiling import compile_once, needs_compiling
from jaxvars._core.jaxprs.program import Program
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.state import State, buffers_of, layout_of
from jaxvars._core.support.errors import did_you_mean


class ApplyFrame(RootFrame):
    """Reads and writes a state's variables directly, and never creates one."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self._specs = layout_of(state).specs
        self.buffers = buffers_of(state)

    def known(self) -> Mapping[str, Spec]:
        return self._specs

    def get(self, name: str) -> jax.Array:
        return self.buffers.get(name)

    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        self.buffers.written[name] = value
        self.returned_values.pop(name, None)

    def initial(self, name: str) -> jax.Array:
        return self._specs[name].placement.first_copy(self.buffers.original(name))

    def seed(self) -> jax.Array:
        # A declaration may still draw its initial value, to learn its shape. Any key will do.
        return jax.random.key(0)

    def add(self, specs: Iterable[Spec], stored: Mapping[str, Any]) -> None:
        for spec in specs:
            self.check_can_create(spec.name)

    def check_can_create(self, name: str, *, unnamed: bool = False) -> None:
        if unnamed:
            raise ValueError(
                f"Cannot make {name!r} in `apply`: an unnamed or copied variable is always new, "
                "and `apply` never creates one. Give it a name: `jv.variable(..., name=...)`."
            )
        what = "the stream of `next_key()`" if name == STREAM else f"variable {name!r}"
        raise ValueError(
            f"The state has no {what}, and `apply` never creates one."
            f"{did_you_mean(name, self._specs)} Add it with `init_from(state, key, ...)`."
        )

    def execute(self, fn: Callable[[], Any]) -> Any:
        staged = stage(self, fn, keep_handles=True, once=True)
        step: Callable[..., Any] = staged.main
        if needs_compiling(staged.main.jaxpr):
            step = compile_once(Program.__call__, staged.main)
        out, writes = staged.unflatten(step(staged.inputs()))
        staged.commit(writes)
        return out

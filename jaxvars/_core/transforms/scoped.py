"""`run_scoped`: variables that last for one call."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.staging import StagingFrame, Values, stage
from jaxvars._core.specs.spec import Spec
from jaxvars._core.variables.variable import Variable
from jaxvars._support.collectives import varying
from jaxvars._support.convert import as_array

T = TypeVar("T")
#: So that a handle which outlives its call is never taken for a later one's.
_numbers = itertools.count()


def run_scoped(fn: Callable[..., T], /, **initial_values: Any) -> T:
    """Call `fn` with a variable for each keyword. They exist only during the call.

    No state holds them, so their shapes may differ from call to call, as those of a decoder's cache
    do. Each replica and each lane has its own. They do not train, and creators do not see them.
    As in any transformation, `fn` is traced, and a failure leaves a store as it was.

    >>> def squares(found):
    ...     jv.scan(lambda _, i: (None, found.scatter_update(i, i * i).sum()), None, jnp.arange(3))
    ...     return found.read_value()
    >>> jv.run_scoped(squares, found=jnp.zeros(3, int)).tolist()
    [0, 1, 4]
    """

    def run() -> T:
        parent = current_frame()
        names = {key: f"_scoped_{next(_numbers)}/{key}" for key in initial_values}
        values = {names[key]: jnp.asarray(as_array(x, key)) for key, x in initial_values.items()}
        specs = {k: Spec(k, x.shape, x.dtype, collections=("local",)) for k, x in values.items()}
        handles = {key: Variable(specs[name], parent.root.store_ref) for key, name in names.items()}
        kind = functools.partial(_ScopedFrame, specs, values)
        staged = stage(parent, functools.partial(fn, **handles), kind=kind)
        staged.create()
        out, writes = staged(staged.inputs())
        staged.commit(writes)
        return out

    return atomic(run)


class _ScopedFrame(StagingFrame):
    """It keeps the values of its own variables itself, so they are neither inputs nor writes."""

    def __init__(self, specs: dict[str, Spec], values: Values, parent: Frame, *args: Any) -> None:
        super().__init__(parent, *args)
        self._first = values
        self._values = {name: varying(value, self.axis) for name, value in values.items()}
        self._known = collections.ChainMap(specs, self._known)

    def get(self, name: str) -> jax.Array:
        if name not in self._values:
            return super().get(name)
        return self.step_or_initial(self._values[name], self._first[name])

    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        if name in self._values:
            self._values[name] = varying(value, self.axis)
        else:
            super().put(name, value, line)

    def why_read_only(self, name: str) -> str | None:
        return None if name in self._values else super().why_read_only(name)

    def initial(self, name: str) -> jax.Array:
        return self._first[name] if name in self._first else super().initial(name)

    def release(self) -> list[jax.Array]:
        for table in (self.record.handles.maps[0], self.record.reads, self.overwritten):
            for name in self._values:
                table.pop(name, None)
        self._first = self._values = {}
        return super().release()

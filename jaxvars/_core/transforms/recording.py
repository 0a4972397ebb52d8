"""`record`: one call of a function, as a pure function of its weights."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.staging import stage
from jaxvars._core.support.errors import did_you_mean
from jaxvars._core.transforms.grad import VarList, select_trainables


class Recording:
    """A call that has been made. Call this with other weights for the result it would have had.

    That is pure, so JAX may transform it: it writes nothing, and repeats the call's random draws.
    """

    def __init__(self, fn: Callable[[], Any]) -> None:
        self._frame = frame = current_frame()
        with frame.lock:
            self._staged = staged = stage(frame, fn)
            staged.create()
            read = staged.frame.record.reads
            self._values = staged.inputs([*staged.main.keys, *read])
            self._result, writes = staged(self._values)
            frame.keep_overwritten(staged.statistics())
            staged.commit(writes)

    @property
    def result(self) -> Any:
        """What the call returned."""
        return self._result

    def weights(self, var_list: VarList = None) -> dict[str, jax.Array]:
        """The trainables that the call read, as they were before it, as `var_list` selects."""
        names = select_trainables(self._frame, self._staged, var_list)
        return {name: self._values[name] for name in names}

    def __call__(self, weights: Mapping[str, Any]) -> Any:
        for name in weights.keys() - self._values.keys():
            raise KeyError(f"The call did not read {name!r}.{did_you_mean(name, self._values)}")
        return self._staged({**self._values, **weights})[0]


def record(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Recording:
    """Call `fn` once, with its writes, and keep it for higher derivatives or several losses.

    >>> w = jv.variable(2.0, name="w")
    >>> call = jv.record(lambda: w**3)
    >>> float(call.result), float(jax.hessian(call)(call.weights())["w"]["w"])
    (8.0, 12.0)
    """
    return Recording(lambda: fn(*args, **kwargs))

"""Where a stream of batches stands, and that position as JSON data."""

import base64
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

#: The methods that tell and set a position: Grain's, and PyTorch's.
_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


class Pass(Iterator[Any]):
    """One pass over `source`, which applies `prepare` to each batch and shares its position."""

    def __init__(self, source: Iterable[Any], prepare: Callable[[Any], Any] = lambda x: x) -> None:
        self._source, self._batches, self._prepare = source, iter(source), prepare

    def __next__(self) -> Any:
        return self._prepare(next(self._batches))

    def get_state(self) -> Any:
        """The position, or None if neither the source nor its iterator has one."""
        for owner, tell, _ in self._owners():
            return copy.deepcopy(getattr(owner, tell)())
        return None

    def set_state(self, position: Any) -> None:
        owner, _, seek = next(self._owners())
        getattr(owner, seek)(position)
        if owner is not self._batches:
            self._batches = iter(self._source)

    def _owners(self) -> Iterator[tuple[Any, str, str]]:
        # Grain's iterators hold the position. PyTorch's loaders do, and set it for the next pass.
        (grain, torch), both = _METHODS, (self._batches, self._source)
        for (tell, seek), owners in ((grain, both), (torch, both[::-1])):
            yield from ((x, tell, seek) for x in owners if hasattr(x, tell) and hasattr(x, seek))


def encoded(value: Any) -> Any:
    """`value` as JSON data that keeps its types. Raises TypeError for any that it cannot keep."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.dtype.str, list(value.shape), encoded(value.tobytes())]}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        return {"dict": [[encoded(key), encoded(x)] for key, x in value.items()]}
    if type(value) in (list, tuple):
        return {type(value).__name__: [encoded(x) for x in value]}
    raise TypeError(f"it holds a {type(value).__name__}")


def decoded(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind in ("array", "scalar"):
        dtype, shape, raw = content
        array = np.frombuffer(decoded(raw), dtype).reshape(shape).copy()
        return array if kind == "array" else array[()]
    if kind == "bytes":
        return base64.b64decode(content)
    if kind == "dict":
        return {decoded(key): decoded(x) for key, x in content}
    return {"list": list, "tuple": tuple}[kind](map(decoded, content))

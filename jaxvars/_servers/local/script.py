"""Sending `data` to a local process, so that it can pass the script's functions on to loaders.

What the script defines is sent by value, with the globals that it has in the caller. But
`multiprocessing` sends it on by name, and refuses unless that name finds the very same object.
"""

import io
import pickle
import sys
import types
from typing import Any

import cloudpickle


class WithNames:
    """Unpickles as `value`, whose functions and classes replace their namesakes in `__main__`."""

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(value)
        pickler.dump(dict(pickler.names))
        self._data = file.getvalue()

    def __reduce__(self) -> Any:
        return _arrive, (self._data,)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.names: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        name = value.__qualname__ if isinstance(value, type | types.FunctionType) else None
        if name and vars(sys.modules["__main__"]).get(name) is value:
            self.names[name] = value
        return super().reducer_override(value)


def _arrive(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    vars(sys.modules["__main__"]).update(unpickler.load())
    return value

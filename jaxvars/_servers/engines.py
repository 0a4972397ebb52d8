"""Where workers and servers live. This engine keeps them in the caller's process."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import jax

#: The settings that change numbers and that a `with` block sets, for its own thread alone.
_SCOPED: dict[str, Any] = {
    "jax_enable_x64": jax.enable_x64,
    "jax_default_matmul_precision": jax.default_matmul_precision,
    "jax_default_prng_impl": jax.default_prng_impl,
    "jax_threefry_partitionable": jax.threefry_partitionable,
}


def scoped_settings() -> dict[str, Any]:
    """This thread's values of those settings. Every actor computes under the caller's."""
    return {name: setting.value for name, setting in _SCOPED.items()}


@contextlib.contextmanager
def under(settings: Mapping[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            if _SCOPED[name].value != value:
                stack.enter_context(_SCOPED[name](value))
        yield


class Lost(ConnectionError):
    """An actor's process has died or cannot be reached. The one argument is the actor's name."""


class Actor(Protocol):
    """An object that may live in another process."""

    name: str
    #: The kind of device on which it computes, if it is in another process.
    platform: str | None

    def start(self, method: str, *args: Any) -> Callable[[], Any]:
        """Begin a call, and return a function that waits for its result. Either may raise."""

    def is_alive(self) -> bool: ...


class Engine(Protocol):
    def spawn(self, kind: Callable[[], Any], name: str) -> Actor: ...

    def packed(self, data: Any) -> Any:
        """What to pass to an actor, so that it gets the user's `data`."""

    def close(self) -> None:
        """End the actors, and make the calls that wait for them raise."""


class InProcess:
    """Calls each actor directly, on the thread of its caller. It opens no socket."""

    def __init__(self) -> None:
        self._actors: list[_Direct] = []
        self._settings = scoped_settings()

    def spawn(self, kind: Callable[[], Any], name: str) -> Actor:
        self._actors.append(actor := _Direct(kind(), name, self._settings))
        return actor

    def packed(self, data: Any) -> Any:
        return data

    def close(self) -> None:
        for actor in self._actors:
            actor.target = None  # This frees a server's variables.


class _Direct:
    platform: str | None = None

    def __init__(self, target: Any, name: str, settings: Mapping[str, Any]) -> None:
        self.target, self.name, self._settings = target, name, settings

    def start(self, method: str, *args: Any) -> Callable[[], Any]:
        if (target := self.target) is None:
            raise Lost(self.name)
        with under(self._settings):
            result = getattr(target, method)(*args)
        return lambda: result

    def is_alive(self) -> bool:
        return True

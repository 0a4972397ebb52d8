"""Where workers and servers live. This engine keeps them in the caller's process."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jax import export


class Lost(ConnectionError):
    """An actor's process has died or cannot be reached. The one argument is the actor's name."""


class Actor(Protocol):
    """An object that may live in another process."""

    name: str

    def start(self, method: str, *args: Any) -> Callable[[], Any]:
        """Begin a call, and return a function that waits for its result. Either may raise."""

    def is_alive(self) -> bool: ...


class Engine(Protocol):
    def platforms(self) -> Sequence[str]:
        """The kinds of device on which actors compute."""

    def spawn(self, kind: Callable[[], Any], name: str) -> Actor: ...

    def close(self) -> None:
        """End the actors, and make the calls that wait for them raise."""


class InProcess:
    """Calls each actor directly, on the thread of its caller. It opens no socket."""

    def __init__(self) -> None:
        self._actors: list[_Direct] = []

    def platforms(self) -> Sequence[str]:
        return [export.default_export_platform()]

    def spawn(self, kind: Callable[[], Any], name: str) -> Actor:
        self._actors.append(actor := _Direct(kind(), name))
        return actor

    def close(self) -> None:
        for actor in self._actors:
            actor.target = None  # This frees a server's variables.


class _Direct:
    def __init__(self, target: Any, name: str) -> None:
        self.target, self.name = target, name

    def start(self, method: str, *args: Any) -> Callable[[], Any]:
        if (target := self.target) is None:
            raise Lost(self.name)
        result = getattr(target, method)(*args)
        return lambda: result

    def is_alive(self) -> bool:
        return True

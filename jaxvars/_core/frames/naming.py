"""Names: which are valid, and how eager code numbers repeated ones."""

import dataclasses
import re
from collections.abc import Callable, Container
from typing import Any, Literal

#: The variable that holds the stream of `next_key`. No user's name starts with an underscore.
STREAM = "_rng"

Reuse = Literal[True, "auto"] | None

_VALID_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\-/>]*")


def full_name(prefix: str, name: str) -> str:
    """`prefix + name`, if that is a valid name."""
    if not isinstance(name, str):
        raise TypeError(f"A name must be a string, not {name!r}.")
    if not name or not _VALID_NAME.fullmatch(prefix + name):
        raise ValueError(
            f"{prefix + name!r} is not a valid name. Use letters, digits and '_.-/>', and start "
            "with a letter, a digit or a dot."
        )
    return prefix + name


@dataclasses.dataclass
class Settings:
    """What a variable scope tells `get_variable`. Only `reuse_variables` ever changes one."""

    reuse: Reuse = None
    initializer: Any = None
    regularizer: Callable[[Any], Any] | None = None
    dtype: Any = None
    #: Whether it was `reuse_variables` that asked for reuse.
    reuses_for_good: bool = False


class Names:
    """The names that a transformed function gets: those it asks for, so that every trace agrees."""

    def __init__(self) -> None:
        #: How often each variable scope was opened outside any other.
        self.opened: dict[str, int] = {}
        #: The variables that no later declaration may find by name.
        self.unshared: set[str] = set()

    def take(self, name: str) -> str:
        """The name of a new variable or name scope, for code that asks for `name`."""
        return name

    def default_scope(self, opened: dict[str, int], name: str) -> str:
        """The name of a variable scope with this `default_name`, beside those in `opened`."""
        return name

    def reserve(self, name: str, *, shared: bool) -> None:
        """Note a new variable, and whether a later declaration may find it by name."""


class EagerNames(Names):
    """The names that eager code gets: the one it asks for, then `name_1`, and so on."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[str, int] = {}

    def take(self, name: str) -> str:
        taken, suffix = _first_unused(name, self._counts.get(name, 0), self._counts)
        self._counts[taken] = 1
        self._counts[name] = suffix + 1
        return taken

    def default_scope(self, opened: dict[str, int], name: str) -> str:
        # The last suffix is kept under a key that is no valid name, so that the search is short.
        taken, opened[f"{name}:next"] = _first_unused(name, opened.get(f"{name}:next", 0), opened)
        return taken

    def reserve(self, name: str, *, shared: bool) -> None:
        if shared:
            self._counts.setdefault(name, 1)
        else:
            self.unshared.add(name)


def _first_unused(name: str, suffix: int, used: Container[str]) -> tuple[str, int]:
    while (candidate := f"{name}_{suffix}" if suffix else name) in used:
        suffix += 1
    return candidate, suffix

"""Selecting variables by name."""

import fnmatch
from collections.abc import Callable, Iterable

#: Selects variables by name: a scope, a pattern with `*`, a list of those, a predicate, or
#: None for all.
Match = str | Iterable[str] | Callable[[str], bool] | None


def in_scope(name: str, scope: str) -> bool:
    """Whether `name` is `scope` or lies under it: "net/w" is in "net", and "network" is not."""
    return f"{name}/".startswith(scope.removesuffix("/") + "/")


def scopes_of(names: Iterable[str]) -> list[str]:
    """The names, and every scope that one lies under."""
    paths = [name.split("/") for name in names]
    return sorted({"/".join(path[:end]) for path in paths for end in range(1, len(path) + 1)})


def selects(selector: str, name: str) -> bool:
    """Whether `name` is under a scope, or fits a pattern, whose `*` stands for any characters."""
    if "*" not in selector:
        return in_scope(name, selector)
    # In brackets, the other characters that are special to `fnmatch` stand for themselves.
    return fnmatch.fnmatchcase(name, selector.replace("[", "[[]").replace("?", "[?]"))


def matcher(match: Match) -> Callable[[str], bool]:
    """A predicate on names."""
    if match is None:
        return lambda name: True
    if callable(match):
        return match
    scopes = [match] if isinstance(match, str) else list(match)
    return lambda name: any(selects(scope, name) for scope in scopes)

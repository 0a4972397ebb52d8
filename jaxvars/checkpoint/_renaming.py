"""`rename`, which gives saved values the names that a program has for them."""

import itertools
from collections.abc import Callable, Iterable, Mapping

from jaxvars._support.matching import scopes_of, selects
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._reading.source import Source

#: A new name of None leaves the saved value out.
Renamer = Callable[[str], str | None]
Rename = Mapping[str, str | None] | Renamer | None


def renamer(rename: Rename, separator: str = "/") -> Renamer:
    """`rename` as a function. In a dict, the innermost scope counts, and "" is that of all names.

    A scope ends at a "/" or at `separator`, and either of these matches the other.
    """
    if not isinstance(rename, Mapping):
        return rename or (lambda name: name)
    scopes = {old.replace("/", separator).removesuffix(separator): x for old, x in rename.items()}

    def renamed(name: str) -> str | None:
        parts = name.replace("/", separator).split(separator)
        around = (separator.join(parts[:end]) for end in range(len(parts), -1, -1))
        if (old := next((scope for scope in around if scope in scopes), None)) is None:
            return name
        if (new := scopes[old]) is None:
            return None
        new, rest = new.rstrip(f"/{separator}"), name[len(old) :] if old else separator + name
        return new + rest if new else rest[1:]

    return renamed


def new_names(names: Iterable[str], rename: Renamer) -> dict[str, str]:
    """The new name of each that is not left out. No two may get the same."""
    old_names: dict[str, str] = {}
    for old in names:
        if (new := rename(old)) is not None and (first := old_names.setdefault(new, old)) != old:
            raise ValueError(f"`rename` gives both {first!r} and {old!r} the name {new!r}.")
    return {old: new for new, old in old_names.items()}


def by_new_name(source: Source, rename: Rename) -> dict[str, Entry]:
    """The saved variables, under the names that they are to have."""
    if isinstance(rename, Mapping):
        rename = _with_followers(source, rename)
    names = new_names(source.entries, renamer(rename))
    source.check_readable(names)
    return {new: source.entries[old] for old, new in names.items()}


def _with_followers(source: Source, names: Mapping[str, str | None]) -> Renamer:
    """Slots and moving averages follow their variable, and a pattern may leave values out."""
    saved = set(scopes_of(source.entries))
    for old in (old.removesuffix("/") for old, new in names.items() if new is not None):
        if old not in saved:
            raise ValueError(f"`rename` names {old!r}, but {source.path} has nothing under it.")
    patterns = [old for old, new in names.items() if new is None and "*" in old]
    by_scope = renamer({old: new for old, new in names.items() if old})

    def direct(name: str) -> str | None:
        return None if any(selects(pattern, name) for pattern in patterns) else by_scope(name)

    def rename(name: str) -> str | None:
        parts = name.split("/")
        if {"optimizer", "moving_average"}.intersection(source.entries[name].spec.collections):
            spans = itertools.combinations(range(1, len(parts) + 1), 2)
            for start, end in sorted(spans, key=lambda span: span[0] - span[1]):
                if (owner := "/".join(parts[start:end])) in source.entries:
                    new = direct(owner)
                    return new and direct("/".join([*parts[:start], new, *parts[end:]]))
        return direct(name)

    return rename

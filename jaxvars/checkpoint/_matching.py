"""Matching saved variables with the ones to restore."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.state import is_movable
from jaxvars._core.support.errors import library_depth
from jaxvars._core.variables.scopes import in_scope
from jaxvars.checkpoint._format import Entry, Manifest
from jaxvars.checkpoint._migrations import dtype_for

Rename = Mapping[str, str] | Callable[[str], str] | None


@dataclasses.dataclass(frozen=True)
class Skipped:
    """What a restore cannot match. A partial one reports it, and a strict one raises.

    Attributes:
        missing: The variables that the checkpoint lacks. They keep their values.
        extra: The saved variables that have no counterpart.
        misshapen: For each variable that its saved value does not fit, why. They keep theirs.
    """

    missing: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    misshapen: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.missing or self.extra or self.misshapen)

    def __str__(self) -> str:
        lines = [f"  missing from the checkpoint: {name!r}" for name in self.missing]
        lines += [f"  only in the checkpoint: {name!r}" for name in self.extra]
        lines += [f"  misshapen: {name!r} {why}" for name, why in self.misshapen.items()]
        return "\n".join(lines)


Partial = bool | Callable[[Skipped], object]


def settle(skipped: Skipped, partial: Partial, path: Path) -> None:
    """Raise for what a restore would skip, or report it if that is allowed."""
    if not skipped:
        return
    if callable(partial):
        partial(skipped)
    elif partial:
        warnings.warn(f"The restore from {path} skipped:\n{skipped}", stacklevel=library_depth())
    else:
        raise ValueError(
            f"{path} does not match the variables, so nothing was restored:\n{skipped}\n"
            "Pass `rename=` if names have changed, or `partial=True` to skip these."
        )


def misfit(entry: Entry, target: Spec, leading: tuple[int, ...] = ()) -> str | None:
    """Why a saved value cannot be that of `target`, if it cannot."""
    saved, dtype = entry.spec, dtype_for(entry, target)
    has, wants = [*entry.leading, *saved.shape], [*leading, *target.shape]
    if (entry.leading, saved.shape, dtype) != (leading, target.shape, target.dtype):
        return f"is {target.dtype}{wants}, but was saved as {saved.dtype}{has}"
    if not is_movable(saved, target):
        return (
            f"is on {target.replicas} replica(s), but was saved as {saved.replicas} on_read "
            "copies with aggregation 'none'"
        )
    return None


def entries_by_new_name(manifest: Manifest, rename: Rename) -> dict[str, Entry]:
    """The saved variables, under the names that they are to have."""
    if rename is None:
        return manifest.entries
    if isinstance(rename, Mapping):
        rename = _by_scope(manifest, rename)
    entries: dict[str, Entry] = {}
    for old, entry in manifest.entries.items():
        first = entries.setdefault(new := rename(old), entry)
        if first is not entry:
            raise ValueError(
                f"`rename` gives both {first.spec.name!r} and {old!r} the name {new!r}."
            )
    return entries


def _by_scope(manifest: Manifest, names: Mapping[str, str]) -> Callable[[str], str]:
    """Renames variables and scopes. Slots and moving averages follow their variable."""
    scopes = {old.removesuffix("/"): new.removesuffix("/") for old, new in names.items()}
    for old in scopes:
        if not any(in_scope(name, old) for name in manifest.entries):
            raise ValueError(f"`rename` names {old!r}, but {manifest.folder} has nothing under it.")

    def direct(name: str) -> str:
        old = max((scope for scope in scopes if in_scope(name, scope)), key=len, default=None)
        return name if old is None else scopes[old] + name.removeprefix(old)

    def rename(name: str) -> str:
        parts = name.split("/")
        if {"optimizer", "moving_average"}.intersection(manifest.entries[name].spec.collections):
            spans = itertools.combinations(range(1, len(parts) + 1), 2)
            for start, end in sorted(spans, key=lambda span: span[0] - span[1]):
                if (owner := "/".join(parts[start:end])) in manifest.entries:
                    return direct("/".join([*parts[:start], direct(owner), *parts[end:]]))
        return direct(name)

    return rename

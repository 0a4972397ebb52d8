"""Matching saved variables with the ones to restore."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp

from jaxvars._core.frames.naming import STREAM
from jaxvars._core.specs.adapters import (
    Factor,
    Whole,
    adapter_of,
    check_same_meaning,
    not_taken,
    weight_of,
)
from jaxvars._core.specs.spec import Spec, is_bookkeeping
from jaxvars._core.state.moving import is_movable
from jaxvars._support.errors import library_depth
from jaxvars._support.matching import in_scope
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._migrations import (
    FOREIGN,
    OPTIONAL,
    dtype_for,
    is_dropped,
    shape_for,
    start_for,
)
from jaxvars.checkpoint._reading.fitting import check_rounded_once
from jaxvars.checkpoint._reading.source import Source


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


class Matching(NamedTuple):
    """How saved variables pair up with the ones to restore."""

    #: The entry to read for each variable that has one that fits.
    found: dict[str, Entry]
    skipped: Skipped
    #: Saved values that a migration leaves out.
    dropped: list[str]


def match(
    entries: Mapping[str, Entry],
    targets: Iterable[Spec],
    *,
    leading: Mapping[str, tuple[int, ...]] | None = None,
    later: Container[str] = (),
) -> Matching:
    """Pair `entries` with `targets` by name, and check that they fit.

    `leading` has the axes that `jax.vmap` put before a target's own. The entries named in `later`
    are for variables that are yet to be declared.
    """
    specs = {spec.name: spec for spec in targets}
    named = {
        name: entry
        for name, spec in specs.items()
        if (entry := entries.get(name) or start_for(name, spec.collections, entries))
    }
    for name, entry in named.items():
        check_same_meaning(name, entry.spec.role, specs[name].role)
        check_rounded_once(entry, specs[name])
    misfits = {
        name: why
        for name, entry in sorted(named.items())
        if (why := misfit(entry, specs[name], leading[name] if leading else ()))
    }
    extra = sorted(name for name in entries if name not in specs and name not in later)
    extra = [name for name in extra if not entries[name].spec.belongs_to(OPTIONAL)]
    dropped = [name for name in extra if is_dropped(entries[name])]
    missing = tuple(
        sorted(name for name in specs.keys() - named.keys() if is_expected(name, entries))
    )
    skipped = Skipped(missing, tuple(name for name in extra if name not in dropped), misfits)
    return Matching({name: x for name, x in named.items() if name not in misfits}, skipped, dropped)


def model_entries(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The saved weights and statistics of a model, without what only served its training."""
    # By its new name, since another library's may start with an underscore.
    specs = (dataclasses.replace(entry.spec, name=name) for name, entry in entries.items())
    return {spec.name: entries[spec.name] for spec in specs if not is_bookkeeping(spec)}


def factors_in(entries: Mapping[str, Entry], variables: Container[str] = ()) -> dict[str, str]:
    """The adapter of each saved factor. Its weight may be saved, or among the `variables`."""
    weights = {name for name in map(weight_of, entries) if name in entries or name in variables}
    found = ((name, adapter_of(name, x.spec.role, weights)) for name, x in entries.items())
    return {name: adapter for name, adapter in found if adapter}


def starts_new(spec: Spec, adapters: Container[str]) -> bool:
    """Whether a variable needs no saved value when only a model's weights are restored.

    So it is with all of an adapter that is not among the saved `adapters`.
    """
    is_new_adapter = isinstance(spec.role, Factor | Whole) and spec.role.adapter not in adapters
    return is_new_adapter or is_bookkeeping(spec)


def left_out(factor: str, source: Source) -> ValueError:
    """The error for a restore that would take a weight without its saved update."""
    return not_taken(
        factor,
        "this program",
        f"Wrap the model in a LoRA with the name, `rank` and `match` that {source.path} was "
        "trained with, or in `LoRA.load`. For the base alone, rename the factors to None, as in "
        f"`rename={{'*/{factor.rpartition('/')[2][:-1]}*': None}}`.",
    )


def is_expected(name: str, entries: Mapping[str, Entry]) -> bool:
    """Whether a checkpoint should have this variable. No other library has our random stream."""
    return name != STREAM or not any(x.spec.belongs_to(FOREIGN) for x in entries.values())


def report(skipped: Skipped, partial: Partial, source: Source) -> None:
    """Raise for what a restore would skip, or report it if that is allowed."""
    if not skipped:
        return
    if callable(partial):
        partial(skipped)
    elif partial:
        message = f"The restore from {source.path} skipped:\n{explained(skipped, source)}"
        warnings.warn(message, stacklevel=library_depth())
    else:
        raise ValueError(
            f"{source.path} does not match the variables, so nothing was restored:\n"
            f"{explained(skipped, source)}\n"
            "Pass `rename=` if names have changed, or `partial=True` to skip these. For a model's "
            "weights alone, pass `weights_only=True`, and name any new head in LoRA's `train`."
        )


def nothing_matches(skipped: Skipped, source: Source) -> ValueError:
    """The error for a restore that may skip some variables, but would skip the whole model."""
    few = Skipped(
        skipped.missing[:5], skipped.extra[:5], dict(itertools.islice(skipped.misshapen.items(), 5))
    )
    return ValueError(
        f"None of the weights in {source.path} matches a variable, so the model would keep its "
        f"initial values. For example:\n{explained(few, source)}\n"
        "Check the path, or pass `rename=` if the names differ."
    )


def explained(skipped: Skipped, source: Source) -> str:
    """What is skipped, followed by what is known about why."""
    hints = [
        hint
        for scope, hint in source.hints.items()
        if any(in_scope(name, scope) for name in skipped.missing)
    ]
    ends = source.by_ending
    for name in skipped.missing:
        scope, saved = name.rpartition("/")[0], ends.get(name, "").rpartition("/")[0]
        if scope and saved and name not in source.entries:
            hints.append(
                f"{name!r} seems to be saved under other scopes, as {ends[name]!r}. If so, pass "
                f"`rename={{{saved!r}: {scope!r}}}`."
            )
            break
    return "\n".join([str(skipped), *dict.fromkeys(hints)])


def misfit(entry: Entry, target: Spec, leading: tuple[int, ...] = ()) -> str | None:
    """Why a saved value cannot be that of `target`, if it cannot."""
    takes_any_float = target.coding and jnp.issubdtype(entry.spec.plain.dtype, jnp.floating)
    entry, target = dataclasses.replace(entry, spec=entry.spec.plain), target.plain
    saved, dtype = entry.spec, target.dtype if takes_any_float else dtype_for(entry, target)
    has, wants = [*entry.leading, *saved.shape], [*leading, *target.shape]
    if (entry.leading, shape_for(entry, target), dtype) != (leading, target.shape, target.dtype):
        return f"is {target.dtype}{wants}, but was saved as {saved.dtype}{has}"
    if not is_movable(saved, target):
        return (
            f"is on {target.placement.replicas} replica(s), but was saved as "
            f"{saved.placement.replicas} on_read copies with aggregation 'none'"
        )
    return None

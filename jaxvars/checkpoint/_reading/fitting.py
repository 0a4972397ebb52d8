"""From a value as it was saved to that value as its variable stores it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxvars._core.specs.placement import Placement
from jaxvars._core.specs.spec import Aggregation, Spec, is_bookkeeping
from jaxvars._core.state.coded import check_finite, decoded, encoded
from jaxvars._core.state.moving import moved, plain_value
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._migrations import shape_for, upgraded

#: One layer of a stack, and a function that reads it.
Layer = tuple[Entry, Callable[[], Any]]


def renamed(entry: Entry, name: str) -> Spec:
    """The spec of a value that `Source.read` gave under `name`."""
    whole = entry.spec.placed(entry.spec.placement.mesh, sharded=False, partition=None)
    return dataclasses.replace(whole, name=name)


def is_recoded(entry: Entry, target: Spec) -> bool:
    """Whether a value is saved in other codes than its variable's, or only one of them has any.

    The dtype does not count: it only says what codes are expanded to.
    """
    saved, own = entry.spec.coding, target.coding
    if saved and own:
        return dataclasses.replace(saved, dtype=own.dtype) != own
    return saved != own


def check_rounded_once(entry: Entry, target: Spec) -> None:
    """Refuse to quantise a weight again. A slot is rounded at every step anyway."""
    saved, own = entry.spec.coding, target.coding
    if not (saved and own and is_recoded(entry, target)) or is_bookkeeping(target):
        return
    # Otherwise it is another weight, which does not fit and may be skipped.
    if all(a == b for a, b in zip(saved.shape[::-1], own.shape[::-1], strict=False)):
        raise ValueError(
            f"{target.name!r} was saved as {saved}, but is declared as {own}, and quantising it "
            "again would lose more of it. Declare it with "
            f'`quantize("{saved.kind}", ..., axes="{saved.axes}")`, or load the float weights.'
        )


def fitted(stored: Any, entry: Entry, target: Spec, *, as_one: bool = False) -> Any:
    """A value that `Source.read` gave, as `target` stores it.

    With `as_one`, replicas that had trained their own copies all get the mean of those.
    """
    if is_recoded(entry, target):
        return _recoded(stored, entry, target, as_one)
    if entry.spec.coding != target.coding:  # They will be expanded to another dtype.
        check_finite(target, stored)
    spec = dataclasses.replace(renamed(entry, target.name), shape=shape_for(entry, target))
    stored = upgraded(stored, entry, target)
    if as_one and spec.placement.per_replica and spec.aggregation is Aggregation.MEAN:
        stored, spec = plain_value(spec, stored), spec.placed(None)
    return moved(stored, spec, target)


def _recoded(stored: Any, entry: Entry, target: Spec, as_one: bool) -> Any:
    check_rounded_once(entry, target)
    floats, plain = decoded(entry.spec, stored), dataclasses.replace(entry, spec=entry.spec.plain)
    if target.coding is None:
        return fitted(floats, plain, target, as_one=as_one)
    # In the saved dtype, since encoding casts a piece at a time.
    uncast = dataclasses.replace(target.plain, dtype=plain.spec.dtype)
    return encoded(target, fitted(floats, plain, uncast, as_one=as_one))


def regrouped(parts: Sequence[Entry], name: str, shape: tuple[int, ...]) -> Entry:
    """The entry of a stack of layers, or of a layer of one stack. `shape` is that of its floats.

    It is in codes if all `parts` have the same, and each layer has its own blocks.
    """
    coding, *others = {part.spec.coding for part in parts}
    is_kept = coding and not others and len(coding.shape) <= len(shape)
    spec = dataclasses.replace(parts[0].spec.plain, name=name, shape=shape)
    return dataclasses.replace(parts[0], spec=spec.coded(coding if is_kept else None))


def as_part_of(whole: Entry, part: Entry, stored: Any) -> Any:
    """The value of one of the `parts` that `regrouped` made `whole` of, in the form of `whole`."""
    return stored if whole.spec.coding else decoded(part.spec, stored)


def stacked(layers: Sequence[Layer], stack: Entry) -> np.ndarray:
    """The value of `stack`, as if it had been saved whole."""
    values = [as_part_of(stack, entry, read()) for entry, read in layers]
    return np.stack(values, int(stack.spec.placement.per_replica))


def fitted_stack(layers: Sequence[Layer], stack: Entry, target: Spec, *, as_one: bool) -> Any:
    """Like `fitted`. Each layer is read and encoded before the next, if its codes are its own."""
    has_copies = stack.spec.placement.per_replica or target.placement.per_replica
    for entry, _ in layers:
        check_rounded_once(entry, target)
    if has_copies or not target.coding or len(target.coding.shape) == len(target.plain.shape):
        return fitted(stacked(layers, stack), stack, target, as_one=as_one)
    words = np.empty(target.shape, target.dtype)
    layer = dataclasses.replace(target, shape=target.shape[1:], placement=Placement())
    for row, (entry, read) in enumerate(layers):
        words[row] = fitted(read(), entry, layer)
    return words

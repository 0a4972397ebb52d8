"""How a variable's role in an adapter binds all who declare it or read it."""

import dataclasses
from collections.abc import Callable

import jax

from jaxvars._core.frames.frame import Frame
from jaxvars._core.specs.adapters import Base, Factor, Role, Whole
from jaxvars._core.specs.spec import Spec
from jaxvars._support.convert import widened


def is_locked(spec: Spec) -> bool:
    """Whether an adapter keeps a variable from training, even where the adapter is not used."""
    return spec.role is not None and not spec.trainable


def give_role(frame: Frame, name: str, role: Role | None, *, trainable: bool = False) -> None:
    """Give a variable that exists the role that a declaration asks for, unless it has a higher.

    What one adapter trains, another does not freeze.
    """
    spec = frame.known()[name]
    if role is None or (isinstance(role, Base) and spec.role is not None):
        return
    if isinstance(spec.role, Factor):
        role, trainable = spec.role, trainable or spec.trainable
    elif isinstance(spec.role, Whole):
        role, trainable = _of_two(name, spec.role, role), trainable or spec.trainable
    if (role, trainable) != (spec.role, spec.trainable):
        frozen = (spec.frozen or spec.trainable) and not trainable
        frame.amend(name, role=role, trainable=trainable, frozen=frozen)


def _of_two(name: str, first: Whole, second: Role) -> Role:
    if not (isinstance(second, Whole) and second.loaded):
        return first
    if first.loaded and first != second:
        raise ValueError(
            f"The adapters {first.adapter!r} and {second.adapter!r} each bring a value for "
            f"{name!r}, which can hold only one. Give each adapter a state or a store of its own."
        )
    return second


def note_write(frame: Frame, spec: Spec) -> None:
    """A weight of the base is written only to load it. Other state is the model's to change."""
    if spec.role == Base() and not spec.frozen:
        frame.amend(spec.name, role=Base(written=True))


def redeclared(existing: Spec, declared: Spec) -> Spec:
    """The spec that a variable of an earlier state has in a new program.

    What belongs to an adapter stays so. Its base is frozen only if this program freezes it.
    """
    declared = dataclasses.replace(declared, start=existing.start)
    if existing.role == Base(written=True) and declared.role == Base():
        return dataclasses.replace(declared, role=existing.role)
    if isinstance(existing.role, Factor | Whole) and not isinstance(declared.role, Factor | Whole):
        kept = {"role": existing.role, "trainable": existing.trainable, "frozen": existing.frozen}
        return dataclasses.replace(declared, **kept)  # type: ignore[arg-type]
    return declared


def adapted_value(frame: Frame, name: str, read: Callable[[str], jax.Array]) -> jax.Array:
    """A weight in at least float32, with the updates that the model last added to it."""
    value = widened(read(name))
    for adapter in frame.record.adapted_by.get(name, ()):
        factor = frame.require(f"{name}/{adapter}_a").role
        assert isinstance(factor, Factor)
        value = factor.parts(value, *map(read, factor.names(name))).materialize()
    return value

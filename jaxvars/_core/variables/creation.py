"""The end of the creator chain: finding the variable that a declaration names, or creating it."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._core.frames import context
from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.frame import Frame, SavedStart
from jaxvars._core.frames.layer import stack_saved_layers
from jaxvars._core.frames.naming import Reuse, full_name
from jaxvars._core.specs.adapters import Base, Factor, Role, Whole, check_same_meaning
from jaxvars._core.specs.placement import Placement
from jaxvars._core.specs.spec import (
    Spec,
    Synchronization,
    check_modes,
    check_same_coding,
    check_same_replicas,
    check_same_variable,
    collection_meant,
    parse_modes,
    partitioned_axis,
)
from jaxvars._core.specs.start import Start
from jaxvars._core.state.coded import check_can_recode, encoded
from jaxvars._core.variables.derived import Held
from jaxvars._core.variables.keys import keys_for
from jaxvars._core.variables.roles import give_role, is_locked, redeclared
from jaxvars._core.variables.scopes import initial_value_scope
from jaxvars._core.variables.starts import may_follow, traced_start
from jaxvars._core.variables.variable import Constraint, Regularizer, Variable
from jaxvars._rewrites.codes.coding import Coding
from jaxvars._support.convert import as_array, canonical_dtype, convert, is_key
from jaxvars._support.spelling import did_you_mean


@dataclasses.dataclass(frozen=True)
class Request:
    """The part of a declaration that creators neither see nor change."""

    line: str
    reuse: Reuse
    #: Whether it makes a variable that no other declaration may find.
    always_new: bool = False
    #: As in `Spec`.
    slot: tuple[str, str] | None = None
    #: For a variable that accompanies another: whether it is sharded.
    sharded: bool | None = None
    #: Whether the declaration was trainable before any creator saw it.
    trainable: bool = False
    #: Gives the `Start` of a slot or an average, in place of a trace of its initial value.
    find_start: Callable[[], Start | None] | None = None


def find_or_create(
    request: Request,
    /,
    *,
    name: str,
    shape: Iterable[int] | None,
    dtype: Any,
    initial_value: Any,
    trainable: bool,
    synchronization: str,
    aggregation: str,
    collections: Iterable[str] | None,
    constraint: Constraint | None,
    sharded: bool | None = None,
    partition: Any = None,
    regularizer: Regularizer | None = None,
    adapter_role: Role | None = None,
    coding: Coding | None = None,
    stacked_axes: tuple[int, ...] = (),
    **unknown: Any,
) -> Variable | Held:
    """The handle for a declaration, given the keywords as the outermost creator left them.

    `stacked_axes` is for creators: with it, a bridge names the axes of its stacked layers.
    """
    frame = current_frame()
    name = full_name("", name)
    for keyword in unknown:
        raise TypeError(f"No creator took the keyword {keyword!r} given for {name!r}.")
    for kind, fn in {"constraint": constraint, "regularizer": regularizer}.items():
        if fn is not None and not callable(fn):
            raise TypeError(f"The {kind} of {name!r} must be a function, not {fn!r}.")
    if isinstance(initial_value, SavedStart) and not (coding or isinstance(adapter_role, Whole)):
        coding = _kept_coding(frame, name, initial_value)
    trainable = trainable and coding is None
    mode, how = parse_modes(synchronization, aggregation)
    named = [collections] if isinstance(collections, str) else collections
    groups = {"global"} if named is None else set(map(collection_meant, named))
    with frame.lock:
        existing = frame.find(name)
        _check_request(frame, request, name, exists=existing is not None)
        if shape is None:
            raise ValueError(f"{name!r} does not exist yet, so its declaration needs a shape.")
        spec = Spec(
            name,
            tuple(shape),
            canonical_dtype(dtype),
            bool(trainable),
            Synchronization.ON_WRITE if mode is Synchronization.AUTO else mode,
            how,
            tuple(sorted(groups - {"trainable"})),
            slot=request.slot,
            frozen=not trainable and (request.trainable or _was_trainable(adapter_role)),
            role=adapter_role,
            beside=context.current().beside,
        )
        sharded = sharded if request.sharded is None else request.sharded
        spec = _placed(frame, spec, existing, sharded, partition)
        check_modes(spec)
        spec = spec.coded(coding)
        if spec.beside:
            frame.record.beside[name] = spec.beside
        if existing is None and frame.eager and spec.placement.in_parts:
            # Staged, so that each device computes only its own part of the initial value.
            atomic(lambda: _create(current_frame(), request, spec, initial_value))
            frame.created_names.append(name)
        elif existing is None:
            _create(frame, request, spec, initial_value)
        else:
            spec = _find(frame, request, spec, existing)
        if existing is None:
            frame.names.reserve(name, shared=not request.always_new)
        record = frame.record
        is_first = existing is None or not (
            name in record.declared_at or _is_stored(frame, request, name)
        )
        if regularizer and is_first:  # As in TensorFlow, reusing a variable adds no penalty.
            record.regularizers.setdefault(name, regularizer)
        handle = Variable(spec, frame.root.store_ref, constraint, record.regularizers.get(name))
        record.handles[name] = handle
        record.declared_at.setdefault(name, request.line)
        if not request.reuse:
            record.without_reuse_at[name] = request.line
        if isinstance(adapter_role, Base) and adapter_role.adapted_by:
            record.adapted_by[name] = adapter_role.adapted_by
    if (declared := context.current().declared) is not None:
        declared.append(name)
    role = adapter_role if isinstance(adapter_role, Whole) else spec.role
    return Held(handle) if isinstance(role, Base | Whole) and role.held else handle


def _kept_coding(frame: Frame, name: str, start: SavedStart) -> Coding | None:
    """A weight that starts from codes stays in them. One that is given another value does not."""
    if start.coding is None:
        return None
    if existing := frame.find(name):
        return existing.coding
    return start.coding if isinstance(frame.root.saved.get(name, start), SavedStart) else None


def _was_trainable(role: Role | None) -> bool:
    """A creator that declares a weight again, as `share` does, finds it frozen already."""
    return isinstance(role, Base) and role.adaptable


def _is_stored(frame: Frame, request: Request, name: str) -> bool:
    """Whether a declaration reuses a variable that an earlier one gave to a store."""
    return frame.root.eager and bool(request.reuse) and name in frame.root.record.asked_trainable


def _placed(
    frame: Frame, spec: Spec, existing: Spec | None, sharded: bool | None, partition: Any
) -> Spec:
    """What a declaration does not say is as for the variable that it stays with, or as it was."""
    owner = frame.known().get(spec.beside or "")
    alike = (x.plain for x in (owner, existing) if x and x.plain.shape == spec.shape)
    like = next((x.placement for x in alike), Placement())
    axis = (
        like.partition if partition is None else partitioned_axis(spec.name, spec.shape, partition)
    )
    if spec.synchronization is Synchronization.ON_READ or is_key(spec.dtype):
        axis = None
    if sharded is None:
        sharded = existing is not None and existing.placement.sharded
    mesh = context.current().mesh
    return spec.placed(mesh, sharded=bool(sharded), partition=axis, stacks=like.stacks)


def _check_request(frame: Frame, request: Request, name: str, *, exists: bool) -> None:
    if not exists:
        if request.reuse is True:
            hint = did_you_mean(name, (spec.name for spec in frame.specs()))
            raise ValueError(
                f"Cannot reuse {name!r} at {request.line}: there is no such variable.{hint} To "
                "create it when it is missing, use reuse='auto'."
            )
        return
    if name in frame.names.unshared:
        raise ValueError(
            f"The name {name!r} was taken by an eager `variable` call, whose variables are not "
            "shared by name. Make it with `get_variable`, pass its handle, or use another name."
        )
    first = frame.record.declared_at.get(name)
    if not request.reuse and (first or frame.eager):
        where = f"at {first} and again at {request.line}" if first else f"again at {request.line}"
        raise ValueError(
            f"{name!r} already exists: it is declared {where}. To share it, use `jv.template`, or "
            "`get_variable` under `variable_scope(..., reuse=True)`. Otherwise rename one."
        )


def _create(frame: Frame, request: Request, spec: Spec, initial_value: Any) -> None:
    name = spec.name
    frame.root.check_can_create(name)
    template = context.current().repeated_template
    if template and spec.trainable and not isinstance(spec.role, Factor):
        raise ValueError(
            f"The trainable {name!r}, declared at {request.line}, first appears on a later call of "
            f"{template}. Every call must share the first call's trainables: declare it there too, "
            "and give it a name."
        )
    if may_follow(spec) and request.find_start:
        spec = dataclasses.replace(spec, start=request.find_start())
    elif may_follow(spec) and callable(initial_value):
        spec = dataclasses.replace(spec, start=traced_start(initial_value, name))
    saved = frame.root.saved
    if isinstance(saved.get(name), SavedStart):  # A call that failed has left it.
        del saved[name]
    stack_saved_layers(frame, spec)
    if isinstance(initial_value, SavedStart):
        saved.setdefault(name, initial_value)
    for watcher in frame.root.watchers:
        watcher.before_creating(spec)
    value = frame.saved_initial(spec)
    if value is None:
        with initial_value_scope(keys_for(frame, name)):
            first = as_array(initial_value() if callable(initial_value) else initial_value, name)
            value = _first_value(spec, first)
    _check_shape(spec, value)
    frame.create(spec, value)
    frame.created_names.append(name)


def _first_value(spec: Spec, first: Any) -> jax.Array:
    if spec.coding is None:
        return convert(first, spec.dtype, spec.name, cast=True)
    if (first.shape, first.dtype) == (spec.shape, spec.dtype):  # It is in words already.
        return jnp.asarray(first)
    _check_shape(spec.plain, first)
    return jnp.asarray(encoded(spec, first))


def _check_shape(spec: Spec, value: Any) -> None:
    if value.shape != spec.shape:
        raise ValueError(
            f"{spec.name!r} is declared with shape {spec.shape}, but its initial value has shape "
            f"{value.shape}. Make the two agree; a creator that changes one must change both."
        )


def _find(frame: Frame, request: Request, spec: Spec, existing: Spec) -> Spec:
    check_same_variable(existing, spec)
    check_same_meaning(spec.name, existing.role, spec.role)
    check_can_recode(existing, spec)
    if spec.name not in frame.record.declared_at:
        frame.redeclare(redeclared(existing, spec))
    check_same_coding(frame.require(spec.name), spec)
    give_role(frame, spec.name, spec.role, trainable=spec.trainable)
    existing = frame.require(spec.name)
    # A mirrored variable of no strategy can be shared with one, but not be redefined as its own.
    if spec.placement.mesh is not None and not (request.reuse and existing.placement.mesh is None):
        check_same_replicas(existing, spec.placement.mesh)
    if existing.trainable == spec.trainable or is_locked(existing):
        return existing
    return dataclasses.replace(existing, trainable=spec.trainable)

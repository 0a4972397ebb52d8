"""`Variable`: the handle through which a variable is read and written."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, cast

import jax
import numpy as np

from jaxvars._core.frames import context
from jaxvars._core.frames.current import atomic, current_frame, take_name
from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.marks import Mark, marked
from jaxvars._core.frames.store import StoreRef
from jaxvars._core.specs import rules
from jaxvars._core.specs.operations import dense_write, scatter_write
from jaxvars._core.specs.spec import Aggregation, Spec, Synchronization, check_same_variable
from jaxvars._core.state import display
from jaxvars._core.state.coded import decoded
from jaxvars._core.variables.arraylike import ArrayLike
from jaxvars._core.variables.roles import note_write
from jaxvars._support.convert import check_fits
from jaxvars._support.errors import user_line
from jaxvars._support.trees import is_array

Constraint = Callable[[jax.Array], jax.Array]
Regularizer = Callable[[jax.Array], Any]


class Variable(ArrayLike):
    """A handle: a name and a declaration. `variable` and `get_variable` make them.

    The value lives in the current store or state. A handle acts as that value in operators,
    `jax.numpy` and `jax.tree`; `jax.lax` needs `read_value()`. Writes return the handle.

    >>> v = jv.variable([1.0, 2.0], name="v")
    >>> (2 * v.assign_add([10.0, 10.0])).tolist()
    [22.0, 24.0]
    """

    __slots__ = ("__weakref__", "_constraint", "_regularizer", "_spec", "_store_ref")

    def __init__(
        self,
        spec: Spec,
        store_ref: StoreRef | None = None,
        constraint: Constraint | None = None,
        regularizer: Regularizer | None = None,
    ) -> None:
        if not isinstance(spec, Spec):
            raise TypeError("Make a variable with `jv.variable(...)` or `jv.get_variable(...)`.")
        self._spec, self._store_ref, self._constraint = spec, store_ref, constraint
        self._regularizer = regularizer

    @property
    def name(self) -> str:  # type: ignore[override]
        """The full name, which is the variable's identity."""
        return self._spec.name

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """The shape, which never changes."""
        return self._spec.plain.shape

    @property
    def dtype(self) -> Any:
        """The type of its elements."""
        return self._spec.plain.dtype

    @property
    def trainable(self) -> bool:  # type: ignore[override]
        """Whether gradients and optimizers reach it through this handle."""
        return self._spec.trainable

    @property
    def synchronization(self) -> Synchronization:
        """When the replicas' copies are brought together."""
        return self._spec.synchronization

    @property
    def aggregation(self) -> Aggregation:
        """How the replicas' values become one."""
        return self._spec.aggregation

    @property
    def sharded(self) -> bool:
        """Whether each of a strategy's replicas stores only a part of it."""
        return self._spec.placement.sharded

    @property
    def constraint(self) -> Constraint | None:
        """The projection that optimizers apply after each update."""
        return self._constraint

    def read_value(self) -> jax.Array:
        """The current value. Of an `on_read` variable, a replica reads its own copy."""
        return self._read(aggregated=context.current().merging)

    def read_aggregated(self) -> jax.Array:
        """What a cross-replica read gives, even inside a replica, where it costs a collective."""
        return self._read(aggregated=True)

    def initialized_value(self) -> jax.Array:
        """The value before the running call's writes, for use in another initial value."""
        frame, spec = resolve(self)
        return decoded(spec, frame.initial(spec.name))

    def assign(self, value: Any) -> Self:
        """Replace the value with one of the same shape."""
        return self._write("assign", value)

    def assign_add(self, value: Any) -> Self:
        """Add a value of the same shape."""
        return self._write("assign_add", value)

    def assign_sub(self, value: Any) -> Self:
        """Subtract a value of the same shape."""
        return self._write("assign_sub", value)

    def scatter_add(self, indices: Any, updates: Any) -> Self:
        """Add `updates` to the rows at `indices`. A repeated index applies each of its updates.

        In every scatter, a known index out of range raises, and a traced one is dropped.
        """
        return self._write("scatter_add", indices, updates)

    def scatter_sub(self, indices: Any, updates: Any) -> Self:
        """Subtract `updates` from the rows at `indices`."""
        return self._write("scatter_sub", indices, updates)

    def scatter_mul(self, indices: Any, updates: Any) -> Self:
        """Multiply the rows at `indices` by `updates`."""
        return self._write("scatter_mul", indices, updates)

    def scatter_div(self, indices: Any, updates: Any) -> Self:
        """Divide the rows at `indices` by `updates`. Integers round toward zero."""
        return self._write("scatter_div", indices, updates)

    def scatter_min(self, indices: Any, updates: Any) -> Self:
        """Lower the rows at `indices` to `updates`, where those are less."""
        return self._write("scatter_min", indices, updates)

    def scatter_max(self, indices: Any, updates: Any) -> Self:
        """Raise the rows at `indices` to `updates`, where those are greater."""
        return self._write("scatter_max", indices, updates)

    def scatter_update(self, indices: Any, updates: Any) -> Self:
        """Replace the rows at `indices`. Of a repeated index's updates, the last wins."""
        return self._write("scatter_update", indices, updates)

    def __getitem__(self, index: Any) -> jax.Array:
        if self._spec.placement.shard_axis != 0:
            return super().__getitem__(index)

        def lookup() -> jax.Array:
            is_rows = type(index) is int or (is_array(index) and index.dtype.kind in "iu")
            if not is_rows:
                return ArrayLike.__getitem__(self, index)
            # A lone index would be traced as a slice, which needs the whole variable. As an
            # array it is a lookup, which fetches only that row.
            rows = index if isinstance(index, jax.Array) else check_fits(np.asarray(index))
            return ArrayLike.__getitem__(self, rows[None])[0]

        return atomic(lookup) if self._needs_staging() else lookup()

    def __repr__(self) -> str:
        spec = self._spec.plain
        modes = f"{spec.synchronization}, aggregation {spec.aggregation}"
        trainable = ", trainable" if spec.trainable else ""
        return f"<Variable {spec.name!r}: {spec.dtype}{list(spec.shape)}, {modes}{trainable}>"

    def __str__(self) -> str:
        return display.text_table([(self._spec, ())])

    def _repr_html_(self) -> str:
        store = self._store_ref.frame if self._store_ref else None
        copies: Sequence[np.ndarray] = ()
        if store and (block := store.places.get(self.name)):
            copies = display.small_copies(block, store.arrays[block], self._spec)
        return display.html_table([(self._spec, ())], lambda spec: copies)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Variable:
        frame, spec = resolve(self)
        frame.root.check_can_create(spec.name, unnamed=True)
        with frame.lock:
            name = frame.free_name(spec.name, take_name(frame, spec.name))
            spec = dataclasses.replace(self._spec, name=name, slot=None)
            frame.create(spec, frame.initial(self.name))
            frame.put(name, frame.get(self.name), user_line())
        frame.record.unnamed_at = user_line()
        frame.record.handles[name] = copy = Variable(spec, frame.root.store_ref, self.constraint)
        return copy

    def __reduce__(self) -> Any:
        raise TypeError(f"{self.name!r} is a handle, and holds no value to pickle. Save a State.")

    def _needs_staging(self) -> bool:
        """Whether eager code must be staged to reach some rows without gathering the others."""
        return self._spec.placement.in_parts and current_frame(self._store_ref).eager

    def _read(self, *, aggregated: bool) -> jax.Array:
        frame, spec = resolve(self)
        now = context.current()
        if now.stand_in and (other := now.stand_in(self)) is not None:
            return other._read(aggregated=aggregated).astype(self.dtype)
        if now.initializing:
            return decoded(spec, frame.initial(spec.name))
        value = frame.floats(spec, frame.get(spec.name))
        if has_copies(spec, frame) and (aggregated or frame.axis is None):
            value = rules.aggregate(spec, value, frame.axis)
        if self.trainable:
            alive = [ref for ref in frame.returned_values.get(spec.name, ()) if ref() is not None]
            if not any(ref() is value for ref in alive):
                frame.returned_values[spec.name] = [*alive, weakref.ref(value)]
        frame.record.add_read(self)
        return value

    def _write(self, operation: str, *arguments: Any) -> Self:
        frame, spec = resolve(self)
        _check_not_coded(spec)
        if self._needs_staging():
            with context.scope("a write", frame=frame):
                return atomic(lambda: self._write(operation, *arguments))
        now = context.current()
        with frame.lock:
            if operation.startswith("scatter"):
                indices, updates = arguments
                write = scatter_write(spec, operation, indices, updates, now.on_indices)
                indices, updates = write.operands
                write = write._replace(operands=(marked(Mark.ROWS, spec.name, indices), updates))
            else:
                write = dense_write(spec, operation, *arguments)
            if now.initializing:
                _check_initializing_here(spec, frame)
                frame.put_initial(spec.name, write.apply(frame.initial(spec.name)))
            else:
                in_replica = frame.axis is not None and not now.merging
                write = rules.route(spec, write, frame.axis, in_replica)
                check_writable(frame, spec)
                frame.write(spec.name, write)
                note_write(frame, spec)
        return self


# JAX sees a handle as its value, and gives back a plain array in its place.
jax.tree_util.register_pytree_node(
    Variable, lambda variable: ((variable.read_value(),), None), lambda _, leaves: leaves[0]
)


def spec_of(variable: Variable) -> Spec:
    """The spec that a handle was declared with."""
    return variable._spec


def identity_of(variable: Variable) -> Hashable:
    """Equal for two handles if a trace made with one holds for the other."""
    return variable._spec, variable._store_ref, variable.constraint


def admit(variable: Variable, frame: Frame) -> None:
    """Refuse a handle that cannot be used in `frame`, as one from another store cannot."""
    frame.root.admit(variable.name, variable._store_ref, frame)


def resolve(variable: Variable) -> tuple[Frame, Spec]:
    """The frame that has a handle's value now, and the spec of its variable there."""
    frame = current_frame(variable._store_ref)
    frame.check_trace(variable.name)
    admit(variable, frame)
    spec = frame.require(variable.name)
    if spec is not variable._spec:
        _check_same_layers(spec, variable._spec)
        check_same_variable(spec, variable._spec)
    record = frame.record
    record.handles[spec.name] = variable
    if variable._regularizer:  # A store's handle brings it into `init` and `apply`.
        record.regularizers.setdefault(spec.name, variable._regularizer)
    return frame, spec


def latest_handle(frame: Frame, name: str) -> Variable | None:
    return cast(Variable | None, frame.record.handles.get(name))


def has_copies(spec: Spec, frame: Frame) -> bool:
    """Whether each replica keeps a copy of its own."""
    if frame.axis is not None and frame.mesh is None:  # The user's own `pmap` or `shard_map`.
        return spec.synchronization is Synchronization.ON_READ
    return spec.placement.per_replica


def check_writable(frame: Frame, spec: Spec) -> None:
    if why := frame.why_read_only(spec.name):
        raise ValueError(f"Cannot write {spec.name!r} {why}.")
    stand_in = context.current().stand_in
    if stand_in and (other := stand_in(latest_handle(frame, spec.name))) is not None:
        raise ValueError(
            f"Cannot write {spec.name!r} in a read-only scope, where {other.name!r} is read in its "
            "place. Write it outside the scope."
        )
    on_read = spec.synchronization is Synchronization.ON_READ
    if on_read and frame.axis is not None and not has_copies(spec, frame):
        raise ValueError(
            f"Cannot write {spec.name!r} inside `run`: it is on_read, but was made outside any "
            "strategy, so the replicas have no copies of it. Create it in `strategy.scope()`."
        )


def _check_not_coded(spec: Spec) -> None:
    if spec.coding:
        raise ValueError(
            f"Cannot write {spec.name!r}: it is quantised as {spec.coding.kind}, whose rounding "
            "would lose small changes. Keep it in floats, or give it a new value from outside, "
            "with `state.replace` or a restore."
        )


def _check_same_layers(here: Spec, of_handle: Spec) -> None:
    if here.shape != of_handle.shape and here.placement.stacks != of_handle.placement.stacks:
        raise ValueError(
            f"This handle of {here.name!r} has shape {of_handle.shape}, but the variable has shape "
            f"{here.shape} here: it is one row in the body of `scan_layers` or `vmap`, and a "
            "stack of all rows outside. Use a handle on the side where it was made. To get the "
            "values out, return them from the body, or read the state by name."
        )


def _check_initializing_here(spec: Spec, frame: Frame) -> None:
    if context.current().initializing is not frame:
        raise ValueError(
            f"Cannot write {spec.name!r} from a transformation inside `init_scope`: an initial "
            "value is set once. Return the value from the transformation, and assign it there."
        )

"""What `scan_layers` and a named `vmap` share: one traced body, whose variables are stacks.

Here a *layer* is one row of the stacks, so it may be a lane. The body takes a carry, its own inputs
and its number.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.layer import LayerFrame
from jaxvars._core.frames.staging import INITIAL, Staged, Values, outside_replicas
from jaxvars._core.specs.spec import Spec
from jaxvars._core.transforms.loops import like_reads
from jaxvars._core.variables.variable import Variable, spec_of
from jaxvars._ir.program import one_by_one
from jaxvars._support.trees import is_handle

#: From the carry and a layer's inputs, to the next carry and the layer's initial values.
Layer = Callable[[list[Any], Any], tuple[list[Any], list[Any]]]


@contextlib.contextmanager
def in_layer(index: jax.Array) -> Iterator[None]:
    """The scope of the body, which is being staged in a `LayerFrame`."""
    # A check may have staged the body once more, inside that frame.
    frame = next(x for x in current_frame().lineage() if isinstance(x, LayerFrame))
    frame.index = index
    _show_one_layer(frame)
    # `variable` takes its prefix from the name scope.
    with context.scope("a stack's body", name_scope=f"{frame.scope}/"):
        yield


def first_index(frame: Frame) -> jax.Array:
    """The number that the body is staged on."""
    with outside_replicas(frame):
        return jnp.zeros((), jnp.int32)


def check_existing(frame: Frame, scope: str, length: int) -> None:
    for name, spec in frame.known().items():
        is_stack = spec.placement.stacks[:1] == (scope,)
        if name.startswith(f"{scope}/") and not (is_stack and spec.shape[0] == length):
            has = f"has {spec.shape[0]}" if is_stack else "was declared outside it"
            raise ValueError(
                f"Each variable under {scope!r} is to be a stack of {length} layers or lanes, but "
                f"{name!r} {has}. Give one of them another name."
            )


def own_inputs(staged: Staged, keys: Iterable[str]) -> Values:
    frame = cast(LayerFrame, staged.frame)
    return staged.inputs(key for key in keys if frame.is_stacked(key.removesuffix(INITIAL)))


def layers_first(staged: Staged, stacks: Values) -> Values:
    """Outside `run`, a variable's copies come before its layers. This swaps them, or back."""

    def has_copies(key: str) -> bool:
        is_stored = staged.frame.axis is None and INITIAL not in key
        return is_stored and staged.spec(key).placement.per_replica

    return {key: x.swapaxes(0, 1) if has_copies(key) else x for key, x in stacks.items()}


def create(staged: Staged, start: Any, rows: Any, axis_name: str | None = None) -> None:
    """Create the body's variables. A shared one starts as the first layer would have it."""
    frame = cast(LayerFrame, staged.frame)
    if not (names := list(frame.initials)):
        return
    carried = jax.tree.leaves(start)
    # A saved stack is taken as it is. Put together from its layers, it would be a copy.
    saved = {x: frame.parent.saved_initial(frame.outside(y)) for x, y in frame.created.items()}
    values = {name: value for name, value in saved.items() if value is not None}
    # A value that depends on the layer's input needs the layers before it.
    in_turn = [
        name
        for name, program in zip(names, one_by_one(staged.initializer(names)), strict=True)
        if any(position < len(carried) for position in program.positions)
    ]
    values |= _initial_values(staged, in_turn, carried, rows, _in_turn)
    # So that the floats of a stack of codes are never whole. A loop has no axis for a collective.
    coded = [x for x in names if x not in values and _is_coded_whole(frame.known()[x])]
    with outside_replicas(frame):
        values |= _initial_values(staged, [] if axis_name else coded, carried, rows, _one_by_one)
        rest = [name for name in names if name not in values]
        at_once = functools.partial(_at_once, axis_name=axis_name)
        values |= _initial_values(staged, rest, carried, rows, at_once)
    for name in names:
        if name in frame.created:
            frame.parent.create(frame.outside(frame.created[name]), values[name])
        else:
            frame.parent.put_initial(name, values[name])


def _is_coded_whole(spec: Spec) -> bool:
    return spec.coding is not None and not spec.placement.in_parts


def _in_turn(layer: Layer, carried: list[Any], items: Any) -> list[Any]:
    return lax.scan(layer, carried, items)[1]


def _one_by_one(layer: Layer, carried: list[Any], items: Any) -> list[Any]:
    return lax.map(lambda item: layer(carried, item)[1], items)


def _at_once(layer: Layer, carried: list[Any], items: Any, axis_name: str | None) -> list[Any]:
    """Not a loop, so that each device can compute only its own part."""
    return jax.vmap(lambda item: layer(carried, item)[1], axis_name=axis_name)(items)


def _initial_values(
    staged: Staged, names: list[str], carried: list[Any], rows: Any, run: Callable[..., list[Any]]
) -> Values:
    """The initial values of `names`, for which one of the functions above will `run` the layers."""
    if not names:
        return {}
    frame = cast(LayerFrame, staged.frame)
    program = staged.initializer(names, results=len(carried) if run is _in_turn else 0)
    own = own_inputs(staged, program.keys)
    shared = staged.inputs(key for key in program.keys if key not in own)

    def layer(carry: list[Any], item: Any) -> tuple[list[Any], list[Any]]:
        x, index, variables = item
        outputs = program(shared | variables, jax.tree.leaves((carry, x, index)))
        return like_reads(outputs[len(names) :]), outputs[: len(names)]

    stacks = run(layer, carried, (rows, jnp.arange(frame.length, dtype=jnp.int32), own))
    return {x: v if frame.is_stacked(x) else v[0] for x, v in zip(names, stacks, strict=True)}


@dataclasses.dataclass(frozen=True)
class _ByLayer:
    """A constraint or a regularizer of one layer, applied to each of a stack."""

    fn: Callable[[jax.Array], Any]

    def __call__(self, stack: jax.Array) -> Any:
        return jax.vmap(self.fn)(stack)


def _by_layer(fn: Any) -> Any:
    return fn and _ByLayer(fn)


def _of_one_layer(fn: Any) -> Any:
    return fn.fn if isinstance(fn, _ByLayer) else fn


def _show_one_layer(frame: LayerFrame) -> None:
    """Inside the body, earlier handles and penalties of its stacks are those of one layer."""
    record = frame.record
    stacks = [name for name in frame.parent.known() if frame.is_stacked(name)]
    for name in stacks:
        if name in record.regularizers:
            record.regularizers[name] = _of_one_layer(record.regularizers[name])
        if is_handle(handle := record.handles.get(name)):
            record.handles[name] = _like(handle, frame.known()[name], frame, _of_one_layer)


def show_stacks(staged: Staged) -> None:
    """The inverse of `_show_one_layer`, before the body's record reaches the parent frame."""
    frame = cast(LayerFrame, staged.frame)
    record, outside = frame.record, frame.parent.known()
    regularizers = record.regularizers.maps[0]
    regularizers.update({k: _by_layer(x) for k, x in regularizers.items() if frame.is_stacked(k)})
    for handles in (record.handles.maps[0], record.reads):
        for name in filter(frame.is_stacked, handles):
            handles[name] = _like(handles[name], outside[name], frame, _by_layer)


def _like(handle: Any, spec: Spec, frame: Frame, adapt: Callable[[Any], Any]) -> Variable:
    spec = dataclasses.replace(spec, trainable=spec_of(handle).trainable)
    regularizer = frame.record.regularizers.get(spec.name)
    return Variable(spec, frame.root.store_ref, adapt(handle.constraint), regularizer)

"""`scan_layers`: one traced layer, whose variables are stored stacked."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.frames import context
from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.layer import LayerFrame
from jaxvars._core.frames.staging import INITIAL, Staged, Values, outside_replicas
from jaxvars._core.specs.spec import Spec
from jaxvars._core.transforms.loops import LoopState, first_row, like_reads, stage_loop
from jaxvars._core.variables.scopes import variable_scope
from jaxvars._core.variables.variable import Variable, spec_of
from jaxvars._ir.program import one_by_one
from jaxvars._support.convert import check_batch_fits
from jaxvars._support.trees import is_handle

Carry = TypeVar("Carry")


def scan_layers(
    name: str,
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    *,
    length: int | None = None,
    unroll: int | bool = 1,
) -> tuple[Carry, Any]:
    """Like `scan`, but each iteration is a layer with variables of its own.

    `f` declares one layer's variables, and is traced once whatever the depth. They are stored under
    `name/`, with a leading axis of layers. Each layer starts from its own random values. Variables
    from outside, and those that `f` declares under another scope, are shared.

    Args:
        name: The variable scope of the layers.
        f: `f(carry, x)` returns `(carry, y)`.
        init: The first layer's carry.
        xs: Arrays with a row for each layer.
        length: The number of layers, if there is no `xs`.
        unroll: As in `jax.lax.scan`.

    >>> def layer(x, _):
    ...     return jnp.tanh(x @ jv.get_variable("w", (4, 4))), None
    >>> model = jv.transform(lambda x: jv.scan_layers("layers", layer, x, length=3)[0])
    >>> model.init(jax.random.key(0), jnp.ones(4))["layers/w"].shape
    (3, 4, 4)
    """

    def body(carry: Carry, x: Any, index: jax.Array) -> tuple[Carry, Any]:
        frame = cast(LayerFrame, current_frame())
        frame.index = index
        _show_one_layer(frame)
        # `variable` takes its prefix from the name scope.
        with context.scope("scan_layers", name_scope=f"{frame.scope}/"):
            out = f(carry, x)
        if not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError(f"The layer of {name!r} must return a pair `(carry, y)`, not {out!r}.")
        return out

    def run() -> tuple[Carry, Any]:
        frame, rows = current_frame(), jax.tree.map(jnp.asarray, check_batch_fits(xs))
        first, count = jax.tree.map(first_row, rows), _length(name, rows, length)
        with outside_replicas(frame):
            zero = jnp.zeros((), jnp.int32)
        with variable_scope(name) as scope:
            _check_existing(frame, str(scope), count)
            kind = functools.partial(LayerFrame, str(scope), count)
            staged, start = stage_loop(
                body,
                lambda out: out[0],
                init,
                first,
                zero,
                kind=kind,
                create=lambda staged, start, *_: _create(staged, start, rows),
            )
        own = _stacks(staged, [*staged.main.keys, *staged.writes])
        loop = LoopState(staged, left_out=own)

        def step(carry: Any, item: Any) -> Any:
            x, index, layer = item
            (new, y), writes = staged(loop.unpack(carry[1]) | layer, carry[0], x, index)
            own_writes = {name: writes[name] for name in own if name in writes}
            return (like_reads(new), loop.pack(writes)), (y, own_writes)

        items = (rows, jnp.arange(count, dtype=jnp.int32), _layers_first(staged, own))
        (final, packed), (ys, written) = lax.scan(step, (start, loop.start), items, unroll=unroll)
        _show_stacks(cast(LayerFrame, staged.frame))
        loop.commit(packed, _layers_first(staged, written))
        return final, ys

    if not name:
        raise ValueError("scan_layers needs a name, under which its layers' variables are kept.")
    return atomic(run)


def _length(name: str, rows: Any, length: int | None) -> int:
    lengths = {len(leaf) for leaf in jax.tree.leaves(rows)}
    lengths.update([] if length is None else [operator.index(length)])
    if len(lengths) != 1 or min(lengths) < 1:
        raise ValueError(
            f"{name!r} needs one number of layers, of at least 1, from `length` or from the rows "
            f"of `xs`. It was given {sorted(lengths) or 'neither'}."
        )
    return lengths.pop()


def _check_existing(frame: Frame, scope: str, length: int) -> None:
    for name, spec in frame.known().items():
        is_stack = spec.placement.stacks[:1] == (scope,)
        if name.startswith(f"{scope}/") and not (is_stack and spec.shape[0] == length):
            has = f"has {spec.shape[0]} layers" if is_stack else "was declared outside it"
            raise ValueError(
                f"`scan_layers` keeps each variable under {scope!r} for {length} layers, but "
                f"{name!r} {has}. Give one of them another name."
            )


def _stacks(staged: Staged, keys: Iterable[str]) -> Values:
    frame = cast(LayerFrame, staged.frame)
    return staged.inputs(key for key in keys if frame.is_stacked(key.removesuffix(INITIAL)))


def _layers_first(staged: Staged, stacks: Values) -> Values:
    """Outside `run`, a variable's copies come before its layers. This swaps them, or back."""

    def has_copies(key: str) -> bool:
        is_stored = staged.frame.axis is None and INITIAL not in key
        return is_stored and staged.spec(key).placement.per_replica

    return {key: x.swapaxes(0, 1) if has_copies(key) else x for key, x in stacks.items()}


def _create(staged: Staged, start: Any, rows: Any) -> None:
    """Create the body's variables. A shared one starts as the first layer would have it."""
    frame = cast(LayerFrame, staged.frame)
    if not (names := list(frame.initials)):
        return
    carried = jax.tree.leaves(start)
    # A value that depends on the layer's input needs the layers before it.
    in_turn = [
        name
        for name, program in zip(names, one_by_one(staged.initializer(names)), strict=True)
        if any(position < len(carried) for position in program.positions)
    ]
    # The floats of a stack that is stored in codes must never be whole.
    coded = [name for name in names if name not in in_turn and _is_coded_whole(frame.known()[name])]
    at_once = [name for name in names if name not in (*in_turn, *coded)]
    values = _initial_values(staged, at_once, carried, rows, _map_at_once)
    values |= _initial_values(staged, coded, carried, rows, lax.map)
    values |= _initial_values(staged, in_turn, carried, rows, None)
    for name in names:
        if name in frame.created:
            frame.parent.create(frame.outside(frame.created[name]), values[name])
        else:
            frame.parent.put_initial(name, values[name])


def _is_coded_whole(spec: Spec) -> bool:
    return spec.coding is not None and not spec.placement.in_parts


def _map_at_once(fn: Callable[[Any], Any], items: Any) -> Any:
    """Not a loop, so that each device can compute only its own part."""
    return jax.vmap(fn)(items)


def _initial_values(
    staged: Staged, names: list[str], carried: list[Any], rows: Any, map_: Callable[..., Any] | None
) -> Values:
    """The initial values of `names`. Without `map_`, each layer runs after those before it."""
    if not names:
        return {}
    frame, in_turn = cast(LayerFrame, staged.frame), map_ is None
    program = staged.initializer(names, results=len(carried) if in_turn else 0)
    own = _stacks(staged, program.keys)
    shared = staged.inputs(key for key in program.keys if key not in own)

    def layer(carry: list[Any], item: Any) -> tuple[list[Any], list[Any]]:
        x, index, variables = item
        outputs = program(shared | variables, jax.tree.leaves((carry, x, index)))
        return like_reads(outputs[len(names) :]), outputs[: len(names)]

    with contextlib.nullcontext() if in_turn else outside_replicas(frame):
        items = (rows, jnp.arange(frame.length, dtype=jnp.int32), own)
        if map_ is None:
            stacks = lax.scan(layer, carried, items)[1]
        else:
            stacks = map_(lambda item: layer(carried, item)[1], items)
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


def _show_stacks(frame: LayerFrame) -> None:
    """The inverse of `_show_one_layer`, before the body's record reaches the parent frame."""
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

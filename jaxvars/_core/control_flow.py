"""JAX's control flow and function transformations, for code that uses variables."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.frame import Frame
from jaxvars._core.keys import STREAM, branch_stream, split_stream
from jaxvars._core.packing import Block, Buffers, plan_blocks
from jaxvars._core.staging import Staged, Values, stage
from jaxvars._core.store import atomic, current_frame
from jaxvars._core.trees import is_data, is_handle, values_of

P = ParamSpec("P")
T = TypeVar("T")
Carry = TypeVar("Carry")


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Carry, Any]:
    """`jax.lax.scan`, whose body may declare and write variables. Iterations share them.

    >>> total = jv.variable(0, name="total")
    >>> _, sums = jv.scan(lambda _, x: (None, total.assign_add(x)), None, jnp.arange(1, 4))
    >>> sums.tolist(), int(total)
    ([1, 3, 6], 6)
    """

    def run() -> tuple[Carry, Any]:
        rows = jax.tree.map(jnp.asarray, xs)
        first = jax.tree.map(functools.partial(_slice, index=-1 if reverse else 0), rows)
        staged, start = _stage_loop(f, lambda out: out[0], init, first)
        loop = _LoopState(staged)

        def body(carry: Any, x: Any) -> Any:
            (new, y), writes = staged(loop.unpack(carry[1]), carry[0], x)
            return (new, loop.pack(writes)), y

        (final, packed), ys = lax.scan(body, (start, loop.start), rows, length, reverse, unroll)
        loop.commit(packed)
        return final, ys

    return atomic(run)


def while_loop(
    cond_fun: Callable[[Carry], Any], body_fun: Callable[[Carry], Carry], init_val: Carry
) -> Carry:
    """`jax.lax.while_loop`, whose body may declare and write variables. The condition reads.

    >>> n = jv.variable(1, name="n")
    >>> int(jv.while_loop(lambda _: n < 100, lambda i: (n.assign(2 * n), i + 1)[1], 0)), int(n)
    (7, 128)
    """

    def run() -> Carry:
        body, start = _stage_loop(body_fun, lambda out: out, init_val)
        why = "in the condition of `while_loop`, whose writes would be lost. Write it in the body"
        test = stage(current_frame(), cond_fun, (start,), read_only=why)
        if test.writes:
            raise ValueError(f"Cannot call `next_key()` {why}.")
        test.create(start)
        loop = _LoopState(body, test.main.keys)

        def step(carry: Any) -> Any:
            new, writes = body(loop.unpack(carry[1]), carry[0])
            return new, loop.pack(writes)

        final, packed = lax.while_loop(
            lambda carry: test(loop.unpack(carry[1]), carry[0])[0], step, (start, loop.start)
        )
        test.commit({})
        loop.commit(packed)
        return final

    return atomic(run)


def cond(pred: Any, true_fun: Callable[..., T], false_fun: Callable[..., T], *operands: Any) -> T:
    """`jax.lax.cond`, whose branches may declare and write variables.

    The variables of both branches are created; only the writes of the one taken happen.
    """

    def run() -> T:
        frame, predicate = current_frame(), values_of(pred)
        branches = []
        for fn in (true_fun, false_fun):
            branches.append(stage(frame, functools.partial(fn, *map(_traceable, operands))))
            branches[-1].create()
        written = list(dict.fromkeys(name for staged in branches for name in staged.writes))
        values = {**branches[0].inputs(), **branches[1].inputs(), **branches[0].inputs(written)}

        def take(staged: Staged) -> tuple[T, Values]:
            out, writes = staged(values)
            return out, {name: writes.get(name, values[name]) for name in written}

        out, writes = lax.cond(predicate, *(functools.partial(take, s) for s in branches))
        for staged in branches:
            staged.commit({name: writes[name] for name in staged.writes})
        return out

    return atomic(run)


def remat(
    fn: Callable[P, T],
    *,
    prevent_cse: bool = True,
    policy: Callable[..., bool] | None = None,
    static_argnums: int | tuple[int, ...] = (),
) -> Callable[P, T]:
    """`jax.checkpoint`, for a function that may declare and write variables. Writes happen once.

    Arguments reach `fn` as they are, so `static_argnums` is accepted but never needed.
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        def run() -> T:
            staged = stage(current_frame(), lambda: fn(*args, **kwargs))
            staged.create()
            step = jax.checkpoint(
                lambda values: staged.main(values), prevent_cse=prevent_cse, policy=policy
            )
            out, writes = staged.unflatten(step(staged.inputs()))
            staged.commit(writes)
            return out

        return atomic(run)

    return call


def vmap(
    fn: Callable[..., T],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: str | None = None,
    axis_size: int | None = None,
) -> Callable[..., T]:
    """`jax.vmap`, for a function that may declare and read variables, which all lanes share.

    It may not write them. `next_key()` differs by lane.
    """

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        frame = current_frame()
        leaves, treedef = jax.tree.flatten((args, kwargs), is_leaf=is_handle)
        axes = _axes_of_leaves(
            (tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0), args, kwargs
        )
        mapped = {
            position: jnp.moveaxis(jnp.asarray(leaf), axis, 0)
            for position, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
            if axis is not None
        }
        if axis_size is None and not mapped:
            raise ValueError("`vmap` needs an argument to map, or an axis_size.")
        size = len(next(iter(mapped.values()))) if axis_size is None else axis_size

        def lane(slices: dict[int, jax.Array]) -> T:
            args, kwargs = jax.tree.unflatten(
                treedef, [slices.get(i, x) for i, x in enumerate(leaves)]
            )
            return fn(*args, **kwargs)

        first = jax.tree.map(_slice, mapped)
        why = "inside `vmap`, whose lanes share it. Return the values, and write their reduction"
        axis_env = None if axis_name is None else [(axis_name, size)]
        staged = stage(frame, lane, (first,), axis_env=axis_env, read_only=why)
        staged.create(first)
        values = staged.inputs()
        stream = split_stream(frame) if STREAM in staged.writes else None

        def apply(index: jax.Array, slices: dict[int, jax.Array]) -> T:
            own = {} if stream is None else {STREAM: branch_stream(stream, index)}
            return staged({**values, **own}, slices)[0]

        out = jax.vmap(apply, 0, out_axes, axis_name, size)(jnp.arange(size), mapped)
        staged.commit({})
        return out

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> T:
        return atomic(lambda: run(args, kwargs))

    return call


def _axes_of_leaves(prefix: Any, *trees: Any) -> list[int | None]:
    axes: list[int | None] = []
    jax.tree.map(
        lambda axis, tree: axes.extend([axis] * len(jax.tree.leaves(tree, is_leaf=is_handle))),
        prefix,
        trees,
        is_leaf=lambda axis: axis is None,
    )
    return axes


def _traceable(operand: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return jnp.asarray(leaf) if is_data(leaf) else leaf

    return jax.tree.map(convert, operand, is_leaf=is_handle)


def _slice(rows: jax.Array, index: int = 0) -> jax.Array:
    if not rows.ndim:
        raise ValueError(f"Cannot map over the scalar {rows!r}: it has no leading axis.")
    return rows[index] if len(rows) else jnp.zeros(rows.shape[1:], rows.dtype)


def _stage_loop(
    body: Callable[..., Any], carry_of: Callable[[Any], Any], init: Any, *rest: Any
) -> tuple[Staged, Any]:
    """Stage a loop's body and create its variables. Also returns the carry to start from."""
    frame = current_frame()
    start = jax.tree.map(jnp.asarray, init)
    staged = stage(frame, body, (start, *rest))
    out = carry_of(staged.unflatten([var.aval for var in staged.main.jaxpr.outvars])[0])
    given = jax.tree.leaves(start)
    structure: Any = jax.tree.structure(start)
    if structure == jax.tree.structure(out):  # If not, `jax.lax` will explain.
        start = jax.tree.map(_promoted, start, out)
    if any(a is not b for a, b in zip(given, jax.tree.leaves(start), strict=True)):
        staged = stage(frame, body, (start, *rest))
    staged.create(start, *rest)
    if staged.frame.created and ("browsed", None) in staged.frame.notes:
        # It looked for variables before it made them, as a metric's reset before its first update
        # does. Later iterations must find them.
        staged = stage(frame, body, (start, *rest))
        staged.create(start, *rest)
    return staged, start


def _promoted(start: jax.Array, out: Any) -> jax.Array:
    """A Python scalar in a loop's carry takes the dtype that the body gives it, as in `jax.lax`."""
    dtype = jnp.result_type(start, out.dtype) if jax.typeof(start).weak_type else start.dtype
    return start if dtype == start.dtype else start.astype(dtype)


class _LoopState:
    """The variables in a loop. Only those that it writes are carried, packed as in a state."""

    def __init__(self, staged: Staged, also_read: Iterable[str] = ()) -> None:
        frame: Frame = staged.frame.parent
        self._staged = staged
        self._values = staged.inputs([*staged.main.keys, *staged.writes, *also_read])
        # In a replica, a shared array would tie the variables that differ to those that must not.
        specs = [] if frame.axis else [staged.spec(name) for name in staged.writes]
        self._blocks: list[Block] = [block for block in plan_blocks(specs) if block.packed]
        self._places = {name: block for block in self._blocks for name in block.index}
        self.start = self.pack({name: self._values[name] for name in staged.writes})

    def pack(self, writes: Values) -> tuple[Sequence[jax.Array], Values]:
        arrays = [block.join([writes[name] for name in block.index]) for block in self._blocks]
        return arrays, {name: value for name, value in writes.items() if name not in self._places}

    def unpack(self, packed: tuple[Sequence[jax.Array], Values]) -> Values:
        arrays, loose = packed
        buffers = Buffers(self._places, dict(zip(self._blocks, arrays, strict=True)))
        return {**self._values, **loose, **{name: buffers.get(name) for name in self._places}}

    def commit(self, packed: tuple[Sequence[jax.Array], Values]) -> None:
        values = self.unpack(packed)
        self._staged.commit({name: values[name] for name in self._staged.writes})

"""`cond`, `remat` and `vmap`, for code that uses variables."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.staging import Staged, Values, stage
from jaxvars._core.transforms.loops import first_row, like_reads
from jaxvars._core.variables.keys import branch_stream, split_stream
from jaxvars._support.convert import check_batch_fits
from jaxvars._support.trees import is_data, is_handle, values_of

P = ParamSpec("P")
T = TypeVar("T")


def cond(pred: Any, true_fun: Callable[..., T], false_fun: Callable[..., T], *operands: Any) -> T:
    """`jax.lax.cond`, whose branches may declare and write variables.

    The variables of both branches are created; only the writes of the one taken happen.
    """

    def run() -> T:
        frame, predicate = current_frame(), values_of(pred)
        branches = []
        check_batch_fits(operands)
        for fn in (true_fun, false_fun):
            branches.append(stage(frame, functools.partial(fn, *map(_traceable, operands))))
            branches[-1].create()
            frame.record.templates.update(branches[-1].frame.record.templates)
        _check_declared_once(*branches)
        written = list(dict.fromkeys(name for staged in branches for name in staged.writes))
        values = {**branches[0].inputs(), **branches[1].inputs(), **branches[0].inputs(written)}

        def take(staged: Staged) -> tuple[T, Values]:
            out, writes = staged(values)
            return like_reads(out), {name: writes.get(name, values[name]) for name in written}

        out, writes = lax.cond(predicate, *(functools.partial(take, s) for s in branches))
        for staged in branches:
            staged.commit({name: writes[name] for name in staged.writes})
        return out

    return atomic(run)


def _traceable(operand: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return jnp.asarray(leaf) if is_data(leaf) else leaf

    return jax.tree.map(convert, operand, is_leaf=is_handle)


def _check_declared_once(first: Staged, second: Staged) -> None:
    """Both branches may run one declaration, but two declarations may not take one name."""
    for name, line in second.frame.record.without_reuse_at.items():
        other = first.frame.record.declared_at.get(name)
        if other not in (None, line):
            raise ValueError(
                f"{name!r} is declared in both branches of `cond`, at {other} and at {line}. "
                "Declare it once before them, or use `reuse='auto'`."
            )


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
        leaves, treedef = jax.tree.flatten(check_batch_fits((args, kwargs)), is_leaf=is_handle)
        prefix = (tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0)
        axes = _axes_of_leaves(prefix, (args, kwargs))
        mapped = {
            position: jnp.moveaxis(jnp.asarray(leaf), axis, 0)
            for position, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
            if axis is not None
        }
        if axis_size is None and not mapped:
            raise ValueError("`vmap` needs an argument to map, or an axis_size.")
        size = len(next(iter(mapped.values()))) if axis_size is None else axis_size

        def lane(slices: dict[int, jax.Array]) -> T:
            own = [slices.get(i, x) for i, x in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(treedef, own)
            return fn(*args, **kwargs)

        first = jax.tree.map(first_row, mapped)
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


def _axes_of_leaves(prefix: Any, tree: Any) -> list[int | None]:
    # `jax.tree.broadcast` would read handles, and build the user's classes around axis numbers.
    parts: list[tuple[int | None, Any]] = []
    jax.tree.map(lambda *pair: parts.append(pair), prefix, tree, is_leaf=lambda axis: axis is None)
    return [axis for axis, part in parts for _ in jax.tree.leaves(part, is_leaf=is_handle)]

"""`cond` and `remat`, for code that uses variables."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.staging import Staged, Values, stage
from jaxvars._core.transforms.loops import like_reads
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

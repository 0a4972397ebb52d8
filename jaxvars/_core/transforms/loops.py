"""`scan` and `while_loop`, for code that uses variables."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.frame import Frame, Search
from jaxvars._core.frames.staging import Staged, StagingFrame, Values, stage
from jaxvars._core.state.blocks import Block, Buffers, plan_blocks
from jaxvars._support.collectives import varying
from jaxvars._support.convert import check_batch_fits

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
        rows = jax.tree.map(jnp.asarray, check_batch_fits(xs))
        first = jax.tree.map(functools.partial(first_row, index=-1 if reverse else 0), rows)
        staged, start = stage_loop(f, lambda out: out[0], init, first)
        loop = LoopState(staged)

        def body(carry: Any, x: Any) -> Any:
            (new, y), writes = staged(loop.unpack(carry[1]), carry[0], x)
            return (like_reads(new), loop.pack(writes)), y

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
        body, start = stage_loop(body_fun, lambda out: out, init_val)
        why = "in the condition of `while_loop`, whose writes would be lost. Write it in the body"
        test = stage(current_frame(), cond_fun, (start,), read_only=why)
        if test.writes:
            raise ValueError(f"Cannot call `next_key()` {why}.")
        test.create(start)
        loop = LoopState(body, test.main.keys)

        def step(carry: Any) -> Any:
            new, writes = body(loop.unpack(carry[1]), carry[0])
            return like_reads(new), loop.pack(writes)

        final, packed = lax.while_loop(
            lambda carry: test(loop.unpack(carry[1]), carry[0])[0], step, (start, loop.start)
        )
        test.commit({})
        loop.commit(packed)
        return final

    return atomic(run)


def stage_loop(
    body: Callable[..., Any],
    carry_of: Callable[[Any], Any],
    init: Any,
    *rest: Any,
    create: Callable[..., None] = Staged.create,
    kind: Callable[..., StagingFrame] = StagingFrame,
) -> tuple[Staged, Any]:
    """Stage a loop's body in a frame of this `kind`, and `create` its variables.

    Also returns the carry to start from.
    """
    frame = current_frame()
    start = like_reads(jax.tree.map(jnp.asarray, check_batch_fits(init)))
    staged = stage(frame, body, (start, *rest), kind=kind)
    create(staged, start, *rest)
    # A body that looked for variables before it made them, as a metric's reset before its first
    # update does, must find them on later iterations.
    stale = bool(staged.frame.created) and staged.frame.searched is Search.BY_USER
    out = carry_of(staged.unflatten([var.aval for var in staged.main.jaxpr.outvars])[0])
    structure: Any
    given, structure = jax.tree.flatten(start)
    if structure == jax.tree.structure(out):  # If not, `jax.lax` will explain.
        start = jax.tree.map(_promoted, start, out)
    if stale or any(a is not b for a, b in zip(given, jax.tree.leaves(start), strict=True)):
        staged = stage(frame, body, (start, *rest), kind=kind)
        create(staged, start, *rest)
    return staged, start


def _promoted(start: jax.Array, out: Any) -> jax.Array:
    """A Python scalar in a loop's carry takes the dtype that the body gives it, as in `jax.lax`."""
    dtype = jnp.result_type(start, out.dtype) if jax.typeof(start).weak_type else start.dtype
    return start if dtype == start.dtype else start.astype(dtype)


class LoopState:
    """The variables in a loop. Only those that it writes are carried, packed as in a state."""

    def __init__(
        self, staged: Staged, also_read: Iterable[str] = (), left_out: Container[str] = ()
    ) -> None:
        frame: Frame = staged.frame.parent
        self._staged = staged
        self._carried = [name for name in staged.writes if name not in left_out]
        read = [key for key in (*staged.main.keys, *also_read) if key not in left_out]
        self._values = staged.inputs([*read, *self._carried])
        # In a replica, a shared array would tie the variables that differ to those that must not.
        specs = [] if frame.axis else [staged.spec(name) for name in self._carried]
        self._blocks: list[Block] = [block for block in plan_blocks(specs) if block.packed]
        self._places = {name: block for block in self._blocks for name in block.index}
        self.start = self.pack(self._values)

    def pack(self, writes: Values) -> tuple[Sequence[jax.Array], Values]:
        arrays = [block.join([writes[name] for name in block.index]) for block in self._blocks]
        return arrays, {name: writes[name] for name in self._carried if name not in self._places}

    def unpack(self, packed: tuple[Sequence[jax.Array], Values]) -> Values:
        arrays, loose = packed
        buffers = Buffers(self._places, dict(zip(self._blocks, arrays, strict=True)))
        return {**self._values, **loose, **{name: buffers.get(name) for name in self._places}}

    def commit(
        self, packed: tuple[Sequence[jax.Array], Values], left_out: Values | None = None
    ) -> None:
        values = self.unpack(packed) | (left_out or {})
        self._staged.commit({name: values[name] for name in self._staged.writes})


def like_reads(tree: Any) -> Any:
    """`tree`, typed as reads are under the caller's `shard_map`: as varying."""
    return jax.tree.map(functools.partial(varying, axis=current_frame().axis), tree)


def first_row(rows: jax.Array, index: int = 0) -> jax.Array:
    """The row that a mapped function is staged on: zeros if there is none."""
    if not rows.ndim:
        raise ValueError(f"Cannot map over the scalar {rows!r}: it has no leading axis.")
    return rows[index] if rows.shape[0] != 0 else jnp.zeros(rows.shape[1:], rows.dtype)

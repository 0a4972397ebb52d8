"""`scan_layers`: one traced layer, whose variables are stored stacked."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.layer import LayerFrame
from jaxvars._core.transforms import stacks
from jaxvars._core.transforms.loops import LoopState, first_row, like_reads, stage_loop
from jaxvars._core.variables.scopes import variable_scope
from jaxvars._support.convert import check_batch_fits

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
        with stacks.in_layer(index):
            out = f(carry, x)
        if not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError(f"The layer of {name!r} must return a pair `(carry, y)`, not {out!r}.")
        return out

    def run() -> tuple[Carry, Any]:
        frame, rows = current_frame(), jax.tree.map(jnp.asarray, check_batch_fits(xs))
        first, count = jax.tree.map(first_row, rows), _length(name, rows, length)
        with variable_scope(name) as scope:
            stacks.check_existing(frame, str(scope), count)
            kind = functools.partial(LayerFrame, str(scope), count)
            staged, start = stage_loop(
                body,
                lambda out: out[0],
                init,
                first,
                stacks.first_index(frame),
                kind=kind,
                create=lambda staged, start, *_: stacks.create(staged, start, rows),
            )
        own = stacks.own_inputs(staged, [*staged.main.keys, *staged.writes])
        loop = LoopState(staged, left_out=own)

        def step(carry: Any, item: Any) -> Any:
            x, index, layer = item
            (new, y), writes = staged(loop.unpack(carry[1]) | layer, carry[0], x, index)
            own_writes = {name: writes[name] for name in own if name in writes}
            return (like_reads(new), loop.pack(writes)), (y, own_writes)

        items = (rows, jnp.arange(count, dtype=jnp.int32), stacks.layers_first(staged, own))
        (final, packed), (ys, written) = lax.scan(step, (start, loop.start), items, unroll=unroll)
        stacks.show_stacks(staged)
        loop.commit(packed, stacks.layers_first(staged, written))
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

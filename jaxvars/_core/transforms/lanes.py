"""`vmap`, whose lanes share their variables, or each have their own."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.layer import LaneFrame
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.staging import Staged, Values, stage
from jaxvars._core.transforms import stacks
from jaxvars._core.transforms.loops import first_row
from jaxvars._core.variables.keys import branch_stream, split_stream
from jaxvars._core.variables.scopes import variable_scope
from jaxvars._support.convert import check_batch_fits
from jaxvars._support.trees import is_handle

T = TypeVar("T")
#: The arguments' mapped leaves, by their positions among all leaves.
Mapped = dict[int, jax.Array]

_SHARED = (
    "inside `vmap`, whose lanes share it. Return the values, and write their reduction. Or give "
    "`vmap` a `name`, and declare the variable inside it, so that each lane has its own"
)


def vmap(
    fn: Callable[..., T],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: str | None = None,
    axis_size: int | None = None,
    *,
    name: str | None = None,
) -> Callable[..., T]:
    """`jax.vmap`, for a function that uses variables. `next_key()` differs by lane.

    All lanes share the variables, and may not write them. But with a `name`, each lane has its own
    of those that `fn` declares, and may write those. They are stored under `name/`, with a leading
    axis of lanes, and each lane starts from its own random values.

    >>> critic = lambda x: x @ jv.get_variable("w", (4,))
    >>> ensemble = jv.transform(jv.vmap(critic, None, axis_size=3, name="critics"))
    >>> ensemble.init(jax.random.key(0), jnp.ones(4))["critics/w"].shape
    (3, 4)
    """
    if name == "":
        raise ValueError("`vmap`'s name is the scope of its lanes' variables, and cannot be empty.")

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        leaves, treedef = jax.tree.flatten(check_batch_fits((args, kwargs)), is_leaf=is_handle)
        prefix = (tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0)
        axes = _axes_of_leaves(prefix, (args, kwargs))
        mapped = {
            position: jnp.moveaxis(jnp.asarray(leaf), axis, 0)
            for position, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
            if axis is not None
        }
        first = jax.tree.map(first_row, mapped)
        if axis_size is None and not mapped:
            raise ValueError("`vmap` needs an argument to map, or an axis_size.")
        size = next(iter(mapped.values())).shape[0] if axis_size is None else axis_size

        def lane(slices: Mapped) -> T:
            own = [slices.get(i, x) for i, x in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(treedef, own)
            return fn(*args, **kwargs)

        lanes = _Lanes(lane, mapped, first, size, axis_name)
        return lanes.sharing(out_axes) if name is None else lanes.apart(name, out_axes)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> T:
        return atomic(lambda: run(args, kwargs))

    return call


class _Lanes:
    """One call of a mapped function."""

    def __init__(
        self,
        lane: Callable[[Mapped], Any],
        mapped: Mapped,
        first: Mapped,
        size: int,
        axis_name: str | None,
    ) -> None:
        self._lane, self._mapped, self._size, self._axis_name = lane, mapped, size, axis_name
        self._frame = frame = current_frame()
        self._first = ((), first, stacks.first_index(frame))

    def sharing(self, out_axes: Any) -> Any:
        staged = self._stage(lambda _, slices, index: self._lane(slices), read_only=_SHARED)
        staged.create(*self._first)
        out, _ = self._map(staged, {}, out_axes)
        staged.commit({})
        return out

    def apart(self, name: str, out_axes: Any) -> Any:
        def body(_: Any, slices: Mapped, index: jax.Array) -> Any:
            with stacks.in_layer(index):
                return self._lane(slices)

        if jax.export.is_symbolic_dim(self._size) or self._size < 1:
            raise ValueError(
                f"Each lane of {name!r} has its own variables, so it needs a fixed number of "
                f"lanes, of at least 1, and not {self._size}. To export it for one batch size, "
                "give a `jax.ShapeDtypeStruct` as the example."
            )
        with variable_scope(name) as scope:
            stacks.check_existing(self._frame, str(scope), self._size)
            staged = self._stage(body, kind=functools.partial(LaneFrame, str(scope), self._size))
            stacks.create(staged, (), self._mapped, self._axis_name)
        own = stacks.layers_first(staged, stacks.own_inputs(staged, staged.main.keys))
        out, writes = self._map(staged, own, out_axes)
        stacks.show_stacks(staged)
        staged.commit(stacks.layers_first(staged, writes))
        return out

    def _stage(self, body: Callable[..., Any], **options: Any) -> Staged:
        axis_env = None if self._axis_name is None else [(self._axis_name, self._size)]
        return stage(self._frame, body, self._first, axis_env=axis_env, **options)

    def _map(self, staged: Staged, own: Values, out_axes: Any) -> tuple[Any, Values]:
        """The lanes' results and their writes, given the stacks of their `own` variables."""
        shared = staged.inputs(key for key in staged.main.keys if key not in own)
        stream = split_stream(self._frame) if STREAM in staged.writes else None

        def apply(slices: Mapped, index: jax.Array, own: Values) -> tuple[Any, Values]:
            keys = {} if stream is None else {STREAM: branch_stream(stream, index)}
            out, writes = staged(shared | own | keys, slices, index)
            return out, {name: value for name, value in writes.items() if name != STREAM}

        mapped = jax.vmap(apply, 0, (out_axes, 0), self._axis_name, self._size)
        return mapped(self._mapped, jnp.arange(self._size, dtype=jnp.int32), own)


def _axes_of_leaves(prefix: Any, tree: Any) -> list[int | None]:
    # `jax.tree.broadcast` would read handles, and build the user's classes around axis numbers.
    parts: list[tuple[int | None, Any]] = []
    jax.tree.map(lambda *pair: parts.append(pair), prefix, tree, is_leaf=lambda axis: axis is None)
    return [axis for axis, part in parts for _ in jax.tree.leaves(part, is_leaf=is_handle)]

"""Blocks: the arrays in which variables are stored. Small variables are packed into shared ones.

On small models, a step's time goes to per-array costs: argument handling, kernel launches and
collectives. One flat array for many variables pays them once.
"""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvars._core.specs.spec import Spec
from jaxvars._support.convert import is_key, is_traced
from jaxvars._support.hosts import to_host

#: Arrays of up to this many elements are packed. The tests also run with -1, which packs nothing.
LIMIT = 4096
#: From this many variables on, a block is worth `_split_at_hidden_offsets`.
_MANY = 16


def is_small(array: Any) -> bool:
    """Whether an array, or a variable of this spec, is worth packing."""
    is_known = not jax.export.is_symbolic_dim(array.size)
    return is_known and array.size <= LIMIT and not is_key(array.dtype)


def pad(array: Any, axis: int, length: int) -> Any:
    """`array` with zeros after its end along `axis`. One on the host stays there."""
    if array.shape[axis] == length:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, length - array.shape[axis])
    return np.pad(array, widths) if isinstance(array, np.ndarray) else jnp.pad(array, widths)


class Block:
    """The variables that share one array. A block of one keeps the variable's own shape.

    A sharded variable has a block to itself, padded with zeros so that it divides evenly. The
    methods accept arrays with extra leading axes, as `jax.vmap` makes them.
    """

    def __init__(self, specs: Iterable[Spec]) -> None:
        self.specs = tuple(specs)
        self.index = {spec.name: position for position, spec in enumerate(self.specs)}
        self.starts = [0, *itertools.accumulate(spec.size for spec in self.specs)]
        self.packed = len(self.specs) > 1
        self.placement = self.specs[0].placement
        shape = (self.starts[-1],) if self.packed else self.specs[0].shape
        self.shape = self.placement.padded_shape(shape)

    def unpad(self, array: Any) -> Any:
        """The stored value of the one variable in an unpacked block."""
        if not self.placement.in_shards or self.shape == self.specs[0].shape:
            return array
        return array[(..., *map(slice, self.specs[0].shape))]

    def read(self, array: jax.Array, name: str) -> jax.Array:
        """One variable's stored value. It is a copy, so it outlives a donated `array`."""
        if not self.packed:
            return jnp.copy(self.unpad(array))
        position = self.index[name]
        return _cut(array, self.starts[position], self.specs[position].shape)

    def view(self, array: np.ndarray, name: str) -> np.ndarray:
        """Like `read`, on the host and without a copy."""
        if not self.packed:
            return self.unpad(array)
        position = self.index[name]
        part = array[..., self.starts[position] : self.starts[position + 1]]
        return part.reshape((*array.shape[:-1], *self.specs[position].shape))

    def split(self, array: jax.Array) -> Sequence[jax.Array]:
        """Each variable's part of a packed array, still flat."""
        return lax.split(array, [spec.size for spec in self.specs], axis=array.ndim - 1)

    def unpack(self, array: jax.Array) -> Sequence[jax.Array]:
        """Like `split`, for parts that are used one by one. It compiles faster if they are many."""
        if len(self.specs) < _MANY or self.specs[0].slot or jax.default_backend() != "cpu":
            return self.split(array)
        return _split_at_hidden_offsets(self, array) if array.size else self.split(array)

    def join(self, values: Sequence[Any], leading: tuple[int, ...] = ()) -> jax.Array:
        """A new array that holds `values`, one for each variable.

        A sharded variable's value may be padded already. It never goes to one device whole, so the
        result may be on the host.
        """
        if self.placement.in_parts:
            return self._padded(values[0])
        if not self.packed:
            return jnp.array(values[0], copy=True)
        outer = (*leading, *self.shape[:-1])
        # On the host, because XLA would compile a concatenation for each set of shapes.
        traced = any(map(is_traced, values))
        parts = [
            (jnp.asarray(value) if traced else to_host(value)).reshape(*outer, spec.size)
            for spec, value in zip(self.specs, values, strict=True)
        ]
        return lax.concatenate(parts, len(outer)) if traced else jnp.asarray(np.concat(parts, -1))

    def _padded(self, value: Any) -> Any:
        axis = self.placement.shard_axis
        if axis is None or value.shape[-len(self.shape) :] == self.shape:
            return value.copy()
        value = value if is_traced(value) else to_host(value)
        return pad(value, axis - len(self.shape), self.shape[axis])

    def write(self, array: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        """A new array like `array`, in which the variables in `values` are replaced."""
        leading = array.shape[: array.ndim - len(self.shape)]
        if len(values) == len(self.specs):
            return self.join([values[spec.name] for spec in self.specs], leading)
        if len(values) == 1:
            ((name, value),) = values.items()
            traced = is_traced(array) or is_traced(value)
            if traced or getattr(value, "sharding", None) == array.sharding:
                return _paste(array, self.starts[self.index[name]], value)
        if is_traced(array):
            parts: Sequence[Any] = self.split(array)
        else:
            parts = np.split(to_host(array), self.starts[1:-1], axis=-1)
        merged = [values.get(spec.name, part) for spec, part in zip(self.specs, parts, strict=True)]
        return self.join(merged, leading)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _split_at_hidden_offsets(block: Block, array: jax.Array) -> list[jax.Array]:
    # On CPU, XLA compiles equal kernels once, but a slice's constant offset makes each layer's
    # kernels differ from the next one's: 49 layers then take six times as long to compile. It does
    # not look into a conditional for constants. (In JAX 0.10 it does look through a barrier.)
    def offsets() -> list[jax.Array]:
        return [jnp.int32(start) for start in block.starts[:-1]]

    starts = lax.cond(array.ravel()[0] == 0, offsets, offsets)
    return [
        lax.dynamic_slice_in_dim(array, start, spec.size, -1, allow_negative_indices=False)
        for start, spec in zip(starts, block.specs, strict=True)
    ]


_split_at_hidden_offsets.defjvp(
    lambda block, primals, tangents: (list(block.split(*primals)), list(block.split(*tangents)))
)


# The offset is an argument, so that eager reads and writes compile once per shape.
@functools.partial(jax.jit, static_argnames="shape")
def _cut(array: jax.Array, start: int, shape: tuple[int, ...]) -> jax.Array:
    part = lax.dynamic_slice_in_dim(array, start, int(np.prod(shape)), axis=-1)
    return part.reshape((*array.shape[:-1], *shape))


@jax.jit
def _paste(array: jax.Array, start: int, value: jax.Array) -> jax.Array:
    size = int(np.prod(value.shape[array.ndim - 1 :]))
    return lax.dynamic_update_slice_in_dim(array, value.reshape(*array.shape[:-1], size), start, -1)


def plan_blocks(specs: Iterable[Spec]) -> list[Block]:
    """The blocks for `specs`, whatever order they come in.

    Each kind of optimizer slot gets a block in the same order as the weights'. The optimizer joins
    its operands in that order too, so XLA cancels the splits and joins in between.
    """
    groups: dict[Any, list[Spec]] = {}
    for spec in sorted(
        specs, key=lambda spec: (spec.slot[1] if spec.slot else spec.name, spec.name)
    ):
        family = (spec.dtype, spec.placement, spec.trainable, spec.slot and spec.slot[0])
        packs = is_small(spec) and not spec.placement.sharded and spec.placement.partition is None
        groups.setdefault(family if packs else spec.name, []).append(spec)
    return [Block(group) for group in groups.values()]


class Buffers:
    """Reads and writes by name on the arrays of some blocks. Writes wait for `flush`."""

    def __init__(self, places: Mapping[str, Block], arrays: Mapping[Block, jax.Array]) -> None:
        self._places, self._arrays = places, arrays
        self._parts: dict[Block, Sequence[jax.Array]] = {}
        self.written: dict[str, jax.Array] = {}

    def original(self, name: str) -> jax.Array:
        """The stored value before any write."""
        block = self._places[name]
        array = self._arrays[block]
        if not is_traced(array):
            return block.read(array, name)
        if not block.packed:
            return block.unpad(array)
        # One split, not a slice per variable: its derivative is then one concatenation.
        if block not in self._parts:
            self._parts[block] = block.unpack(array)
        position = block.index[name]
        return self._parts[block][position].reshape(block.specs[position].stored_shape)

    def get(self, name: str) -> jax.Array:
        return self.written[name] if name in self.written else self.original(name)

    def flush(self) -> dict[Block, jax.Array]:
        """The new array of each block that was written."""
        changes: dict[Block, dict[str, jax.Array]] = {}
        for name, value in self.written.items():
            changes.setdefault(self._places[name], {})[name] = value
        return {block: block.write(self._arrays[block], new) for block, new in changes.items()}

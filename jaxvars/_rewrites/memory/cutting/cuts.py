"""Where an array is cut into blocks, and how to take it apart and put it together there."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Block(NamedTuple):
    """The rows that one iteration computes."""

    start: jax.Array
    size: int


class Blocks(NamedTuple):
    """So many rows, in blocks of one size. If that does not divide them, the last two overlap."""

    length: int
    size: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return -(-self.length // self.size)

    @property
    def overlap(self) -> int:
        return self.count * self.size - self.length


class Cut(NamedTuple):
    """An axis of an array, seen as `(outer, length, inner)`. The rows lie along `length`.

    The three differ only where a reshape has merged the rows with other axes.
    """

    axis: int
    length: int
    inner: int = 1
    #: The row of this array that is row 0 of the loop. It is not 0 before a slice.
    offset: int = 0

    def shape(self, whole: tuple[int, ...], size: int) -> tuple[int, ...]:
        """That of a block of `size` rows."""
        along = whole[self.axis] // self.length * size
        return (*whole[: self.axis], along, *whole[self.axis + 1 :])

    def rows(self, whole: tuple[int, ...], block: Block) -> jax.Array:
        """For each position of a block on the axis: which of the block's rows it belongs to."""
        return jnp.arange(self.shape(whole, block.size)[self.axis]) // self.inner % block.size

    def positions(self, whole: tuple[int, ...], block: Block) -> jax.Array:
        """For each position of a block on the axis: that in the whole array."""
        own = jnp.arange(self.shape(whole, block.size)[self.axis])
        skipped = own // (block.size * self.inner) * (self.length - block.size)
        return own + (skipped + block.start + self.offset) * self.inner

    def split(self, x: Any, blocks: Blocks) -> jax.Array:
        """The blocks of `x`, along a new first axis."""
        at, (length, size) = self.axis + 1, blocks
        rows = self._unmerged(x, x.shape, self.length)
        spans = [(0, length - size + blocks.overlap), (length - size, length)]
        parts = [
            lax.slice_in_dim(rows, self.offset + low, self.offset + high, axis=at)
            for low, high in (spans if blocks.overlap else [(0, length)])
        ]
        stack = self._unmerged(lax.concatenate(parts, at), x.shape, blocks.count, size)
        return jnp.moveaxis(stack, at, 0).reshape(blocks.count, *self.shape(x.shape, size))

    def joined(self, stack: jax.Array, whole: tuple[int, ...], blocks: Blocks) -> jax.Array:
        """The inverse of `split`."""
        at, total = self.axis + 1, blocks.count * blocks.size
        stack = jax.vmap(lambda x: self._unmerged(x, whole, blocks.size), out_axes=at)(stack)
        rows = self._unmerged(stack, whole, total)
        if blocks.overlap:
            last = total - blocks.size
            spans = [(0, last), (last + blocks.overlap, total)]
            rows = lax.concatenate([lax.slice_in_dim(rows, *x, axis=at) for x in spans], at)
        return rows.reshape(whole)

    def after_reshape(self, old: tuple[int, ...], new: tuple[int, ...]) -> "Cut | None":
        """The same cut in another shape, unless its rows are spread over several axes there."""
        stride = self.inner * math.prod(old[self.axis + 1 :])
        for axis, size in enumerate(new):
            inner, rest = divmod(stride, math.prod(new[axis + 1 :]))
            if not rest and size % (self.length * inner) == 0:
                return self._replace(axis=axis, inner=inner)
        return None

    def _unmerged(self, x: Any, whole: tuple[int, ...], *rows: int) -> jax.Array:
        before, (size, *after) = whole[: self.axis], whole[self.axis :]
        outer = size // (self.length * self.inner)
        return lax.reshape(x, (*before, outer, *rows, self.inner, *after))

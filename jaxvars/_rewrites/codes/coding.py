"""`Coding`: how an array of floats is stored as codes and scales, in one array of words.

The floats are laid out as a matrix with a row for each output, and cut into blocks in row-major
order. A block is stored as its codes, in 32-bit words, and then one word for its float32 scale.
So the words have the shape `(*stacks, rows, blocks, words of a block)`. If blocks do not divide a
row, it is padded. Where the scheme does not allow so much padding, blocks run on into the next row,
and the whole matrix is stored as one.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxvars._rewrites.codes.schemes import SCHEMES, Scheme

Shape = tuple[int, ...]

WORD = jnp.dtype(jnp.uint32)


@dataclasses.dataclass(frozen=True, slots=True)
class Coding:
    """It describes the last axes of the floats. Any axes before those are stacks."""

    kind: str
    shape: Shape
    dtype: Any
    #: For each axis: "o" for an output, "i" for an input, or "s" for a stack of separate matrices.
    axes: str

    @classmethod
    def of(cls, kind: str, shape: Sequence[int], dtype: Any, axes: str) -> Self:
        """Leading stacks are left out, so that one layer and its stack have the same coding."""
        axes = axes.lstrip("s")
        return cls(kind, tuple(shape[len(shape) - len(axes) :]), jnp.dtype(dtype), axes)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls.of(fields["kind"], fields["shape"], fields["dtype"], fields["axes"])

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "dtype": self.dtype.name}

    def __str__(self) -> str:
        return f"{self.kind} with the axes {self.axes!r}"

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.kind]

    def sizes(self, letter: str) -> Shape:
        return tuple(n for n, own in zip(self.shape, self.axes, strict=True) if own == letter)

    @property
    def matrix(self) -> tuple[int, int]:
        """The numbers of outputs and of inputs."""
        return math.prod(self.sizes("o")), math.prod(self.sizes("i"))

    @property
    def grid(self) -> tuple[int, int]:
        """The numbers of stored rows, and of blocks in each."""
        (outputs, inputs), block = self.matrix, self.scheme.block
        if -inputs % block > self.scheme.max_padding * inputs:
            outputs, inputs = 1, outputs * inputs
        return outputs, -(-inputs // block)

    def stored_shape(self, shape: Shape) -> Shape:
        """That of the words, for floats of `shape`."""
        words = self.scheme.block * self.scheme.bits // 32 + 1
        return (*shape[: len(shape) - len(self.shape)], *self.sizes("s"), *self.grid, words)

    def plain_shape(self, stored: Shape) -> Shape:
        """The inverse of `stored_shape`."""
        return (*stored[: len(stored) - 3 - self.axes.count("s")], *self.shape)

    def order(self, ndim: int) -> list[int]:
        """The axes of the floats as they are stored: stacks, then outputs, then inputs."""
        letters = self.axes.rjust(ndim, "s")
        return sorted(range(ndim), key=lambda axis: "soi".index(letters[axis]))

    def stored_axis(self, axis: int, ndim: int) -> int:
        """The axis of the words that runs along an axis of the floats, as nearly as any does."""
        letters = self.axes.rjust(ndim, "s")
        if letters[axis] == "s":
            return letters[:axis].count("s")
        return letters.count("s") + (letters[axis] == "i" or self.grid[0] == 1)

    @functools.partial(jax.jit, static_argnums=0)
    def encode(self, floats: jax.Array) -> jax.Array:
        """The words. `Scheme.overflow` says what becomes of a value that is not finite."""
        return self.encode_blocks(self.in_blocks(floats))

    def in_blocks(self, values: Any) -> Any:
        """`values` as `(*stacks, rows, blocks, block)`. An array on the host stays there."""
        rows = self.stored_shape(values.shape)[:-2]
        return self.padded(values.transpose(self.order(values.ndim)), rows)

    def padded(self, values: Any, rows: Shape) -> Any:
        """`values` as `(*rows, blocks, block)`, with zeros to fill the last block of each row."""
        length, block = values.size // max(math.prod(rows), 1), self.scheme.block
        if lacking := -length % block:
            xp = np if isinstance(values, np.ndarray) else jnp
            # Not `pad`, which would gather an array whose shards are uneven.
            zeros = xp.zeros((*rows, lacking), values.dtype)
            values = xp.concatenate([values.reshape(*rows, length), zeros], -1)
        return values.reshape(*rows, (length + lacking) // block, block)

    @functools.partial(jax.jit, static_argnums=0)
    def encode_blocks(self, blocks: jax.Array) -> jax.Array:
        """The words of each block along the last axis."""
        blocks = lax.stop_gradient(blocks).astype(jnp.float32)
        is_finite = jnp.isfinite(blocks)
        scales = jnp.where(is_finite, jnp.abs(blocks), 0).max(-1)
        # By the reciprocal, as bitsandbytes has it. XLA would take that of a huge scale for zero.
        share = jnp.where(scales > 2.0**100, np.float32(2**-32), np.float32(1))[..., None]
        least = np.finfo(np.float32).tiny
        ratios = blocks * share * (1 / jnp.maximum(scales[..., None] * share, least))
        codes = self.scheme.code_of(jnp.clip(ratios, -1, 1))
        if self.scheme.overflow is None:
            return self.packed(codes, jnp.where(is_finite.all(-1), scales, jnp.nan))
        # No scale is zero, which would turn an infinity into NaN.
        codes = jnp.where(is_finite, codes, self.scheme.overflow)
        return self.packed(codes, jnp.maximum(scales, least))

    def packed(self, codes: Any, scales: Any) -> jax.Array:
        """The words, for codes of shape `(..., block)` and scales of shape `(...)`."""
        shifts = self._shifts()
        codes = jnp.asarray(codes, WORD).reshape(*scales.shape, -1, len(shifts))
        words = (codes << lax.broadcast(shifts, codes.shape[:-1])).sum(-1, WORD)
        last = lax.bitcast_convert_type(jnp.asarray(scales, jnp.float32), WORD)
        return jnp.concatenate([words, last[..., None]], -1)

    def unpacked(self, words: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The inverse of `packed`."""
        shifts = lax.broadcast(self._shifts(), words[..., :-1].shape)
        codes = self._code(words[..., :-1, None], shifts)
        return codes.reshape(*words.shape[:-1], self.scheme.block), scales_in(words)

    def decode_padded(self, words: jax.Array) -> jax.Array:
        """The inverse of `encode_blocks`, in the floats' dtype."""
        codes, scales = self.unpacked(words)
        return (self.scheme.level_of(codes) * scales[..., None]).astype(self.dtype)

    def decode_rows(self, words: jax.Array) -> jax.Array:
        """The floats that the blocks of each stored row hold, joined, without the padding."""
        blocks = self.decode_padded(words)
        rows = blocks.reshape(*blocks.shape[:-2], math.prod(blocks.shape[-2:]))
        return rows[..., : math.prod(self.matrix) // self.grid[0]]

    @functools.partial(jax.jit, static_argnums=0)
    def decode_in_order(self, words: jax.Array) -> jax.Array:
        """The floats, with their axes in the stored `order`."""
        shape = (*words.shape[:-3], *self.sizes("o"), *self.sizes("i"))
        return self.decode_rows(words).reshape(shape)

    @functools.partial(jax.jit, static_argnums=0)
    def decode(self, words: jax.Array) -> jax.Array:
        floats = self.decode_in_order(words)
        return jnp.moveaxis(floats, range(floats.ndim), self.order(floats.ndim))

    def decode_at(self, words: jax.Array, indices: Sequence[jax.Array]) -> jax.Array:
        """`decode_in_order(words)[*indices]`, for indices that are in range."""
        bits, block, count = self.scheme.bits, self.scheme.block, self.axes.count("i")
        stacks, outputs = indices[: words.ndim - 3], indices[words.ndim - 3 : -count]
        row = jnp.ravel_multi_index(outputs, self.sizes("o"), "clip")
        column = jnp.ravel_multi_index(indices[-count:], self.sizes("i"), "clip")
        if self.grid[0] == 1:
            row, column = jnp.zeros_like(row), row * self.matrix[1] + column
        blocks, place = column // block, column % block * bits

        def word(index: Any) -> jax.Array:
            return words.at[*stacks, row, blocks, index].get(mode="promise_in_bounds")

        codes = self._code(word(place // 32), (place % 32).astype(WORD))
        scales = lax.bitcast_convert_type(word(words.shape[-1] - 1), jnp.float32)
        return (self.scheme.level_of(codes) * scales).astype(self.dtype)

    def _shifts(self) -> jax.Array:
        """Where each code of a word begins. The first is in the lowest bits."""
        return lax.iota(WORD, 32 // self.scheme.bits) * np.uint32(self.scheme.bits)

    def _code(self, words: jax.Array, shifts: jax.Array) -> jax.Array:
        return (words >> shifts & np.uint32(2**self.scheme.bits - 1)).astype(jnp.int32)


def scales_in(words: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(words[..., -1], jnp.float32)

"""Slots in 8 bits: which are stored so, and an update that expands only a piece at a time."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._api import scan
from jaxvars._inner import SLOT_LEVELS, Arrays, Coding, Spec, needed_in_shards

T = TypeVar("T")

#: An array, or a layer of a stack, of up to this many values keeps its slots in floats.
_SMALL = 4096
#: A piece has about this many values, or is one layer if that has more.
_PIECE = 2**22


def coding_for(weight: Spec, kind: str) -> Coding | None:
    """The coding of a slot of `weight`, whose blocks run through each layer in row-major order.

    It does not depend on the weight's devices, so that a state moves between them as it is.
    """
    shape, stacks = weight.shape, sum(map(bool, weight.placement.stacks))
    is_narrow = jnp.issubdtype(weight.dtype, jnp.floating) and weight.dtype.itemsize <= 4
    if not is_narrow or not weight.size or math.prod(shape[stacks:]) <= _SMALL:
        return None
    if math.prod(shape[-2:]) > _SMALL:  # Another library's stack, or a set of experts.
        stacks = max(stacks, len(shape) - 2)
    rank = len(shape) - stacks
    return Coding.of(kind, shape, jnp.float32, "o" + "i" * (rank - 1) if rank > 1 else "i")


def filled(coding: Coding, shape: tuple[int, ...], value: jax.Array) -> jax.Array:
    """The words of a slot that has one `value` everywhere. Its floats are never made."""
    block = coding.encode_blocks(jnp.full(coding.scheme.block, value))
    return jnp.broadcast_to(block, coding.stored_shape(shape))


class Piece(NamedTuple):
    """Some of the rows or layers of a weight, and the words of each of its slots for those."""

    weight: jax.Array
    slots: Arrays


#: Gives the new weights and slots, from the gradient, the weights and the slots, all as floats.
Rule = Callable[[jax.Array, jax.Array, Arrays], tuple[jax.Array, Arrays]]


class CodedUpdate:
    """Runs an elementwise `rule` on a weight whose slots are coded, as update number `step`."""

    def __init__(
        self, rule: Rule, weight: Spec, slots: Mapping[str, Spec], step: jax.Array
    ) -> None:
        self._rule, self._weight, self._step = rule, weight, step
        self._codings = {slot: spec.coding for slot, spec in slots.items() if spec.coding}
        # All of its slots have one layout.
        self._words, self._layout = next(iter(slots.values())), next(iter(self._codings.values()))

    @property
    def keeps_rows(self) -> bool:
        """Whether the first axis of the words is that of the weight."""
        return self._words.shape[0] == self._weight.shape[0]

    def __call__(self, gradient: jax.Array, old: Piece, applies: jax.Array) -> Piece:
        """The new values if the update `applies`, and otherwise the very bits of `old`."""
        gradient = needed_in_shards(gradient, self._shard_axis(), self._weight.placement.model_axis)
        length, count = len(gradient), self._piece_length()
        if count == length:
            return chosen(applies, self._updated(gradient, old, jnp.int32(0)), old)

        def start_of(wanted: Any) -> jax.Array:
            return jnp.minimum(wanted, length - count)  # The last piece may overlap another.

        def cut(whole: T, wanted: Any) -> T:
            options: Any = {"slice_size": count, "allow_negative_indices": False}
            return jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, start_of(wanted), **options), whole
            )

        def body(carry: tuple[Piece, Arrays], wanted: jax.Array) -> tuple[Any, None]:
            (whole, words), start = carry, start_of(wanted)
            piece = Piece(cut(whole.weight, wanted), words)
            new = self._updated(cut(gradient, wanted), piece, start)
            new = chosen(applies & (start + jnp.arange(count) >= wanted), new, piece)
            paste = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            whole = jax.tree.map(paste, whole, new)
            # Cut ahead. If a read could come after the write, XLA would copy all of each slot.
            return (whole, cut(whole.slots, wanted + count)), None

        # Not `lax.scan`, since a hyperparameter may be a variable.
        return scan(body, (old, cut(old.slots, 0)), jnp.arange(0, length, count))[0][0]

    def _updated(self, gradient: jax.Array, old: Piece, start: jax.Array) -> Piece:
        """The rule runs on blocks, so that sharded slots stay where they are."""
        floats = {slot: self._codings[slot].decode_blocks(x) for slot, x in old.slots.items()}
        shape = next(iter(floats.values())).shape
        gradient, weight = (self._in_blocks(x, shape) for x in (gradient, old.weight))
        weight, floats = self._rule(gradient, weight, floats)
        places, slots = _places(shape, start), {}
        for slot, coding in self._codings.items():
            codes = SLOT_LEVELS[coding.kind].dithered(floats[slot], places, self._step)
            slots[slot] = coding.packed(*codes)
        return Piece(_from_blocks(weight.astype(old.weight.dtype), old.weight.shape), slots)

    def _in_blocks(self, floats: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        fits = floats.size == math.prod(shape)
        return floats.reshape(shape) if fits else self._layout.in_blocks(floats)

    def _piece_length(self) -> int:
        """How much of the first axis to update at once. If devices divide it, that is all."""
        length, placements = self._weight.shape[0], (self._weight.placement, self._words.placement)
        if not self.keeps_rows or any(0 in (x.shard_axis, x.model_axis) for x in placements):
            return length
        pieces = min(length, -(-self._weight.size // _PIECE))
        return -(-length // pieces)

    def _shard_axis(self) -> int | None:
        """The axis along which each replica needs only its part of the gradient, if any."""
        own, of_words = self._weight.placement.shard_axis, self._words.placement.shard_axis
        if own is not None or of_words is None:
            return own
        axes = range(len(self._weight.shape))
        return next((x for x in axes if self._layout.stored_axis(x, len(axes)) == of_words), None)


def chosen(where: jax.Array, new: T, old: T) -> T:
    """`new` or `old`, for all of each array or row by row."""
    return jax.tree.map(
        lambda a, b: jnp.where(where.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old
    )


def _from_blocks(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if blocks.size == math.prod(shape):
        return blocks.reshape(shape)
    stacks = blocks.shape[:-3]
    return blocks.reshape(*stacks, -1)[..., : math.prod(shape[len(stacks) :])].reshape(shape)


def _places(shape: tuple[int, ...], start: jax.Array) -> jax.Array:
    """The flat index of each value of a piece that begins at `start`, modulo `2**32`."""
    places = start.astype(jnp.uint32) + lax.broadcasted_iota(jnp.uint32, shape, 0)
    for axis in range(1, len(shape)):
        places = places * shape[axis] + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return places

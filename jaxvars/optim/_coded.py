"""Updating a weight whose slots are in 8 bits, with only a piece of them expanded at a time."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxvars._api import Variable, scan
from jaxvars._inner import (
    SLOT_LEVELS,
    Arrays,
    Spec,
    needed_in_shards,
    read_copy,
    resolve,
    spec_of,
    write_copy,
)
from jaxvars.optim._accumulation import Step
from jaxvars.optim._slots import Place, Slots

T = TypeVar("T")

#: A piece has about this many values.
_PIECE = 2**22

#: Gives the new weights and slots, from the gradient, the weights and the slots, all as floats.
Rule = Callable[[jax.Array, jax.Array, Arrays], tuple[jax.Array, Arrays]]


def coded_slots(declared: Mapping[Place, Variable]) -> dict[str, dict[str, Variable]]:
    """The slots of each variable that has them in codes."""
    coded: dict[str, dict[str, Variable]] = {}
    for (owner, slot), variable in declared.items():
        if owner is not None and spec_of(variable).coding:
            coded.setdefault(owner, {})[slot] = variable
    return coded


def rule_for(
    tx: optax.GradientTransformationExtraArgs,
    slots: Slots,
    name: str,
    shared: Mapping[Place, jax.Array],
    iterations: jax.Array,
    *,
    decays: bool,
) -> Rule:
    """`tx` for one variable. It reads the `shared` state, which belongs to none, and leaves it."""
    keywords = {"step": iterations, "decayed": {name: decays}}

    def rule(gradient: jax.Array, weight: jax.Array, own: Arrays) -> tuple[jax.Array, Arrays]:
        state = dict(shared)
        state.update(((name, slot), value) for slot, value in own.items())
        weights, state = slots.run(tx, {name: gradient}, {name: weight}, state, keywords)
        return weights[name], {slot: state[name, slot] for slot in own}

    return rule


def update_coded(
    rule: Rule,
    variable: Variable,
    own: Mapping[str, Variable],
    step: Step,
    iterations: jax.Array,
    *,
    lazy: bool,
    constrain: bool,
) -> None:
    """Update a variable and its `own` slots. If `lazy`, their untouched rows stay as they are."""
    name, specs = variable.name, {slot: resolve(x)[1] for slot, x in own.items()}
    applies = jnp.asarray(True if step.applies is None else step.applies)
    applies &= step.used.get(name, True)
    old = _Piece(read_copy(variable), {slot: read_copy(x) for slot, x in own.items()})
    run = _CodedUpdate(rule, resolve(variable)[1], specs, iterations)
    weight, words = run(step.gradients[name], old, applies)
    if name in step.rows:
        weight = _chosen(step.rows[name] > 0, weight, old.weight)
    if name in step.rows and lazy:
        if not run.keeps_rows:
            raise ValueError(
                f"Only some rows of {name!r} are to be updated, but an update of all of it has "
                "made its slots, in 8-bit blocks that span rows. Make the update by rows first, "
                "which keeps them in 32 bits, or leave out slot_bits."
            )
        words = _chosen(step.rows[name] > 0, words, old.slots)
    if constrain and variable.constraint:
        weight = jnp.where(applies, variable.constraint(weight), weight)
    write_copy(variable, weight)
    for slot, value in words.items():
        write_copy(own[slot], value)


class _Piece(NamedTuple):
    """Some or all of a weight, and the words of each of its slots for those values."""

    weight: jax.Array
    slots: Arrays


@dataclasses.dataclass(frozen=True)
class _Cuts:
    """Pieces of `count` along an `axis` of the words, which are viewed in `shape`."""

    shape: tuple[int, ...]
    axis: int
    count: int
    #: The number of floats for each place along the axis: one, or those of a block.
    unit: int

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    def in_rows(self, floats: jax.Array) -> jax.Array:
        """`floats` with the same axes as the words, up to the one that is cut."""
        return floats if self.unit == 1 else floats.reshape(*self.shape[:-2], -1)

    def view(self, whole: _Piece) -> _Piece:
        slots = {slot: words.reshape(self.shape) for slot, words in whole.slots.items()}
        return _Piece(self.in_rows(whole.weight), slots)

    def start(self, wanted: Any) -> jax.Array:
        return jnp.minimum(wanted, self.length - self.count)  # The last piece may overlap another.

    def words(self, slots: Arrays, start: jax.Array) -> Arrays:
        return {slot: self._slice(words, start, self.count) for slot, words in slots.items()}

    def floats(self, whole: jax.Array, start: jax.Array) -> jax.Array:
        """A piece of `whole`, with zeros for the values that its last block lacks."""
        first, is_early = self._window(whole, start)
        piece = self._slice(whole, first, self.count * self.unit)
        if not (gap := self._gap(whole)):
            return piece
        last = jnp.concatenate([piece[..., gap:], jnp.zeros_like(piece[..., :gap])], -1)
        return jnp.where(is_early, last, piece)

    def pasted(self, whole: _Piece, piece: _Piece, start: jax.Array) -> _Piece:
        (first, is_early), weight = self._window(whole.weight, start), piece.weight
        if gap := self._gap(whole.weight):
            before = self._slice(whole.weight, first, self.count * self.unit)
            last = jnp.concatenate([before[..., :gap], weight[..., :-gap]], -1)
            weight = jnp.where(is_early, last, weight)
        paste = lax.dynamic_update_slice_in_dim
        slots = {k: paste(x, piece.slots[k], start, self.axis) for k, x in whole.slots.items()}
        return _Piece(paste(whole.weight, weight, first, self.axis), slots)

    def places(self, start: jax.Array, block: int) -> jax.Array:
        """The flat index in its slot of each value of a piece, modulo `2**32`."""
        whole, places = (*self.shape[:-1], block), jnp.uint32(0)
        piece = (*whole[: self.axis], self.count, *whole[self.axis + 1 :])
        for axis, size in enumerate(whole):
            places = places * size + lax.broadcasted_iota(jnp.uint32, piece, axis)
            places += start.astype(jnp.uint32) if axis == self.axis else 0
        return places

    def _gap(self, whole: jax.Array) -> int:
        """How many values the last block of each row lacks, if the cuts are between blocks."""
        return -whole.shape[-1] % self.unit

    def _window(self, whole: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where to slice `whole`, and whether that is too early by the gap."""
        first = jnp.minimum(start * self.unit, whole.shape[self.axis] - self.count * self.unit)
        return first, first < start * self.unit

    def _slice(self, x: jax.Array, start: jax.Array, size: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, start, size, self.axis, allow_negative_indices=False)


class _CodedUpdate:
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

    def __call__(self, gradient: jax.Array, old: _Piece, applies: jax.Array) -> _Piece:
        """The new values if the update `applies`, and otherwise the very bits of `old`."""
        gradient = needed_in_shards(gradient, self._shard_axis(), self._weight.placement.model_axis)
        cuts = self._cuts()
        if cuts.count == cuts.length:
            return _chosen(applies, self._updated(gradient, old, cuts, jnp.int32(0)), old)
        new = self._in_pieces(cuts, cuts.in_rows(gradient), cuts.view(old), applies)
        return jax.tree.map(lambda x, like: x.reshape(like.shape), new, old)

    def _in_pieces(
        self, cuts: _Cuts, gradient: jax.Array, old: _Piece, applies: jax.Array
    ) -> _Piece:
        def body(carry: tuple[_Piece, Arrays], wanted: jax.Array) -> tuple[Any, None]:
            (whole, words), start = carry, cuts.start(wanted)
            piece = _Piece(cuts.floats(whole.weight, start), words)
            new = self._updated(cuts.floats(gradient, start), piece, cuts, start)
            is_due = applies & (start + jnp.arange(cuts.count) >= wanted)
            weight = _chosen(is_due.repeat(cuts.unit), new.weight, piece.weight, cuts.axis)
            new = _Piece(weight, _chosen(is_due, new.slots, words, cuts.axis))
            whole = cuts.pasted(whole, new, start)
            # Cut ahead. If a read could come after the write, XLA would copy all of each slot.
            return (whole, cuts.words(whole.slots, cuts.start(wanted + cuts.count))), None

        # Not `lax.scan`, since a hyperparameter may be a variable.
        first = cuts.words(old.slots, cuts.start(0))
        return scan(body, (old, first), jnp.arange(0, cuts.length, cuts.count))[0][0]

    def _updated(self, gradient: jax.Array, old: _Piece, cuts: _Cuts, start: jax.Array) -> _Piece:
        """The rule runs on blocks, so that sharded slots stay where they are."""
        floats = {slot: self._codings[slot].decode_padded(x) for slot, x in old.slots.items()}
        shape = next(iter(floats.values())).shape
        gradient, weight = (self._layout.padded(x, shape[:-2]) for x in (gradient, old.weight))
        weight, floats = self._rule(gradient, weight, floats)
        places, slots = cuts.places(start, shape[-1]), {}
        for slot, coding in self._codings.items():
            codes = SLOT_LEVELS[coding.kind].dithered(floats[slot], places, self._step)
            slots[slot] = coding.packed(*codes)
        return _Piece(_from_blocks(weight.astype(old.weight.dtype), old.weight.shape), slots)

    def _cuts(self) -> _Cuts:
        """Along the first whole axis that gives small pieces, or else along the longest."""
        shape, pieces = self._words.shape, -(-self._weight.size // _PIECE)
        axis = max(self._whole_axes(), key=lambda x: min(shape[x], pieces), default=None)
        if axis is None or pieces == 1:
            return _Cuts(shape, 0, shape[0], 1)
        count = -(-shape[axis] // pieces)
        if axis < len(shape) - 2 or count == shape[axis]:
            return _Cuts(shape, axis, count, 1)
        # With an axis of length 1 between others, XLA picks a layout that takes a copy.
        outer = [size for size in shape[:axis] if size > 1]
        return _Cuts((*outer, *shape[axis:]), len(outer), count, self._layout.scheme.block)

    def _whole_axes(self) -> list[int]:
        """The axes of the words that no devices divide, and whose values an int32 can count."""
        weight, words, shape = self._weight.placement, self._words.placement, self._words.shape
        own = (x for x in (weight.shard_axis, weight.model_axis) if x is not None)
        divided = {self._layout.stored_axis(x, len(self._weight.shape)) for x in own}
        is_countable = shape[-2] * self._layout.scheme.block < 2**31
        axes = range(len(shape) - (1 if is_countable else 2))
        return [x for x in axes if x not in {*divided, words.shard_axis, words.model_axis}]

    def _shard_axis(self) -> int | None:
        """The axis along which each replica needs only its part of the gradient, if any."""
        own, of_words = self._weight.placement.shard_axis, self._words.placement.shard_axis
        if own is not None or of_words is None:
            return own
        axes = range(len(self._weight.shape))
        return next((x for x in axes if self._layout.stored_axis(x, len(axes)) == of_words), None)


def _chosen(where: jax.Array, new: T, old: Any, axis: int = 0) -> T:
    """`new` or `old`, for all of each array or for each place along `axis`."""

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(where.reshape(*[1] * axis, -1, *[1] * (a.ndim - axis - 1)), a, b)

    return jax.tree.map(choose, new, old)


def _from_blocks(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `Coding.padded`."""
    if blocks.size > math.prod(shape):
        rows = blocks.shape[:-2]
        blocks = blocks.reshape(*rows, -1)[..., : math.prod(shape) // math.prod(rows)]
    return blocks.reshape(shape)

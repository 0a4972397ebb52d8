"""An optimizer's variables, and how an Optax state maps onto them."""

import collections
import functools
import math
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxvars._api import Aggregation, Synchronization, Variable
from jaxvars._inner import (
    Arrays,
    Coding,
    Spec,
    context,
    current_frame,
    is_small,
    library_variable,
    resolve,
    starts_of,
)
from jaxvars._support.convert import wide, widened

#: Identifies a leaf of an Optax state: its variable's name (None if it has none), and its slot.
Place = tuple[str | None, str]

ACCUMULATOR = "accumulated_gradient"
#: The collection of the slots that stay floats under `slot_bits`, since rows are updated alone.
_OF_ROWS = "optimizer/of_rows"
#: An array, or a layer of a stack, of up to this many values keeps its slots in floats.
_SMALL = 4096

_declare = functools.partial(library_variable, collections=("global", "optimizer"))


class Slots:
    """Declares the variables of the optimizer called `name`.

    `aliases` renames Optax's fields. `joined` says that the rule runs on joined arrays.
    `sharded` is the optimizer's `shard_slots`. `codes` has the scheme of each slot, if any has one.
    """

    def __init__(
        self,
        name: str,
        aliases: Mapping[str, str],
        joined: bool,
        sharded: bool,
        codes: Mapping[str, str],
    ) -> None:
        self._name, self._aliases, self._joined, self._sharded = name, aliases, joined, sharded
        self._codes = codes

    def scalar(self, field: str, dtype: Any, start: float = 0, **options: Any) -> Variable:
        return _declare(f"{self._name}/{field}", (), dtype, lambda: start, **options)

    def keep_scalars_with_local(self, variables: Mapping[str, Variable]) -> None:
        """If each worker has its own copy of `variables`, give it its own counters and scale."""
        if all(v.synchronization is Synchronization.ON_READ for v in variables.values()):
            frame, first = current_frame(), next(iter(variables))
            for spec in frame.specs():
                if spec.name.rpartition("/")[0] == self._name and spec.belongs_to("optimizer"):
                    frame.record.beside[spec.name] = first

    def name_of(self, variable: str, slot: str) -> str:
        return f"{self._name}/{variable}/{slot}"

    def slot(
        self,
        variable: Variable,
        slot: str,
        like: Any,
        start: Callable[[], Any] | None = None,
        **modes: Any,
    ) -> Variable:
        """A slot with the shape and dtype of `like`. It is local or sharded as `variable` is."""
        if variable.synchronization is Synchronization.ON_READ:
            floats = jnp.issubdtype(like.dtype, jnp.inexact)
            aggregation = variable.aggregation if floats else Aggregation.ONLY_FIRST_REPLICA
            modes.update(synchronization=Synchronization.ON_READ, aggregation=aggregation)
        else:  # A small slot is packed with others, which saves more than sharding it would.
            mesh = context.current().mesh or resolve(variable)[1].placement.mesh
            modes["always_sharded"] = self._sharded and mesh is not None and not is_small(like)
        joined = self._joined or slot == ACCUMULATOR
        family = (f"{self._name}/{slot}", variable.name) if joined else None
        name = self.name_of(variable.name, slot)
        return _declare(name, like.shape, like.dtype, start, slot=family, beside=variable, **modes)

    def are_coded(self, variable: str) -> bool:
        """Whether an earlier update has made this variable's slots, in codes."""
        specs = (current_frame().find(self.name_of(variable, slot)) for slot in self._codes)
        return any(spec and spec.coding for spec in specs)

    def _storage(self, variable: Variable, slot: str, *, by_rows: bool) -> dict[str, Any]:
        """The keywords that say how a slot is stored. A table's first update decides for all."""
        frame, spec = resolve(variable)
        if not (coding := _coding_for(spec, self._codes[slot]) if self._codes else None):
            return {}
        if spec.synchronization is Synchronization.ON_READ:
            raise ValueError(
                f"The slots of {spec.name!r} cannot have slot_bits=8: it is on_read, so their "
                "copies are combined when they are read or saved, and codes cannot be. Leave out "
                "slot_bits, or give this variable to another optimizer."
            )
        existing = frame.find(self.name_of(spec.name, slot))
        is_for_rows = by_rows or (existing and existing.belongs_to(_OF_ROWS))
        if is_for_rows and not (existing and existing.coding):
            return {"collections": ("global", "optimizer", _OF_ROWS)}
        return {"coding": coding}

    def for_state(
        self,
        tx: optax.GradientTransformation,
        variables: Mapping[str, Variable],
        by_rows: Container[str],
    ) -> dict[Place, Variable]:
        """A variable for each leaf of the state that `tx` keeps for `variables`.

        It sees them as at least float32, since a running sum in half precision stops growing.
        The tables that are updated `by_rows` keep their slots in floats.
        """

        def first_state(weights: Mapping[str, Any]) -> dict[Place, Any]:
            return self.flatten(tx.init({k: widened(x) for k, x in weights.items()}), variables)

        @functools.cache
        def initial() -> dict[Place, Any]:
            return first_state({name: v.initialized_value() for name, v in variables.items()})

        def first_words(owner: str, field: str, coding: Coding) -> jax.Array:
            """A rule with codes starts all the elements of a slot alike."""
            value = first_state({owner: jnp.float32(0)})[owner, field]
            return _filled(coding, variables[owner].shape, value)

        starts = functools.cache(lambda: starts_of(first_state, variables))
        shapes = {
            name: jax.ShapeDtypeStruct(v.shape, wide(v.dtype)) for name, v in variables.items()
        }
        declared = {}
        for place, like in self.flatten(jax.eval_shape(tx.init, shapes), variables).items():
            owner, field = place
            start = functools.partial(lambda place: initial()[place], place)
            find = functools.partial(lambda place: starts()[place], place)
            if owner is None:
                name = f"{self._name}/{field}"
                declared[place] = _declare(name, like.shape, like.dtype, start, find_start=find)
            else:
                variable = variables[owner]
                storage = self._storage(variable, field, by_rows=owner in by_rows)
                if coding := storage.get("coding"):
                    start = functools.partial(first_words, owner, field, coding)
                declared[place] = self.slot(
                    variable, field, like, start, find_start=find, **storage
                )
        return declared

    def run(
        self,
        tx: optax.GradientTransformationExtraArgs,
        gradients: Arrays,
        weights: Arrays,
        state: Mapping[Place, jax.Array],
        extra: dict[str, Any],
    ) -> tuple[Arrays, dict[Place, jax.Array]]:
        """The weights and the flattened `state` after `tx.update`, with `extra` keywords."""
        weights = {key: widened(weight) for key, weight in weights.items()}
        template = jax.eval_shape(tx.init, weights)
        leaves = [state[place] for place in self.flatten(template, weights)]
        gradients = {key: gradients[key] for key in weights}
        old = jax.tree.unflatten(jax.tree.structure(template), leaves)
        updates, new = tx.update(gradients, old, weights, **extra)
        return optax.apply_updates(weights, updates), self.flatten(new, weights)

    def flatten(self, state: Any, names: Container[str]) -> dict[Place, Any]:
        """The leaves of an Optax state, in order. A slot is named after the field that holds it.

        Fields of one name, such as two steps' `count`, are told apart by their whole path.
        """
        leaves = [(*_split(path, names), leaf) for path, leaf in jax.tree.leaves_with_path(state)]
        fields = collections.Counter(short for short, _ in {found[1:3] for found in leaves})
        flat = {}
        for owner, short, long, leaf in leaves:
            field = self._aliases.get(short, short) if fields[short] == 1 else long
            flat[owner, f"state_{field}" if field in _RESERVED else field] = leaf
        return flat


_RESERVED = frozenset(
    "iterations loss_scale good_steps bad_steps micro_steps accumulated_weight "
    "accumulated_gradient accumulated_rows accumulated_loss".split()
)


def _coding_for(weight: Spec, kind: str) -> Coding | None:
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


def _filled(coding: Coding, shape: tuple[int, ...], value: jax.Array) -> jax.Array:
    """The words of a slot that has one `value` everywhere. Its floats are never made."""
    block = coding.encode_blocks(jnp.full(coding.scheme.block, value))
    return jnp.broadcast_to(block, coding.stored_shape(shape))


def _split(path: tuple[Any, ...], names: Container[str]) -> tuple[str | None, str, str]:
    """The variable that a path into an Optax state names, and a short and a long slot name."""
    owners = [i for i, key in enumerate(path) if getattr(key, "key", None) in names]
    rest = [key for i, key in enumerate(path) if i not in owners[-1:]]
    fields = [i for i, key in enumerate(rest) if isinstance(key, jax.tree_util.GetAttrKey)]

    def joined(keys: list[Any]) -> str:
        return jax.tree_util.keystr(tuple(keys), simple=True, separator=".") or "state"

    owner = path[owners[-1]].key if owners else None
    return owner, joined(rest[fields[-1] if fields else 0 :]), joined(rest)

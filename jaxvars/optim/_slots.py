"""An optimizer's variables, and how an Optax state maps onto them."""

import collections
import functools
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.staging import outside_replicas
from jaxvars._core.specs.operations import Write
from jaxvars._core.specs.spec import Aggregation, Synchronization
from jaxvars._core.specs.start import Start
from jaxvars._core.state.blocks import is_small
from jaxvars._core.variables.declare import library_variable
from jaxvars._core.variables.variable import Variable, check_writable, resolve
from jaxvars._ir.program import cut, one_by_one
from jaxvars._support.convert import wide, widened
from jaxvars._support.errors import user_line

#: Identifies a leaf of an Optax state: its variable's name (None if it has none), and its slot.
Place = tuple[str | None, str]

ACCUMULATOR = "accumulated_gradient"

_declare = functools.partial(library_variable, collections=("global", "optimizer"))


def read(variable: Variable) -> jax.Array:
    """This replica's copy."""
    frame, spec = resolve(variable)
    return frame.get(spec.name)


def write(variable: Variable, value: jax.Array) -> None:
    """Replace this replica's copy, whatever the variable's aggregation."""
    frame, spec = resolve(variable)
    if jnp.shape(value) != spec.shape:
        raise ValueError(
            f"The update would change the shape of {spec.name!r} from {spec.shape} to "
            f"{jnp.shape(value)}. A constraint or an Optax rule must keep shapes."
        )
    check_writable(frame, spec)
    frame.put(spec.name, jnp.asarray(value, spec.dtype), user_line())


def write_rows(variable: Variable, ids: jax.Array, rows: jax.Array) -> None:
    """Like `write`, for distinct rows. An id out of range is left out."""
    frame, spec = resolve(variable)
    check_writable(frame, spec)
    frame.write(spec.name, Write("scatter_update", (ids, rows.astype(spec.dtype)), distinct=True))


class Slots:
    """Declares the variables of the optimizer called `name`.

    `aliases` renames Optax's fields. `joined` says that the rule runs on joined arrays.
    `sharded` is the optimizer's `shard_slots`.
    """

    def __init__(self, name: str, aliases: Mapping[str, str], joined: bool, sharded: bool) -> None:
        self._name, self._aliases, self._joined, self._sharded = name, aliases, joined, sharded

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

    def for_state(
        self, tx: optax.GradientTransformation, variables: Mapping[str, Variable]
    ) -> dict[Place, Variable]:
        """A variable for each leaf of the state that `tx` keeps for `variables`.

        It sees them as at least float32, since a running sum in half precision stops growing.
        """

        @functools.cache
        def initial() -> dict[Place, Any]:
            values = {name: widened(v.initialized_value()) for name, v in variables.items()}
            return self.flatten(tx.init(values), variables)

        starts = functools.cache(lambda: self._starts(tx, variables))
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
                declared[place] = self.slot(variables[owner], field, like, start, find_start=find)
        return declared

    def _starts(
        self, tx: optax.GradientTransformation, variables: Mapping[str, Variable]
    ) -> dict[Place, Start | None]:
        """How each leaf of the first state follows from the weights. One trace serves them all."""
        names, places = list(variables), list[Place]()

        def leaves(values: list[jax.Array]) -> list[Any]:
            state = tx.init(dict(zip(names, map(widened, values), strict=True)))
            places.extend(flat := self.flatten(state, variables))
            return list(flat.values())

        shapes = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in variables.values()]
        with outside_replicas(current_frame()):
            trace = jax.make_jaxpr(leaves)(shapes)
        programs = one_by_one(cut(trace, range(len(places)), initial=True))
        return {
            place: Start.of(program, [names[position] for position in program.positions])
            for place, program in zip(places, programs, strict=True)
        }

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


def _split(path: tuple[Any, ...], names: Container[str]) -> tuple[str | None, str, str]:
    """The variable that a path into an Optax state names, and a short and a long slot name."""
    owners = [i for i, key in enumerate(path) if getattr(key, "key", None) in names]
    rest = [key for i, key in enumerate(path) if i not in owners[-1:]]
    fields = [i for i, key in enumerate(rest) if isinstance(key, jax.tree_util.GetAttrKey)]

    def joined(keys: list[Any]) -> str:
        return jax.tree_util.keystr(tuple(keys), simple=True, separator=".") or "state"

    owner = path[owners[-1]].key if owners else None
    return owner, joined(rest[fields[-1] if fields else 0 :]), joined(rest)

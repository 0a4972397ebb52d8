"""`State`: the values of all variables, as an immutable mapping and a pytree."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._core.specs import rules
from jaxvars._core.specs.adapters import (
    Base,
    Factor,
    FactorName,
    Role,
    check_same_meaning,
    keeps_loaded_value,
    role_of,
)
from jaxvars._core.specs.spec import Spec, collection_meant, counts_updates, is_bookkeeping
from jaxvars._core.state.blocks import Block, Buffers
from jaxvars._core.state.coded import decoded
from jaxvars._core.state.display import Tabulated
from jaxvars._core.state.layout import Layout
from jaxvars._core.state.moving import (
    extract,
    place,
    plain_value,
    replace_array,
    sharding_of,
    stored_value,
)
from jaxvars._core.state.restarting import check_can_restart, followers_of, restart
from jaxvars._support.convert import is_key, is_traced
from jaxvars._support.hosts import to_host
from jaxvars._support.matching import Match, matcher
from jaxvars._support.spelling import did_you_mean


@jax.tree_util.register_pytree_node_class
class State(Tabulated, Mapping[str, jax.Array]):
    """An immutable mapping from variable name to value, and a pytree.

    States come from `init`, `apply` and `Store.state`. Their leaves are private, because small
    variables share an array. Elementwise and leading-axis maps over the leaves work, and lookups
    keep leading axes.

    >>> state = jv.transform(lambda: jv.variable([1.0, 2.0], name="w")).init(jax.random.key(0))
    >>> jax.tree.map(lambda leaf: 10 * leaf, state)["w"].tolist()
    [10.0, 20.0]
    """

    __slots__ = ("_arrays", "_layout", "_table")

    def __init__(self, layout: Layout, arrays: Sequence[jax.Array]) -> None:
        self._layout = layout
        self._arrays = arrays
        self._table: dict[Block, jax.Array] | None = None

    def tree_flatten(self) -> tuple[Sequence[jax.Array], Layout]:
        return self._arrays, self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, arrays: Sequence[jax.Array]) -> Self:
        return cls(layout, arrays)

    def __getitem__(self, name: str) -> jax.Array:
        """The value that a cross-replica read gives."""
        spec = spec_in(self, name)
        if isinstance(self._by_block()[self._layout.places[name]], jax.ShapeDtypeStruct):
            return jax.eval_shape(lambda state: state[name], self)
        stored = decoded(spec, stored_in(self, name))
        return rules.aggregate(spec, stored) if spec.placement.per_replica else stored

    def __iter__(self) -> Iterator[str]:
        return (FactorName.of(name, spec.role) for name, spec in self._layout.specs.items())

    def __len__(self) -> int:
        return len(self._layout.specs)

    def __contains__(self, name: object) -> bool:
        return name in self._layout.specs

    # Mapping's `==` would ask arrays for one truth value.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def components(self, name: str) -> tuple[jax.Array, ...]:
        """Each replica's copy of a variable."""
        spec = spec_in(self, name)
        stored = decoded(spec, stored_in(self, name))
        if spec.placement.per_replica:
            return jnp.unstack(stored, axis=stored.ndim - len(spec.stored_shape))
        return (stored,) * spec.placement.replicas

    def trainable(self) -> dict[str, jax.Array]:
        """The trainable variables as a plain dict, for `jax.grad` and Optax."""
        return self.collection("trainable")

    def collection(self, name: str) -> dict[str, jax.Array]:
        """One collection as a plain dict: trainable, global, local, metric or your own."""
        name = collection_meant(name)
        return {s.name: self[s.name] for s in self._layout.specs.values() if s.belongs_to(name)}

    def select(self, match: Match) -> "State":
        """A state of copies of the variables that `match` selects, to save them by themselves.

        A pattern that begins with `*` leaves out slots, moving averages, counters and metrics.
        """
        layout = self._layout
        if match is None or callable(match):
            matches = by_name = matcher(match)
        else:
            selectors = [match] if isinstance(match, str) else list(match)
            matches, by_name = matcher(selectors), matcher(x for x in selectors if x[:1] != "*")
        specs = [
            spec
            for name, spec in layout.specs.items()
            if (by_name if is_bookkeeping(spec) else matches)(name)
        ]
        if not specs:
            raise ValueError(f"{match!r} selects no variable.{did_you_mean(match, self)}")
        if isinstance(self._arrays[0], jax.ShapeDtypeStruct):
            names = {spec.name for spec in specs}
            return jax.eval_shape(lambda state: state.select(names.__contains__), self)
        chosen, arrays = Layout(specs, layout.mesh), self._by_block()
        leading = self._arrays[0].shape[: -len(layout.blocks[0].shape) or None]

        def copied(block: Block) -> jax.Array:
            places = ((layout.places[spec.name], spec) for spec in block.specs)
            values = [extract(old, arrays[old], spec.name, spec) for old, spec in places]
            return place(block.join(values, leading), block, layout.mesh)

        return State(chosen, [copied(block) for block in chosen.blocks])

    def replace(self, values: Mapping[str, Any]) -> "State":
        """A new state with copies of `values`, each as if assigned in cross-replica context.

        If the state's optimizers have made no update yet, the values are starting values. A slot
        or a moving average that starts from one of them then starts from the new value.
        """
        _check_keeps_loaded(self._layout.specs, values)
        buffers = buffers_of(self)
        for name, value in values.items():
            spec, block = spec_in(self, name), self._layout.places[name]
            check_same_meaning(name, role_of(name), spec.role)
            leading = self._by_block()[block].shape[: -len(block.shape) or None]
            buffers.written[name] = stored_value(spec, value, leading)
        return _followed(with_writes(self, buffers), values)

    def to_dict(self) -> dict[str, np.ndarray]:
        """NumPy copies of all values, which `replace` and `init_from` accept.

        A PRNG key gives its key data. An `on_read` variable with no aggregation gives the stack
        of its copies. A quantised variable gives the floats that its codes stand for.
        """
        values = stored_values(self)
        return {name: decoded(spec_in(self, name), values.pop(name)) for name in self}

    def _by_block(self) -> dict[Block, jax.Array]:
        if self._table is None:
            self._table = dict(zip(self._layout.blocks, self._arrays, strict=True))
        return self._table


def _check_keeps_loaded(specs: Mapping[str, Spec], given: Collection[str]) -> None:
    """Refuse to load a base over what an adapter's file has brought."""
    roles = {name: specs[name].role for name in given if name in specs}
    if any(isinstance(role, Base) for role in roles.values()):
        adapters = {role.adapter for role in roles.values() if isinstance(role, Factor)}
        for name in (name for name, role in roles.items() if keeps_loaded_value(role, adapters)):
            raise ValueError(
                f"{name!r} has its value from an adapter's file, which these values of the base "
                "would replace. Leave it out, or load the base with `restore` or `init_from`."
            )


def _followed(state: State, given: Collection[str]) -> State:
    """`state`, in which the variables that start from those `given` do so again, if untrained."""
    layout = state._layout
    followers = followers_of(given, layout.with_start)
    counts = [state[x.name] for x in layout.specs.values() if followers and counts_updates(x)]
    if not counts:  # Then `replace` may well be how the weights are trained.
        return state
    untrained = functools.reduce(jnp.logical_and, (count == 0 for count in counts))
    if not (is_traced(untrained) or untrained.any()):
        return state
    check_can_restart(followers, state)
    arrays, always = dict(state._by_block()), not is_traced(untrained) and untrained.all()
    restart(followers, arrays, layout.mesh, only_if=None if always else untrained)
    return State(layout, tuple(arrays.values()))


# The rest of jaxvars looks into a state through these, so that `State` has no such public methods.


def layout_of(state: State) -> Layout:
    return state._layout


def arrays_of(state: State) -> dict[Block, jax.Array]:
    return state._by_block()


def spec_in(state: State, name: str) -> Spec:
    if name not in state:
        raise KeyError(f"The state has no variable {name!r}.{did_you_mean(name, state)}")
    return state._layout.specs[name]


def stored_in(state: State, name: str) -> jax.Array:
    """A variable's stored value, with its copies if it is per-replica."""
    block = state._layout.places[name]
    return block.read(state._by_block()[block], name)


def stored_values(state: State) -> dict[str, np.ndarray]:
    """As `to_dict`, but a variable that is stored in codes gives its words."""
    values = {}
    for block, array in state._by_block().items():
        data = to_host(jax.random.key_data(array) if is_key(array.dtype) else array)
        values.update({x.name: plain_value(x, block.view(data, x.name)) for x in block.specs})
    return values


def as_if_placed(like: State) -> tuple[State, list[tuple[Spec, int]]]:
    """An abstract state with the shardings it would have, and each variable's bytes on a device."""
    arrays, sizes = list[Any](), []
    for block, array in like._by_block().items():
        where = sharding_of(block, array.ndim, like._layout.mesh)
        arrays.append(jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where))
        own = math.prod(where.shard_shape(array.shape) if where else array.shape)
        for spec in block.specs:
            share = spec.size / max(1, block.starts[-1])
            sizes.append((spec, round(own * share) * array.dtype.itemsize))
    return State(like._layout, arrays), sizes


def buffers_of(state: State) -> Buffers:
    arrays = {block: jnp.asarray(array) for block, array in state._by_block().items()}
    return Buffers(state._layout.places, arrays)


def with_owners(state: State, owners: Mapping[str, Any]) -> State:
    """The same values, remembered as those of `owners`. With none, any object may use them."""
    return State(state._layout.with_owners(owners), state._arrays)


def with_roles(state: State, roles: Mapping[str, Role]) -> State:
    """The same values, some of which have other roles in an adapter."""
    old = state._layout
    specs = (dataclasses.replace(x, role=roles.get(x.name, x.role)) for x in old.specs.values())
    return State(Layout(specs, old.mesh).with_owners(old.owners), state._arrays) if roles else state


def with_writes(state: State, buffers: Buffers) -> State:
    """A new state that has the writes made to `buffers_of(state)`."""
    arrays = dict(state._by_block())
    for block, new in buffers.flush().items():
        arrays[block] = replace_array(new, jnp.asarray(arrays[block]), block, state._layout.mesh)
    return State(state._layout, tuple(arrays.values()))

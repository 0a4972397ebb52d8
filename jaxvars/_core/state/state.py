"""`State`: the values of all variables, as an immutable mapping and a pytree."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._core.specs import rules
from jaxvars._core.specs.modes import Aggregation, Synchronization
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.blocks import Block, Buffers
from jaxvars._core.state.display import Tabulated
from jaxvars._core.state.layout import Layout, portable, replace_array, uncommitted
from jaxvars._core.support.convert import convert_unmoved, is_key
from jaxvars._core.support.errors import did_you_mean
from jaxvars._core.support.hosts import to_host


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
        spec = self._spec(name)
        if isinstance(self._by_block()[self._layout.places[name]], jax.ShapeDtypeStruct):
            return jax.eval_shape(lambda state: state[name], self)
        stored = self._stored(name)
        return rules.aggregate(spec, stored) if spec.per_replica else stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.specs)

    def __len__(self) -> int:
        return len(self._layout.specs)

    def __contains__(self, name: object) -> bool:
        return name in self._layout.specs

    # Mapping's `==` would ask arrays for one truth value.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def components(self, name: str) -> tuple[jax.Array, ...]:
        """Each replica's copy of a variable."""
        spec, stored = self._spec(name), self._stored(name)
        if spec.per_replica:
            return jnp.unstack(stored, axis=stored.ndim - len(spec.stored_shape))
        return (stored,) * spec.replicas

    def trainable(self) -> dict[str, jax.Array]:
        """The trainable variables as a plain dict, for `jax.grad` and Optax."""
        return self.collection("trainable")

    def collection(self, name: str) -> dict[str, jax.Array]:
        """One collection as a plain dict: trainable, global, local, metric or your own."""
        return {s.name: self[s.name] for s in self._layout.specs.values() if s.belongs_to(name)}

    def replace(self, values: Mapping[str, Any]) -> "State":
        """A new state with copies of `values`, each as if assigned in cross-replica context."""
        buffers = self._buffers()
        for name, value in values.items():
            spec, block = self._spec(name), self._layout.places[name]
            array = self._by_block()[block]
            buffers.written[name] = stored_value(
                spec, value, array.shape[: -len(block.shape) or None]
            )
        return self._with(buffers)

    def to_dict(self) -> dict[str, np.ndarray]:
        """NumPy copies of all values, which `replace` and `init_from` accept.

        A PRNG key gives its key data. An `on_read` variable with no aggregation gives the stack
        of its copies.
        """
        values = {}
        for block, array in self._by_block().items():
            data = to_host(jax.random.key_data(array) if is_key(array.dtype) else array)
            for spec in block.specs:
                values[spec.name] = plain_value(spec, block.view(data, spec.name))
        return {name: values[name] for name in self}

    def _spec(self, name: str) -> Spec:
        if name not in self._layout.specs:
            raise KeyError(f"The state has no variable {name!r}.{did_you_mean(name, self)}")
        return self._layout.specs[name]

    def _by_block(self) -> dict[Block, jax.Array]:
        if self._table is None:
            self._table = dict(zip(self._layout.blocks, self._arrays, strict=True))
        return self._table

    def _stored(self, name: str) -> jax.Array:
        block = self._layout.places[name]
        return block.read(self._by_block()[block], name)

    def _buffers(self) -> Buffers:
        arrays = {block: jnp.asarray(array) for block, array in self._by_block().items()}
        return Buffers(self._layout.places, arrays)

    def _with(self, buffers: Buffers) -> "State":
        arrays = dict(self._by_block())
        for block, new in buffers.flush().items():
            arrays[block] = replace_array(new, jnp.asarray(arrays[block]), block, self._layout.mesh)
        return State(self._layout, tuple(arrays.values()))


def plain_value(spec: Spec, stored: np.ndarray) -> np.ndarray:
    """A copy of a stored value, as `to_dict` gives it. A PRNG key's is its data."""
    if not spec.per_replica or spec.aggregation is Aggregation.NONE:
        return np.array(stored)
    if is_key(spec.dtype):
        # Its one aggregation takes the first copy, and its data has an axis more.
        return np.take(stored, 0, stored.ndim - 1 - len(spec.stored_shape))
    return np.array(rules.aggregate(spec, stored))  # type: ignore[arg-type]


def stored_value(spec: Spec, value: Any, leading: tuple[int, ...] = ()) -> Any:
    """A value from outside, checked and converted to the form in which `spec` is stored."""
    array = convert_unmoved(value, spec.dtype, spec.name, cast=True)
    array = uncommitted(array) if spec.shard_axis is None else portable(array, spec.mesh)
    if spec.aggregation is Aggregation.NONE and array.shape == (*leading, *spec.stored_shape):
        return array
    if array.shape != (*leading, *spec.shape):
        raise ValueError(
            f"The value for {spec.name!r} has shape {array.shape}, but the variable's shape is "
            f"fixed at {(*leading, *spec.shape)}."
        )

    def spread(array: jax.Array) -> jax.Array:
        return rules.spread(spec, array) if array.shape == spec.shape else jax.vmap(spread)(array)

    return spread(array) if spec.per_replica else array


def is_movable(source: Spec, target: Spec) -> bool:
    """Whether a value stored for `source` has a counterpart for the replicas of `target`."""
    apart = source.synchronization is Synchronization.ON_READ
    return _keeps_copies(source, target) or not (apart and source.aggregation is Aggregation.NONE)


def moved(stored: Any, source: Spec, target: Spec) -> Any:
    """A value stored for `source`, as it is stored for the replicas of `target`."""
    if not (source.per_replica or target.per_replica):
        return stored
    leading = stored.shape[: stored.ndim - len(source.stored_shape)]
    if _keeps_copies(source, target):
        return stored.reshape((*leading, *target.stored_shape))
    if not is_movable(source, target):
        raise ValueError(
            f"Cannot move {source.name!r} from {source.replicas} replica(s) to {target.replicas}: "
            "it has one copy per replica and aggregation 'none'. Keep the replica count, or pass "
            "`init_from` a dict without it."
        )
    value = rules.aggregate(source, stored) if source.per_replica else stored
    return stored_value(target, value, leading)


def _keeps_copies(source: Spec, target: Spec) -> bool:
    if source.replicas != target.replicas:
        return False
    modes = [(spec.synchronization, spec.aggregation) for spec in (source, target)]
    return source.replicas == 1 or modes[0] == modes[1]

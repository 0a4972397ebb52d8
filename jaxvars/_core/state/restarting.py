"""Starting slots and averages again, from weights that arrive after them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jaxvars._core.specs import rules
from jaxvars._core.specs.spec import Aggregation, Spec
from jaxvars._core.specs.start import Start
from jaxvars._core.state.blocks import Block
from jaxvars._core.state.moving import replace_array

#: The variables to start again, in rounds. Those of one round may start from those before it.
Followers = list[dict[str, Start]]


def followers_of(given: Collection[str], specs: Iterable[Spec]) -> Followers:
    """The variables that start from those `given` new values, and that are given none."""
    starts = {spec.name: spec.start for spec in specs if spec.start and spec.name not in given}
    rounds: Followers = []
    while found := {k: x for k, x in starts.items() if any(name in given for name in x.sources)}:
        rounds.append(given := found)
    return rounds


def check_can_restart(followers: Followers, known: Collection[str]) -> None:
    for starts in followers:
        for name, start in starts.items():
            if not (start.is_known and all(source in known for source in start.sources)):
                raise ValueError(
                    f"{name!r} starts from {start.sources[0]!r}, and would no longer fit its new "
                    "value, so nothing was changed. This state cannot compute that start again: "
                    "it was pickled or selected from, or the start depends on more than "
                    "variables. Give the weights as they are declared, with "
                    "`jv.checkpoint.on_create(path, weights_only=True)` or `init_from(values, "
                    "key, ...)`."
                )


def restart(
    followers: Followers, arrays: dict[Block, Any], mesh: Mesh | None, *, only_if: Any = None
) -> None:
    """Change `arrays`, one at a time, to hold new starts. `only_if` may have leading axes."""
    places = {name: block for block in arrays for name in block.index} if followers else {}
    for starts in followers:
        for block in dict.fromkeys(places[name] for name in starts):
            old, own = arrays[block], (spec for spec in block.specs if spec.name in starts)
            values = {x.name: _first_value(x, starts[x.name], places, arrays) for x in own}
            new = replace_array(block.write(old, values), old, block, mesh)
            if only_if is not None:
                chosen = jnp.reshape(only_if, (*jnp.shape(only_if), *[1] * len(block.shape)))
                new = replace_array(jnp.where(chosen, new, old), old, block, mesh)
            arrays[block] = new


def _first_value(
    spec: Spec, start: Start, places: Mapping[str, Block], arrays: Mapping[Block, Any]
) -> Any:
    """The stored value that `spec` would have been created with."""
    own = places[spec.name]
    if start.casts is not None and spec.placement.in_parts:
        source = places[start.sources[0]]
        if source.placement == spec.placement:  # Taking its padding off would gather it.
            return lax.stop_gradient(start(arrays[source]).astype(spec.dtype))
    leading = arrays[own].shape[: arrays[own].ndim - len(own.shape)]
    values = [_seen_by(spec, places[name], arrays[places[name]], name) for name in start.sources]
    # Map over the axes of `jax.vmap`, of copies and of layers. A source may lack the inner ones.
    outer = (*leading, *spec.stored_shape[: len(spec.stored_shape) - start.rank])
    function: Any = start
    for depth, size in reversed(list(enumerate(outer))):
        has = [x.ndim - rank > depth for x, rank in zip(values, start.ranks, strict=True)]
        axes = tuple(0 if is_mapped else None for is_mapped in has)
        function = jax.vmap(function, axes, axis_size=size)
    return lax.stop_gradient(function(*values).astype(spec.dtype))


def _seen_by(follower: Spec, block: Block, array: Any, name: str) -> Any:
    """A source's value, with an axis of copies just if `follower` has one."""
    spec = block.specs[block.index[name]]
    stored = block.read(array, name) if block.packed else block.unpad(array)
    if spec.placement.per_replica == follower.placement.per_replica:
        return stored
    axis = stored.ndim - len(spec.stored_shape)
    if follower.placement.per_replica:
        return jnp.repeat(jnp.expand_dims(stored, axis), follower.placement.replicas, axis)
    if spec.aggregation is Aggregation.NONE:
        return jnp.take(stored, 0, axis)
    return rules.aggregate(spec, stored)

"""Creators that observe, share, freeze, shard, partition and cast."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jaxvars._api import Variable, get_variable
from jaxvars._inner import (
    Creator,
    Derived,
    Factor,
    Held,
    context,
    current_frame,
    handle_for,
    is_on_read,
    is_statistic,
    spec_of,
)
from jaxvars._support.errors import library_depth
from jaxvars._support.matching import Match, in_scope, selects
from jaxvars._support.spelling import misspelling_of
from jaxvars.creators._support import Selector, frozen, is_frozen_weight, is_weight


def observe(callback: Callable[[Any], Any]) -> Creator:
    """Call `callback(variable)` for each variable that is created, and not merely found.

    >>> seen = []
    >>> with jv.variable_creator_scope(jv.creators.observe(seen.append)):
    ...     _ = jv.variable(1.0, name="w")
    >>> [v.name for v in seen]
    ['w']
    """

    def creator(next_creator: Creator, **kwargs: Any) -> Any:
        created = current_frame().created_names
        before = len(created)
        variable = next_creator(**kwargs)
        if getattr(variable, "name", kwargs["name"]) in created[before:]:
            callback(variable)
        return variable

    return creator


def share(names: Mapping[str, str] | Callable[[str], str] | None = None) -> Creator:
    """Give declarations of one name one variable, after renaming them by `names`.

    >>> with jv.variable_creator_scope(jv.creators.share({"decoder/table": "encoder/table"})):
    ...     [jv.get_variable(f"{part}/table", (2,)).name for part in ("decoder", "encoder")]
    ['encoder/table', 'encoder/table']
    """
    table = {} if names is None or callable(names) else dict(names)
    seen: set[str] = set()

    def check_spelling(_: Any) -> None:
        # A key may name a part of the model that this call does not run.
        others = seen.difference(table, table.values())
        for key in table.keys() - seen:
            inside = (name for name in sorted(others) if in_scope(name, key))
            if meant := next(inside, None) or misspelling_of(key, others):
                raise ValueError(
                    f"`share` does nothing for {key!r}, which is no variable's whole name. Did you "
                    f"mean {meant!r}?"
                )

    def creator(next_creator: Creator, *, name: str, initial_value: Any, **kwargs: Any) -> Any:
        if table and (checks := context.current().creator_checks) is not None:
            checks[check_spelling] = None
            seen.add(name)
        name = names(name) if callable(names) else table.get(name, name)
        # A creator's own declarations are shared when repeated.
        return get_variable(name, initializer=lambda *_: initial_value(), **kwargs)

    return creator


def freeze(match: Match = None, *, statistics: bool = False) -> Creator:
    """Declare the matching variables as not trainable. It works on an existing state too.

    With `statistics`, the matching floats that a model keeps for itself, such as batch norm's
    averages, are held too: writes to them do nothing.
    """
    matches = Selector(match, "freeze")

    def creator(next_creator: Creator, **kwargs: Any) -> Any:
        if not matches(kwargs["name"]):
            return next_creator(**kwargs)
        made = next_creator(**frozen(kwargs))
        if not (statistics and isinstance(made, Variable)) or is_frozen_weight(kwargs):
            return made
        return Held(made) if is_statistic(spec_of(made)) else made

    return creator


def shard(match: Match = None) -> Creator:
    """Store each matching variable once, in parts over the replicas. Its slots follow it.

    A step computes the same as if it were mirrored. `on_read` variables stay as they are.

    >>> strategy = jv.MirroredStrategy(jax.devices()[:2])
    >>> with strategy.scope(), jv.variable_creator_scope(jv.creators.shard()):
    ...     table = jv.get_variable("table", (10, 3))
    >>> [part.data.shape for part in table.read_value().addressable_shards]
    [(5, 3), (5, 3)]
    """
    matches = Selector(match, "shard", saves=True)

    def creator(next_creator: Creator, **kwargs: Any) -> Any:
        name, owner = kwargs["name"], context.current().beside
        if matches(name) and not is_on_read(kwargs) and kwargs["shape"]:
            kwargs.setdefault("sharded", True)
            is_slot = owner and "optimizer" in (kwargs["collections"] or ())
            # A predicate may well accept the slots of a variable that it means to leave out.
            is_named = is_slot and not callable(match)
            if owner and is_named and not (matches.matches(owner) or handle_for(owner).sharded):
                warnings.warn(
                    f"`shard({match!r})` matches an optimizer's slots, but a slot is sharded only "
                    "with its variable. To keep the weights mirrored and shard their slots, pass "
                    "`shard_slots=True` to the optimizer.",
                    stacklevel=library_depth(),
                )
        return next_creator(**kwargs)

    return creator


def partition(rules: Mapping[str, Sequence[str | None]]) -> Creator:
    """Split each matching variable over the devices of a replica, for tensor parallelism.

    Slots and averages follow their variable. Without a strategy that has `tensor_parallel` above 1,
    nothing is split. A step computes the same either way.

    Args:
        rules: From a name, a scope or a pattern to a tuple with an entry for each axis: "model" for
            the one to split, and None for the others. The first rule that matches applies.

    >>> strategy = jv.MirroredStrategy(jax.devices()[:2], tensor_parallel=2)
    >>> by_columns = jv.creators.partition({"*/up": (None, "model")})
    >>> with strategy.scope(), jv.variable_creator_scope(by_columns):
    ...     up = jv.get_variable("mlp/up", (4, 16))
    >>> [part.data.shape for part in up.read_value().addressable_shards]
    [(4, 8), (4, 8)]
    """
    if not isinstance(rules, Mapping):
        raise TypeError(f"rules must be a dict such as {{'*/up': (None, 'model')}}, not {rules!r}.")
    rules, matches = dict(rules), Selector(list(rules), "partition", saves=True)

    def creator(next_creator: Creator, **kwargs: Any) -> Any:
        name = kwargs["name"]
        follows = context.current().beside or "optimizer" in (kwargs["collections"] or ())
        if kwargs["shape"] and not (follows or is_on_read(kwargs)) and matches(name):
            # LoRA's factors lie under their weight's name, but have other shapes.
            role = kwargs.get("adapter_role")
            mark = f"{role.adapter}_" if isinstance(role, Factor) else ""
            own = (key for key in rules if selects(key, name) and mark in key)
            if (key := next(own, None)) is not None:
                kwargs.setdefault("partition", rules[key])
        return next_creator(**kwargs)

    return creator


def cast(dtype: Any, match: Match = None) -> Creator:
    """Compute with the matching weights in `dtype`. They are stored and updated as declared.

    >>> with jv.variable_creator_scope(jv.creators.cast(jnp.float16)):
    ...     print((jv.variable(1.0, name="w") * 2).dtype)
    float16
    """
    matches, dtype = Selector(match, "cast", saves=True), jnp.dtype(dtype)

    def creator(next_creator: Creator, **kwargs: Any) -> Any:
        variable = next_creator(**kwargs)
        is_frozen = is_frozen_weight(kwargs)
        if not ((is_frozen or is_weight(kwargs)) and matches(kwargs["name"])):
            return variable
        return Derived(variable, dtype, lambda: jnp.asarray(variable), writable=is_frozen)

    return creator

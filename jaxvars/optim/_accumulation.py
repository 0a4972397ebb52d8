"""Gradient accumulation: several micro-batches for one update."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxvars._api import Variable, get_replica_context
from jaxvars._inner import (
    WEIGHED_BY_ROWS,
    Arrays,
    Differentiated,
    Fuser,
    current_frame,
    read_copy,
    recording_means,
    write_copy,
)
from jaxvars._support.convert import wide
from jaxvars._support.trees import is_array, is_handle
from jaxvars.optim._slots import ACCUMULATOR, Slots

_ROWS = "accumulated_rows"
_PER_REPLICA: dict[str, Any] = {"synchronization": "on_read", "aggregation": "mean"}


class Step(NamedTuple):
    """An update on its way to the rule."""

    #: One gradient per block of the `Fuser`.
    gradients: Arrays
    #: For lazy gradients that were made dense, how often each row was touched.
    rows: Arrays
    #: Whether the update is to be applied. None if it always is.
    applies: jax.Array | None
    #: For each table on the row path: the rows that its gradient is for. None is there twice.
    ids: Arrays
    #: For each variable that the last micro-batch had no gradient for: whether another had one.
    used: Arrays


class Weight(NamedTuple):
    """What a micro-batch weighs."""

    amount: Any
    #: If it is the number of rows that the replicas were given: the number of replicas.
    replicas: int | None = None
    #: Whether it may differ between replicas. Otherwise it is that of all of them.
    is_own: bool = False


class Accumulator:
    """Adds one micro-batch to those before it. `count` of them make an update.

    They are averaged by `weight`, or summed if that is None. One whose step does not apply leaves
    no trace.
    """

    def __init__(self, slots: Slots, count: int, weight: Weight | None, applies: Any) -> None:
        self._slots, self._counts = slots, jnp.bool_(True) if applies is None else applies
        seen = slots.scalar("micro_steps", jnp.int32)
        self._complete = self._counts & (read_copy(seen) + 1 >= count)
        self._add_to(seen, 1)
        marks = (WEIGHED_BY_ROWS,) if weight and weight.replicas else ()
        self._collections = ("global", "optimizer", *marks)
        self._weight: jax.Array | None = None
        self._divisor: Any = 1
        if weight is not None:
            self._weight, self._divisor = self._weigh(weight)

    def step(
        self, step: Step, variables: Mapping[str, Variable], fuser: Fuser, absent: Container[str]
    ) -> Step:
        """The update that applies if this micro-batch is the last.

        `absent` are the variables that this micro-batch has no gradient for, but others may have.
        """
        slots, sums = self._slots, {}
        for name, variable in variables.items():
            like = jax.ShapeDtypeStruct(variable.shape, wide(variable.dtype))
            sums[name] = slots.slot(variable, ACCUMULATOR, like, collections=self._collections)
        before = {name: read_copy(slot) for name, slot in sums.items()}
        dense = fuser.masks(lambda name: name not in absent and name not in step.rows)
        gradients, kept = {}, {}
        for key, old in fuser.join(before).items():
            total, rest = self._add(old, self._weighted(step.gradients[key]))
            gradients[key] = total / self._divisor
            added = self._counts & ~self._complete & (dense[key] is True or dense[key] | _used(old))
            kept[key] = jnp.where(added & (rest == 0), -0.0, rest)  # See `_used`.
        for name, value in fuser.split(kept).items():
            write_copy(sums[name], value)

        rows, used = {}, {}
        for name, variable in variables.items():
            if name in step.rows or current_frame().find(slots.name_of(name, _ROWS)):
                counter = slots.slot(variable, _ROWS, jax.ShapeDtypeStruct((len(variable),), "f4"))
                counts = self._add_to(counter, step.rows.get(name, float(name not in absent)))
                if name in step.rows or name in absent:
                    rows[name] = counts + _used(before[name]).reshape(len(variable), -1).any(1)
            if name in absent:
                used[name] = (rows[name] > 0 if name in rows else _used(before[name])).any()
        return Step(gradients, rows, self._complete, {}, used)

    def loss(self, loss: jax.Array, *, per_replica: bool) -> jax.Array:
        """The loss of the micro-batches so far, combined as their gradients are."""
        modes = _PER_REPLICA if per_replica else {}
        so_far = self._slots.scalar("accumulated_loss", jnp.float32, **modes)
        return self._add_to(so_far, self._weighted(loss)) / self._divisor

    def _weigh(self, weight: Weight) -> tuple[jax.Array, jax.Array]:
        """What to multiply this micro-batch by, and what to divide the sums by."""
        options = {"collections": self._collections, **(_PER_REPLICA if weight.is_own else {})}
        so_far = self._slots.scalar("accumulated_weight", jnp.float32, **options)
        amount, sign = weight.amount, jnp.float32(1)
        if weight.replicas:
            # Some checkpoints count one replica's rows, and do not say how many replicas there
            # were. Restoring negates their count, and that one update is finished in their unit.
            sign = jnp.where(read_copy(so_far) < 0, -sign, sign)
            amount = jnp.where(sign < 0, amount / weight.replicas, amount)
        total = sign * self._add_to(so_far, sign * amount)
        return amount, jnp.where(total == 0, 1, total)

    def _weighted(self, value: jax.Array) -> jax.Array:
        if self._weight is None:
            return value
        return jnp.where(self._weight == 0, 0, self._weight * value)  # A mean of no rows is NaN.

    def _add(self, old: jax.Array, amount: Any) -> tuple[jax.Array, jax.Array]:
        """The total with this micro-batch, and what to keep for the next."""
        total = jnp.where(self._counts, old + amount, old)
        return total, jnp.where(self._complete, 0, total)

    def _add_to(self, variable: Variable, amount: Any) -> jax.Array:
        total, kept = self._add(read_copy(variable), amount)
        write_copy(variable, kept)
        return total


def _used(sums: jax.Array) -> jax.Array:
    """Which elements of an accumulator have been given a gradient, even one of zero.

    A rule may move those, and must leave the others. An empty sum is 0.0, and one that came to
    zero is kept as -0.0, which takes no memory and changes no result.
    """
    return (sums != 0) | (1 / sums.real < 0)  # Unlike `signbit`, this can run on shards.


def pending(slots: Slots) -> list[str]:
    """The variables for which earlier micro-batches may have left a gradient."""
    specs = current_frame().specs()
    return [s.slot[1] for s in specs if s.slot and s.name == slots.name_of(s.slot[1], ACCUMULATOR)]


def differentiate_and_weigh(
    differentiate: Callable[[Callable[[], Any], bool], Differentiated],
    fn: Callable[[], Any],
    has_aux: bool,
    args: Sequence[Any],
) -> tuple[Differentiated, Weight]:
    """Differentiate a micro-batch's loss, and find the batch's weight.

    That is the weight of the `global_mean` that the loss is made of, or else the rows in `args`.
    """

    def with_means() -> Any:
        with recording_means() as means:
            out = fn()
        if any(mean is None for mean in means):
            raise _ambiguous("has a `global_mean` inside another transformation")
        return out[0] if has_aux else out, (means, out)

    result = differentiate(with_means, True)
    means, out = result.out[1]
    # After the loss come (mean, weight) pairs.
    feeds_loss = result.feeds_loss()[::2]
    weights = [weight for (_, weight), feeds in zip(means, feeds_loss, strict=False) if feeds]
    if len(weights) > 1:
        raise _ambiguous("is made of several `global_mean`s")
    return result._replace(out=out), Weight(weights[0]) if weights else _rows(args)


def _rows(args: Sequence[Any]) -> Weight:
    arrays = [x for x in jax.tree.leaves(args, is_handle) if is_array(x) and x.ndim]
    rows = {len(x) for x in arrays if (x.shape, x.dtype) != ((2,), jnp.uint32)}  # Not a raw key.
    if len(rows) > 1:
        raise _ambiguous(f"takes arrays with different numbers of rows, {sorted(rows)}")
    replica = get_replica_context()
    if not rows or replica is None:
        return Weight(rows.pop() if rows else 1)
    return Weight(rows.pop() * replica.num_replicas_in_sync, replica.num_replicas_in_sync)


def _ambiguous(why: str) -> ValueError:
    return ValueError(
        f"Accumulation needs the weight of each micro-batch, but this loss {why}. Pass `weight=` "
        "to `minimize`: the number of rows or tokens that the loss averages."
    )

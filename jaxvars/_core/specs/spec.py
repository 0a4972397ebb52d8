"""What a declaration fixes about a variable."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxvars._core.specs.modes import Aggregation, Synchronization
from jaxvars._core.support.convert import is_key

#: The collection of an optimizer's accumulators that count each micro-batch by its rows.
WEIGHED_BY_ROWS = "optimizer/by_rows"


@dataclasses.dataclass(frozen=True, slots=True)
class Spec:
    """A variable's name, type and modes."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    trainable: bool = False
    synchronization: Synchronization = Synchronization.ON_WRITE
    aggregation: Aggregation = Aggregation.NONE
    collections: tuple[str, ...] = ("global",)
    #: The devices of the strategy that the variable belongs to.
    mesh: Mesh | None = None
    #: For a slot that is updated jointly with others: its kind, and the variable it accompanies.
    slot: tuple[str, str] | None = None
    #: Whether each replica stores only a part of it. That never changes what a step computes.
    sharded: bool = False
    #: Whether it was declared trainable, and a creator made it not so.
    frozen: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def replicas(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def per_replica(self) -> bool:
        """Whether each replica keeps a copy of its own, stored along a leading axis."""
        return self.mesh is not None and self.synchronization is Synchronization.ON_READ

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.replicas, *self.shape) if self.per_replica else self.shape

    @property
    def shard_axis(self) -> int | None:
        """The axis along which the replicas' parts are cut, or None if each has the whole."""
        if not self.sharded or self.replicas == 1 or self.size <= 1 or is_key(self.dtype):
            return None
        # Rows, which lookups and scatters address, unless padding them would add over a fifth.
        shares = [-(-length // self.replicas) / length for length in self.shape]
        return 0 if shares[0] * self.replicas <= 1.2 else shares.index(min(shares))

    def belongs_to(self, collection: str) -> bool:
        return self.trainable if collection == "trainable" else collection in self.collections


def check_modes(spec: Spec) -> None:
    """Refuse a combination of modes that could never work."""
    if spec.aggregation is Aggregation.MEAN and not jnp.issubdtype(spec.dtype, jnp.inexact):
        raise ValueError(
            f"{spec.name!r} cannot have aggregation='mean': a mean of {spec.dtype} values would "
            "be truncated. Use a float dtype, or aggregation='sum' or 'only_first_replica'."
        )
    if spec.aggregation is Aggregation.SUM and not jnp.issubdtype(spec.dtype, jnp.number):
        raise ValueError(
            f"{spec.name!r} cannot have aggregation='sum': {spec.dtype} values do not add up. "
            "Use a numeric dtype, or aggregation='only_first_replica'."
        )
    if spec.sharded and spec.synchronization is Synchronization.ON_READ:
        raise ValueError(
            f"{spec.name!r} cannot be sharded: it is on_read, so each replica has a whole copy of "
            "its own. Use synchronization='on_write', or leave it unsharded."
        )
    if spec.mesh is not None and spec.synchronization is Synchronization.NONE:
        raise ValueError(
            f"{spec.name!r} cannot have synchronization='none' under a strategy, which must know "
            "how its copies relate. Use 'on_write' for one value, or 'on_read' for one per replica."
        )


def check_same_variable(existing: Spec, declared: Spec) -> None:
    """Refuse a declaration that contradicts the variable of its name."""
    for field in ("shape", "dtype", "synchronization", "aggregation"):
        has, wants = getattr(existing, field), getattr(declared, field)
        if has != wants:
            raise ValueError(
                f"{existing.name!r} is declared with {field} {wants}, but the existing variable "
                f"has {field} {has}. Declare it as it was made, or give it another name."
            )


def check_same_replicas(existing: Spec, mesh: Mesh) -> None:
    """Refuse a variable that was made for other devices than those of `mesh`."""
    if existing.mesh == mesh:
        return
    if existing.mesh is None:
        made = "outside any strategy"
    elif existing.replicas == mesh.size:
        made = "for other devices"
    else:
        made = f"for {existing.replicas} replica(s)"
    raise ValueError(
        f"{existing.name!r} was made {made}, but this strategy has {mesh.size} replica(s). Move a "
        "state with `init_from(state, key, ...)`, or create the variable in `strategy.scope()`."
    )


def is_bookkeeping(spec: Spec) -> bool:
    """Whether a variable serves training, and is neither a weight nor a statistic of a model."""
    kinds = {"optimizer", "local", "global_step", "moving_average"}
    return spec.name.startswith("_") or not kinds.isdisjoint(spec.collections)


def is_statistic(spec: Spec) -> bool:
    """Whether a variable is a float that a model keeps for itself, as batch norm's mean is."""
    return jnp.issubdtype(spec.dtype, jnp.inexact) and not (spec.trainable or is_bookkeeping(spec))

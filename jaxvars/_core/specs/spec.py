"""What a declaration fixes about a variable, and the modes that say how its copies relate."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jaxvars._core.specs.adapters import Role
from jaxvars._core.specs.placement import (
    MODEL_AXIS,
    Placement,
    best_shard_axis,
    model_size,
    replica_count,
)
from jaxvars._core.specs.start import Start
from jaxvars._rewrites.codes.coding import WORD, Coding
from jaxvars._support.convert import is_key

#: The collection of an optimizer's accumulators that count each micro-batch by its rows.
WEIGHED_BY_ROWS = "optimizer/by_rows"

_TENSORFLOW_KEYS = {
    "variables": "global",
    "trainable_variables": "trainable",
    "local_variables": "local",
    "metric_variables": "metric",
}


class _Mode(enum.StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> Self:
        for mode in cls:
            if isinstance(value, str) and value.lower() == mode.value:
                return mode
        choices = ", ".join(repr(mode.value) for mode in cls)
        raise ValueError(f"{value!r} is not a valid {cls.__name__}. Use one of {choices}.")


class Synchronization(_Mode):
    """When a variable's copies are brought together. `AUTO` means `ON_WRITE`."""

    AUTO = "auto"
    ON_WRITE = "on_write"
    ON_READ = "on_read"
    NONE = "none"


class Aggregation(_Mode):
    """How the replicas' values of a variable become one."""

    NONE = "none"
    SUM = "sum"
    MEAN = "mean"
    ONLY_FIRST_REPLICA = "only_first_replica"


class ReduceOp(_Mode):
    """How `reduce` and `all_reduce` combine one value per replica."""

    SUM = "sum"
    MEAN = "mean"
    MIN = "min"
    MAX = "max"


def parse_modes(synchronization: str, aggregation: str) -> tuple[Synchronization, Aggregation]:
    return Synchronization(synchronization), Aggregation(aggregation)


def is_on_read(keywords: Mapping[str, Any]) -> bool:
    """Whether a creator's keywords, whose modes may be strings, declare an `on_read` variable."""
    return Synchronization(keywords["synchronization"]) is Synchronization.ON_READ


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
    placement: Placement = dataclasses.field(default_factory=Placement)
    #: For a slot that is updated jointly with others: its kind, and the variable it accompanies.
    slot: tuple[str, str] | None = None
    #: Whether it was declared trainable, and a creator made it not so.
    frozen: bool = False
    #: What it is to an adapter, if anything.
    role: Role | None = None
    #: If it is stored in codes: how. `shape`, `dtype` and `placement` are then those of the words.
    coding: Coding | None = None
    #: The variable that it stays with, as a slot does with its weight.
    beside: str | None = dataclasses.field(default=None, compare=False)
    #: For a slot or an average whose initial value is computed from other variables: how.
    start: Start | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.placement.stored_shape(self.shape)

    @property
    def plain(self) -> "Spec":
        """The variable as users see it: as floats, if it is stored in codes."""
        if (coding := self.coding) is None:
            return self
        shape, placement = coding.plain_shape(self.shape), self.placement
        placement = dataclasses.replace(placement, partition=None, shard_axis=None)
        fields: Any = {"shape": shape, "dtype": coding.dtype, "placement": placement}
        return dataclasses.replace(self, coding=None, **fields)

    def coded(self, coding: Coding | None) -> "Spec":
        """The inverse of `plain`. The words are partitioned as nearly as they can be."""
        if coding is None:
            return self
        shape, mesh = coding.stored_shape(self.shape), self.placement.mesh
        axis = self.placement.partition
        if axis is not None:
            near = (coding.stored_axis(axis, len(self.shape)), len(shape) - 3, len(shape) - 2)
            axis = next((x for x in near if not shape[x] % model_size(mesh)), None)
        spec = dataclasses.replace(self, shape=shape, dtype=WORD, coding=coding)
        return spec.placed(mesh, partition=axis)

    def placed(self, mesh: Mesh | None, **wishes: Any) -> "Spec":
        """This variable on the devices of `mesh`.

        `wishes` may change its placement's `sharded`, `partition` and `stacks`.
        """
        wanted = dataclasses.replace(self.placement, mesh=mesh, **wishes)
        per_replica = mesh is not None and self.synchronization is Synchronization.ON_READ
        replicas, axis = replica_count(mesh), None
        if wanted.sharded and replicas > 1 and self.size > 1 and not is_key(self.dtype):
            free = [x for x in range(len(wanted.stacks), len(self.shape)) if x != wanted.model_axis]
            axis = best_shard_axis(self.shape, replicas, free)
        if wanted.model_axis is not None and self.shape[wanted.model_axis] % model_size(mesh):
            raise ValueError(
                f"Cannot partition {self.name!r} of shape {self.shape}: its axis "
                f"{wanted.model_axis} does not divide among tensor_parallel={model_size(mesh)} "
                "devices. Pad that axis to a multiple, partition another, or leave it whole."
            )
        placement = dataclasses.replace(wanted, per_replica=per_replica, shard_axis=axis)
        return dataclasses.replace(self, placement=placement)

    def stacked(self, scope: str, layers: int) -> "Spec":
        """The variable that holds this one for each layer of the `scan_layers` of `scope`."""
        return self._with_stacks((layers, *self.shape), (scope, *self.placement.stacks))

    def one_layer(self) -> "Spec":
        """The inverse of `stacked`."""
        return self._with_stacks(self.shape[1:], self.placement.stacks[1:])

    def _with_stacks(self, shape: tuple[int, ...], stacks: tuple[str, ...]) -> "Spec":
        axis = self.placement.partition
        axis = None if axis is None else axis + len(shape) - len(self.shape)
        spec = dataclasses.replace(self, shape=shape)
        return spec.placed(self.placement.mesh, stacks=stacks, partition=axis)

    def belongs_to(self, collection: str) -> bool:
        return self.trainable if collection == "trainable" else collection in self.collections


def partitioned_axis(name: str, shape: tuple[int, ...], partition: Any) -> int | None:
    """The axis that a declaration's `partition` splits, if any."""
    if partition is None:
        return None
    is_listed = isinstance(partition, tuple | list | PartitionSpec)
    entries = list(partition) if is_listed else [False]
    if entries.count(MODEL_AXIS) > 1 or any(x not in (None, MODEL_AXIS) for x in entries):
        raise ValueError(
            f"The partition of {name!r} must be a tuple with None for each axis, and 'model' for "
            f"the one to split, such as (None, 'model'). It is {partition!r}."
        )
    if MODEL_AXIS not in entries:
        return None
    if len(entries) != len(shape):
        raise ValueError(
            f"The partition {tuple(entries)} does not fit {name!r} of shape {shape}. Give it one "
            "entry for each axis, or narrow the rule that matches this variable."
        )
    return entries.index(MODEL_AXIS)


def collection_meant(name: str) -> str:
    """The collection that one of TensorFlow's keys stands for, or else `name`."""
    return _TENSORFLOW_KEYS.get(name, name)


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
    if spec.placement.sharded and spec.synchronization is Synchronization.ON_READ:
        raise ValueError(
            f"{spec.name!r} cannot be sharded: it is on_read, so each replica has a whole copy of "
            "its own. Use synchronization='on_write', or leave it unsharded."
        )
    if spec.placement.mesh is not None and spec.synchronization is Synchronization.NONE:
        raise ValueError(
            f"{spec.name!r} cannot have synchronization='none' under a strategy, which must know "
            "how its copies relate. Use 'on_write' for one value, or 'on_read' for one per replica."
        )


def check_same_variable(existing: Spec, declared: Spec) -> None:
    """Refuse a declaration that contradicts the variable of its name."""
    existing, declared = existing.plain, declared.plain
    if any(stacks := existing.placement.stacks) and existing.shape[1:] == declared.shape:
        raise ValueError(
            f"{existing.name!r} is declared with one layer's shape, but it is a stack of "
            f"`scan_layers` or `vmap`. To use it again, scan or map under the name {stacks[0]!r}."
        )
    for field in ("shape", "dtype", "synchronization", "aggregation"):
        has, wants = getattr(existing, field), getattr(declared, field)
        if has != wants:
            raise ValueError(
                f"{existing.name!r} is declared with {field} {wants}, but the existing variable "
                f"has {field} {has}. Declare it as it was made, or give it another name."
            )


def misshapen(spec: Spec, shape: tuple[int, ...], leading: tuple[int, ...] = ()) -> ValueError:
    """The error for a value from outside that has this `shape`."""
    return ValueError(
        f"The value for {spec.name!r} has shape {shape}, but the variable's shape is fixed at "
        f"{(*leading, *spec.shape)}."
    )


def check_same_coding(existing: Spec, declared: Spec) -> None:
    """Refuse a variable that is stored otherwise than declared. Any weight may be read, though."""
    if existing.coding == declared.coding or not (declared.coding or is_bookkeeping(existing)):
        return
    has, wants = (spec.coding or "floats" for spec in (existing, declared))
    raise ValueError(
        f"{existing.name!r} is declared as {wants}, but the existing variable is stored as {has}. "
        "Declare it in the same way everywhere, and leave what trains out of `quantize`'s `match`. "
        "To convert a state, use `init_from(state, key, ...)`, or restore a checkpoint of it."
    )


def check_same_replicas(existing: Spec, mesh: Mesh) -> None:
    """Refuse a variable that was made for other devices than those of `mesh`."""
    if existing.placement.mesh == mesh:
        return
    if existing.placement.mesh is None:
        made = "outside any strategy"
    elif existing.placement.replicas == replica_count(mesh):
        made = "for other devices"
    else:
        made = f"for {existing.placement.replicas} replica(s)"
    raise ValueError(
        f"{existing.name!r} was made {made}, but this strategy has {replica_count(mesh)} "
        "replica(s). Move a state with `init_from(state, key, ...)`, or create the variable in "
        "`strategy.scope()`."
    )


def is_bookkeeping(spec: Spec) -> bool:
    """Whether a variable serves training, and is neither a weight nor a statistic of a model."""
    kinds = {"optimizer", "local", "global_step", "moving_average"}
    return spec.name.startswith("_") or not kinds.isdisjoint(spec.collections)


def counts_updates(spec: Spec) -> bool:
    """Whether a variable is an optimizer's count of the updates that it has applied."""
    return spec.belongs_to("optimizer") and spec.name.endswith("/iterations") and not spec.shape


def is_statistic(spec: Spec) -> bool:
    """Whether a variable is a float that a model keeps for itself, as batch norm's mean is."""
    return jnp.issubdtype(spec.dtype, jnp.inexact) and not (spec.trainable or is_bookkeeping(spec))

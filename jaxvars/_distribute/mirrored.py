"""`MirroredStrategy`: synchronous data parallelism."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxvars._core.frames import context
from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.specs.placement import MODEL_AXIS, model_size, replica_count, sharding
from jaxvars._core.state.moving import put
from jaxvars._distribute.replicate import replicate
from jaxvars._distribute.strategy import Strategy, checked_args
from jaxvars._distribute.values import PerReplica
from jaxvars._support.collectives import REPLICA_AXIS
from jaxvars._support.traces import is_untraced


class MirroredStrategy(Strategy):
    """One replica on each of `devices`, by default all devices of all processes.

    With `tensor_parallel`, each run of that many devices makes one replica. They divide its work on
    the variables that `creators.partition` splits.

    >>> strategy = jv.MirroredStrategy(jax.devices()[:2])
    >>> with strategy.scope():
    ...     total = jv.variable(0, name="total", aggregation="sum")
    >>> _ = strategy.run(total.assign_add, args=(strategy.distribute_values([3, 4]),))
    >>> int(total)
    7
    """

    def __init__(self, devices: Sequence[Any] | None = None, *, tensor_parallel: int = 1) -> None:
        chosen = jax.devices() if devices is None else devices
        listed = isinstance(chosen, Sequence | np.ndarray) and len(chosen) > 0
        if not listed or not all(isinstance(device, jax.Device) for device in chosen):
            raise ValueError(
                f"devices must be a non-empty list of JAX devices, not {devices!r}. For the first "
                "two, pass `jax.devices()[:2]`."
            )
        if len(set(chosen)) != len(chosen):
            raise ValueError(
                f"Each replica needs a device of its own, but {devices!r} repeats one."
            )
        self._mesh = _mesh_of(chosen, tensor_parallel)

    @property
    def num_replicas_in_sync(self) -> int:
        return replica_count(self._mesh)

    @property
    def local_replica_ids(self) -> tuple[int, ...]:
        here = set(self._mesh.local_devices)
        return tuple(i for i, own in enumerate(self._mesh.devices) if np.ravel(own)[0] in here)

    @property
    def axis_name(self) -> str:
        return REPLICA_AXIS

    @contextlib.contextmanager
    def scope(self) -> Iterator[Self]:
        self._check_no_other()
        if self.num_async_workers:
            raise ValueError(
                "A step for parameter servers cannot use a MirroredStrategy: each worker runs it "
                "alone, on one device. Pass the function that you would give to `strategy.run`."
            )
        current_frame().record.mesh = self._mesh
        with context.scope("strategy.scope()", strategy=self, mesh=self._mesh):
            yield self

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if current_frame().axis is not None:
            raise RuntimeError(
                "`strategy.run` cannot be nested: this code already runs on each replica. Call the "
                "function directly."
            )

        def call() -> Any:
            with self.scope():
                return replicate(self._mesh, fn, checked_args(args), kwargs or {})

        return atomic(call)

    def _scatter(self, stack: Any) -> PerReplica:
        if current_frame().axis is not None:
            self._check_cross_replica("distribute_batch", "merge_call")
            return PerReplica(self._own_part(PerReplica(jnp.asarray(stack))), local=True)
        current_frame().record.mesh = self._mesh
        where = sharding(self._mesh, axis=0)
        if len(stack) == self.num_replicas_in_sync:
            return PerReplica(put(stack, where))
        if not is_untraced():
            raise ValueError(
                "A process's own rows cannot be distributed under a trace, where every plain array "
                "must be the same in all processes. Call `distribute_batch(batch, local=True)` "
                "outside, and pass its result in."
            )
        shape = (self.num_replicas_in_sync, *stack.shape[1:])
        rows = np.asarray(stack).repeat(model_size(self._mesh), axis=0)
        parts = jax.device_put(list(rows[:, None]), self._mesh.local_devices)
        return PerReplica(jax.make_array_from_single_device_arrays(shape, where, parts))


def devices_per_replica(strategy: Strategy) -> int:
    return model_size(strategy._mesh) if isinstance(strategy, MirroredStrategy) else 1


def _mesh_of(devices: Sequence[Any], tensor_parallel: int) -> Mesh:
    is_count = isinstance(tensor_parallel, numbers.Integral) and tensor_parallel >= 1
    if not is_count or len(devices) % tensor_parallel:
        raise ValueError(
            f"tensor_parallel is the number of devices in each replica, so it must divide the "
            f"{len(devices)} device(s). It is {tensor_parallel!r}."
        )
    if tensor_parallel == 1:
        return Mesh(np.array(devices), (REPLICA_AXIS,))
    rows = np.array(devices).reshape(-1, tensor_parallel)
    if any(len({device.process_index for device in row}) > 1 for row in rows):
        raise ValueError(
            f"With tensor_parallel={tensor_parallel}, a replica would have devices of several "
            "processes. Use a number that divides the devices of each process."
        )
    return Mesh(rows, (REPLICA_AXIS, MODEL_AXIS))

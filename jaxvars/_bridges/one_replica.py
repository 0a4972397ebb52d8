"""Running a module that names the replica axis where there are no replicas."""

from collections.abc import Callable
from typing import TypeVar

import jax

from jaxvars._core.frames.current import current_frame
from jaxvars._support.collectives import REPLICA_AXIS
from jaxvars._support.convert import is_traced
from jaxvars._support.trees import Skeleton, partition

T = TypeVar("T")


def with_replica_axis(name: str, fn: Callable[[], T]) -> T:
    """Call `fn`. If it needs the replica axis outside `strategy.run`, it is the only replica.

    So a model with `BatchNorm(axis_name=strategy.axis_name)` also runs on one device.
    """
    axis = current_frame().axis
    try:
        try:
            return fn()
        except NameError:  # JAX's error for an unbound axis. Any other is raised again below.
            # Under an axis of another name there are replicas, which would go unsynchronised.
            if axis is not None or jax.sharding.get_abstract_mesh().manual_axes:
                raise
        # Only as a second try, because no jaxvars variable can be used under a raw `vmap`.
        return _mapped_once(fn)
    except NameError as error:
        if "axis name" in str(error):  # JAX has no class for this error. A test pins the text.
            error.add_note(
                f"The Flax module {name!r} names an axis that nothing maps here. The replicas' "
                f"axis is {axis or REPLICA_AXIS!r}: give its layers that `axis_name`, or None."
            )
        raise


def _mapped_once(fn: Callable[[], T]) -> T:
    skeleton: Skeleton

    def arrays() -> list[jax.Array]:
        nonlocal skeleton
        traced, skeleton = partition(fn(), is_traced)
        return traced

    stacks = jax.vmap(arrays, axis_name=REPLICA_AXIS, axis_size=1)()
    return skeleton.fill([stack[0] for stack in stacks])

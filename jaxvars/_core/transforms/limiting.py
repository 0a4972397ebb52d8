"""`limit_memory`: fitting an unchanged function and its gradient into a budget."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxvars._core.frames.current import atomic, current_frame, recording_means
from jaxvars._core.frames.pure import ApplyFrame, InitFrame, ProbeFrame
from jaxvars._core.frames.staging import Staged, stage
from jaxvars._core.specs.placement import model_size
from jaxvars._core.specs.spec import Spec
from jaxvars._core.variables.roles import is_locked
from jaxvars._ir.program import Program
from jaxvars._rewrites.order import fitted, with_whole_gradients
from jaxvars._support import memory
from jaxvars._support.convert import is_traced
from jaxvars._support.errors import library_depth
from jaxvars._support.hosts import from_first_process
from jaxvars._support.promotion import usual_promotion
from jaxvars._support.sizes import budget_in_bytes, in_words

P = ParamSpec("P")
T = TypeVar("T")

#: The share of a device's free memory that "auto" plans with. The estimate may fall short.
_USABLE = 0.85


def limit_memory(fn: Callable[P, T], budget: int | float | str = "auto") -> Callable[P, T]:
    """Wrap `fn`, so that it and its gradient hold at most `budget` on each device.

    It recomputes layers, and computes oversized values such as logits and attention's scores in
    blocks, but only as far as the budget needs. The numbers stay the same, up to rounding. If `fn`
    cannot fit, it takes as little as it can, and a warning names what stands in the way.

    Args:
        fn: A loss, or any function. It may declare and write variables.
        budget: Bytes, or a size such as "6GiB", beyond the variables and their gradients. 0 asks
            for the least. "auto" is what the device has left beside the state.

    >>> def loss(x, labels):
    ...     logits = x @ jv.get_variable("w", (8, 1000), initializer=0.0)
    ...     return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    >>> small = jv.limit_memory(loss, "2MB")
    >>> round(float(jv.optim.SGD(0.1).minimize(small, jnp.ones((512, 8)), jnp.arange(512))), 2)
    6.91
    """
    if not callable(fn):
        raise TypeError(f"`limit_memory` takes the function first and then the budget, not {fn!r}.")
    asked = budget_in_bytes(budget)

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return atomic(lambda: _limited(lambda: fn(*args, **kwargs), asked))

    return call


def _limited(fn: Callable[[], T], budget: int | None) -> T:
    frame = current_frame()
    # Accumulation listens for each `global_mean`, and weighs a micro-batch as that does.
    listener = frame.record.on_global_mean

    def with_means() -> tuple[T, list[Any]]:
        with recording_means() as means:
            return fn(), means if listener else []

    staged = stage(frame, with_means)
    staged.create()
    program, values = staged.main, staged.inputs()
    if isinstance(frame.root, ProbeFrame):  # No reading may depend on how much memory is free.
        program = _fitted(staged, values, 0)
    elif not isinstance(frame.root, InitFrame):  # There, it is only traced.
        program = _fitted(staged, values, budget)
    (out, means), writes = staged.unflatten(program(values))
    staged.commit(writes)
    if listener:
        for pair in means:
            listener(pair)
    return out


def _fitted(staged: Staged, values: dict[str, jax.Array], asked: int | None) -> Program:
    main, budget = staged.main, _room(staged) if asked is None else asked
    # What the function is given may come from a trainable, as when it is only a part of a model.
    trained = [*map(is_traced, main.consts), *(_trains(staged.spec(key)) for key in main.keys)]
    with usual_promotion():
        found = fitted(main.jaxpr, main.inputs(values, ()), trained, budget)
    if found is None:
        return main
    if asked != 0 and found.obstacle:
        limit = "the budget is" if asked else "beside the state, the device has only"
        warnings.warn(
            f"The function and its gradient need about {in_words(found.peak)} at the least, and "
            f"{limit} {in_words(budget)}. {found.obstacle} Use a smaller batch, and accumulate "
            "gradients.",
            stacklevel=library_depth(),
        )
    jaxpr, consts = found.trace.jaxpr, found.trace.consts
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return dataclasses.replace(main, jaxpr=jaxpr, consts=[*consts, *main.consts])


def _trains(spec: Spec) -> bool:
    return spec.trainable and not is_locked(spec)


def _room(staged: Staged) -> int:
    """The bytes that a device has left beside the variables, their slots and their gradients."""
    frame, mesh = staged.frame, staged.frame.mesh
    names = staged.main.by_input(lambda key: key if _trains(staged.spec(key)) else None)
    dense = map(staged.spec, with_whole_gradients(staged.main.jaxpr, names))
    gradients, specs = sum(map(_bytes_on_a_device, dense)), frame.known().values()
    # At a store's first step, the optimizer has yet to declare its slots. Most have two.
    has_slots = isinstance(frame.root, ApplyFrame) or any(x.belongs_to("optimizer") for x in specs)
    state = sum(map(_bytes_on_a_device, specs)) + (0 if has_slots else 2 * gradients)
    total, used = memory.of_each(mesh.local_devices if mesh else jax.local_devices()[:1])
    room = max(0, int(_USABLE * (total - max(used, state) - gradients)))
    # Every process must arrive at the same program.
    return int(from_first_process(np.array([room], np.int64), mesh)[0])


def _bytes_on_a_device(spec: Spec) -> int:
    where = spec.placement
    shards = where.replicas if where.in_shards else 1
    parts = 1 if where.model_axis is None else model_size(where.mesh)
    return spec.size * spec.dtype.itemsize // (shards * parts)

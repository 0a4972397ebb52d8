"""Gradient accumulation: several micro-batches for one update."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxvars._core.fusing import Arrays, Fuser
from jaxvars._core.trees import is_array
from jaxvars._core.variable import Variable
from jaxvars._distribute.replica import mean_weights
from jaxvars.optim._slots import Slots, read, write


class Step(NamedTuple):
    """An update on its way to the rule."""

    #: One gradient per block of the `Fuser`.
    gradients: Arrays
    #: For sparse gradients, how often each row was touched.
    rows: Arrays
    #: Whether the update is to be applied. None if it always is.
    applies: jax.Array | None


def accumulate(
    step: Step,
    weight: jax.Array | None,
    count: int,
    slots: Slots,
    variables: Mapping[str, Variable],
    fuser: Fuser,
) -> Step:
    """Add a micro-batch, and return the update that applies if it is the last of `count`.

    Gradients are averaged by `weight`, or summed if that is None. A micro-batch whose step does
    not apply leaves no trace.
    """
    counts = jnp.bool_(True) if step.applies is None else step.applies
    seen = slots.scalar("micro_steps", jnp.int32)
    complete = counts & (read(seen) + 1 >= count)

    def add(old: jax.Array, amount: Any) -> tuple[jax.Array, jax.Array]:
        """The total with this micro-batch, and what to keep for the next."""
        total = jnp.where(counts, old + amount, old)
        return total, jnp.where(complete, 0, total)

    def add_to(variable: Variable, amount: Any) -> jax.Array:
        total, kept = add(read(variable), amount)
        write(variable, kept)
        return total

    add_to(seen, 1)
    divisor: Any = 1
    if weight is not None:
        total_weight = add_to(slots.scalar("accumulated_weight", jnp.float32), weight)
        divisor = jnp.where(total_weight == 0, 1, total_weight)
    sums = {}
    for name, variable in variables.items():
        like = jax.ShapeDtypeStruct(variable.shape, jnp.promote_types(variable.dtype, jnp.float32))
        sums[name] = slots.slot(variable, "accumulated_gradient", like)
    gradients, kept = {}, {}
    for key, old in fuser.join({name: read(slot) for name, slot in sums.items()}).items():
        gradient = step.gradients[key]
        if weight is not None:  # The mean of no rows may be NaN.
            gradient = jnp.where(weight == 0, 0, weight * gradient)
        total, kept[key] = add(old, gradient)
        gradients[key] = total / divisor
    for name, value in fuser.split(kept).items():
        write(sums[name], value)
    rows = {
        name: add_to(slots.slot(variables[name], "accumulated_rows", touched), touched)
        for name, touched in step.rows.items()
    }
    return Step(gradients, rows, complete)


def with_weight(fn: Callable[[], Any], has_aux: bool, args: Sequence[Any]) -> Callable[[], Any]:
    """Wrap a loss to return `(loss, (its result, the micro-batch's weight))`.

    The weight is that of the loss's `global_mean`, or else the number of rows in `args`.
    """

    def weighed() -> Any:
        with mean_weights() as weights:
            out = fn()
        if len(weights) > 1 or any(weight is None for weight in weights):
            raise ValueError(
                "Accumulation weights each micro-batch by the `global_mean` of its loss, but this "
                "loss has several, or one inside another transformation. Pass `weight=` to "
                "`minimize`: the number of rows or tokens that the loss averages."
            )
        rows = (len(x) for x in jax.tree.leaves(args) if is_array(x) and x.ndim)
        return out[0] if has_aux else out, (out, weights[0] if weights else next(rows, 1))

    return weighed

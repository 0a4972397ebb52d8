"""Gradient accumulation: several micro-batches for one update."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxvars._core.convert import wide
from jaxvars._core.fusing import Arrays, Fuser
from jaxvars._core.grad import Differentiated, VarList, differentiate
from jaxvars._core.lookup import handle_for
from jaxvars._core.store import current_frame
from jaxvars._core.trees import is_array, is_handle
from jaxvars._core.variable import Variable
from jaxvars._distribute.replica import recording_means
from jaxvars.optim._slots import ACCUMULATOR, Slots, read, write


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
        like = jax.ShapeDtypeStruct(variable.shape, wide(variable.dtype))
        sums[name] = slots.slot(variable, ACCUMULATOR, like)
    gradients, kept = {}, {}
    for key, old in fuser.join({name: read(slot) for name, slot in sums.items()}).items():
        gradient = step.gradients[key]
        if weight is not None:  # The mean of no rows may be NaN.
            gradient = jnp.where(weight == 0, 0, weight * gradient)
        total, kept[key] = add(old, gradient)
        gradients[key] = total / divisor
    for name, value in fuser.split(kept).items():
        write(sums[name], value)
    rows, totals = {}, fuser.split(gradients) if step.rows else {}
    for name, variable in variables.items():
        if name in step.rows:
            counted = add_to(
                slots.slot(variable, "accumulated_rows", step.rows[name]), step.rows[name]
            )
            # An earlier micro-batch may have been dense.
            rows[name] = counted + (totals[name] != 0).reshape(len(variable), -1).any(1)
        elif current_frame().find(counter := slots.name_of(name, "accumulated_rows")):
            add_to(handle_for(counter), 1)
    return Step(gradients, rows, complete)


def pending(slots: Slots) -> list[str]:
    """The variables for which earlier micro-batches may have left a gradient."""
    specs = current_frame().specs()
    return [s.slot[1] for s in specs if s.slot and s.name == slots.name_of(s.slot[1], ACCUMULATOR)]


def differentiate_and_weigh(
    fn: Callable[[], Any], var_list: VarList, has_aux: bool, scale: Any, args: Sequence[Any]
) -> tuple[Differentiated, Any]:
    """Differentiate a micro-batch's loss, and find the batch's weight.

    That is the weight of the `global_mean` that the loss is made of, or else the rows in `args`.
    """

    def with_means() -> Any:
        with recording_means() as means:
            out = fn()
        if any(mean is None for mean in means):
            raise _ambiguous("has a `global_mean` inside another transformation")
        return out[0] if has_aux else out, (means, out)

    result = differentiate(with_means, var_list, True, scale)
    means, out = result.out[1]
    feeds_loss = result.feeds_loss()[1::2]  # The outputs are the loss, then (mean, weight) pairs.
    weights = [weight for (_, weight), feeds in zip(means, feeds_loss, strict=False) if feeds]
    if len(weights) > 1:
        raise _ambiguous("is made of several `global_mean`s")
    return result._replace(out=out), weights[0] if weights else _rows(args)


def _rows(args: Sequence[Any]) -> int:
    arrays = [x for x in jax.tree.leaves(args, is_handle) if is_array(x) and x.ndim]
    rows = {len(x) for x in arrays if (x.shape, x.dtype) != ((2,), jnp.uint32)}  # Not a raw key.
    if len(rows) > 1:
        raise _ambiguous(f"takes arrays with different numbers of rows, {sorted(rows)}")
    return rows.pop() if rows else 1


def _ambiguous(why: str) -> ValueError:
    return ValueError(
        f"Accumulation needs the weight of each micro-batch, but this loss {why}. Pass `weight=` "
        "to `minimize`: the number of rows or tokens that the loss averages."
    )

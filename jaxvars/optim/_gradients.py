"""The gradients of one update: checking them, and combining them over the replicas."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._api import PerReplica, ReduceOp, Variable, get_strategy
from jaxvars._inner import (
    Arrays,
    Fuser,
    Mark,
    Rows,
    Spec,
    context,
    current_frame,
    handle_for,
    marked,
    resolve,
    stack_of,
)
from jaxvars._support.collectives import COMBINERS
from jaxvars._support.convert import convert, wide, widened
from jaxvars.optim._accumulation import Step
from jaxvars.optim._rows import Plan
from jaxvars.optim._sparse import IndexedSlices


class Gradients:
    """Each variable's gradient, in at least float32: an array, or `Rows` that are worth keeping.

    Args:
        given: For each handle or name, an array, an `IndexedSlices`, or the `Rows` of its lookups.
        aggregation: How to combine a `PerReplica` gradient.
        plan: Is given a variable, the number of its gradient's rows, and whether lookups made it.
    """

    def __init__(
        self,
        given: Mapping[Any, Any],
        aggregation: str,
        plan: Callable[[Variable, int, bool], Plan],
    ) -> None:
        self.variables: dict[str, Variable] = {}
        self._dense: Arrays = {}
        self._sparse: dict[str, tuple[Rows, Plan]] = {}
        #: For each lazy gradient that is now dense, how often each row was touched.
        self._touched: Arrays = {}
        for key, gradient in given.items():
            variable = key if isinstance(key, Variable) else handle_for(key)
            spec, looked_up = _updatable(variable), isinstance(gradient, Rows)
            if spec.name in self.variables:
                raise ValueError(f"There are two gradients for {spec.name!r}. Give their sum.")
            self.variables[spec.name] = variable
            gradient = _one_value(gradient, aggregation)
            if isinstance(gradient, IndexedSlices):
                gradient = Rows.checked(spec, *gradient, context.current().on_indices)
            if isinstance(gradient, Rows):
                self._add_rows(spec, gradient, plan(variable, len(gradient.ids), looked_up))
            else:
                self._dense[spec.name] = _checked_array(spec, gradient)

    def add_zeros(self, variable: Variable) -> None:
        self.variables[variable.name] = variable
        self._dense[variable.name] = jnp.zeros(variable.shape, wide(variable.dtype))

    def combined(self, fuser: Fuser, how: str, scale: jax.Array | None) -> Step:
        """The update, with its gradients divided by `scale` and combined over the replicas."""
        # A table is too large to be fused, so it has its own name as its key.
        joined = fuser.join({**self._dense, **{k: x.values for k, (x, _) in self._sparse.items()}})
        if scale is not None:
            joined = {key: gradient / scale for key, gradient in joined.items()}
        dense = {key: gradient for key, gradient in joined.items() if key not in self._sparse}
        gradients, touched = map(_pushed, over_replicas(how, (dense, self._touched)))
        ids = {}
        for name, (rows, plan) in self._sparse.items():
            length = len(self.variables[name])
            rows = Rows(rows.ids, joined[name]).exchanged(length, how, open_replica_axis())
            rows = marked(Mark.PUSH, name, rows)
            if plan.why_dense is None:
                ids[name], gradients[name] = marked(Mark.ROWS, name, rows.ids), rows.values
                continue
            gradients[name], counts = rows.dense(length, repeats=False)
            if plan.lazy:
                touched[name] = counts
        return Step(gradients, touched, None, ids, {})

    def _add_rows(self, spec: Spec, rows: Rows, plan: Plan) -> None:
        if plan.exchanged:
            self._sparse[spec.name] = rows, plan
            return
        self._dense[spec.name], counts = rows.dense(spec.shape[0])
        if plan.lazy:
            self._touched[spec.name] = counts


def _pushed(arrays: Arrays) -> Arrays:
    return {name: marked(Mark.PUSH, name, array) for name, array in arrays.items()}


def _updatable(variable: Variable) -> Spec:
    frame, spec = resolve(variable)
    if not variable.trainable:
        raise ValueError(
            f"There is a gradient for {spec.name!r}, which is frozen or not trainable. Leave it "
            "out, or declare it with trainable=True."
        )
    if spec.placement.per_replica and frame.axis is None:
        raise ValueError(f"Each replica has its own {spec.name!r}: update it in `strategy.run`.")
    return spec


def _one_value(gradient: Any, aggregation: str) -> Any:
    if not isinstance(gradient, PerReplica):
        return gradient
    if (stack := stack_of(gradient)) is not None:
        return COMBINERS[ReduceOp(aggregation)].stacked(widened(stack), 0)
    return get_strategy().reduce(aggregation, jax.tree.map(widened, gradient))


def _checked_array(spec: Spec, gradient: Any) -> jax.Array:
    array = convert(gradient, wide(spec.dtype), spec.name, cast=True)
    if array.shape != spec.shape:
        raise ValueError(
            f"The gradient for {spec.name!r} has shape {array.shape}, but the variable has shape "
            f"{spec.shape}."
        )
    return array


def open_replica_axis() -> str | None:
    """The axis over which gradients are still to be combined, if there is one."""
    return None if context.current().merging else current_frame().axis


def replica_count() -> int:
    """The number of replicas whose gradients are still to be combined."""
    axis = open_replica_axis()
    return 1 if axis is None else lax.axis_size(axis)


def over_replicas(how: str, tree: Any) -> Any:
    axis = open_replica_axis()
    return tree if axis is None or how == "none" else COMBINERS[how].mapped(tree, axis)

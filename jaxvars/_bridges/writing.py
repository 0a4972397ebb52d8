"""Assigning the values that a Flax module changed to their variables."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._bridges.model import not_one_array
from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.specs.spec import Aggregation, Synchronization
from jaxvars._core.state.fusing import Fuser
from jaxvars._core.variables.variable import Variable, spec_of
from jaxvars._support.collectives import COMBINERS
from jaxvars._support.convert import is_key, wide


def write_back(changes: Iterable[tuple[Any, Any]]) -> None:
    """Assign what a module changed. Its averaged statistics share one collective."""
    axis, averaged, values = current_frame().axis, [], {}
    for variable, value in changes:
        if value is None or isinstance(value, Mapping):
            raise not_one_array(variable.name)
        value = jnp.asarray(value)
        _check_fits(variable, value)
        if (
            axis is not None
            and isinstance(variable, Variable)
            and variable.aggregation is Aggregation.MEAN
            and variable.synchronization is Synchronization.ON_WRITE
        ):
            averaged.append(variable)
            # The mean is rounded to the variable's dtype once, after the replicas are summed.
            values[variable.name] = value.astype(wide(variable.dtype))
        else:
            variable.assign(jnp.asarray(value, variable.dtype))
    if axis is not None and averaged:
        fuser = Fuser(map(spec_of, averaged))
        means = fuser.split(COMBINERS["mean"].mapped(fuser.join(values), axis))
        with context.scope("batch statistics", merging=True):
            for variable in averaged:
                variable.assign(means[variable.name].astype(variable.dtype))


def _check_fits(variable: Any, value: jax.Array) -> None:
    """Flax lets a write change a variable's shape and dtype. A jaxvars variable keeps both."""
    name, dtype = variable.name, variable.dtype
    if value.shape != variable.shape:
        raise ValueError(
            f"The module gave {name!r} a value of shape {value.shape}, but a variable keeps the "
            f"shape that it starts with, {variable.shape}. Start it at its full size."
        )
    if value.dtype == dtype or is_key(dtype) or is_key(value.dtype):
        return
    problem = f"The module gave {name!r} a {value.dtype} value, but it holds {dtype} values"
    fix = (
        f"Start it as {value.dtype} (in a layer, that may be `param_dtype`), or convert the value "
        "with `.astype(...)` if that is intended."
    )
    for kind in (jnp.complexfloating, jnp.inexact):
        if jnp.issubdtype(value.dtype, kind) and not jnp.issubdtype(dtype, kind):
            raise TypeError(f"{problem}, so part of it would be cut off. {fix}")
    # A weakly typed value, such as a Python number, has no width of its own.
    if not (jax.typeof(value).weak_type or _holds(dtype, value.dtype)):
        raise TypeError(
            f"{problem}, so small updates would be lost, where plain Flax would widen the "
            f"variable. {fix}"
        )


def _holds(dtype: Any, other: Any) -> bool:
    """Whether JAX would compute in `dtype`, given values of both."""
    try:
        return jnp.promote_types(dtype, other) == dtype
    except ValueError:  # The 8-bit floats are never promoted.
        return False

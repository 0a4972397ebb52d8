"""This replica's copy of a variable, for code that has combined the replicas' values itself."""

import jax
import jax.numpy as jnp

from jaxvars._core.specs.operations import Write
from jaxvars._core.variables.variable import Variable, check_writable, resolve
from jaxvars._support.errors import user_line


def read_copy(variable: Variable) -> jax.Array:
    """This replica's copy."""
    frame, spec = resolve(variable)
    return frame.get(spec.name)


def write_copy(variable: Variable, value: jax.Array) -> None:
    """Replace this replica's copy, whatever the variable's aggregation."""
    frame, spec = resolve(variable)
    if jnp.shape(value) != spec.shape:
        raise ValueError(
            f"The update would change the shape of {spec.name!r} from {spec.shape} to "
            f"{jnp.shape(value)}. A constraint or an Optax rule must keep shapes."
        )
    check_writable(frame, spec)
    frame.put(spec.name, jnp.asarray(value, spec.dtype), user_line())


def write_rows(variable: Variable, ids: jax.Array, rows: jax.Array) -> None:
    """Like `write_copy`, for distinct rows. An id out of range is left out."""
    frame, spec = resolve(variable)
    check_writable(frame, spec)
    frame.write(spec.name, Write("scatter_update", (ids, rows.astype(spec.dtype)), distinct=True))

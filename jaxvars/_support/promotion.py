"""JAX's flags that forbid implicit promotion are for the user's arithmetic, not for jaxvars'."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """A context, or a decorator, in which dtypes and ranks promote as they do by default."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield

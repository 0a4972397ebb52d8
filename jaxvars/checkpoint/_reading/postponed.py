"""A constant that is not made until a program that needs it is compiled or run.

A trace holds on to its constants, and JAX caches traces. So a weight that is read from a file under
`jax.eval_shape` would cost its loading, and then stay on the device.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

_postponed_p = core.Primitive("jaxvars_postponed")


def postponed(make: Callable[[], np.ndarray], shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """What `make` returns, which is an array of this shape and dtype."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return _postponed_p.bind(make=make, aval=jax.core.ShapedArray(shape, dtype))


def _literal(*, make: Callable[[], np.ndarray], aval: Any) -> jax.Array:
    """A callback would keep it out of the program, but cannot be partitioned or exported."""
    return jax.lax.optimization_barrier(make())  # Or XLA computes with it, slowly, as it compiles.


_postponed_p.def_impl(lambda *, make, aval: jnp.asarray(make()))
_postponed_p.def_abstract_eval(lambda *, make, aval: aval)
mlir.register_lowering(_postponed_p, mlir.lower_fun(_literal, multiple_results=False))

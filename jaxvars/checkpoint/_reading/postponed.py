"""A constant that is not made until a program that needs it is compiled or run.

A trace holds on to its constants, and JAX caches traces. So a weight that is read from a file under
`jax.eval_shape` would cost its loading, and then stay on the device.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

_postponed_p = core.Primitive("jaxvars_postponed")


def postponed(make: Callable[[], Any], shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """What `make` returns, which is a concrete array of this shape and dtype."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return _postponed_p.bind(make=make, aval=jax.core.ShapedArray(shape, dtype))


def _made(*, make: Callable[[], Any], aval: Any) -> jax.Array:
    return jnp.asarray(make())


_postponed_p.def_impl(_made)
_postponed_p.def_abstract_eval(lambda *, make, aval: aval)
mlir.register_lowering(_postponed_p, mlir.lower_fun(_made, multiple_results=False))

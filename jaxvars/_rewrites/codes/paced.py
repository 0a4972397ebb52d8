"""`paced`: a product that expands its weight only when its input has arrived.

An expansion depends on nothing but the codes. So XLA would run those of all layers first, and a
gradient would keep each one. This call is linear in its input, and its transpose is such a call
too, so a gradient keeps only the codes. When it is compiled, they seem to depend on the input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxvars._ir import walk

#: Stands for its `jaxpr`, which takes the words and the input.
paced_p = core.Primitive("jaxvars_paced")


def paced(fn: Callable[[jax.Array, jax.Array], jax.Array], words: Any, x: Any) -> jax.Array:
    """`fn(words, x)`, which must be linear in `x`, and close over no traced value."""
    return paced_p.bind(words, x, jaxpr=jax.make_jaxpr(fn)(words, x))


def _run(jaxpr: core.ClosedJaxpr, words: Any, x: Any) -> jax.Array:
    return core.jaxpr_as_fun(jaxpr)(words, x)[0]


def _run_late(words: jax.Array, x: jax.Array, *, jaxpr: core.ClosedJaxpr) -> jax.Array:
    if jax.__version_info__ >= (0, 12) or walk.is_explicitly_sharded(jax.typeof(x)):
        return _run(jaxpr, *lax.optimization_barrier((words, x)))
    # On a CPU, an older XLA drops a barrier before it orders the operations.
    first = x[(slice(1),) * x.ndim].real.astype(jnp.float32).sum()
    never = (first < 0) & (first > 0)
    return _run(jaxpr, lax.select(never, jnp.zeros_like(words), words), x)


def _transpose(cotangent: Any, words: Any, x: Any, *, jaxpr: core.ClosedJaxpr) -> Sequence[Any]:
    if isinstance(cotangent, ad.Zero):
        return None, None

    def transposed(words: jax.Array, cotangent: jax.Array) -> jax.Array:
        return jax.linear_transpose(lambda x: _run(jaxpr, words, x), x.aval)(cotangent)[0]

    return None, paced(transposed, words, cotangent)


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, jaxpr: core.ClosedJaxpr) -> Any:
    return paced(jax.vmap(lambda words, x: _run(jaxpr, words, x), tuple(axes)), *operands), 0


paced_p.def_impl(lambda words, x, jaxpr: _run(jaxpr, words, x))
paced_p.def_effectful_abstract_eval(lambda words, x, jaxpr: (*jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(paced_p, mlir.lower_fun(_run_late, multiple_results=False))
ad.defjvp(paced_p, None, lambda tangent, words, x, jaxpr: paced_p.bind(words, tangent, jaxpr=jaxpr))
ad.primitive_transposes[paced_p] = _transpose
batching.primitive_batchers[paced_p] = _batch

"""Markers: the primitives that a creator binds where it wants a lazy value.

Each lasts until the end of its trace. One evaluation serves them all, so their values can nest.
"""

from typing import Any

import jax
from jax.extend import core
from jax.sharding import PartitionSpec

from jaxvars._ir import walk
from jaxvars._ir.interpret import interpret
from jaxvars._ir.lazy import Rules, materialized
from jaxvars._rewrites.codes.quantized import Quantized
from jaxvars._rewrites.low_rank import LowRank, is_precise

#: Stands for `LowRank(*operands, **params).materialize()`.
low_rank_p = core.Primitive("jaxvars_low_rank")
low_rank_p.def_abstract_eval(lambda base, a, b, name, observers: base)


def _low_rank(eqn: core.JaxprEqn, base: Any, a: Any, b: Any) -> Any:
    """The factors stay apart unless the sum's rounding matters, or its type has a sharding."""
    parts = LowRank(base, materialized(a), materialized(b), **eqn.params)
    type_ = walk.aval(eqn.outvars[0])
    if is_precise(type_.dtype) and not walk.is_explicitly_sharded(type_):
        return parts
    return parts.materialize()


#: Stands for `coding.decode(words)`.
quantized_p = core.Primitive("jaxvars_quantized")
quantized_p.def_abstract_eval(
    lambda words, coding, **_: words.update(
        shape=coding.plain_shape(words.shape),
        dtype=coding.dtype,
        sharding=words.sharding.update(spec=PartitionSpec()),
    )
)


def _quantized(eqn: core.JaxprEqn, words: jax.Array) -> Quantized:
    return Quantized.of(words, **eqn.params)


MARKERS: Rules = {low_rank_p.name: _low_rank, quantized_p.name: _quantized}


def without_markers(trace: core.ClosedJaxpr, axis_env: Any) -> core.ClosedJaxpr:
    """`trace`, in which the lazy values have gone as far as they can."""
    if not any(eqn.primitive.name in MARKERS for eqn in trace.eqns):
        return trace
    body = walk.Body(trace.jaxpr, trace.consts, ())
    run = jax.make_jaxpr(lambda *inputs: interpret(body, inputs, MARKERS), axis_env=axis_env)
    with jax.numpy_dtype_promotion("standard"):  # The parts of a value may differ in dtype.
        return run(*trace.in_avals)

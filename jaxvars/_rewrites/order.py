"""The order of the passes.

1. While a function is staged, `watching` and `custom_rules` give custom derivatives what their
   rules close over.
2. At the end of each staged trace, the markers in `MARKERS` become lazy values.
3. Just before a gradient is taken, `rows` turns the lookups of a table into taps.
4. Just after it, `wide_sums` widens the sums that differentiation has made.
5. Under `strategy.run`, `_distribute.sharding` moves the step onto shards, and guards it against
   XLA's partitioning. Outside it, `extremes` does that before a step with split inputs compiles.
"""

from typing import Any

import jax
from jax.extend import core

from jaxvars._ir import walk
from jaxvars._ir.interpret import interpret
from jaxvars._ir.lazy import Rules
from jaxvars._rewrites import low_rank

#: The primitives that make lazy values. One evaluation serves them all, so their values can nest.
MARKERS: Rules = {**low_rank.MARKERS}


def without_markers(trace: core.ClosedJaxpr, axis_env: Any) -> core.ClosedJaxpr:
    """`trace`, in which the lazy values have gone as far as they can."""
    if not any(eqn.primitive.name in MARKERS for eqn in trace.eqns):
        return trace
    body = walk.Body(trace.jaxpr, trace.consts, ())
    run = jax.make_jaxpr(lambda *inputs: interpret(body, inputs, MARKERS), axis_env=axis_env)
    with jax.numpy_dtype_promotion("standard"):  # The parts of a value may differ in dtype.
        return run(*trace.in_avals)

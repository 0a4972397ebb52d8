"""What can be told of a user's model from its trace, without running it."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

import jaxvars._api as jv
from jaxvars._ir.walk import all_equations

#: A number of rows that marks the batch's axis through any reshape: a prime, and no layer's width.
_MARKED_ROWS = 7919


def sums_over_rows(model: Callable[[jax.Array], Any], example: Any) -> bool:
    """Whether `model` adds up values from different rows of a batch of rows like `example`."""
    batch = jax.ShapeDtypeStruct((_MARKED_ROWS, *example.shape[1:]), example.dtype)
    in_replica = _trace(lambda x: jv.get_strategy().run(model, (x,)), batch)
    return any(_terms(eqn) % _MARKED_ROWS == 0 for eqn in all_equations(in_replica.jaxpr))


def _trace(fn: Callable[[jax.Array], Any], batch: Any) -> core.ClosedJaxpr:
    pure = jv.transform(fn)
    return jax.make_jaxpr(pure.apply)(jax.eval_shape(pure.init, jax.random.key(0), batch), batch)


def _terms(eqn: core.JaxprEqn) -> int:
    """How many terms each sum that `eqn` computes has, or 1 if it computes none."""
    if eqn.primitive.name == "reduce_sum":
        axes = eqn.params["axes"]
    elif eqn.primitive.name == "dot_general":
        (axes, _), _ = eqn.params["dimension_numbers"]
    else:
        return 1
    operand: Any = eqn.invars[0].aval
    return math.prod(operand.shape[axis] for axis in axes) or 1

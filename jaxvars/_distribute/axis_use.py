"""What an equation does with the axis of the replicas, and whether they compute it alike."""

import functools
import re

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxvars._ir.primitives import SCATTERS
from jaxvars._ir.walk import aval, bind, may_repeat


def names_axis(eqn: core.JaxprEqn, axis: str) -> bool:
    """Whether `eqn` is itself a collective over `axis`, or asks for its index."""
    named = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    return axis in named if isinstance(named, tuple | list) else named == axis


def is_unordered(eqn: core.JaxprEqn) -> bool:
    """Whether an accelerator may combine the elements that `eqn` scatters in any order."""
    name = eqn.primitive.name
    if name not in {*SCATTERS, "select_and_scatter_add"} - {"scatter-min", "scatter-max"}:
        return False
    if name in SCATTERS and not may_repeat(eqn):
        return False
    # Integers add up to the same in any order, but of several plain updates any one may win.
    return name == "scatter" or jnp.issubdtype(aval(eqn.outvars[0]).dtype, jnp.inexact)


_COLLECTIVE = re.compile(r"stablehlo\.(all_|collective_|reduce_scatter|send|recv)")
_REPLICA_ID = re.compile(r"stablehlo\.(partition|replica)_id")


def hidden_use_of_axis(eqn: core.JaxprEqn, axis: str) -> str | None:
    """For an unknown primitive with no body: "collective", "index", or None if it shows neither.

    It may declare its use of the axis as an effect. If it does not, its lowering tells.
    """
    if any(getattr(effect, "name", None) == axis for effect in eqn.effects):
        return "collective"
    mesh, whole = AbstractMesh((2,), (axis,), (AxisType.Auto,)), PartitionSpec()
    run = functools.partial(bind, eqn)
    mapped = jax.shard_map(run, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    try:
        operands = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(aval, eqn.invars)]
        with jax.core.eval_context(), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            traced = jax.jit(mapped).trace(*operands)
            text = traced.lower(lowering_platforms=(jax.default_backend(),)).as_text()
    except Exception:  # It is doubted all the same.
        return None
    if _COLLECTIVE.search(text):
        return "collective"
    return "index" if _REPLICA_ID.search(text) else None

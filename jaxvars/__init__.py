"""TensorFlow's model of state for JAX: named variables that declare how they synchronise."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxvars import checkpoint, creators, debug, export, metrics, optim, recipes
from jaxvars._core.control_flow import cond, remat, vmap
from jaxvars._core.declare import get_variable, variable
from jaxvars._core.function import function
from jaxvars._core.grad import grad, value_and_grad
from jaxvars._core.keys import next_key
from jaxvars._core.lookup import collection, eval_step, global_step
from jaxvars._core.loops import scan, while_loop
from jaxvars._core.modes import Aggregation, ReduceOp, Synchronization
from jaxvars._core.recording import record
from jaxvars._core.scopes import (
    init_scope,
    name_scope,
    template,
    variable_creator_scope,
    variable_scope,
    with_creator,
)
from jaxvars._core.state import State
from jaxvars._core.store import Store
from jaxvars._core.variable import Variable
from jaxvars._distribute.mirrored import MirroredStrategy
from jaxvars._distribute.own_axis import transform
from jaxvars._distribute.replica import get_replica_context, global_mean
from jaxvars._distribute.strategy import get_strategy
from jaxvars._distribute.values import PerReplica
from jaxvars._flax import from_flax
from jaxvars.optim._sparse import IndexedSlices

if TYPE_CHECKING:
    from jaxvars import train as train

__version__ = "0.1.0"

__all__ = [
    "Aggregation",
    "IndexedSlices",
    "MirroredStrategy",
    "PerReplica",
    "ReduceOp",
    "State",
    "Store",
    "Synchronization",
    "Variable",
    "checkpoint",
    "collection",
    "cond",
    "creators",
    "debug",
    "eval_step",
    "export",
    "from_flax",
    "function",
    "get_replica_context",
    "get_strategy",
    "get_variable",
    "global_mean",
    "global_step",
    "grad",
    "init_scope",
    "metrics",
    "name_scope",
    "next_key",
    "optim",
    "recipes",
    "record",
    "remat",
    "scan",
    "template",
    "transform",
    "value_and_grad",
    "variable",
    "variable_creator_scope",
    "variable_scope",
    "vmap",
    "while_loop",
    "with_creator",
]


def __getattr__(name: str) -> Any:
    if name == "train":  # On first use, since most programs need none of what it imports.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

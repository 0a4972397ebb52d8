"""TensorFlow's model of state for JAX: named variables that declare how they synchronise."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxvars import checkpoint, creators, debug, export, metrics, optim, recipes
from jaxvars._api import *
from jaxvars._bridges import from_flax
from jaxvars._bridges.pytree import from_pytree, to_pytree
from jaxvars._servers.cluster import ParameterServers
from jaxvars._version import __version__ as __version__
from jaxvars.optim._sparse import IndexedSlices

if TYPE_CHECKING:
    from jaxvars import train as train

__all__ = [
    "Aggregation",
    "IndexedSlices",
    "MirroredStrategy",
    "ParameterServers",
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
    "from_pytree",
    "function",
    "get_replica_context",
    "get_strategy",
    "get_variable",
    "get_variable_scope",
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
    "regularization_loss",
    "remat",
    "scan",
    "scan_layers",
    "template",
    "to_pytree",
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

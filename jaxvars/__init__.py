"""TensorFlow's model of state for JAX: named variables that declare how they synchronise."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxvars._version import __version__ as __version__

if TYPE_CHECKING:
    from jaxvars import checkpoint, creators, debug, export, metrics, optim, recipes
    from jaxvars import train as train
    from jaxvars._api import *
    from jaxvars._bridges import from_flax
    from jaxvars._bridges.pytree import from_pytree, to_pytree
    from jaxvars._servers.cluster import ParameterServers
    from jaxvars.optim._sparse import IndexedSlices

__all__ = [
    "Aggregation",
    "IndexedSlices",
    "MirroredStrategy",
    "Owner",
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
    "copy_scope",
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
    "limit_memory",
    "metrics",
    "name_scope",
    "next_key",
    "optim",
    "recipes",
    "record",
    "regularization_loss",
    "remat",
    "run_scoped",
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

_MODULES = ("checkpoint", "creators", "debug", "export", "metrics", "optim", "recipes", "train")
#: Where the names are that are neither modules nor in `_api`.
_HOMES = {
    "IndexedSlices": "optim._sparse",
    "ParameterServers": "_servers.cluster",
    "from_flax": "_bridges",
    "from_pytree": "_bridges.pytree",
    "to_pytree": "_bridges.pytree",
}


def __getattr__(name: str) -> Any:
    """Import a name on its first use, so that `jaxvars --help` does not wait for JAX."""
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module(f"{__name__}.{_HOMES.get(name, '_api')}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})

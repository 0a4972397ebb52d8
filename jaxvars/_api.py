"""The public names of `_core` and `_distribute`.

A module that is written as a user's would be does `import jaxvars._api as jv`. It cannot import
`jaxvars` itself, which imports that module in turn.
"""

from jaxvars._core.frames.store import Store
from jaxvars._core.specs.spec import Aggregation, ReduceOp, Synchronization
from jaxvars._core.state.state import State
from jaxvars._core.transforms.control_flow import cond, remat
from jaxvars._core.transforms.function import function
from jaxvars._core.transforms.grad import grad, record, value_and_grad
from jaxvars._core.transforms.lanes import vmap
from jaxvars._core.transforms.layers import scan_layers
from jaxvars._core.transforms.limiting import limit_memory
from jaxvars._core.transforms.loops import scan, while_loop
from jaxvars._core.transforms.scoped import run_scoped
from jaxvars._core.variables.copying import copy_scope
from jaxvars._core.variables.declare import get_variable, variable
from jaxvars._core.variables.keys import next_key
from jaxvars._core.variables.lookup import collection, eval_step, global_step, regularization_loss
from jaxvars._core.variables.owners import Owner
from jaxvars._core.variables.scopes import (
    get_variable_scope,
    init_scope,
    name_scope,
    template,
    variable_creator_scope,
    variable_scope,
    with_creator,
)
from jaxvars._core.variables.variable import Variable
from jaxvars._distribute.mirrored import MirroredStrategy
from jaxvars._distribute.own_axis import transform
from jaxvars._distribute.replica import get_replica_context, global_mean
from jaxvars._distribute.strategy import get_strategy
from jaxvars._distribute.values import PerReplica

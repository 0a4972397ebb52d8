"""What optimizers, metrics, creators and debugging need of the core, beyond the names in `_api`.

They import nothing else from `_core`, `_distribute`, `_rewrites` or `_ir`. `_core/__init__.py` has
the vocabulary. Before adding a name here, see whether the code that wants it belongs in the core.
"""

# isort: off

# Where code runs: the open scopes, and the frame that has the values.
from jaxvars._core.frames import context
from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.frame import Frame, Search
from jaxvars._core.frames.staging import stage

# Declaring and finding variables, and what a creator may return in their place.
from jaxvars._core.frames.context import Creator
from jaxvars._core.specs.start import Start
from jaxvars._core.variables.declare import library_variable
from jaxvars._core.variables.derived import Derived, Held
from jaxvars._core.variables.lookup import exists, handle_for
from jaxvars._core.variables.starts import starts_of

# What a variable is, and where it lies.
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.specs.adapters import Factor, Whole
from jaxvars._core.specs.placement import model_size, replica_axis
from jaxvars._core.specs.spec import WEIGHED_BY_ROWS, Spec, is_on_read, is_statistic
from jaxvars._core.state.blocks import is_small
from jaxvars._core.state.layout import mesh_of
from jaxvars._core.variables.variable import resolve, spec_of
from jaxvars._rewrites.codes.coding import Coding
from jaxvars._rewrites.codes.slots import SLOT_LEVELS

# Values as they are stored, with no aggregation: in a frame, and in a `State`.
from jaxvars._core.variables.copies import read_copy, write_copy, write_rows
from jaxvars._core.state.state import layout_of, spec_in, stored_in

# Taking gradients, whole or as the rows of a table.
from jaxvars._core.specs.operations import add_in_order
from jaxvars._core.specs.rows import Rows
from jaxvars._core.transforms.grad import Differentiated, VarList, check_loss, differentiate
from jaxvars._core.transforms.row_gradients import Use
from jaxvars._ir.axes import take_rows
from jaxvars._rewrites.order import with_wide_sums

# Combining them over replicas, or pushing them to parameter servers.
from jaxvars._core.frames.current import recording_means
from jaxvars._core.frames.marks import Mark, marked
from jaxvars._core.state.fusing import Arrays, Fuser
from jaxvars._distribute.replica import row_weights
from jaxvars._distribute.sharding.hints import needed_in_shards
from jaxvars._distribute.summed import as_shares, forget_losses, with_shares
from jaxvars._distribute.values import stack_of

# Reporting on a step.
from jaxvars._core.state.display import aligned
from jaxvars._core.state.state import as_if_placed
from jaxvars._core.transforms.indices import watch_indices
from jaxvars._core.transforms.transform import Transformed
from jaxvars._ir.reasons import Reason, Saving, listening

"""When each pass runs, in the order in which a step meets them.

The layers above start a pass only through the names here.
"""

# isort: off

# 1. While a function is staged (`frames/staging.py`), custom derivatives are given what their
#    rules close over.
from jaxvars._rewrites.watching import watching_rules

# 2. At the end of each staged trace, markers become lazy values, those of `low_rank` and `codes`.
from jaxvars._rewrites.markers import quantized_p, without_markers

# 3. On the staged trace of a function under `limit_memory` (`transforms/limiting.py`), oversized
#    values are put in blocks, and others are recomputed.
from jaxvars._rewrites.memory.planning import fitted
from jaxvars._rewrites.memory.trained import with_whole_gradients

# 4. Just before a gradient is taken (`transforms/row_gradients.py`), the lookups of a table become
#    taps. Parameter servers and `check_indices` find the lookups of a whole step in the same way.
from jaxvars._rewrites import rows

# 5. Just after it (`transforms/grad.py`), the sums that differentiation has made are widened. For
#    a `record`, which others differentiate, the reads are widened beforehand. With an older
#    XLA, recomputations are also made to wait for their cotangents.
from jaxvars._rewrites.memory.delaying import recomputes_too_early, with_late_recomputation
from jaxvars._rewrites.wide_sums import sums_in_half, with_wide_reads, with_wide_sums

# 6. At the end of `strategy.run`, `_distribute/sharding` moves the step onto shards, and then
#    guards it against XLA's partitioning. Those two passes need variables, so they lie above. The
#    guard applies this one to each equation.
from jaxvars._rewrites.extremes import keeping_nan

# 7. Outside `run`, maxima over split arrays keep their NaNs: in a store's step before it compiles
#    (`frames/executable.py`), and while `apply` or an eager `max` runs.
from jaxvars._rewrites.extremes import nans_kept, with_nans_kept

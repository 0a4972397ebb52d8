"""Wrappers that look inside compiled steps. A step that is not wrapped pays nothing for them.

Each wraps a function that runs in a replica, or one that calls `strategy.run`. None adds a
variable, so the wrapped step takes the same state. `match` selects variables as for creators.
"""

from jaxvars.debug._checks import check_finite, check_mirrored
from jaxvars.debug._diff import diff
from jaxvars.debug._indices import check_indices
from jaxvars.debug._paths import UpdatePath, update_paths
from jaxvars.debug._plan import Plan, plan
from jaxvars.debug._watch import watch

__all__ = [
    "Plan",
    "UpdatePath",
    "check_finite",
    "check_indices",
    "check_mirrored",
    "diff",
    "plan",
    "update_paths",
    "watch",
]

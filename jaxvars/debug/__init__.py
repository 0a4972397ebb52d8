"""Wrappers that look inside compiled steps. A step that is not wrapped pays nothing for them.

Each wraps a function that runs in a replica, or one that calls `strategy.run`. None adds a
variable, so the wrapped step takes the same state. `match` selects variables as for creators.
"""

from jaxvars.debug._checks import check_finite, check_indices, check_mirrored
from jaxvars.debug._diff import diff
from jaxvars.debug._watch import watch

__all__ = ["check_finite", "check_indices", "check_mirrored", "diff", "watch"]

"""Starting a run from another's weights."""

from jaxvars._command.runs.warm_start.selectors import check_selectors
from jaxvars._command.runs.warm_start.start import Start

__all__ = ["Start", "check_selectors"]

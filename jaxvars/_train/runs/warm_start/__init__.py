"""Starting a run from another's weights."""

from jaxvars._train.runs.warm_start.start import Start

__all__ = ["Start"]

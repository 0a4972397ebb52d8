"""Helpers that make an error point at the user's code."""

import contextlib
import os
import sys
from pathlib import Path
from types import FrameType

import jax
from jax.extend import source_info_util

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(jax.__file__) + os.sep, contextlib.__file__)

# JAX's own messages and source maps then name the user's line, not ours.
source_info_util.register_exclusion(_PACKAGE)


def user_line() -> str:
    """The innermost `file:line` on the stack that belongs to neither jaxvars nor JAX."""
    frame = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_frame() -> FrameType:
    return sys._getframe(library_depth() - 1)


def library_depth() -> int:
    """The `stacklevel` at which a warning from the caller names the user's line."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, depth = frame.f_back, depth + 1
    return depth

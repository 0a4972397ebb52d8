"""What JAX is doing around the running code."""

import contextlib
from collections.abc import Iterator

import jax
from jax.extend.core import get_opaque_trace_state
from jax.extend.source_info_util import current_name_stack

with jax.core.eval_context():
    #: The trace state of plain Python, outside every JAX transformation.
    UNTRACED = get_opaque_trace_state()


def is_untraced() -> bool:
    return get_opaque_trace_state() == UNTRACED


def in_backward_pass() -> bool:
    """Whether a custom derivative's backward function is running, which eager JAX does not trace.

    JAX shows this only in the names that it gives to operations. A test pins the name.
    """
    names = current_name_stack()
    return bool(names) and "transpose(" in str(names)


@contextlib.contextmanager
def outside_traces() -> Iterator[None]:
    """Computes at once, and on no mesh, even while a function is being traced."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield

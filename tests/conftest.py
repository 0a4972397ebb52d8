"""Fixtures. They import the helpers late, since that starts JAX, whose devices options choose."""

import contextlib
import functools
import os
import tempfile

import jax
import jax.numpy as jnp
import pytest


def pytest_configure(config):
    # A run is signed with a secret that lies in the user's folder for state.
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ["XDG_STATE_HOME"] = folder.name


@pytest.fixture(params=["function", "apply", "jit"])
def runner(request, store):
    """Wraps a function to run under `jv.function`, a bare `apply`, or a donating `jit(apply)`."""
    from tests.helpers import Runner

    return functools.partial(Runner, request.param, store=store)


@pytest.fixture
def strategy():
    from tests.helpers import mirrored

    return mirrored(4)


@pytest.fixture(params=[1, 4])
def run(request, tmp_path):
    from tests.runs import Run

    return Run(request.param, tmp_path)


@pytest.fixture
def no_error_left_behind():
    """JAX keeps a failed callback's error, and raises it again from the next barrier."""
    from tests.helpers import mirrored

    yield
    with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
        jax.effects_barrier()
    # A step that succeeds replaces what is kept for its devices. In JAX 0.10 it needs an output.
    mirrored(4).run(lambda: (jax.debug.callback(lambda: None), jnp.ones(())))
    jax.effects_barrier()

"""Fixtures. They import the helpers late, since that starts JAX, whose devices options choose."""

import functools

import pytest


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

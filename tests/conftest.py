import functools

import pytest

from tests.helpers import Runner, mirrored


@pytest.fixture(params=["function", "apply", "jit"])
def runner(request, store):
    """Wraps a function to run under `jv.function`, a bare `apply`, or a donating `jit(apply)`."""
    return functools.partial(Runner, request.param, store=store)


@pytest.fixture
def strategy():
    return mirrored(4)

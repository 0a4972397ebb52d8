import pytest


@pytest.fixture(params=[1, 4])
def run(request, tmp_path):
    from tests.algorithms.runs import Run  # Late, since it starts JAX.

    return Run(request.param, tmp_path)

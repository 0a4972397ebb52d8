"""Set-up shared by the tests and the docstring examples."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from jaxvars._core import packing

# Real collectives need several devices, which only the CPU backend always has.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption("--no-packing", action="store_true", help="give each variable its own array")


def pytest_configure(config):
    if config.getoption("--no-packing"):
        packing.LIMIT = -1


@pytest.fixture(autouse=True)
def store(doctest_namespace):
    """Every test runs in a store of its own."""
    doctest_namespace.update(jax=jax, jnp=jnp, jv=jv, np=np, optax=optax)
    with jv.Store() as fresh:
        yield fresh

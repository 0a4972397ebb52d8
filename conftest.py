"""Set-up shared by the tests and the docstring examples."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from jaxvars._core.state import blocks


def pytest_addoption(parser):
    parser.addoption("--no-packing", action="store_true", help="give each variable its own array")
    parser.addoption("--programs", type=int, default=12, help="how many random programs to train")
    parser.addoption(
        "--upgrade-flags", action="store_true", help="turn on what JAX plans to make its defaults"
    )
    parser.addoption(
        "--accelerator",
        action="store_true",
        help="run on this machine's GPUs or TPUs, and skip tests that need more than it has",
    )


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and the tests that send one would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The command would fill the user's cache, and later runs would skip their compilations.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    jax.config.update("jax_enable_compilation_cache", False)
    if config.getoption("--no-packing"):
        blocks.LIMIT = -1
    if config.getoption("--upgrade-flags"):
        for flag in {"jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"} & set(jax.config.values):
            jax.config.update(flag, True)
    if not config.getoption("--accelerator"):
        # Real collectives need several devices, which only the CPU backend always has.
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 4)
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the device.
    # The expected values are float32's. By default, an accelerator multiplies with fewer bits.
    jax.config.update("jax_default_matmul_precision", "highest")
    if jax.default_backend() == "cpu":
        raise pytest.UsageError("--accelerator was given, but JAX finds no GPU or TPU.")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    firsts = {}
    for item in items:
        test = item.nodeid.partition("[")[0]
        if item.get_closest_marker("slow_after_first") and firsts.setdefault(test, item) != item:
            item.add_marker("slow")


def pytest_report_header():
    return f"JAX {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}"


@pytest.hookimpl(tryfirst=True)  # Before any fixture compiles something.
def pytest_runtest_setup(item):
    # Most of a quick test's time is compilation, and its programs are too small to optimise.
    is_quick = not any(map(item.get_closest_marker, ("slow", "optimized")))
    is_quick &= not item.config.getoption("--accelerator")
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_quick)  # For the command.
    jax.config.update("jax_disable_most_optimizations", is_quick)
    examples = item.dtest.docstring if isinstance(item, pytest.DoctestItem) else ""
    if "jax.devices()[:2]" in examples and jax.device_count() < 2:
        pytest.skip("needs 2 devices")


@pytest.fixture(autouse=True)
def store(doctest_namespace):
    """Every test runs in a store of its own."""
    doctest_namespace.update(jax=jax, jnp=jnp, jv=jv, np=np, optax=optax)
    with jv.Store() as fresh:
        yield fresh

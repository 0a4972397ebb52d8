"""Set-up shared by the tests and the docstring examples."""

import gc
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from jaxvars._core.state import blocks

XLA_FLAGS = os.environ.get("XLA_FLAGS", "")


def choose_compiler(optimized):
    """Compile as users do, or quickly. The processes that a test starts do the same."""
    if jax.config.values["jax_disable_most_optimizations"] == optimized:
        jax.clear_caches()  # The other compiler's programs round differently.
    jax.config.update("jax_disable_most_optimizations", not optimized)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not optimized)
    flags = [
        "--xla_flags_reset=true",  # Otherwise XLA would read its flags only once.
        f"--xla_cpu_parallel_codegen_split_count={32 if optimized else 1}",
    ]
    if jax.__version_info__ < (0, 11):  # It still has an older, much quicker code generator.
        flags.append(f"--xla_cpu_use_fusion_emitters={str(optimized).lower()}")
    os.environ["XLA_FLAGS"] = " ".join([XLA_FLAGS, *flags])  # A flag's last value counts.


def is_optimized(item):
    return item.get_closest_marker("optimized") is not None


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
    gc.set_threshold(50_000)  # Tracing makes many objects, and few of them are in cycles.
    if config.getoption("--no-packing"):
        blocks.LIMIT = -1
    if config.getoption("--upgrade-flags"):
        for flag in {"jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"} & set(jax.config.values):
            jax.config.update(flag, True)
    if not config.getoption("--accelerator"):
        # Real collectives need several devices, which only the CPU backend always has.
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 4)
        choose_compiler(optimized=False)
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
    items.sort(key=is_optimized, reverse=True)  # So that a process changes its compiler once.


def pytest_collection_finish():
    gc.freeze()  # So that no later collection goes over the imported modules.


def pytest_report_header():
    return f"JAX {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}"


@pytest.hookimpl(tryfirst=True)  # Before any fixture compiles something.
def pytest_runtest_setup(item):
    # Most of a test's time is compilation, and its programs are too small to optimise.
    if not item.config.getoption("--accelerator"):
        choose_compiler(is_optimized(item))
    examples = item.dtest.docstring if isinstance(item, pytest.DoctestItem) else ""
    if "jax.devices()[:2]" in examples and jax.device_count() < 2:
        pytest.skip("needs 2 devices")


@pytest.fixture(autouse=True)
def store(doctest_namespace):
    """Every test runs in a store of its own."""
    doctest_namespace.update(jax=jax, jnp=jnp, jv=jv, np=np, optax=optax)
    with jv.Store() as fresh:
        yield fresh

"""What makes a step fast, read from the program rather than timed."""

import re
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from jaxvars._core.state import blocks
from tests.helpers import KEY

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)


@pytest.fixture
def packed(monkeypatch):
    monkeypatch.setattr(blocks, "LIMIT", 4096)


def deep_loss(x, layers):
    for layer in range(layers):
        x = jnp.tanh(x @ jv.get_variable(f"w{layer}", (4, 4)) + jv.get_variable(f"b{layer}", (4,)))
    return (x**2).mean()


def training(strategy, optimizer, layers, also=lambda x: None):
    def step(x):
        also(x)
        optimizer.minimize(deep_loss, x, layers)

    return jv.transform(lambda x: strategy.run(step, (strategy.distribute_batch(x),)))


def collectives(t):
    """The number of arrays in each collective of the compiled step."""
    text = jax.jit(t.apply).lower(t.init(KEY, X), X).compile().as_text()
    found = re.findall(r" (?:all-reduce|all-gather|all-to-all|collective-permute)\((.*?)\)", text)
    return [operands.count("%") for operands in found]


@pytest.mark.optimized
@pytest.mark.usefixtures("packed")
@pytest.mark.parametrize("optimizer", [jv.optim.Adam(), jv.optim.Optimizer(optax.lamb(0.1))])
@pytest.mark.slow_after_first
def test_small_variables_share_one_all_reduce(strategy, optimizer):
    assert [collectives(training(strategy, optimizer, layers)) for layers in (1, 12)] == [[1], [1]]


@pytest.mark.optimized
def test_on_read_updates_add_no_collective(strategy):
    def measure(x):
        jv.metrics.Mean().update(x)
        jv.metrics.AUC().update(x > 0, abs(x))
        jv.metrics.Buffer(8).update(x)
        jv.variable(0.0, name="v", synchronization="on_read", aggregation="sum").assign_add(x.sum())

    without = collectives(training(strategy, jv.optim.Adam(), 1))
    assert without
    assert collectives(training(strategy, jv.optim.Adam(), 1, measure)) == without


@pytest.mark.usefixtures("packed")
def test_the_number_of_arrays_in_a_state_does_not_grow_with_small_variables(strategy):
    states = [training(strategy, jv.optim.Adam(), layers).init(KEY, X) for layers in (1, 12)]
    assert [len(jax.tree.leaves(state)) for state in states] == [4, 4]


@pytest.mark.parametrize("optimizer", [jv.optim.AdamW(0.01), jv.optim.Optimizer(optax.lamb(0.01))])
@pytest.mark.slow_after_first
def test_packing_changes_no_number(strategy, optimizer, monkeypatch):
    results = []
    for limit in (-1, 4096):
        monkeypatch.setattr(blocks, "LIMIT", limit)
        t = training(strategy, optimizer, 9)
        state, apply = t.init(KEY, X), jax.jit(t.apply)
        results.append(apply(apply(state, X)[1], X)[1].to_dict())
    chex.assert_trees_all_close(*results, rtol=1e-4, atol=1e-7)


@pytest.mark.usefixtures("packed")
def test_a_state_of_many_variables_composes_with_grad_and_vmap():
    def plain(weights):
        x = X
        for layer in range(9):
            x = jnp.tanh(x @ weights[f"w{layer}"] + weights[f"b{layer}"])
        return (x**2).mean()

    t = jv.transform(lambda: deep_loss(X, 9))
    states = jax.vmap(t.init)(jax.random.split(KEY))
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda s: t.apply(s)[0])))(states)
    expected = jax.vmap(jax.value_and_grad(plain))(dict(states))
    chex.assert_trees_all_close((values, dict(gradients)), expected, rtol=1e-4, atol=1e-7)
    chex.assert_trees_all_close(jax.vmap(t.apply)(states)[0], expected[0], rtol=1e-5)


def test_importing_loads_no_heavy_package_and_starts_no_backend():
    code = """if True:
        import sys, jax
        from jaxvars import *
        heavy = {"flax", "orbax", "pydantic", "sklearn", "jaxvars._command"} & set(sys.modules)
        jax.config.update("jax_num_cpu_devices", 3)
        print(sorted(heavy), len(jax.devices("cpu")))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[] 3"

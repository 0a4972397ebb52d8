"""What can be told about GPUs and TPUs without one, by lowering a step for them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.checkpoint.programs import ROWS, training
from tests.helpers import KEY

IDS, UPDATES = np.array([2, 0, 2, 2, 7, 0, 2, -1]), np.linspace(1, 2, 16).reshape(8, 2)
platforms = pytest.mark.parametrize("platform", ["cuda", "tpu"])


def lowered(fn, platform, *args):
    t = jv.transform(fn)
    traced = jax.jit(t.apply).trace(t.init(KEY, *args), *args)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def scatters_with_repeats(text):
    """The operand type of each scatter that has several indices, and lets them repeat."""
    pattern = r'"stablehlo.scatter"(.*?)\}\) : \(tensor<(\S*)>, tensor<(\S*)>'
    return [
        operand
        for attributes, operand, indices in re.findall(pattern, text, re.DOTALL)
        if "unique_indices = true" not in attributes and indices.count("x") > 1
    ]


def scattering(strategy, operation, aggregation):
    def step(ids, updates):
        v = jv.variable(jnp.full((4, 2), 3.0), name="v", aggregation=aggregation)
        getattr(v, operation)(ids, updates)

    return lambda *batch: strategy.run(step, strategy.distribute_batch(batch))


IN_NUMPY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


@pytest.mark.optimized
@pytest.mark.parametrize("name", IN_NUMPY)
def test_repeated_rows_are_combined_before_a_mirrored_scatter(strategy, store, name):
    step = scattering(strategy, f"scatter_{name}", "sum")
    for platform in ("cuda", "tpu"):
        text = lowered(step, platform, IDS, UPDATES)
        assert "stablehlo.scatter" in text
        assert (scatters_with_repeats(text), text.count("all_reduce")) == ([], 0)
    jv.function(step)(IDS, UPDATES)
    expected, inside = np.full((4, 2), 3.0), (IDS >= 0) & (IDS < 4)
    IN_NUMPY[name].at(expected, IDS[inside], UPDATES[inside])
    np.testing.assert_allclose(store.state["v"], expected, rtol=1e-6)


@pytest.mark.optimized
@platforms
def test_a_users_own_scatter_is_settled_by_the_first_replica_except_on_cpu(strategy, platform):
    def step(ids, updates):
        v = jv.variable(jnp.zeros((4, 2)), name="v")
        ids, updates = jv.get_replica_context().all_gather((ids, updates))
        v.assign(v.at[ids].add(updates))

    def train(*batch):
        strategy.run(step, strategy.distribute_batch(batch))

    text = lowered(train, platform, IDS, UPDATES)
    assert (scatters_with_repeats(text), text.count("all_reduce")) == (["4x2xf32"], 1)
    assert "all_reduce" not in lowered(train, "cpu", IDS, UPDATES)


@pytest.mark.optimized
@platforms
def test_kmeans_needs_no_settling(strategy, platform):
    kmeans = jv.recipes.KMeans(3)

    def train(x):
        strategy.run(kmeans.step, (strategy.distribute_batch(x),))

    counts = [lowered(train, where, UPDATES).count("all_reduce") for where in (platform, "cpu")]
    assert counts[0] == counts[1] > 0


@pytest.mark.optimized
@platforms
def test_a_step_with_every_training_feature_lowers(strategy, platform):
    step = training(strategy, jv.creators.cast("bfloat16"), jv.creators.shard())
    text = lowered(step, platform, ROWS)
    assert "reduce_scatter" in text
    assert "custom_call" not in text.replace("custom_call @cu_threefry", "")

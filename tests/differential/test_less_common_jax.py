"""What `jax.jit(jax.grad(f))` runs, `minimize` runs, with the same numbers, in every placement."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from tests.differential import losses
from tests.differential.losses import IDS, TABLE, X
from tests.differential.placements import (
    PLACEMENTS,
    STRATEGIES,
    check,
    descend,
    gradients,
    make_step,
    placed,
)
from tests.helpers import KEY, mirrored

SPLIT = [x for x in STRATEGIES if "tensor parallel" in x]
#: As in TensorFlow, Adam adds its epsilon before it corrects the bias. Optax adds it after.
EPSILON, EPS = 0.01, 0.01 / (1 - 0.999) ** 0.5


@pytest.mark.slow_after_first
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_rules_that_close_over_values(placement):
    check(losses.closures, placement)


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["jit", "scan", "sharded and tensor parallel"])
def test_such_rules_inside_jax_transformations(placement):
    check(losses.closures_in_transformations, placement)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("placement", [x for x in PLACEMENTS if x != "remat"])  # JAX refuses that.
def test_a_penalty_that_goes_through_a_ref(placement):
    check(losses.penalty_in_ref, placement)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_ids_that_go_through_a_ref(placement):
    check(losses.ids_in_ref, placement)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_ids_outside_the_table(placement):
    check(losses.ids_outside, placement)


@pytest.mark.parametrize("loss", [losses.closures, losses.ids_in_ref, losses.ids_outside])
def test_these_take_the_row_path(loss):
    assert jv.debug.update_paths(make_step(loss, "jit"), IDS, X)["w"].path == "rows"


@pytest.mark.optimized
@pytest.mark.parametrize("placement", ["lora", "sharded"])
def test_a_lookup_that_fills_makes_no_whole_table(placement):
    def lookup(ids):
        return losses.ids_outside(jnp.asarray(jv.get_variable("w", initializer=TABLE)), ids, 1.0)

    if placement == "lora":
        fn = jv.with_creator(jv.remat(lookup), jv.creators.LoRA(2, 2.0, "w"))
    else:
        strategy, step = mirrored(2), jv.with_creator(lookup, jv.creators.shard("w"))
        fn = lambda ids: strategy.run(step, (strategy.distribute_batch(ids),))  # noqa: E731
    t = jv.transform(fn)
    text = jax.jit(t.apply).lower(jax.eval_shape(t.init, KEY, IDS), IDS).as_text()
    making = [x for x in text.splitlines() if re.search(r"stablehlo\.(all_gather|dot_general)", x)]
    assert making
    assert not [x for x in making if re.search(r"-> tensor<60[12]x8xf32>", x)]


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["servers", *SPLIT])
def test_solvers(placement):
    check(losses.solvers, placement)


@pytest.mark.slow
def test_an_ode_under_tensor_parallelism():
    check(losses.ode, "tensor parallel")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("placement", ["tensor parallel", "sharded and tensor parallel", "sharded"])
@pytest.mark.parametrize("loss", [losses.spectrum, losses.windows])
def test_operations_along_a_split_axis(loss, placement):
    check(loss, placement)


def looked_up(w, ids, x):
    return losses.total(w[ids] + x)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("placement", ["jit", "store", "lora", "servers", *STRATEGIES])
def test_adam_under_strict_promotion(placement):
    with jax.numpy_dtype_promotion("strict"):
        _, old, new = descend(looked_up, placement, jv.optim.Adam(0.1, epsilon=EPSILON))
    rule = optax.adam(0.1, eps=EPS)
    for name, gradient in gradients(looked_up, placement, old)[1].items():
        step, _ = rule.update(gradient, rule.init(gradient))
        np.testing.assert_allclose(np.asarray(new[name]) - np.asarray(old[name]), step, atol=1e-5)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("placement", ["jit", *STRATEGIES])
def test_a_lazy_rule_when_a_micro_batch_skips_the_table(placement):
    optimizer = jv.optim.AdamW(0.1, weight_decay=0.5, epsilon=EPSILON, lazy=True, accumulate=2)

    def with_table(ids, x):
        return looked_up(jv.get_variable("w", initializer=TABLE), ids, x)

    def without_table(x):
        return jv.get_variable("b", ()) * x.mean()

    def step(ids, x):
        optimizer.minimize(with_table, ids, x)
        optimizer.minimize(without_table, x)
        return x.mean()

    train = jv.transform(placed(step, placement))
    found = jax.jit(train.apply)(train.init(KEY, IDS, X), IDS, X)[1]["w"]
    rule, right = optax.adamw(0.1, eps=EPS, weight_decay=0.5), TABLE.copy()
    gradient = gradients(looked_up, placement, {})[1]["w"] / 2
    right[IDS] += np.asarray(rule.update(gradient, rule.init(TABLE), TABLE)[0])[IDS]
    np.testing.assert_allclose(found, right, atol=1e-5)

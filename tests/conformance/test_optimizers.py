"""Replays TensorFlow's optimizers and schedules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import table

RULES = {
    "v1.GradientDescent": jv.optim.SGD,
    "v1.Momentum": jv.optim.SGD,
    "v1.Adagrad": jv.optim.Adagrad,
    "v1.RMSProp": jv.optim.RMSProp,
    "v1.Adam": jv.optim.Adam,
    "keras.legacy.Adam": jv.optim.Adam,
    "keras.legacy.Nadam": jv.optim.Nadam,
    "keras.AdamW": jv.optim.AdamW,
}
KEYWORDS = {"use_nesterov": "nesterov", "beta_1": "beta1", "beta_2": "beta2"}


def make(case, name, constraint):
    options = {KEYWORDS.get(key, key): value for key, value in case["hyperparameters"].items()}
    optimizer = RULES[case["optimizer"]](**options, name=f"{name}_optimizer")
    variable = jv.variable(case["initial"], name=name, constraint=constraint)
    compiled = jv.function(lambda gradient: optimizer.apply_gradients({name: gradient}))

    def step(gradient):
        if isinstance(gradient, dict):
            compiled(jv.IndexedSlices(np.array(gradient["indices"]), np.array(gradient["values"])))
        else:
            compiled(np.array(gradient))

    return optimizer, variable, step


def optimized_if_twinned(row):
    """Twins agree at zero only if both programs fuse their multiplications and additions alike."""
    (case,) = row.values
    marks = [pytest.mark.optimized] if isinstance(case["expect"], dict) else []
    return pytest.param(case, id=row.id, marks=marks)


@pytest.mark.parametrize("case", list(map(optimized_if_twinned, table("optimizers"))))
def test_optimizers_match_tensorflow(case, store):
    bounds = case["constraint"] and case["constraint"]["clip"]
    optimizer, w, step = make(case, "w", bounds and (lambda x: jnp.clip(x, *bounds)))
    if isinstance(case["expect"], dict):
        # TensorFlow refuses a sparse gradient on a constrained variable. Here it is applied, and
        # then constrained: the same as an unconstrained twin that is clipped by hand.
        _, twin, step_twin = make(case, "twin", None)
        for gradient in case["gradients"]:
            step(gradient), step_twin(gradient)
            twin.assign(np.clip(np.asarray(twin), *bounds))
            np.testing.assert_allclose(w, twin, rtol=1e-6)
        return
    for gradient, expected in zip(case["gradients"], case["expect"], strict=True):
        step(gradient)
        np.testing.assert_allclose(w, expected, rtol=1e-5, atol=2e-6)
    assert int(optimizer.iterations) == len(case["gradients"])
    if case.get("variable_names"):
        slots = {name for name in store.state if name.startswith("w_optimizer/w/")}
        assert slots == {f"w_optimizer/w/{slot}" for slot in case["variable_names"]["slots"]}


@pytest.mark.parametrize("case", table("schedules"))
def test_schedules_match_tensorflow(case):
    schedule = getattr(jv.optim.schedules, case["schedule"])(**case["arguments"])
    traced = jax.jit(jax.vmap(schedule))(np.array(case["steps"]))
    np.testing.assert_allclose(traced, case["values"], rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(schedule(case["steps"][-1]), case["values"][-1], 1e-5, 1e-7)

"""`apply` under the caller's own `pmap` or `shard_map`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxvars as jv
from tests.helpers import KEY, devices

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
MASK = np.array([1, 1, 1, 0, 0, 0, 1, 1], bool)


def under_pmap(apply):
    def call(state, *args):
        parts = [x.reshape(4, 2, *x.shape[1:]) for x in args]
        out, states = jax.pmap(apply, "batch", in_axes=(None, 0, 0))(state, *parts)
        for leaf in jax.tree.leaves(states):
            assert (np.asarray(leaf) == np.asarray(leaf)[0]).all()
        return out.ravel(), jax.tree.map(lambda leaf: np.asarray(leaf)[0], states)

    return call


def under_shard_map(check_vma):
    mesh = Mesh(np.array(devices(4)), ("batch",))
    specs = {"in_specs": (P(), P("batch"), P("batch")), "out_specs": (P("batch"), P())}
    return lambda apply: jax.jit(jax.shard_map(apply, mesh=mesh, check_vma=check_vma, **specs))


WRAPPERS = {
    "pmap": under_pmap,
    "checked": under_shard_map(True),
    "unchecked": under_shard_map(False),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow_after_first
def test_an_existing_loop_gets_the_numbers_of_one_replica(wrapper, masked):
    optimizer, mean = jv.optim.SGD(0.1, momentum=0.9), jv.metrics.Mean()

    def loss(x, mask):
        errors = (x @ jv.get_variable("w", (3,)) - jv.variable(1.0, name="b")) ** 2
        mean.update(errors, mask)
        return jv.global_mean(errors, mask) if masked else errors.mean()

    def step(x, mask):
        optimizer.minimize(loss, x, mask)
        jv.variable(0, name="rows", aggregation="sum").assign_add(len(x))
        return jax.random.uniform(jv.next_key(), (1,))

    single, spread = jv.transform(step), jv.transform(step, axis_name="batch")
    expected, state = single.init(KEY, X, MASK), spread.init(KEY, X[:2], MASK[:2])
    apply, draws = WRAPPERS[wrapper](spread.apply), set()
    for _ in range(3):
        _, expected = single.apply(expected, X, MASK)
        out, state = apply(state, X, MASK)
        draws.update(out.tolist())
    chex.assert_trees_all_close(state.trainable(), expected.trainable(), rtol=1e-5)
    np.testing.assert_allclose(mean.result(state), mean.result(expected), rtol=1e-5)
    assert (int(state["rows"]), len(draws)) == (24, 12)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_drift_is_refused(wrapper):
    t = jv.transform(
        lambda x, _: jv.variable(0.0, name="v").assign(x.sum())[None], axis_name="batch"
    )
    with pytest.raises(ValueError, match=r"'v'.*drift apart"):
        WRAPPERS[wrapper](t.apply)(t.init(KEY, X[:2], MASK[:2]), X, MASK)


def test_apply_outside_the_axis_is_explained():
    t = jv.transform(lambda: jv.variable(jnp.zeros(2), name="v"), axis_name="batch")
    with pytest.raises(ValueError, match="axis_name='batch'"):
        t.apply(t.init(KEY))


def test_control_flow_and_equal_results_pass_the_type_check_of_shard_map():
    def step():
        w = jv.variable(2.0, name="w")
        total, _ = jv.scan(lambda carry, _: (carry + w, None), 0.0, length=3)
        return jv.cond(w > 0, lambda: total, lambda: jnp.zeros(()))

    t, mesh = jv.transform(step, axis_name="batch"), Mesh(np.array(devices(4)), ("batch",))
    apply = jax.jit(jax.shard_map(t.apply, mesh=mesh, in_specs=P(), out_specs=P()))
    assert apply(t.init(KEY))[0] == 6

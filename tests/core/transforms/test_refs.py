"""Code that keeps values in JAX's refs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import KEY, mirrored

X = np.array([1.0, 2.0], np.float32)


def declare(x):
    ref = jax.new_ref(jnp.zeros(2))
    ref[...] += x
    return jv.get_variable("w", initializer=ref[...]).read_value()


@pytest.mark.parametrize("way", ["plain", "run", "sharded"])
def test_an_initial_value_sees_the_writes_to_a_ref(way):
    fn = declare if way == "plain" else lambda x: mirrored(2).run(declare, (x,))
    fn = jv.with_creator(fn, jv.creators.shard("w")) if way == "sharded" else fn
    assert jv.transform(fn).init(KEY, X)["w"].tolist() == [1, 2]


def test_each_layers_initial_value_sees_them():
    t = jv.transform(
        lambda x: jv.scan_layers("l", lambda h, _: (h + declare(h), None), x, length=2)
    )
    assert t.init(KEY, X)["l/w"].tolist() == [[1, 2], [2, 4]]


@pytest.mark.parametrize("wrap", [lambda fn: fn, jv.function])
def test_a_ref_from_outside_is_written_once_for_each_call(wrap):
    calls, optimizer = jax.new_ref(jnp.zeros(())), jv.optim.SGD(0.5)

    def loss():
        calls[...] += 1
        return jv.get_variable("w", initializer=calls[...]) * calls[...]

    assert wrap(lambda: optimizer.minimize(loss))() == 1
    assert calls[...] == 1


def test_replicas_may_not_write_a_ref_that_they_share():
    strategy = mirrored(2)

    def step(x, write):
        shared = jax.new_ref(jnp.ones(1))

        def use(own):
            if write:
                shared[...] += own
            return own + shared[...]

        return strategy.reduce("sum", strategy.run(use, (strategy.distribute_batch(x),)))

    assert jv.function(lambda x: step(x, False))(X).tolist() == [5]
    with pytest.raises(ValueError, match="ref that was made outside `run`"):
        jv.function(lambda x: step(x, True))(X)

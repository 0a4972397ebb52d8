"""Each output of a trace can be computed by itself, from the inputs that it needs and no others."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._ir.program import cut, one_by_one


def test_each_output_keeps_only_its_own_inputs_and_the_writes_to_refs_before_it():
    table = np.array([10.0, 20.0], np.float32)

    def outputs(a, b, c):
        ref = jax.new_ref(a)
        ref[...] += b
        early = ref[...]
        ref[...] *= c
        return early, ref[...], c + table, b, jnp.ones(2)

    args = [jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0]), jnp.array([5.0, 6.0])]
    parts = list(one_by_one(cut(jax.make_jaxpr(outputs)(*args), range(5), initial=True)))
    assert [part.positions for part in parts] == [[0, 1], [0, 1, 2], [2], [1], []]
    assert [len(part.consts) for part in parts] == [0, 0, 1, 0, 0]
    values = [part({}, args)[0].tolist() for part in parts]
    assert values == [[4, 6], [20, 36], [15, 26], [3, 4], [1, 1]]

"""Checkpoints restore where a correction has since changed a program's variables."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.checkpoint.changed import BATCHES, program
from tests.helpers import KEY, mirrored

pytestmark = pytest.mark.filterwarnings("ignore:Variable hooks are deprecated")

DATA = pathlib.Path(__file__).parents[1] / "data"
FIRST, SECOND = DATA / "checkpoint-v1-changed", DATA / "checkpoint-v2"


def assert_continued(state, average_of_z):
    """The state after the fourth call is that of plain arithmetic on all four batches."""
    two_updates = -(BATCHES[:2].mean() + BATCHES[2:].mean())
    np.testing.assert_allclose([state["a"], state["b"]], two_updates, rtol=1e-6)
    assert state["half/h/trace"].dtype == jnp.float32
    assert state["half/h/trace"].tolist() == [1 + 1 / 2 + 1 / 4 + 1 / 8] * 6
    assert (state["z"], state["ema/z"]) == (1 + 5j, average_of_z)
    assert (state["hooked/w"].dtype, state["hooked/w"]) == (jnp.float32, 1)
    assert [name for name in state if name.startswith("model/")] == ["model/gain"]


@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_a_state_continues_from_either_version(replicas):
    t = jv.transform(program(mirrored(replicas)))
    like, apply = t.init(KEY, BATCHES[3]), jax.jit(t.apply)
    with pytest.warns(UserWarning, match=r"'model/nudge', 'model/sum'.*left out"):
        first = jv.checkpoint.restore(FIRST, like)
    assert_continued(apply(first, BATCHES[3])[1], 1 + 4.5j)  # Its average starts at 1 + 4j.
    assert_continued(apply(jv.checkpoint.restore(SECOND, like), BATCHES[3])[1], 1 + 4.0625j)


def test_values_that_wait_in_a_store_keep_their_version_when_saved_again(store, tmp_path):
    with jv.Store() as between:
        jv.checkpoint.restore(FIRST, between)
        jv.checkpoint.save(tmp_path, between)
    deferred = jv.checkpoint.restore(tmp_path, store)
    jv.function(program(mirrored(2)))(BATCHES[3])
    with pytest.warns(UserWarning, match="'model/sum'.*left out"):
        deferred.assert_consumed()
    assert_continued(store.state, 1 + 4.5j)


def test_restoring_on_create_migrates_too():
    t = jv.transform(jv.with_creator(program(mirrored(2)), jv.checkpoint.on_create(FIRST)))
    assert_continued(jax.jit(t.apply)(t.init(KEY, BATCHES[3]), BATCHES[3])[1], 1 + 4.5j)


def test_the_second_version_gets_none_of_these_allowances(tmp_path):
    def state(dtype, *more):
        def declare():
            jv.variable(jnp.ones(2, dtype), name="gain", collections="flax/params")
            jv.variable(1j, name="z")
            for name, collection in more:
                jv.variable(1j, name=name, collections=collection)

        return jv.transform(declare).init(KEY)

    jv.checkpoint.save(tmp_path, state(jnp.float32, ("cache", "flax/cache")))
    with pytest.raises(ValueError, match=r"(?s)missing.*'ema/z'.*only.*'cache'.*misshapen: 'gain'"):
        jv.checkpoint.restore(tmp_path, state(jnp.bfloat16, ("ema/z", "moving_average")))


def adapted(alpha, start):
    """The program in `checkpoint-v3`, with an `alpha` of 6 and a `start` of 1."""

    def model():
        return jv.variable(start * np.arange(4200.0).reshape(70, 60), name="w") * 1

    return jv.transform(jv.with_creator(model, jv.creators.LoRA(2, alpha=alpha)))


def test_the_third_version_finds_its_base_and_keeps_its_adapters_scale():
    manager, t = jv.checkpoint.Manager(DATA / "checkpoint-v3"), adapted(6, 0)
    weight, _ = t.apply(manager.restore(t.init(KEY)))  # The saved factors are all ones.
    np.testing.assert_array_equal(weight, np.arange(4200).reshape(70, 60) + 6)
    with pytest.raises(ValueError, match="scale"):
        manager.restore(adapted(2, 0).init(KEY))


def test_a_flax_variable_of_the_first_version_may_also_be_narrower_now():
    """Its hook widened it, and the hook's result was saved."""
    t = jv.transform(lambda: jv.variable(jnp.bfloat16(0), name="model/gain"))
    skipped = []
    with pytest.warns(UserWarning, match="left out"):
        state = jv.checkpoint.restore(FIRST, t.init(KEY), partial=skipped.append)
    assert (state["model/gain"].dtype, state["model/gain"]) == (jnp.bfloat16, 1)

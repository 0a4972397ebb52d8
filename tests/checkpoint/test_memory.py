"""Saving and restoring hold the state once on the devices."""

import jax
import numpy as np
import pytest

import jaxvars as jv
from jaxvars import checkpoint
from jaxvars.checkpoint import _filling, _orbax
from tests.checkpoint.programs import assert_identical
from tests.helpers import KEY, mirrored

SHAPE = (131, 37)
STRATEGY = mirrored(2)


def declare(start):
    with STRATEGY.scope():
        for name in "abcd":
            jv.variable(np.full(SHAPE, start, np.float32), name=name, sharded=name == "d")
        jv.variable(start, name="small"), jv.variable(2 * start, name="packed")
        jv.variable(jax.random.key(int(start)), name="key")


def large_buffers():
    arrays = (x for x in jax.live_arrays() if x.shape[1:] == SHAPE[1:] and not x.is_deleted())
    # By device too, since CPU devices share a host array that happens to be aligned.
    shards = (x for array in arrays for x in array.addressable_shards)
    return len({(x.device, x.data.unsafe_buffer_pointer()) for x in shards})


def watch(monkeypatch, module, name):
    """The number of large buffers after each call of a function."""
    real, seen = getattr(module, name), []

    def counting(*args):
        result = real(*args)
        seen.append(large_buffers())
        return result

    monkeypatch.setattr(module, name, counting)
    return seen


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    manager = checkpoint.Manager(tmp_path_factory.mktemp("memory"))
    manager.save(state := jv.transform(lambda: declare(3.0)).init(KEY))
    return manager, state.to_dict()


@pytest.mark.parametrize("template", ["shapes", "deleted"])
def test_a_template_needs_no_arrays(saved, template):
    t, (manager, expected) = jv.transform(lambda: declare(0.0)), saved
    like = t.init(KEY)
    shardings = [leaf.sharding for leaf in jax.tree.leaves(like)]
    jax.tree.map(lambda leaf: leaf.delete(), like)
    like = jax.eval_shape(t.init, KEY) if template == "shapes" else like
    state = manager.restore(like)
    assert_identical(state.to_dict(), expected)
    for leaf, sharding in zip(jax.tree.leaves(state), shardings, strict=True):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    with pytest.raises(ValueError, match="'small' is not restored, and has no value to keep"):
        manager.restore(like, rename={"small": None}, partial=True)


def test_a_store_swaps_one_array_at_a_time(saved, store, monkeypatch):
    declare(0.0)
    before, seen = large_buffers(), watch(monkeypatch, _filling, "place_like")
    saved[0].restore(store)
    assert max(seen) == before + 2  # One more variable, on two devices.
    assert_identical(store.state.to_dict(), saved[1])


def test_a_background_save_keeps_its_copy_on_the_host(saved, tmp_path, monkeypatch):
    state = saved[0].restore(like := jax.eval_shape(jv.transform(lambda: declare(0.0)).init, KEY))
    before, seen = large_buffers(), watch(monkeypatch, _orbax, "write")
    with checkpoint.Manager(tmp_path, background=True) as manager:
        manager.save(state)
    assert seen == [before]
    assert_identical(manager.restore(like).to_dict(), saved[1])

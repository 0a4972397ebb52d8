"""An adapter's scale, axes and targets go wherever its factors go."""

import copy
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars.creators import LoRA
from tests.creators.adapters import X, assert_close, by_hand, model, output, started, update, within
from tests.helpers import KEY

RELEASED = pathlib.Path(__file__).parents[1] / "data" / "adapter-v1.safetensors"


@pytest.fixture(scope="module")
def state():
    return started(within(model, LoRA(2, 8)), X)


@pytest.fixture(scope="module")
def path(state, tmp_path_factory):
    jv.checkpoint.save(path := tmp_path_factory.mktemp("lora") / "all.safetensors", state)
    return path


def expected(state):
    return by_hand({**state, **{w: state[w] + update(state, w, 4) for w in ("body/w", "head/w")}})


def in_store(fn, path):
    with jv.Store() as store:
        jv.checkpoint.restore(path, store)
        jv.optim.SGD(0.0).minimize(lambda: fn(X).sum())
    return store.state


def through_a_dict(fn, state, path):
    jv.checkpoint.save(path := path.with_name("dict.safetensors"), state.to_dict())
    return jv.checkpoint.restore(path, jv.transform(fn).init(KEY, X))


def restored(fn, path, **options):
    return jv.checkpoint.restore(path, jv.transform(fn).init(KEY, X), **options)


def created(fn, path):
    return jv.transform(within(fn, jv.checkpoint.on_create(path, weights_only=True))).init(KEY, X)


WAYS_IN = {
    "restore": lambda fn, state, path: restored(fn, path),
    "partial": lambda fn, state, path: restored(fn, path, partial=True),
    "on_create": lambda fn, state, path: created(fn, path),
    "store": lambda fn, state, path: in_store(fn, path),
    "init_from": lambda fn, state, path: jv.transform(fn).init_from(state, KEY, X),
    "loaded": lambda fn, state, path: jv.transform(fn).init_from(jv.checkpoint.load(path), KEY, X),
    "copied dict": lambda fn, state, path: jv.transform(fn).init_from(
        jax.tree.map(np.copy, {**state}), KEY, X
    ),
    "saved dict": through_a_dict,
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_only_the_program_of_the_training_takes_its_factors(way, state, path):
    same = within(model, LoRA(2, 8))
    assert_close(output(same, WAYS_IN[way](same, state, path)), expected(state))
    for other in (LoRA(2), LoRA(2, 8, axes={"body": "oi"})):
        with pytest.raises(ValueError, match=r"made with a scale \(alpha / rank\) of 4 and the"):
            WAYS_IN[way](within(model, other), state, path)
    for other in (model, within(model, LoRA(2, 8, "body")), within(model, LoRA(2, 8, name="new"))):
        with pytest.raises(ValueError, match=r"w/lora_a' is part of a LoRA update, but no weight"):
            WAYS_IN[way](other, state, path)


def test_a_state_refuses_another_scale_or_a_narrower_match(state):
    with pytest.raises(ValueError, match="this LoRA has a scale"):
        output(within(model, LoRA(2)), state)
    with pytest.raises(ValueError, match="no weight in this LoRA takes it"):
        output(within(model, LoRA(2, 8, "body")), state)
    with pytest.raises(ValueError, match="this LoRA has a scale"):
        started(within(model, LoRA(2)), X).replace(state.to_dict())


def test_a_partial_restore_does_not_skip_factors_of_another_rank(path):
    other = within(model, LoRA(1, 4))
    with pytest.raises(ValueError, match="no weight in this program takes it"):
        restored(other, path, partial=True)
    with pytest.raises(ValueError, match="no weight in this program takes it"):
        jv.transform(within(other, jv.checkpoint.on_create(path, partial=True))).init(KEY, X)


def test_the_base_alone_is_had_by_leaving_the_factors_out(state, path):
    assert_close(output(model, restored(model, path, rename={"*/lora_*": None})), by_hand(state))
    base = jv.transform(model).init_from(state.select(lambda name: "lora" not in name), KEY, X)
    assert sorted(base.trainable()) == ["body/b", "body/w", "head/w"]


def test_on_create_inside_the_lora_restores_its_factors_too(state, path):
    fn = within(model, jv.checkpoint.on_create(path), LoRA(2, 8))
    assert_close(output(fn, jv.transform(fn).init(KEY, X)), expected(state))


def test_on_create_refuses_factors_for_a_weight_that_the_model_lacks(state, tmp_path):
    jv.checkpoint.save(path := tmp_path / "factors.safetensors", state.select("*/lora_*"))
    factors = jv.checkpoint.on_create(path, partial=lambda skipped: None)
    body = within(lambda: jv.get_variable("body/w", (4, 4)), LoRA(2, 8), factors)
    with pytest.raises(ValueError, match="'head/w/lora_a' is part of a LoRA update"):
        jv.transform(body).init(KEY)


def test_merge_uses_the_scale_of_the_training(state, path):
    assert_close(by_hand(LoRA(7, axes="oi").merge(state)), expected(state))
    assert_close(by_hand(LoRA(2, 8).merge(jv.checkpoint.load(path))), expected(state))


def test_merge_refuses_a_dict_whose_keys_contradict_the_creator(state):
    other = started(within(model, LoRA(2)), X)
    for values in (copy.deepcopy(state.to_dict()), {**state, **other.trainable()}):
        for lora in (LoRA(2), LoRA(2, 8, axes="oi")):
            with pytest.raises(ValueError, match="this LoRA has a scale"):
                lora.merge(values)


def test_merge_refuses_to_give_the_base_or_to_drop_factors(state):
    with pytest.raises(ValueError, match=r"no factors of an adapter named 'new'.*\['lora'\]"):
        LoRA(2, name="new").merge(state)
    for lacking in ("body/w", "head/w/lora_b"):
        with pytest.raises(ValueError, match="no weight in the state takes it"):
            LoRA(2, 8).merge({name: x for name, x in state.items() if name != lacking})


def test_merge_keeps_a_small_update_of_a_bfloat16_weight():
    lora = LoRA(2, alpha=1e-3)
    state = started(within(lambda: jv.get_variable("w", (8, 8), jnp.bfloat16, 1.0), lora))
    np.testing.assert_allclose(lora.merge(state)["w"] - 1, update(state, "w", 5e-4), atol=2e-7)


def test_an_export_has_the_update_or_is_refused(state, tmp_path):
    with pytest.raises(ValueError, match="no weight in the functions takes it"):
        jv.export.save(tmp_path / "export", state, {"f": (model, X)})
    functions = {"policy": (within(model, LoRA(2, 8)), X), "reference": (model, X)}
    jv.export.save(tmp_path / "export", state, functions, platforms="cpu")
    served = jv.export.load(tmp_path / "export")
    assert_close(served["policy"](X), expected(state))
    assert_close(served["reference"](X), by_hand(state))


@pytest.mark.parametrize("option", [{"axes": {"bdy": "oi"}}, {"train": "haed"}])
def test_a_key_that_matches_nothing_is_refused(option):
    with pytest.raises(ValueError, match=r"does nothing for.*Did you mean"):
        started(within(model, LoRA(2, **option)), X)


def test_factors_without_a_meaning_open_with_the_creators():
    x, want = np.arange(8.0).reshape(2, 4) / 8, jv.checkpoint.metadata(RELEASED)["outputs"]
    lora, base = LoRA(2, 8, axes="oi"), {"w": np.eye(4, dtype="f")}

    def plain(x):
        return x @ jv.get_variable("w", (4, 4)).T

    fresh = jv.transform(adapted := within(plain, lora)).init_from(base, KEY, x)
    values = jv.checkpoint.load(RELEASED)
    for state in (fresh.replace(values), jv.checkpoint.restore(RELEASED, fresh, partial=repr)):
        assert_close(output(adapted, state, x), want)
    assert_close(x @ lora.merge(base | values)["w"].T, want)
    with pytest.raises(ValueError, match="no weight in the function takes it"):
        jv.transform(plain).init_from(base | values, KEY, x)
    with pytest.raises(ValueError, match="no LoRA factors that say their scale"):
        LoRA.load(RELEASED)


def test_a_pickle_of_the_values_does_not_need_jaxvars(state):
    assert b"jaxvars" not in pickle.dumps(state.to_dict())

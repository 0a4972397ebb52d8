"""`InitialValues`: saved values that act as initializers."""

import jax
import numpy as np
import pytest

import jaxvars as jv

KEY, LAYERS = jax.random.key(0), np.arange(6, dtype=np.float32).reshape(3, 2) / 7


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "model.safetensors"
    jv.checkpoint.save(path, {f"layers.{i}.w": w for i, w in enumerate(LAYERS)} | {"b": LAYERS[0]})
    return jv.checkpoint.InitialValues(path)


def stack(saved, dtype=None, length=3):
    def layer(x, _):
        return x, jv.get_variable("w", (2,), dtype)

    return jv.with_creator(lambda: jv.scan_layers("layers", layer, 0, length=length), saved)


def test_layers_are_stacked_and_cast(saved):
    state = jv.transform(stack(saved, "bfloat16")).init(KEY)
    np.testing.assert_array_equal(state["layers/w"], LAYERS.astype("bfloat16"))
    assert saved.unused == ["b"]


@pytest.mark.slow
def test_an_outer_creator_gets_each_layers_value(saved):
    def doubled(next_creator, *, initial_value, **kwargs):
        return next_creator(initial_value=lambda: 2 * initial_value(), **kwargs)

    state = jv.transform(jv.with_creator(stack(saved), doubled)).init(KEY)
    np.testing.assert_array_equal(state["layers/w"], 2 * LAYERS)


@pytest.mark.slow
def test_given_values_come_first(saved):
    state = jv.transform(stack(saved)).init_from({"layers/w": -LAYERS}, KEY)
    np.testing.assert_array_equal(state["layers/w"], -LAYERS)


def test_a_failed_call_leaves_no_value_for_the_next(saved):
    def failing():
        jv.get_variable("b", (2,))
        raise KeyError

    with pytest.raises(KeyError):
        jv.function(jv.with_creator(failing, saved))()
    assert jv.get_variable("b", (2,), initializer=9.0).tolist() == [9, 9]


def test_what_does_not_fit_is_refused(saved):
    with pytest.raises(ValueError, match="has 3 layers there"):
        stack(saved, length=2)()
    with jv.variable_creator_scope(saved):
        with pytest.raises(ValueError, match=r"has the shape \(2,\) there"):
            jv.get_variable("b", (3,))
        with pytest.raises(ValueError, match="is not there"):
            jv.get_variable("c", (2,))


@pytest.mark.parametrize(
    ("value", "dtype", "says"),
    [(np.int32(300), "int8", "saved as int32"), (np.float32(7e4), "float16", "beyond the range")],
)
def test_a_cast_that_would_change_a_value_is_refused(value, dtype, says, tmp_path):
    jv.checkpoint.save(path := tmp_path / "w.safetensors", {"w": np.asarray(value)})
    declare = jv.with_creator(jv.get_variable, jv.checkpoint.InitialValues(path))
    with pytest.raises(ValueError, match=says):
        declare("w", (), dtype)

"""`InitialValues`: saved values that act as initializers."""

import jax
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._loop import room
from jaxvars.checkpoint._reading.source import Source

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


@pytest.fixture
def matrices(tmp_path):
    """Two layers of a matrix and a vector that no number of replicas divides, and their file."""
    rng, path = np.random.default_rng(0), tmp_path / "matrices.safetensors"
    values = {f"layers.{i}.w": rng.normal(size=(64, 128)).astype("float32") for i in range(2)}
    values["b"] = rng.normal(size=4099).astype("float32")
    jv.checkpoint.save(path, values)
    return values, path


def model_from(path, creator=None, replicas=1):
    def layer(x, _):
        return x + jv.get_variable("w", (64, 128)).sum(), None

    def model():
        return jv.scan_layers("layers", layer, jv.get_variable("b", (4099,)).sum(), length=2)[0]

    model = jv.with_creator(model, jv.checkpoint.InitialValues(path))
    model = jv.with_creator(model, creator) if creator else model
    strategy = jv.MirroredStrategy(jax.devices()[:replicas])
    return jv.transform(lambda: strategy.run(model) if replicas > 1 else model())


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_shapes_alone_read_no_value(matrices, replicas, monkeypatch):
    read, reads = Source.read_for, []

    def counted(source, entry, *args, **kwargs):
        reads.append(entry.spec.name)
        return read(source, entry, *args, **kwargs)

    monkeypatch.setattr(Source, "read_for", counted)
    model = model_from(matrices[1], replicas=replicas)
    with jax.checking_leaks():
        assert jax.eval_shape(model.init, KEY)["layers/w"].shape == (2, 64, 128)
    assert reads == []
    model.init(KEY)
    assert reads.count("b") == 1


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("kind", ["plain", "sharded", "doubled", "quantised"])
def test_a_jitted_init_has_the_saved_values(matrices, kind, replicas):
    def doubled(next_creator, *, initial_value, **kwargs):
        return next_creator(initial_value=lambda: 2 * initial_value(), **kwargs)

    creators = {"sharded": jv.creators.shard(), "quantised": jv.creators.quantize("int8")}
    values, path = matrices
    model = model_from(path, (creators | {"doubled": doubled}).get(kind), replicas)
    state, factor = jax.jit(model.init)(KEY), 2 if kind == "doubled" else 1
    layers = np.stack([values["layers.0.w"], values["layers.1.w"]])
    half_a_code = np.abs(layers).max() / 254 if kind == "quantised" else 0
    np.testing.assert_allclose(state["layers/w"], factor * layers, rtol=0, atol=half_a_code)
    np.testing.assert_array_equal(state["b"], factor * values["b"])
    assert jax.tree.structure(state) == jax.tree.structure(model.init(KEY))


@pytest.mark.slow
def test_fit_compiles_no_program_around_saved_values(matrices, monkeypatch):
    values, path = matrices
    monkeypatch.setattr(room, "check_program", lambda _, __, what, ___: compiled.append(what))
    compiled, optimizer = [], jv.optim.SGD(0.5)
    loss = jv.with_creator(
        lambda: jv.get_variable("b", (4099,)).sum(), jv.checkpoint.InitialValues(path)
    )
    done = jv.train.fit(lambda x, mask: optimizer.minimize(loss), jv.train.Dataset(LAYERS, 3), 1)
    np.testing.assert_array_equal(done.state["b"], values["b"] - 0.5)
    assert len(compiled) == 1  # The step.


@pytest.mark.slow
def test_each_of_several_inits_has_the_saved_values(matrices):
    values, path = matrices
    found = jax.vmap(lambda key: model_from(path).init(key)["b"])(jax.random.split(KEY, 3))
    np.testing.assert_array_equal(found, [values["b"]] * 3)

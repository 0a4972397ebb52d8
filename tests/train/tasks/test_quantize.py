"""The key `quantize`: what is stored in codes, what trains beside it, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars._core.state.state import layout_of
from tests.checkpoint.coded import rounded
from tests.helpers import devices

RANDOM, RATE = np.random.default_rng(0), 0.1
X = RANDOM.normal(size=(20, 6)).astype(np.float32)
Y = (X[:, 0] > X[:, 1]).astype(np.int32)
SHAPES = {"first": (6, 64), "layers/w": (2, 64, 64), "head/w": (64, 2), "head/b": (2,)}
BASE = {name: np.float32(RANDOM.normal(0, 0.2, shape)) for name, shape in SHAPES.items()}
BODY = {name: BASE[name] for name in ("first", "layers/w")}
KEYS = {
    "steps": 2,
    "batch_size": "all",
    "checkpoint.every": 100,
    "data": {"name": f"{__name__}:rows", "scale": False},
    "model.name": f"{__name__}:layered",
    "optimizer": {"name": "sgd", "momentum": 0.0, "learning_rate": RATE},
}
QLORA = {"quantize": "nf4", "lora.rank": 2, "lora.alpha": 8}


def rows():
    return (X, Y), (X, Y)


def layered(outputs):
    def layer(x, _):
        return jnp.tanh(x @ jv.get_variable("w", (64, 64))), None

    def model(x):
        x, _ = jv.scan_layers("layers", layer, x @ jv.get_variable("first", (6, 64)), length=2)
        bias = jv.get_variable("head/b", (outputs,), initializer=0.0)
        return x @ jv.get_variable("head/w", (64, outputs)) + bias

    return model


def without_biases(outputs):
    return lambda x: x @ jv.get_variable("first", (6, 64)) @ jv.get_variable("head/w", (64, 2))


def nf4(weight):
    return rounded(weight.mT).mT if weight.ndim > 1 else weight


def int8(weight):
    blocks = weight.mT.reshape(-1, 64)
    step = np.abs(blocks).max(1, keepdims=True) / 127
    return (np.round(blocks / step) * step).reshape(weight.mT.shape).mT


ROUNDED = {name: nf4(weight) for name, weight in BASE.items()}


def merged(values):
    def update(name):
        has_factors = f"{name}/lora_a" in values
        return 4 * values[f"{name}/lora_a"] @ values[f"{name}/lora_b"] if has_factors else 0

    return {name: values[name] + update(name) for name in SHAPES}


def chances(values):
    weights = merged(values)
    x = X @ weights["first"]
    for weight in weights["layers/w"]:
        x = jnp.tanh(x @ weight)
    return jax.nn.softmax(x @ weights["head/w"] + weights["head/b"])


def loss(values):
    return -jnp.log(chances(values)[np.arange(len(Y)), Y]).mean()


def descended(frozen, trained, steps=2):
    for _ in range(steps):
        gradients = jax.grad(lambda own: loss(frozen | own))(trained)
        trained = {name: x - RATE * gradients[name] for name, x in trained.items()}
    return frozen | trained


def run(out, start, keys):
    if isinstance(start, dict):
        jv.checkpoint.save(file := out.with_name("base.safetensors"), start)
        start = file
    devices(keys.get("replicas", 1) * keys.get("tensor_parallel", 1))
    return jv.train.run(KEYS, {"init.checkpoint": start, **keys}, out=out).state


def kinds(state):
    return {name: x.coding.kind for name, x in layout_of(state).specs.items() if x.coding}


def assert_holds(state, expected, atol=2e-6):
    for name, value in expected.items():
        np.testing.assert_allclose(state[name], value, atol=atol, err_msg=name)


def assert_predicts(folder, values, atol=2e-6):
    found = jv.train.predict(folder, X)["probability"]
    np.testing.assert_allclose(found, chances(values).max(1), atol=atol)


@pytest.fixture(scope="module")
def qlora(tmp_path_factory):
    """A run's folder, and the values that plain JAX reaches from its first factors."""
    root = tmp_path_factory.mktemp("qlora")
    factors = run(root / "first", BASE, {**QLORA, "steps": 0}).trainable()
    run(root / "run", BASE, QLORA)
    return root / "run", descended(ROUNDED, factors)


@pytest.mark.slow
def test_factors_train_on_the_rounded_weights_and_every_use_sees_them(qlora, tmp_path, capsys):
    folder, expected = qlora
    assert_holds(jv.checkpoint.load(jv.checkpoint.Manager(folder / "checkpoints").latest), expected)
    assert jv.train.evaluate(folder)["loss"] == pytest.approx(float(loss(expected)), rel=1e-5)
    assert_predicts(folder, expected)
    assert main(["export", str(folder), "--out", str(tmp_path / "export")]) == 0
    assert_predicts(tmp_path / "export", expected)
    assert main(["inspect", str(folder)]) == 0
    (line,) = (x for x in capsys.readouterr().out.splitlines() if x.startswith("layers/w "))
    assert "nf4" in line
    assert "2, 64, 64" in line


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"replicas": 2, "shard": True},
        {
            "tensor_parallel": 2,
            "partition": {"layers/w": [None, "model"], "first": ["model", None]},
        },
        {"optimizer.accumulate": 2, "steps": 4, "memory": 0},
        {"ps.workers": 1},
    ],
    ids=str,
)
def test_how_a_step_is_run_changes_no_number(keys, qlora, tmp_path):
    state = run(tmp_path / "run", BASE, {**QLORA, **keys})
    assert kinds(state) == dict.fromkeys(["first", "layers/w", "head/w"], "nf4")
    assert_holds(state, qlora[1])
    assert_predicts(tmp_path / "run", qlora[1])


@pytest.mark.slow
def test_averages_are_of_the_factors_alone_in_half_precision_too(qlora, tmp_path):
    state = run(tmp_path / "run", BASE, {**QLORA, "average": 0.9, "precision": "bfloat16"})
    averages = {name[4:]: x for name, x in state.items() if name.startswith("ema/")}
    assert averages.keys() == state.trainable().keys()
    assert_holds(state, ROUNDED)
    assert_holds(state, qlora[1], atol=1e-2)
    assert_predicts(tmp_path / "run", ROUNDED | averages, atol=2e-2)
    again = run(tmp_path / "again", tmp_path / "run", {**QLORA, "steps": 0})
    assert_holds(again, ROUNDED | averages)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "keys"),
    [
        (BODY, {"quantize": "nf4", "init.partial": True}),
        (BODY, {**QLORA, "init.partial": True}),
        (BASE, {**QLORA, "lora.train": "head"}),
        (BASE, {"quantize": {"head": None, "*": "nf4"}}),
    ],
)
def test_a_head_stays_float_and_trains_and_the_run_resumes_exactly(start, keys, tmp_path):
    whole = run(tmp_path / "whole", start, keys)
    first = run(tmp_path / "run", start, {**keys, "steps": 0})
    assert kinds(first) == dict.fromkeys(BODY, "nf4")
    expected = descended({name: ROUNDED[name] for name in BODY}, first.trainable())
    (base := tmp_path / "base.safetensors").unlink()
    run(tmp_path / "run", base, {**keys, "steps": 1})
    state = run(tmp_path / "run", base, keys)
    assert_holds(state, expected)
    jax.tree.map(np.testing.assert_array_equal, state.to_dict(), whole.to_dict())
    assert_predicts(tmp_path / "run", expected)


@pytest.mark.slow
def test_scopes_have_their_own_kinds_and_blocks_follow_the_axes_of_lora(tmp_path):
    keys = {**QLORA, "quantize": {"layers": "int8", "head": "nf4"}, "lora.axes": {"head": "oi"}}
    state = run(tmp_path / "run", BASE, {**keys, "steps": 0})
    assert_holds(
        state, BASE | {"layers/w": int8(BASE["layers/w"]), "head/w": rounded(BASE["head/w"])}
    )
    # Codes go on as they are, whatever their axes.
    again = run(
        tmp_path / "again",
        tmp_path / "run",
        {"quantize": keys["quantize"], "steps": 0, "init.rename": {"*/lora_*": None}},
    )
    assert_holds(again, {name: state[name] for name in BASE}, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("exported", [False, True])
def test_a_quantised_run_starts_others_with_or_without_codes(exported, qlora, tmp_path):
    start, expected = qlora
    if exported:
        main(["export", str(start), "--out", str(start := tmp_path / "export")])
    for keys in (QLORA, {**QLORA, "quantize": None}):
        state = run(tmp_path / str(keys["quantize"]), start, {**keys, "steps": 0})
        assert bool(kinds(state)) == bool(keys["quantize"])
        assert_holds(state, expected)
    assert_holds(run(tmp_path / "plain", start, {"steps": 0}), merged(expected))
    with pytest.raises(jv.train.ConfigError, match=r"more as int8\. Set quantize=nf4"):
        run(tmp_path / "int8", start, {**QLORA, "quantize": "int8"})
    with pytest.raises(jv.train.ConfigError, match="quantising it again would round the sum"):
        run(tmp_path / "twice", start, {"quantize": "nf4", "steps": 0})


@pytest.mark.slow
def test_an_update_is_added_to_floats_before_they_are_quantised(tmp_path):
    tuned = run(tmp_path / "lora", BASE, {**QLORA, "quantize": None}).to_dict()
    state = run(tmp_path / "run", tmp_path / "lora", {"quantize": "nf4", "steps": 0})
    assert_holds(state, {name: nf4(x) for name, x in merged(tuned).items()})


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cnn", "tests.train.tuned:mixed"])
def test_flax_models_train_on_codes(model, tmp_path):
    data = {"data.name": f"{__name__}:{'images' if model == 'cnn' else 'columns'}"}
    keys = {**data, "model.name": model}
    base = jv.train.run(KEYS, keys, out=tmp_path / "base").state
    keys |= {**QLORA, "lora.train": [] if model == "cnn" else ["head"]}
    state = run(tmp_path / "run", tmp_path / "base", keys)
    assert kinds(state).keys() == {name for name in base.trainable() if name.endswith("kernel")}
    for name in kinds(state):
        weight = np.asarray(base[name])
        matrix = weight.reshape(-1, weight.shape[-1]) if model == "cnn" else weight
        assert_holds(state, {name: nf4(matrix).reshape(weight.shape)})
        assert state[f"{name}/lora_b"].any()
    floats = {**keys, "quantize": None, "steps": 0}
    run(tmp_path / "floats", tmp_path / "run", floats)
    assert jv.train.evaluate(tmp_path / "run") == pytest.approx(
        jv.train.evaluate(tmp_path / "floats"), rel=1e-5
    )


def images():
    return ((np.tile(X, 6).reshape(-1, 6, 6), Y),) * 2


def columns():
    return ((X[:, :3], Y),) * 2


@pytest.mark.slow
def test_a_saved_run_keeps_its_kind_and_its_model(qlora, monkeypatch):
    folder = qlora[0]
    base = folder.with_name("base.safetensors")
    for kind in ("int8", None):
        with pytest.raises(jv.train.ConfigError, match=f"quantize was nf4 and is now {kind}"):
            run(folder, base, {**QLORA, "quantize": kind})
        with pytest.raises(jv.train.ConfigError, match=f"quantize was nf4 and is now {kind}"):
            jv.train.evaluate(folder, overrides={"quantize": kind})
    monkeypatch.setattr(jnp, "tanh", jnp.sin)
    with pytest.raises(jv.train.ConfigError, match="has changed since the run"):
        jv.train.evaluate(folder)
    with pytest.raises(ValueError, match="the saved weights give another loss"):
        run(folder, base, {**QLORA, "steps": 3})


@pytest.mark.slow
def test_biases_train_alone_only_if_the_config_says_so(tmp_path):
    with pytest.raises(jv.train.ConfigError, match="at most biases"):
        run(tmp_path / "run", BASE, {"quantize": "nf4"})
    run(tmp_path / "run", BASE, {"quantize": "nf4", "steps": 0})
    with pytest.raises(jv.train.ConfigError, match="at most biases"):
        run(tmp_path / "run", BASE, {"quantize": "nf4"})
    assert_predicts(tmp_path / "run", ROUNDED)
    keys = {"quantize": "nf4", "init.freeze": ["first", "*/w"]}
    assert_holds(
        run(tmp_path / "biases", BASE, keys), descended(ROUNDED, {"head/b": BASE["head/b"]})
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "keys", "message"),
    [
        (BASE, {"quantize": {"layer": "nf4"}}, "quantize names 'layer'.*Did you mean 'layers'"),
        (BODY, {"quantize": {"head": "nf4"}, "init.partial": True}, "nothing to store in codes"),
        (BODY, {"quantize": "nf4"}, "does not match the model"),
        (
            BASE,
            {"quantize": "nf4", "model.name": f"{__name__}:without_biases", "init.partial": True},
            "Set lora.rank",
        ),
        (
            BASE,
            {
                "quantize": "nf4",
                "model.name": f"{__name__}:without_biases",
                "init.partial": True,
                "init.freeze": "first",
            },
            "Set lora.rank",
        ),
        (BASE | {"first": BASE["first"] * np.nan}, QLORA, "Cannot quantise 'first'"),
        (
            BASE,
            {**QLORA, "lora.match": "head", "lora.axes": {"first": "sio"}},
            "axes 'sio' do not fit 'first'",
        ),
    ],
)
def test_a_start_that_cannot_be_quantised_as_asked_is_refused(start, keys, message, tmp_path):
    with pytest.raises(jv.train.ConfigError, match=message):
        run(tmp_path / "run", start, keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["quantize=nf4", "lora.rank=2"], "would freeze random weights. Set init.checkpoint"),
        (["quantize=fp4"], "Bad value 'fp4' for 'quantize'. Use nf4, int8 or null"),
        (["quantize=int8", "model.name=kmeans"], "^quantize does nothing for model.name=kmeans"),
    ],
)
def test_a_config_that_cannot_be_quantised_is_refused(keys, message, tmp_path):
    with pytest.raises(jv.train.ConfigError, match=message):
        jv.train.run("digits", keys, out=tmp_path)

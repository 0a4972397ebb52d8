"""PEFT's folder, against what PyTorch computed. `record_peft.py` recorded that."""

import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxvars as jv
from tests.creators.peft_models import (
    DATA,
    GPT2,
    RECORDED,
    Conv,
    Llama,
    as_if_trained,
    assert_close,
    outputs,
    start,
)
from tests.helpers import KEY

LoRA = jv.creators.LoRA
CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
SCANNED, TIED = Llama(scan=True, names="bare"), Llama(scan=True, tied=True)
FLAX = Llama(scan=True, names="flax")
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def config_in(folder):
    return json.loads((folder / CONFIG).read_bytes())


def tensors_in(folder):
    return safetensors.numpy.load_file(folder / TENSORS)


def changed(folder, name="plain", tensors=None, **fields):
    """A copy of a recorded adapter, with other fields and tensors. None removes a tensor."""
    shutil.copytree(DATA / name, folder, dirs_exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(config_in(folder) | fields))
    kept = {k: x for k, x in (tensors_in(folder) | (tensors or {})).items() if x is not None}
    safetensors.numpy.save_file(kept, folder / TENSORS)
    return folder


def square(name="fc.weight", use=lambda w: jnp.ones(4) @ w.T, *others, **options):
    """A LoRA that has been traced on one square weight, and a state in which it has trained."""

    def model():
        return use(jv.get_variable(name, (4, 4))), [declare() for declare in others]

    lora = LoRA(2, 6, **{"match": name, **options})
    adapted = jv.transform(jv.with_creator(model, lora))
    jax.eval_shape(adapted.apply, state := adapted.init(KEY))
    return lora, as_if_trained(state)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("patterns", SCANNED),
        ("gpt2", GPT2()),
        slow("plain", Llama()),
        slow("plain", FLAX),
        slow("patterns", Llama(names="flax")),
        slow("embedding", SCANNED),
        slow("embedding", Llama(scan=True, names="flax", one_hot=True)),
        slow("whole", FLAX),
        slow("whole", Llama()),
        slow("tied", TIED),
        slow("tied-whole", TIED),
        slow("gpt2-tied", GPT2()),
        slow("conv", Conv()),
        slow("conv", Conv(flax=True)),
    ],
)
def test_a_loaded_adapter_computes_what_pytorch_does(name, model):
    assert_close(outputs(model, LoRA.load(DATA / name)), RECORDED[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"), [("embedding", SCANNED), ("whole", FLAX), ("gpt2-tied", GPT2())]
)
def test_merging_into_the_base_alone_computes_what_pytorch_does(name, model):
    plain = jv.transform(model)
    state = plain.init_from(LoRA.load(DATA / name).merge(model.base()), KEY, model.inputs)
    assert_close(jax.jit(plain.apply)(state, model.inputs)[0], RECORDED[name])


@pytest.mark.slow
def test_a_saved_copy_of_the_base_stays_frozen_outlasts_a_restore_and_is_saved_again(tmp_path):
    apply, state = start(SCANNED, lora := LoRA.load(DATA / "embedding"))
    assert all("lora" in name for name in state.trainable())
    jv.checkpoint.save(tmp_path / "base.safetensors", SCANNED.base())
    state = jv.checkpoint.restore(tmp_path / "base.safetensors", state, weights_only=True)
    assert_close(apply(state), RECORDED["embedding"])
    lora.save(tmp_path / "own.safetensors", state)
    assert_close(outputs(SCANNED, LoRA.load(tmp_path / "own.safetensors")), RECORDED["embedding"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["embedding", "whole"])
def test_an_adapter_joins_a_store_that_has_its_base_and_is_written_from_it(tmp_path, name):
    model, lora = Llama(), LoRA.load(DATA / name)
    jv.checkpoint.save(tmp_path / "base.safetensors", model.base())
    with jv.Store() as store:
        model(model.inputs)
        jv.checkpoint.restore(tmp_path / "base.safetensors", store, weights_only=True)
        with jv.variable_scope("", reuse="auto"):
            assert_close(jv.with_creator(model, lora)(model.inputs), RECORDED[name])
    lora.save(tmp_path / "out", store, format="peft")
    jax.tree.map(assert_close, tensors_in(tmp_path / "out"), tensors_in(DATA / name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["untied", "untied-whole"])
def test_an_embedding_that_peft_unties_needs_a_head_of_its_own(name):
    class Untied(Llama):
        def base(self):
            return super().base() | {"lm_head.weight": TIED.base()["model.embed_tokens.weight"]}

    assert_close(outputs(Untied(scan=True), LoRA.load(DATA / name)), RECORDED[name])


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("untied", TIED),
        ("untied-whole", TIED),
        ("whole", TIED),
        ("embedding", TIED),
        slow("gpt2-untied", GPT2()),
    ],
)
def test_a_tied_model_is_refused_if_peft_has_untied_it(name, model):
    with pytest.raises(ValueError, match=r"variable of its own|otherwise than the embedding"):
        LoRA.load(DATA / name).merge(model.base())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("untied", TIED, "variable of its own"),
        ("untied-whole", TIED, "variable of its own"),
        ("plain", Llama(scan=True, transposed=True), "transpose|fan_in_fan_out"),
    ],
)
def test_a_model_that_uses_a_weight_otherwise_is_refused(name, model, message):
    with pytest.raises(ValueError, match=message):
        outputs(model, LoRA.load(DATA / name))


@pytest.mark.slow
def test_a_square_weight_that_is_used_transposed_is_refused(tmp_path):
    lora, state = square()
    lora.save(tmp_path, state, format="peft")
    model = jv.with_creator(
        lambda: jnp.ones(4) @ jv.get_variable("fc.weight", (4, 4)), LoRA.load(tmp_path)
    )
    with pytest.raises(ValueError, match="with its transpose"):
        jv.transform(model).apply(jv.transform(model).init(KEY))


def test_weights_that_are_all_transposed_are_refused_until_the_config_says_so(tmp_path):
    base = Llama(transposed=True).base()
    with pytest.raises(ValueError, match="fan_in_fan_out"):
        LoRA.load(DATA / "plain").merge(base)
    with pytest.raises(ValueError, match=r"o_proj\.weight' may be transposed"):
        LoRA.load(DATA / "whole").merge(
            Llama(transposed=True).base() | {"lm_head.weight": np.ones((20, 8))}
        )
    merged = LoRA.load(changed(tmp_path, fan_in_fan_out=True)).merge(base)
    assert_close(merged[name := "model.layers.0.self_attn.q_proj.weight"], base[name] + delta().T)


def delta():
    tensors = tensors_in(DATA / "plain")
    return 1.5 * tensors[f"{Q_PROJ}.lora_B.weight"] @ tensors[f"{Q_PROJ}.lora_A.weight"]


def merged_delta(lora):
    base, name = Llama().base(), "model.layers.0.self_attn.q_proj.weight"
    return lora.merge(base)[name] - base[name]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("file", [CONFIG, TENSORS])
def test_an_old_config_is_read_as_an_editor_saves_it(tmp_path, encoding, file):
    old = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"]}
    text = json.dumps(old | {"enable_lora": None, "merge_weights": False, "from_the_future": []})
    (changed(tmp_path) / CONFIG).write_text(text, encoding)
    assert_close(merged_delta(LoRA.load(tmp_path / file)), delta())


def test_factors_in_half_precision_are_widened(tmp_path):
    halves = {k: x.astype(jnp.bfloat16) for k, x in tensors_in(DATA / "plain").items()}
    a, b = (halves[f"{Q_PROJ}.lora_{x}.weight"].astype("f") for x in "AB")
    np.testing.assert_allclose(
        merged_delta(LoRA.load(changed(tmp_path, tensors=halves))), 1.5 * b @ a, atol=1e-6
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("peft_type", "ADALORA"),
        ("alora_invocation_tokens", [1]),
        ("lora_bias", True),
        ("layer_replication", [[0, 2]]),
        ("target_parameters", ["experts"]),
        ("trainable_token_indices", [0]),
        ("use_qalora", True),
        *(("init_lora_weights", x) for x in ("pissa_niter_4", "olora", "corda", "loftq", "new")),
        ("from_the_future", 0.5),
        ("r", "2"),
        ("lora_alpha", None),
        ("use_rslora", "false"),
        ("rank_pattern", {"(": 2}),
        ("target_modules", 3),
    ],
)
def test_a_config_that_is_not_computed_is_refused_by_its_key(tmp_path, key, value):
    with pytest.raises(ValueError, match=rf"{key}(=|' in)"):
        LoRA.load(changed(tmp_path, **{key: value}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 4}, "have rank 2, but"),
        ({"target_modules": ["q_proj"]}, "v_proj', which .* does not target"),
        ({"layers_to_transform": 0}, r"layers\.1\..* does not target"),
        ({"exclude_modules": ".*v_proj"}, "does not target"),
        ({"tensors": {f"{Q_PROJ}.lora_magnitude_vector": np.ones(8)}}, "lora_magnitude_vector"),
        ({"tensors": {"unet.weight": np.ones(8)}}, "unet.weight"),
        ({"tensors": {f"{Q_PROJ}.lora_B.weight": None}}, "lacks"),
        ({"tensors": {f"{Q_PROJ}.lora_A.weight": None}}, "lora_B"),
        ({"tensors": {f"{Q_PROJ}.lora_B.weight": np.ones((8, 1))}}, "without groups"),
    ],
)
def test_tensors_that_do_not_fit_their_config_are_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        LoRA.load(changed(tmp_path, **change))


def test_damaged_missing_and_pickled_files_are_refused(tmp_path):
    for text in ('{"r": 2', "[]"):
        (changed(tmp_path) / CONFIG).write_text(text)
        with pytest.raises(ValueError, match="not a JSON object"):
            LoRA.load(tmp_path)
    (changed(tmp_path) / CONFIG).unlink()
    with pytest.raises(FileNotFoundError, match=CONFIG):
        LoRA.load(tmp_path)
    (changed(tmp_path) / TENSORS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ValueError, match="is a pickle"):
        LoRA.load(tmp_path)


def test_names_that_are_ambiguous_or_foreign_need_rename():
    base = Llama().base()
    two = {f"{scope}/{name}": x for scope in ("student", "teacher") for name, x in base.items()}
    with pytest.raises(ValueError, match="Say which with `rename`"):
        LoRA.load(DATA / "plain").merge(two)
    merged = LoRA.load(DATA / "plain", rename={"model": "student/model"}).merge(two)
    name = "model.layers.0.self_attn.q_proj.weight"
    assert_close(merged[f"student/{name}"] - merged[f"teacher/{name}"], delta())
    with pytest.raises(ValueError, match="pass `rename`"):
        LoRA.load(DATA / "plain").merge({f"text.{name}": x for name, x in base.items()})
    with pytest.raises(ValueError, match="`rename` drops it"):
        LoRA.load(DATA / "whole", rename={"lm_head": None})


@pytest.mark.parametrize(
    ("name", "model"),
    [("patterns", SCANNED), slow("tied", TIED), slow("whole", FLAX), slow("gpt2", GPT2())],
)
def test_a_loaded_adapter_is_written_as_peft_wrote_it(tmp_path, name, model):
    _, state = start(model, lora := LoRA.load(DATA / name))
    lora.save(tmp_path, state, format="peft")
    ours, theirs = tensors_in(tmp_path), tensors_in(DATA / name)
    theirs.pop("base_model.model.lm_head.base_layer.weight", None)
    assert {k: x.shape for k, x in ours.items()} == {k: x.shape for k, x in theirs.items()}
    assert config_in(tmp_path)["base_model_name_or_path"].startswith("tiny/")
    again, first = (LoRA.load(x).merge(model.base()) for x in (tmp_path, DATA / name))
    jax.tree.map(assert_close, again, first)


@pytest.mark.parametrize("axes", ["io", "oi"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_square_weight_is_written_for_the_side_that_the_input_meets(
    tmp_path, axes, is_transposed
):
    lora, state = square(use=lambda w: jnp.ones(4) @ (w.T if is_transposed else w), axes=axes)
    lora.save(tmp_path, state, format="peft")
    config, tensors = config_in(tmp_path), tensors_in(tmp_path)
    a, b = (tensors[f"base_model.model.fc.lora_{x}.weight"] for x in "AB")
    update = lora.merge(state)["fc.weight"] - state["fc.weight"]
    assert_close(config["lora_alpha"] / config["r"] * b @ a, update if is_transposed else update.T)
    assert config["fan_in_fan_out"] is not is_transposed


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("fc.weight", jnp.sum), {}, "two equal axes"),
        (("embed.weight", jnp.sum), {"axes": "oi"}, "an embedding or a linear layer"),
        (("fc.weight", lambda w: jnp.ones(4) @ w @ w.T), {}, "both 'fc.weight' and its transpose"),
        (("fc/w", lambda w: jnp.ones(4) @ w), {}, "only a module's `weight`"),
        (
            ("fc.weight", lambda w: jnp.ones(4) @ w, lambda: jv.get_variable("fc.gain", (4,))[0]),
            {"train": "fc.gain"},
            "'fc.gain' is trained whole",
        ),
    ],
)
def test_what_peft_cannot_express_is_refused(tmp_path, arguments, options, message):
    lora, state = square(*arguments, **options)
    with pytest.raises(ValueError, match=message):
        lora.save(tmp_path / "out", state, format="peft")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_layers_that_flax_has_stacked_go_out_one_by_one_and_come_back(tmp_path):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            heads = nn.DenseGeneral((2, 2), name="q_proj")(x)
            return nn.Dense(4, name="o_proj")(jnp.tanh(heads).reshape(x.shape)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Layer, length=3, **axes)(name="layers")(x, None)
            return nn.Dense(4, name="score")(x)

    x, model = np.eye(4, dtype="f"), jv.from_flax(Model())
    lora = LoRA(2, match="*kernel", axes={"*q_proj*": "ioo"}, train="*score*")
    adapted = jv.transform(jv.with_creator(model, lora))
    state = as_if_trained(adapted.init(KEY, x))
    lora.save(tmp_path, state, format="peft")
    tensors, name = tensors_in(tmp_path), "model/layers/q_proj/kernel"
    a, b = (tensors[f"base_model.model.model.layers.2.q_proj.lora_{x}.weight"] for x in "AB")
    assert_close((b @ a).T, (lora.merge(state)[name] - state[name])[2].reshape(4, 4))
    assert_close(tensors["base_model.model.score.weight"], state["model/score/kernel"].T)
    assert config_in(tmp_path)["modules_to_save"] == ["score"]
    again = jv.transform(jv.with_creator(model, LoRA.load(tmp_path)))
    base = {k: value for k, value in state.items() if "layers" in k and "lora" not in k}
    assert_close(again.apply(again.init_from(base, KEY, x), x)[0], adapted.apply(state, x)[0])


def test_rename_gives_the_hubs_names(tmp_path):
    lora, state = square("fc/w")
    lora.save(tmp_path, state, format="peft", rename={"fc/w": "bert.dense.weight"})
    assert sorted(tensors_in(tmp_path))[0] == "base_model.model.bert.dense.lora_A.weight"


def test_saving_replaces_two_files_and_keeps_the_old_ones_if_it_fails(tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    (out / "tokenizer.json").write_text("{}")
    blobs = changed(tmp_path / "blobs")
    for file in (CONFIG, TENSORS):
        (out / file).symlink_to(blobs / file)
    lora, state = square()

    def full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(OSError, match="No space"):
            lora.save(out, state, format="peft")
    assert_close(merged_delta(LoRA.load(out)), delta())
    lora.save(out, state, format="peft")
    assert sorted(file.name for file in out.iterdir()) == [CONFIG, TENSORS, "tokenizer.json"]
    assert config_in(out)["lora_alpha"] == 6
    assert_close(merged_delta(LoRA.load(blobs)), delta())

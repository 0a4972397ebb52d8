"""`LanguageModel` against Transformers' recorded outputs, and beside the library's features."""

import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import jaxvars as jv
from jaxvars.recipes import LanguageModel

DATA = Path(__file__).parents[1] / "data"
MODELS = DATA / "language"
RECORDED = dict(np.load(MODELS / "outputs.npz"))
TOKENS = RECORDED["tokens"].astype(np.int32)
PROMPTS = np.array([TOKENS[0, :9], [-1] * 6 + [*TOKENS[1, :3]]], np.int32)
VARIANTS = {name: (name, {}) for name in ("qwen2", "llama", "biased", "mistral", "qwen3")}
VARIANTS |= json.loads((MODELS / "variants.json").read_text())
KEY = jax.random.key(0)
SMOLLM2 = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
UP = "model.layers/mlp.up_proj.weight"


def copy_of(name, folder, **changes):
    """A model's folder with changes to its config, in which None removes a key."""
    shutil.copytree(MODELS / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    config = {key: value for key, value in config.items() if changes.get(key, 0) is not None}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def run(fn, *args):
    pure = jv.transform(fn)
    return jax.jit(pure.apply)(pure.init(KEY, *args), *args)[0]


def assert_logits(logits, name):
    np.testing.assert_allclose(np.asarray(logits)[..., :16], RECORDED[name], atol=1e-4, rtol=0)


def loss_of(model):
    def loss(tokens):
        logits = model(tokens[:, :-1])
        return jv.global_mean(
            optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        )

    return loss


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", VARIANTS)
def test_logits_and_greedy_tokens_are_those_of_transformers(name, tmp_path):
    base, changes = VARIANTS[name]
    model = LanguageModel(copy_of(base, tmp_path, **changes))
    logits, new = run(lambda x, y: (model(x), model.generate(y, 8, stop=())), TOKENS, PROMPTS)
    assert_logits(logits, name)
    np.testing.assert_array_equal(new, RECORDED[f"{name}/greedy"])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2"}, "model_type='gemma2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_scaling.rope_type='longrope'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor must be"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"hidden_size": "32"}, "hidden_size must be"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        LanguageModel(copy_of("biased", tmp_path, **changes))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"vocab_size": 65}, r"has the shape \(64, 32\) there"),
        ({"mlp_bias": False}, "has the weight 'model.layers.0.mlp.down_proj.bias'"),
        ({"num_hidden_layers": 2}, "has 3 layers there"),
    ],
)
def test_weights_that_the_config_does_not_describe_are_refused(changes, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        jv.transform(LanguageModel(copy_of("biased", tmp_path, **changes))).init(KEY, TOKENS)


def test_a_folder_without_a_model_says_what_it_lacks(tmp_path):
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        LanguageModel(tmp_path / "mistyped")
    with pytest.raises(ValueError, match="has an adapter"):
        LanguageModel(DATA / "peft" / "plain")
    (copy_of("qwen3", tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle"):
        LanguageModel(tmp_path)


@pytest.mark.parametrize(
    ("kind", "says"),
    [
        ("GatedRepoError", "It is gated"),
        ("RepositoryNotFoundError", "No folder or public model"),
        ("RevisionNotFoundError", "no revision 'v2'"),
        ("LocalEntryNotFoundError", "not in the cache"),
    ],
)
def test_the_hubs_errors_are_short(kind, says, monkeypatch):
    import huggingface_hub

    def fail(*args, **kwargs):
        error = getattr(huggingface_hub.errors, kind)
        raise error.__new__(error)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(OSError, match=f"^Cannot get the model 'some/model'.*{says}"):
        LanguageModel("some/model", revision="v2")


@pytest.mark.parametrize(
    ("tokens", "says"),
    [
        ([1, 2], "shape"),
        ("text", "encode"),
        ([[1.5]], "integer"),
        ([[1], []], "empty"),
        ([[64]], "no token 64"),
    ],
)
def test_bad_tokens_are_refused(tokens, says):
    with pytest.raises(ValueError, match=says):
        LanguageModel(MODELS / "qwen3")(tokens)


@pytest.mark.slow
@pytest.mark.optimized
def test_smollm2_has_the_logits_of_transformers():
    try:
        model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct", revision=SMOLLM2)
    except OSError as error:
        pytest.skip(str(error))
    recorded = np.load(MODELS / "smollm2.npz")
    prompt = model.tokenizer.chat([{"role": "user", "content": "What is the capital of France?"}])
    assert prompt == recorded["tokens"].tolist()
    logits, new = run(lambda x: (model(x), model.generate(x, 12)), np.array([prompt]))
    np.testing.assert_allclose(logits[0, :, ::100], recorded["logits"], atol=1e-3, rtol=0)
    assert model.tokenizer.decode(new[0]) == "The capital of France is Paris."


@pytest.mark.slow
class TestWeights:
    @pytest.mark.parametrize("kept", [("model.embed_tokens", "lm_head"), ("lm_head",)])
    def test_a_tied_table_may_be_saved_under_either_name(self, kept, tmp_path):
        def change(tensors):
            table = tensors.pop("model.embed_tokens.weight")
            return tensors | {f"{name}.weight": table.copy() for name in kept}

        model = LanguageModel(with_tensors(copy_of("qwen3", tmp_path), change))
        with jv.Store() as store:
            assert_logits(model(TOKENS), "qwen3")
        assert "lm_head.weight" not in store.state

    def test_a_head_that_differs_is_kept_though_the_config_ties_it(self, tmp_path):
        model = LanguageModel(copy_of("biased", tmp_path, tie_word_embeddings=True))
        assert_logits(run(model, TOKENS), "biased")

    def test_those_from_bitsandbytes_stay_codes_and_mean_what_it_expands_them_to(self, tmp_path):
        folder, floats = DATA / "bitsandbytes" / "llama", tmp_path / "model.safetensors"
        shutil.copy(folder.with_suffix(".safetensors"), floats)
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
        (tmp_path / "config.json").write_text(json.dumps(config))
        model, tokens = LanguageModel(folder, "bfloat16"), TOKENS % config["vocab_size"]
        wide = jv.with_creator(model, jv.creators.cast("float32"))
        expected = run(LanguageModel(tmp_path), tokens)
        np.testing.assert_allclose(run(wide, tokens), expected, atol=1e-5)
        assert model.is_quantized
        assert UP not in jv.transform(model).init(KEY, tokens).trainable()

    def test_a_restore_overrides_them(self, tmp_path):
        model = LanguageModel(MODELS / "qwen3")
        state = jv.transform(model).init(KEY, TOKENS)
        jv.checkpoint.save(tmp_path / "tuned", state.replace({UP: state[UP] / 3}))
        restored = jv.with_creator(model, jv.checkpoint.on_create(tmp_path / "tuned"))
        with jv.Store() as store:
            jv.checkpoint.restore(tmp_path / "tuned", store)
            model(TOKENS)
        for found in (store.state, jv.transform(restored).init(KEY, TOKENS)):
            np.testing.assert_array_equal(found[UP], state[UP] / 3)

    def test_two_models_share_no_variables(self):
        first, second = LanguageModel(MODELS / "mistral"), LanguageModel(MODELS / "qwen2")
        with pytest.raises(ValueError, match=r"are those of .*mistral"):
            jv.transform(lambda x: first(x) + second(x)).init(KEY, TOKENS)
        with pytest.raises(ValueError, match=r"are those of .*mistral"):
            jv.transform(second).apply(jv.transform(first).init(KEY, TOKENS), TOKENS)
        with jv.Store():
            first(TOKENS)
            assert_logits(LanguageModel(MODELS / "mistral")(TOKENS), "mistral")
            with pytest.raises(ValueError, match="variable_scope"):
                second(TOKENS)
            with jv.variable_scope("student"):
                assert_logits(second(TOKENS), "qwen2")

    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    def test_half_precision_is_close(self, dtype):
        model = LanguageModel(MODELS / "qwen3", dtype)
        with jv.Store() as store:
            logits = model(TOKENS)
        assert (logits.dtype, store.state[UP].dtype) == (jnp.float32, jnp.dtype(dtype))
        assert 1e-4 < abs(logits[..., :16] - RECORDED["qwen3"]).max() < 0.1

    def test_a_narrow_model_can_compute_in_float32(self):
        model = LanguageModel(MODELS / "qwen3", LanguageModel(MODELS / "qwen3").saved_dtype)
        assert_logits(run(jv.with_creator(model, jv.creators.cast("float32")), TOKENS), "qwen3")

    def test_a_merged_model_loads_from_its_folder(self, tmp_path):
        model = LanguageModel(MODELS / "llama", "bfloat16")
        lora = jv.creators.LoRA(2, match=model.PROJECTIONS, axes="oi")
        adapted = jv.with_creator(jv.with_creator(model, lora), jv.creators.cast("float32"))
        state = jv.transform(adapted).init(KEY, TOKENS)
        state = state.replace({name: x + 0.01 for name, x in state.trainable().items()})
        with pytest.raises(ValueError, match=r"lora\.merge"):
            model.save(tmp_path, state)
        model.save(tmp_path, lora.merge(state))
        merged, expected = LanguageModel(tmp_path), jv.transform(adapted).apply(state, TOKENS)[0]
        np.testing.assert_allclose(run(merged, TOKENS), expected, atol=1e-4)
        assert merged.tokenizer.encode("the river") == model.tokenizer.encode("the river")
        with pytest.raises(FileExistsError):
            model.save(tmp_path, lora.merge(state))

    def test_of_two_models_each_saves_its_own(self, tmp_path):
        teacher, student = LanguageModel(MODELS / "mistral"), LanguageModel(MODELS / "qwen2")
        with jv.Store() as store:
            teacher(TOKENS)
            with pytest.raises(ValueError, match="not this model's"):
                student.save(tmp_path, store)
            with jv.variable_scope("student"):
                student(TOKENS)
        student.save(tmp_path / "student", store)
        assert_logits(run(LanguageModel(tmp_path / "student"), TOKENS), "qwen2")
        with pytest.raises(ValueError, match="a model under each"):
            LanguageModel(MODELS / "qwen2").save(tmp_path / "either", store)

    def test_a_folder_that_has_changed_is_refused(self, tmp_path):
        unused, used = (LanguageModel(copy_of("qwen3", tmp_path)) for _ in range(2))
        jv.transform(used).init(KEY, TOKENS)
        with_tensors(tmp_path, lambda tensors: {name: -x for name, x in tensors.items()})
        for model in (unused, used):
            with pytest.raises(OSError, match="changed"):
                jv.transform(model).init(KEY, TOKENS)

    def test_a_refused_model_leaves_a_store_to_the_next(self, tmp_path):
        with jv.Store() as store:
            with pytest.raises(ValueError, match="does not describe"):
                LanguageModel(copy_of("biased", tmp_path, mlp_bias=False))(TOKENS)
            assert not store.state
            assert_logits(LanguageModel(MODELS / "biased")(TOKENS), "biased")

    def test_named_templates_are_used_and_saved(self, tmp_path):
        (named := copy_of("llama", tmp_path / "base") / "additional_chat_templates").mkdir()
        (named / "tool_use.jinja").write_text("the {{ messages[0].content }}")
        (named.parent / "chat_template.jinja").write_text("the text")
        model = LanguageModel(named.parent)
        model.save(tmp_path / "saved", jv.transform(model).init(KEY, TOKENS))
        tokenizer = LanguageModel(tmp_path / "saved").tokenizer
        found = tokenizer.chat([{"role": "user", "content": "river"}], [])
        assert found == tokenizer.encode("the river")


@pytest.mark.slow
class TestGenerating:
    model, greedy = LanguageModel(MODELS / "mistral"), RECORDED["mistral/greedy"]

    def test_padding_is_not_seen_wherever_it_is(self):
        padded = np.insert(TOKENS, [0, 0, 5, 24], -1, axis=1)
        assert_logits(np.delete(run(self.model, padded), [0, 1, 7, 27], axis=1), "mistral")

    def test_one_store_takes_any_batch_and_keeps_no_cache(self):
        with jv.Store() as store:
            both = self.model.generate([TOKENS[0, :9].tolist(), TOKENS[1, :3].tolist()], 8, stop=())
            one = self.model.generate(TOKENS[1:, :3], 5, stop=())
        np.testing.assert_array_equal(both, self.greedy)
        np.testing.assert_array_equal(one, self.greedy[1:, :5])
        assert set(store.state) == set(jv.transform(self.model).init(KEY, TOKENS))

    def test_a_row_stops_at_its_end_token(self, tmp_path):
        end = int(self.greedy[0, 2])
        (copy_of("mistral", tmp_path) / "generation_config.json").write_text(
            json.dumps({"eos_token_id": [63, end], "pad_token_id": 1})
        )
        ended = np.isin(self.greedy, [63, end])
        expected = np.where(ended.cumsum(1) - ended > 0, 1, self.greedy)
        model = LanguageModel(tmp_path)
        np.testing.assert_array_equal(run(lambda x: model.generate(x, 8), PROMPTS), expected)

    @pytest.mark.parametrize("limits", [{}, {"top_k": 3}, {"top_p": 0.5}])
    def test_draws_follow_the_probabilities(self, limits):
        logits = np.asarray(run(self.model, TOKENS[:1, :2]), float)[0, -1]
        chances = np.exp(logits / 0.7) / np.exp(logits / 0.7).sum()
        order = np.argsort(-chances)
        count = np.searchsorted(chances[order].cumsum(), limits.get("top_p", 2)) + 1
        chances[order[limits.get("top_k", count) :]] = 0
        prompts = np.repeat(TOKENS[:1, :2], 8000, axis=0)
        drawn = run(lambda x: self.model.generate(x, 1, temperature=0.7, **limits), prompts)
        shares = np.bincount(drawn[:, 0], minlength=64) / 8000
        np.testing.assert_allclose(shares, chances / chances.sum(), atol=0.02)
        assert not shares[chances == 0].any()

    def test_an_unknown_token_under_jit_gives_no_answer(self):
        new = run(lambda x: self.model.generate(jnp.where(x < 0, 64, x), 2, stop=()), PROMPTS)
        assert new[:, 0].tolist() == [self.greedy[0, 0], -1]

    def test_an_export_generates_for_any_batch(self, tmp_path):
        generate = functools.partial(self.model.generate, steps=8, stop=())
        form = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), jnp.int32)
        state = jv.transform(generate).init(KEY, PROMPTS)
        jv.export.save(tmp_path / "served", state, {"generate": (generate, form)})
        served = jv.export.load(tmp_path / "served")["generate"]
        np.testing.assert_array_equal(served(PROMPTS), self.greedy)
        np.testing.assert_array_equal(served(TOKENS[1:, :3]), self.greedy[1:])


PLACEMENTS = {
    "replicas": (2, 1, []),
    "sharded": (2, 1, [jv.creators.shard()]),
    "split": (4, 2, [jv.creators.partition(LanguageModel(MODELS / "qwen2").partition)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("tuning", ["whole", "qlora"])
def test_it_trains_and_generates_alike_however_it_is_placed(placement, tuning):
    model = LanguageModel(MODELS / "llama")
    inner = [
        jv.creators.LoRA(2, match=model.PROJECTIONS, axes="oi"),
        jv.creators.quantize("nf4", model.PROJECTIONS, axes="oi"),
    ] * (tuning == "qlora")

    def outcome(devices, parts, creators, budget):
        strategy = jv.MirroredStrategy(jax.devices()[:devices], tensor_parallel=parts)
        optimizer = jv.optim.SGD(0.5)

        def step(tokens, prompts):
            new = model.generate(prompts, 4, stop=[int(RECORDED["llama/greedy"][0, 1])])
            return optimizer.minimize(jv.limit_memory(loss_of(model), budget), tokens), new

        for creator in (*inner, *creators):
            step = jv.with_creator(step, creator)
        train = jv.transform(lambda *x: strategy.gather(strategy.run(step, x)[1]))
        batch = strategy.distribute_batch((TOKENS, PROMPTS))
        new, state = jax.jit(train.apply)(train.init(KEY, *batch), *batch)
        return new, state.trainable()

    (new, weights), (alone, expected) = outcome(*PLACEMENTS[placement], 0), outcome(1, 1, [], "1GB")
    np.testing.assert_array_equal(new, alone)
    for name in expected:
        np.testing.assert_allclose(weights[name], expected[name], atol=2e-5, err_msg=name)

"""The GPT-2 example, against what Transformers computes. `record_gpt2.py` recorded that."""

import importlib
import json
import os
import pathlib
import shutil
import sys

import jax
import numpy as np
import optax
import pytest

import jaxvars as jv
from tests.checkpoint.coded import rounded
from tests.helpers import KEY, devices

ROOT = pathlib.Path(__file__).parents[2]
EXAMPLE, TINY = ROOT / "examples" / "gpt2", str(ROOT / "tests" / "data" / "gpt2-tiny")
RECORDED = dict(np.load(ROOT / "tests" / "data" / "gpt2_logits.npz"))
TEXT = " ".join(f"Señal {n} is {'odd' if n % 2 else 'even'}." for n in range(60))


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        yield importlib.import_module("generate")


def loaded(example, name):
    model = jv.transform(example.gpt2.pretrained(name=name))
    like = jax.eval_shape(model.init, KEY, RECORDED["tokens"])
    state = jv.checkpoint.restore(example.gpt2.folder(name), like, rename=example.gpt2.rename)
    return jax.jit(lambda tokens: model.apply(state, tokens)[0]), state


def train(folder, **keys):
    devices(4 if "tensor_parallel" in keys else 2)
    folder.mkdir(exist_ok=True)
    (folder / "my.txt").write_text(TEXT, "utf-8")
    small = {
        "model.options.name": TINY,
        "data.classes": 256,
        "data.options.path": str(folder / "my.txt"),
        "data.options.length": 16,
        "optimizer.name": "sgd",
        "optimizer.learning_rate": 0.1,
        "optimizer.warmup": 0,
        "replicas": 2,
        "steps": 6,
        "log_every": 1,
    }
    return jv.train.run(EXAMPLE / "lora.yaml", small | keys, out=folder / "run")


@pytest.fixture(scope="module")
def trained(example, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    with pytest.MonkeyPatch.context() as patch:  # As with a JAX that is too new for Flax's NNX.
        patch.delattr("flax.nnx", raising=False)
        patch.setitem(sys.modules, "flax.nnx", None)
        return folder / "run", train(folder)


def perplexity(example, name):
    tokens = np.array(example.text.tokenizer(name).encode(TEXT).ids)
    tokens, (logits_of, _) = tokens[len(tokens) * 9 // 10 :], loaded(example, name)
    windows = (tokens[start : start + 17] for start in range(0, len(tokens) - 1, 16))
    losses = [
        optax.softmax_cross_entropy_with_integer_labels(logits_of(x[None, :-1])[0], x[1:])
        for x in windows
    ]
    return np.exp(np.concatenate(losses).mean())


def test_the_logits_are_those_of_transformers(example):
    logits = loaded(example, TINY)[0](RECORDED["tokens"])
    np.testing.assert_allclose(logits, RECORDED["tiny"], atol=1e-5)


def test_a_name_downloads_every_file_that_the_example_reads(example, monkeypatch, tmp_path):
    def download(name, file):
        return shutil.copy(pathlib.Path(TINY, file), tmp_path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert example.gpt2.folder("a/model") == tmp_path
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(TINY))


def test_generating_with_a_cache_gives_the_tokens_of_transformers(example):
    model, (_, state) = example.gpt2.pretrained(name=TINY), loaded(example, TINY)
    tokens = example.generate(model, dict(state), RECORDED["tokens"][0].tolist(), 10)
    assert list(tokens) == RECORDED["continued"].tolist()


@pytest.mark.slow
def test_the_perplexities_are_those_of_the_base_and_of_the_merged_file(example, trained, tmp_path):
    run, _ = trained
    example.main([str(run), "Señal", "--tokens=2", f"--merge={tmp_path / 'merged'}"])
    result = json.loads((run / "result.json").read_text())
    before, after = (result[key]["perplexity"] for key in ("metrics_at_start", "metrics"))
    assert after < 0.9 * before
    assert before == pytest.approx(perplexity(example, TINY), rel=1e-5)
    assert after == pytest.approx(perplexity(example, str(tmp_path / "merged")), rel=1e-5)
    assert jv.checkpoint.load(tmp_path / "merged").keys() == jv.checkpoint.load(TINY).keys()


@pytest.mark.slow
def test_a_run_with_moving_averages_is_merged_as_it_was_scored(example, tmp_path):
    scored = train(tmp_path, average=0.9, replicas=1).metrics["perplexity"]
    example.save_for_transformers(*example.merged_weights(tmp_path / "run"), tmp_path / "merged")
    assert scored == pytest.approx(perplexity(example, str(tmp_path / "merged")), rel=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        {"shard": True, "tensor_parallel": 2},
        pytest.param({"shard": True}, marks=pytest.mark.slow),
        pytest.param({"replicas": 1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_run_resumes_under_another_placement_with_the_same_numbers(trained, tmp_path, keys):
    train(tmp_path, steps=3)
    resumed, whole = train(tmp_path, **keys), trained[1]
    for name, value in whole.state.trainable().items():
        np.testing.assert_allclose(resumed.state[name], value, atol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.optimized
def test_the_logits_of_distilgpt2_are_those_of_transformers(example):
    try:
        example.gpt2.folder(name := "distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    logits = loaded(example, name)[0](RECORDED["tokens"])
    np.testing.assert_allclose(logits[..., ::100], RECORDED["distilgpt2"], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_the_adapter_for_peft_is_the_merged_model(example, trained, tmp_path):
    out, tokens = [f"--{x}={tmp_path / x}" for x in ("peft", "merge")], RECORDED["tokens"]
    example.main([str(trained[0]), "Señal", "--tokens=1", *out])
    merged = loaded(example, str(tmp_path / "merge"))[0](tokens)
    assert np.abs(merged - RECORDED["tiny"]).max() > 0.1
    lora = jv.creators.LoRA.load(tmp_path / "peft")
    model = jv.transform(jv.with_creator(example.gpt2.pretrained(name=TINY), lora))
    state = model.init_from(dict(loaded(example, TINY)[1]), KEY, tokens)
    np.testing.assert_allclose(model.apply(state, tokens)[0], merged, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_quantised_run_is_merged_and_written_for_peft_as_it_was_scored(example, tmp_path):
    done = train(tmp_path, quantize="nf4", steps=2)
    out = [f"--{x}={tmp_path / x}" for x in ("peft", "merge")]
    example.main([str(tmp_path / "run"), "Señal", "--tokens=1", *out])
    expected = perplexity(example, str(tmp_path / "merge"))
    np.testing.assert_allclose(done.metrics["perplexity"], expected, rtol=1e-4)
    base = {
        k: rounded(x.mT).mT for k, x in loaded(example, TINY)[1].to_dict().items() if "c_fc/w" in k
    }
    lora = jv.creators.LoRA.load(tmp_path / "peft")
    weights = loaded(example, str(tmp_path / "merge"))[1]
    for name, weight in base.items():
        update = 2 * done.state[f"{name}/lora_a"] @ done.state[f"{name}/lora_b"]
        np.testing.assert_allclose(weights[name], weight + update, atol=1e-6)
        np.testing.assert_allclose(
            lora.merge({k: done.state[k] for k in weights})[name], weights[name], atol=1e-6
        )


@pytest.mark.slow
def test_transformers_loads_the_merged_model_and_agrees(example, trained, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    example.save_for_transformers(*example.merged_weights(trained[0]), out := tmp_path / "merged")
    model, problems = transformers.GPT2LMHeadModel.from_pretrained(out, output_loading_info=True)
    assert not any(problems.values())
    theirs = model.eval()(torch.tensor(RECORDED["tokens"])).logits.detach()
    assert np.abs(theirs.numpy() - RECORDED["tiny"]).max() > 0.1
    np.testing.assert_allclose(loaded(example, str(out))[0](RECORDED["tokens"]), theirs, atol=1e-5)

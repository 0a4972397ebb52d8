"""Training, using and exporting with the `chat` preset."""

import csv
import json
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars._command.config.loading import load
from jaxvars._command.runs import cluster
from jaxvars._tables.spreadsheet import as_csv
from jaxvars.train import ConfigError
from tests.helpers import KEY
from tests.train.chat.runs import CHATS, TINY, TOKENS, chat, logits, train, write
from tests.train.commands import read

SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "optimizer.clip_norm": None}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A LoRA run's folder, and its progress."""
    folder = tmp_path_factory.mktemp("chat")
    return folder / "run", train(folder, {"optimizer.learning_rate": 0.01})


def plain(folder=TINY):
    """A model's state, and its logits as a function of a state."""
    model = jv.transform(jv.recipes.LanguageModel(folder))
    return model.init(KEY, TOKENS), lambda state, tokens: model.apply(state, tokens)[0]


def mean_loss(state, apply, chats):
    """The loss per token of the answers, whose places are found without the command's help."""
    tokenizer, rows = jv.recipes.LanguageModel(TINY).tokenizer, []
    for record in chats:
        question, answer = record["messages"]
        prompt = tokenizer.chat([question])
        rows.append((prompt, tokenizer.encode(answer["content"] + "<|im_end|>", special=False)))
    tokens, counted = np.zeros((2, len(rows), 128), int)
    for row, (prompt, answer) in enumerate(rows):
        tokens[row, : len(prompt + answer)] = prompt + answer
        counted[row, len(prompt) : len(prompt + answer)] = 1
    chances = jax.nn.log_softmax(apply(state, tokens[:, :-1]))
    picked = jnp.take_along_axis(chances, tokens[:, 1:, None], -1)[..., 0]
    return -(picked * counted[:, 1:]).sum() / counted.sum()


def test_a_run_learns_and_records_its_base_without_copying_it(trained):
    run, done = trained
    result, curve = read(run)
    assert result["metrics"]["loss"] < result["metrics_at_start"]["loss"]
    assert [record["step"] for record in curve] == [0, 1, 2, 3, 4]
    base = json.loads((run / "preprocessing.json").read_text())["base"]
    assert base["name"] == str(TINY)
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= base["files"].keys()
    saved = jv.checkpoint.load(run / "checkpoints" / "ckpt-4")
    weights = {name for name in saved if name.startswith("model.")}
    assert weights == done.state.trainable().keys()
    assert len(weights) == 14
    assert all("_proj.weight/lora_" in name for name in weights)
    assert done.state["model.embed_tokens.weight"].dtype == jnp.bfloat16


def test_its_checkpoint_is_not_taken_for_a_whole_model(trained, tmp_path, capsys):
    run, done = trained
    path = run / "checkpoints" / "ckpt-4"
    for options in ({}, {"weights_only": True}):
        with pytest.raises(ValueError, match="holds only what differs from"):
            jv.checkpoint.restore(path, done.state, **options)
    with jv.Store() as store:
        jv.checkpoint.restore(path, store)
        with pytest.raises(ValueError, match="holds only what differs from"):
            jv.get_variable("model.norm.weight", (64,))
    with pytest.raises(ConfigError, match="--format transformers"):
        jv.train.run("digits", {"init.checkpoint": run, "init.partial": True}, out=tmp_path)
    assert main(["inspect", str(run)]) == 0
    assert capsys.readouterr().out.count("holds only what differs from") == 1


@pytest.mark.slow
def test_the_exports_and_the_checkpoint_give_the_runs_logits(trained, tmp_path):
    run, wanted = trained[0], logits(trained[0])
    state, apply = plain()
    assert np.abs(apply(state, TOKENS) - wanted).max() > 0.1
    assert main(["export", str(run), "--out", str(tmp_path / "merged")]) == 0
    state, apply = plain(tmp_path / "merged")
    np.testing.assert_allclose(apply(state, TOKENS), wanted, atol=1e-4)
    assert main(["export", str(run), "--format", "peft"]) == 0
    fields = json.loads((run / "peft" / "adapter_config.json").read_text())
    assert fields["base_model_name_or_path"] == str(TINY)
    for path in (run / "peft", run / "checkpoints" / "ckpt-4"):
        lora = jv.creators.LoRA.load(path)
        model = jv.transform(jv.with_creator(jv.recipes.LanguageModel(TINY), lora))
        found = model.apply(model.init(KEY, TOKENS), TOKENS)[0]
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_an_export_replaces_only_an_export(trained, tmp_path, capsys):
    def export(out):
        return main(["export", str(trained[0]), "--format", "peft", "--out", str(out)])

    assert export(tmp_path / "a") == export(tmp_path / "a") == 0
    (tmp_path / "a" / "adapter_config.json").write_text("{}")
    assert export(tmp_path / "a") == 2
    assert "was changed" in capsys.readouterr().err
    (tmp_path / "a" / "notes.txt").write_text("mine")
    for out, message in [
        (tmp_path / "a", "holds notes.txt"),
        (tmp_path / "a" / "notes.txt", "is a file"),
        (trained[0], "no part of an export"),
    ]:
        assert export(out) == 2
        assert message in capsys.readouterr().err
    assert (tmp_path / "a" / "notes.txt").read_text() == "mine"
    copy = shutil.copytree(TINY, tmp_path / "base")
    assert main(["export", str(trained[0]), f"model.pretrained={copy}", "--out", str(copy)]) == 2
    assert "would change the run's base" in capsys.readouterr().err


def test_another_kind_of_run_has_no_format(capsys, tmp_path):
    run = TINY.parents[1] / "run-v4"
    assert main(["export", str(run), "--format", "peft", "--out", str(tmp_path / "a")]) == 2
    assert "for the run of a language model" in capsys.readouterr().err


@pytest.mark.slow
def test_predict_answers_each_line_as_the_model_would_alone(trained, tmp_path, capsys):
    texts = ["Q1?", "a long question " * 9, "Q2, or not?"]
    file = write(tmp_path / "q.jsonl", [chat(text, id=n) for n, text in enumerate(texts)])
    out, short = tmp_path / "answers.csv", ["generate.max_tokens=4", "eval.batch_size=2"]
    assert main(["predict", str(trained[0]), str(file), *short, "--keep=id", f"--out={out}"]) == 0
    assert "3 of 3 answers were cut off" in capsys.readouterr().err
    with out.open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [(row["id"], row["cut_off"]) for row in rows] == [(x, "true") for x in "012"]
    tokenizer = jv.recipes.LanguageModel(TINY).tokenizer
    merged = jv.creators.LoRA.load(trained[0] / "checkpoints" / "ckpt-4").merge
    state, apply = plain()
    state, apply = state.replace(merged(state)), jax.jit(apply)
    for row, text in zip(rows, texts, strict=True):
        ids = tokenizer.chat(chat(text)["messages"])
        for _ in range(4):
            ids.append(int(apply(state, np.resize(ids, (1, 256)))[0, len(ids) - 1].argmax()))
        assert row["prediction"].removeprefix("'") == tokenizer.decode(ids[-4:])

    def sampled(seed):
        keys = [*short, "generate.temperature=2", f"seed={seed}"]
        twice = write(tmp_path / "twice.jsonl", [chat("Q1?")] * 3)
        return jv.train.predict(trained[0], twice, keys)["prediction"].tolist()

    assert len({*sampled(0), *sampled(1)}) == 6


def test_an_answer_stays_one_cell_of_text():
    answers = ["a\rb", 'say "x",\nthen y', "=1+1", ""]
    text = as_csv({"prediction": np.array(answers, object)})
    found = [row[1] for row in csv.reader(text.splitlines(keepends=True))][1:]
    assert found == ["a\rb", 'say "x",\nthen y', "'=1+1", ""]


@pytest.mark.slow
def test_replicas_and_micro_batches_weigh_each_token_as_one_big_batch_does(tmp_path, capsys):
    held = [chat("Why?", "ab " * n) for n in (1, 2, 19)]
    more = {
        **SGD,
        "lora.rank": 0,
        "steps": 2,
        "optimizer.accumulate": 2,
        "replicas": 2,
        "data.test_path": write(tmp_path / "held.jsonl", held),
        "eval.batch_size": 2,
    }
    done = train(tmp_path, more)
    assert "tokens/s" in capsys.readouterr().out
    state, apply = plain()
    weights = state.trainable()
    gradient = jax.jit(jax.grad(lambda x: mean_loss(state.replace(x), apply, CHATS)))(weights)
    for name, weight in weights.items():
        np.testing.assert_allclose(done.state[name], weight - 0.1 * gradient[name], atol=2e-6)
    before = read(tmp_path / "run")[0]["metrics_at_start"]["loss"]
    assert before == pytest.approx(float(mean_loss(state, apply, held)), rel=1e-5)
    assert jv.train.evaluate(tmp_path / "run") == pytest.approx(done.metrics, rel=1e-4)


@pytest.mark.slow
def test_placements_compute_the_same_and_resume_each_other(tmp_path):
    keys = {**SGD, "eval.at_start": False, "quantize": "nf4", "lora.train": "model.norm.weight"}
    wanted = train(tmp_path / "one", keys).state
    train(tmp_path / "many", keys | {"steps": 2, "replicas": 2, "shard": True, "memory": 0})
    done = train(tmp_path / "many", keys | {"replicas": 2, "tensor_parallel": 2})
    assert "'model'" in str(done.state.components("model.layers/mlp.up_proj.weight")[0].sharding)
    assert wanted["model.norm.weight"].dtype == jnp.float32
    for name, value in wanted.trainable().items():
        np.testing.assert_allclose(done.state[name], value, atol=1e-5)


@pytest.mark.slow
def test_a_run_resumes_exactly_but_not_on_other_data_or_another_base(tmp_path):
    keys = {"quantize": "nf4", "steps": 5, "model.pretrained": tmp_path / "base"}
    shutil.copytree(TINY, tmp_path / "base")
    wanted = train(tmp_path / "whole", keys).state.to_dict()
    train(folder := tmp_path / "parts", keys | {"steps": 2})
    saved = jv.checkpoint.load(folder / "run" / "checkpoints" / "ckpt-2")
    assert not any(name.endswith(".weight") for name in saved)
    with pytest.raises(ConfigError, match="examples have changed"):
        train(folder, keys, [*CHATS[:-1], chat("Q7?", "other")])

    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(ConfigError, match=r"trained on .*base, which is missing"):
        jv.train.evaluate(folder / "run")
    keys["model.pretrained"] = moved
    found = train(folder, keys).state.to_dict()
    np.testing.assert_equal(found, wanted)
    assert read(folder / "run") == read(tmp_path / "whole" / "run")

    with (moved / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\1\1")
    for use in (lambda: train(folder, keys), lambda: jv.train.evaluate(folder / "run")):
        with pytest.raises(ConfigError, match=r"These files differ: model\.safetensors\."):
            use()


@pytest.mark.slow
def test_a_run_does_not_resume_on_another_test_file(tmp_path):
    keys = {"data.test_path": write(tmp_path / "test.jsonl", CHATS[:2]), "steps": 1}
    train(tmp_path, keys)
    write(tmp_path / "test.jsonl", CHATS[2:4])
    with pytest.raises(ConfigError, match="examples have changed"):
        train(tmp_path, keys | {"steps": 2})


@pytest.mark.slow
def test_a_template_that_ends_no_turn_still_trains_on_text_and_answers(tmp_path):
    base = shutil.copytree(TINY, tmp_path / "base")
    (base / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    train(tmp_path, {"model.pretrained": base, "steps": 1}, [{"text": "the river"}])
    found = jv.train.predict(tmp_path / "run", tmp_path / "chats.jsonl", {"generate.max_tokens": 2})
    assert len(found["prediction"]) == 1
    asked, data = write(tmp_path / "asked.jsonl", [{"text": "the"}]), tmp_path / "chats.jsonl"
    assert main(["predict", str(tmp_path / "run"), str(asked), "--out", str(data)]) == 2


@pytest.mark.parametrize(
    ("answer", "tools", "dropped"),
    [
        ({"tool_calls": [{"function": {"name": "weigh"}}]}, None, "tool_calls"),
        ({"reasoning_content": "So."}, None, "reasoning_content"),
        ({}, [{"name": "weigh"}], "tools"),
    ],
)
def test_what_the_template_would_drop_is_refused(answer, tools, dropped):
    question, plain = chat("Q?", "A.")["messages"]
    with pytest.raises(ValueError, match=f"leaves out '{dropped}'"):
        jv.recipes.Tokenizer(TINY).chat_example([question, plain | answer], tools)


@pytest.mark.slow
def test_a_run_keeps_to_its_revision_when_the_hub_moves_on(tmp_path, monkeypatch):
    old, new = (shutil.copytree(TINY, tmp_path / "hub" / (digit * 40)) for digit in "12")
    (new / "generation_config.json").write_text("{}")
    branches = {None: old}

    def download(name, revision=None, **options):
        return str(branches.get(revision) or tmp_path / "hub" / revision)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    keys = {"model.pretrained": "some/model", "eval.at_start": False}
    train(tmp_path, keys | {"steps": 1})
    branches[None] = new
    assert train(tmp_path, keys | {"steps": 2}).step == 2
    assert main(["export", str(tmp_path / "run"), "--format", "peft"]) == 0
    fields = json.loads((tmp_path / "run" / "peft" / "adapter_config.json").read_text())
    assert (fields["base_model_name_or_path"], fields["revision"]) == ("some/model", old.name)


@pytest.mark.parametrize(
    ("preset", "keys", "message"),
    [
        ("chat", "model.hidden=[4]", "model.hidden does nothing"),
        ("chat", "data.label=x", "data.label does nothing"),
        ("chat", "average=0.9", "average does nothing"),
        ("chat", "ps.workers=2", "ps.workers does nothing"),
        ("chat", "lora.axes=io", "lora.axes does nothing"),
        ("chat", "init.checkpoint=run", "export it"),
        ("chat", "quantize=nf4 lora.rank=0", "needs lora.rank"),
        ("chat", "batch_size=all", "needs a number"),
        ("chat", "generate.top_k=5", "without generate.temperature"),
        ("digits", "model.pretrained=a/b", "use the preset `chat`"),
        ("digits", "generate.max_tokens=5", "generate.max_tokens does nothing"),
        ("table", "data.max_length=5", "data.max_length does nothing"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(preset, keys, message):
    with pytest.raises(ConfigError, match=message):
        load(preset, keys.split())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.pretrained": None}, "Set model.pretrained"),
        ({"model.pretrained": "/no/such/folder"}, "model.pretrained: There is no folder"),
        ({"model.revision": "v1"}, "does nothing for the folder"),
        ({"data.path": None}, "Set data.path"),
        ({"data.path": "no.jsonl", "model.pretrained": "/nor/this"}, "no file .*no.jsonl"),
        ({"data.max_length": 4096}, "the model takes 2048"),
    ],
)
def test_what_is_missing_is_named_before_anything_is_written(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path, keys)
    assert not (tmp_path / "run").exists()


def test_the_whole_model_trains_at_a_lower_rate_unless_one_is_given():
    def rate(*keys):
        return load("chat", keys).optimizer.learning_rate

    assert rate("lora.rank=0") < rate() / 10
    assert rate("lora.rank=0", "optimizer.learning_rate=0.001") == 0.001


@pytest.mark.parametrize(
    ("device", "wanted"),
    [
        ({"platform": "gpu", "compute_capability": "7.5"}, "float32"),
        ({"platform": "gpu", "compute_capability": "10.0"}, "bfloat16"),
        ({"platform": "tpu"}, "bfloat16"),
    ],
)
def test_precision_follows_the_device_unless_the_run_has_begun(monkeypatch, device, wanted):
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(**device)])
    assert cluster.with_precision(load("chat")).precision == wanted
    earlier = load("chat", ["precision=float16"])
    assert cluster.with_precision(load("chat"), earlier).precision == "float16"


@pytest.mark.parametrize(
    ("flags", "version", "wanted"),
    [
        ("avx2 avx512_bf16", (0, 12, 1), "bfloat16"),
        ("avx2 avx512_bf16", (0, 10, 2), "float32"),
        ("avx2 avx512f", (0, 12, 1), "float32"),
        (None, (0, 12, 1), "float32"),
    ],
)
def test_precision_on_a_cpu_follows_its_instructions(monkeypatch, tmp_path, flags, version, wanted):
    if flags:
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\n")
    monkeypatch.setattr(cluster, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(platform="cpu")])
    assert cluster.with_precision(load("chat")).precision == wanted

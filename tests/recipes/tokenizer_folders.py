"""Tiny tokenizers in the manner of each family, and the texts that Transformers was given.

Their templates mark the assistant's text with `{% generation %}`, which only Transformers heeds.
"""

import datetime
import json
import pathlib

DATA = pathlib.Path(__file__).parents[1] / "data" / "tokenizers"
NOW = datetime.datetime(2025, 3, 9)


def said(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


TEXTS = ["", " the  12 cats\n\n3. cafe\u0301 😀", "a</s>the<|im_end|> the <extra> [INST] it's"]
CHATS = [
    said("Say the cat", "the cat"),
    said("the cat", "3 cats", "the cat", "the cat", system="the cat"),
    said(" hi\n", "\n\n the end \n", "and?", "\nassistant\n😀"),
    said("a?", "<think>\nthe cat\n</think>\n\nb", "c?", "<think>the dog</think>d"),
    said("a?", "b", "the cat?"),
]
TOOLS = [{"name": "weigh", "about": "<é>"}]
CALL = [
    {"role": "user", "content": "Weigh the cat"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "weigh"}}]},
    {"role": "tool", "content": "12"},
    {"role": "assistant", "content": "12"},
]

_PIECES = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
_LLAMA = {"tokenizer_class": "LlamaTokenizer", **_PIECES}
_LLAMA3 = {"bos_token": "<|begin_of_text|>", "eos_token": "<|endoftext|>"}
_FLAGS = {"add_bos_token": False, "add_eos_token": True}
_QWEN = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"}
#: The vocabulary, the model's type, the template and the settings of each.
FOLDERS = {
    "llama2": ("pieces", "llama", "llama2", _LLAMA),
    "llama2-legacy": ("pieces", "llama", "llama2", _LLAMA | {"legacy": True}),
    "llama2-no-space": ("pieces", "llama", "llama2", _LLAMA | {"add_prefix_space": False}),
    "llama2-flags": ("pieces", "llama", "llama2", _LLAMA | _FLAGS),
    "mistral": ("pieces", "mistral", "mistral", _LLAMA),
    "llama3": (
        "bytes",
        "llama",
        "llama3",
        _LLAMA3 | {"tokenizer_class": "PreTrainedTokenizerFast"},
    ),
    "misnamed": ("bytes", "llama", "llama3", _LLAMA3 | {"tokenizer_class": "LlamaTokenizerFast"}),
    "smollm": ("bytes", "llama", "qwen2", _QWEN | {"tokenizer_class": "GPT2Tokenizer"}),
    "qwen2": ("bytes", "qwen2", "qwen2", _QWEN),
    "qwen3": ("bytes", "qwen3", "qwen3", _QWEN),
}


def write(name, folder, **changes):
    """Write a folder of `FOLDERS`, with `changes` to its settings."""
    vocabulary, family, template, settings = FOLDERS[name]
    spec = json.loads((DATA / f"{vocabulary}.json").read_bytes())
    source = (DATA / f"{template}.jinja").read_text("utf-8")
    files = {"tokenizer.json": spec, "config.json": {"model_type": family}}
    if name == "mistral":  # The oldest form: named templates, and special tokens in their own file.
        named = [{"name": "rag", "template": ""}, {"name": "default", "template": source}]
        settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": named}
        files["special_tokens_map.json"] = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    else:
        added = {token["id"]: dict(token) for token in spec["added_tokens"]}
        extra = {"id": None, "content": "<extra>", "lstrip": True, "normalized": False}
        added[max(len(spec["model"]["vocab"]), max(added) + 1)] = extra
        for token in added.values():
            del token["id"]
        settings = settings | {"added_tokens_decoder": added, "chat_template": source}
    folder.mkdir(exist_ok=True)
    if name == "qwen3":  # The newest form, which wins.
        (folder / "chat_template.jinja").write_text(source, "utf-8")
        settings["chat_template"] = "stale"
    for file, content in (files | {"tokenizer_config.json": settings | changes}).items():
        (folder / file).write_text(json.dumps(content))
    return folder


def conversations(name):
    """The messages and the tools that a folder is tested with."""
    has_tools = FOLDERS[name][2] in ("llama3", "qwen2")
    return [(chat, None) for chat in CHATS] + [(CALL, TOOLS)] * has_tools

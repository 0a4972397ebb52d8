"""Writes the two vocabularies in `tokenizers`, and the ids that Transformers gives with them.

It needs Transformers 5. Run it from the repository's root, as
`python -m tests.data.record_tokenizers`.
"""

import json
import pathlib
import tempfile
from unittest import mock

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.utils import chat_template_utils

from tests.recipes import tokenizer_folders as folders

WORDS = "_the _cat _cats _dog _end Say assistant user system ___ 12 _12 it's cats. _a bc".split()


def bpe(alphabet, words, **options):
    """A model that merges each word from left to right."""
    merges = dict.fromkeys((word[:i], word[i]) for word in words for i in range(1, len(word)))
    tokens = dict.fromkeys([*alphabet, *"".join(words), *map("".join, merges)])
    return models.BPE({token: i for i, token in enumerate(tokens)}, list(merges), **options)


def pieces():
    alphabet = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256))]
    words = [word.replace("_", "▁") for word in WORDS]
    made = Tokenizer(bpe(alphabet, words, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    made.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    made.add_special_tokens(alphabet[:3])
    return made, "<s>"


def byte_level():
    words = [word.replace("_", "Ġ") for word in [*WORDS, "ĊĊ"]]
    made = Tokenizer(bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), words))
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    made.pre_tokenizer, made.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    names = "endoftext begin_of_text start_header_id end_header_id eot_id im_start im_end"
    made.add_special_tokens([f"<|{name}|>" for name in names.split()])
    made.add_tokens(["<think>", "</think>"])
    return made, "<|begin_of_text|>"


def record(name, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders.write(name, folder))
    texts = [tokenizer(text).input_ids for text in folders.TEXTS]
    chats = [
        tokenizer.apply_chat_template(
            messages,
            tools,
            add_generation_prompt=messages[-1]["role"] != "assistant",
            return_assistant_tokens_mask=True,
        )
        for messages, tools in folders.conversations(name)
    ]
    return {
        "end": tokenizer.eos_token_id,
        "texts": texts,
        "decoded": [tokenizer.decode(ids, skip_special_tokens=True) for ids in texts],
        "chats": [chat["input_ids"] for chat in chats],
        "flags": ["".join(map(str, chat["assistant_masks"])) for chat in chats],
    }


for name, (made, start) in {"pieces": pieces(), "bytes": byte_level()}.items():
    special = [(start, made.token_to_id(start))]
    made.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=special)
    made.enable_truncation(8)  # As files have that were saved after training.
    made.enable_padding(length=12, pad_token=start, pad_id=made.token_to_id(start))
    made.save(str(folders.DATA / f"{name}.json"), pretty=False)
with (
    tempfile.TemporaryDirectory() as root,
    mock.patch.object(chat_template_utils, "datetime") as clock,
):
    clock.now.return_value = folders.NOW
    results = {name: record(name, pathlib.Path(root, name)) for name in folders.FOLDERS}
(folders.DATA / "expected.json").write_text(json.dumps(results, separators=(",", ":")) + "\n")

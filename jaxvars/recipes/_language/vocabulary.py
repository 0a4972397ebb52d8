"""A folder's tokenizer files, read as Transformers 5 reads them.

Its tokenizer classes keep only the vocabulary of `tokenizer.json`, and split text in their own way.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxvars.recipes._language.hub import settings_in

Json = dict[str, Any]

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load(folder: Path) -> tuple[Any, list[str], Json]:
    """The folder's tokenizer as an object of `tokenizers`, its added tokens, and its settings."""
    spec = settings_in(folder / "tokenizer.json")
    settings = settings_in(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= settings_in(folder / "special_tokens_map.json")
    name = _class_name(spec, settings, settings_in(folder / "config.json"))
    if name not in _CLASSES:
        raise ValueError(
            f"The tokenizer in {folder} is a {name}, which is not implemented. If its "
            "tokenizer.json splits text rightly by itself, set tokenizer_class to "
            "PreTrainedTokenizerFast in tokenizer_config.json."
        )
    for key in ("split_special_tokens", "fix_mistral_regex"):
        if settings.get(key):
            raise ValueError(f"The tokenizer in {folder} sets {key}, which is not implemented.")
    stages, defaults = _CLASSES[name]
    settings = defaults | settings
    spec |= stages(settings) | {"truncation": None, "padding": None}
    try:
        return *_build(spec, settings), settings
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ValueError(f"The tokenizer in {folder} cannot be read: {error}") from None


def named_tokens(settings: Json) -> dict[str, str]:
    """The special tokens that have a name, such as `eos_token`."""
    extra = settings.get("extra_special_tokens")
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {name: _text(token) for name, token in named.items() if isinstance(token, str | dict)}


def _build(spec: Json, settings: Json) -> tuple[Any, list[str]]:
    added = {token["id"]: token for token in spec.get("added_tokens", [])}
    added |= {int(id): token for id, token in settings.get("added_tokens_decoder", {}).items()}
    spec["model"]["dropout"] = None
    tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_tokens([_added(added[id]) for id in sorted(added)])
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    special = [*named_tokens(settings).values(), *map(_text, extra if type(extra) is list else [])]
    known = {token["content"] for token in added.values()}
    tokenizer.add_special_tokens([text for text in special if text not in known])
    if hasattr(tokenizer, "compile"):  # From version 1 on.
        tokenizer = tokenizer.compile()
    for id, token in added.items():
        if tokenizer.token_to_id(token["content"]) != id:
            raise ValueError(f"its files disagree on the id of {token['content']!r}.")
    return tokenizer, [*known, *special]


def _added(token: Json) -> tokenizers.AddedToken:
    flags = {flag: token[flag] for flag in _FLAGS if flag in token}
    return tokenizers.AddedToken(token["content"], **flags)


def _text(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]


def _class_name(spec: Json, settings: Json, model: Json) -> str:
    name = settings.get("tokenizer_class") or model.get("tokenizer_class") or ""
    name, family = name.removesuffix("Fast"), model.get("model_type")
    if family == "qwen2" or (family == "qwen3" and not name):
        return "Qwen2Tokenizer"
    is_misnamed = name == "LlamaTokenizer" and "ByteLevel" in json.dumps(spec.get("pre_tokenizer"))
    is_general = name in ("", "PreTrainedTokenizer") or family == "mistral"
    return "TokenizersBackend" if is_misnamed or is_general else name


def _llama(settings: Json) -> Json:
    has_space = settings.get("add_prefix_space") is not False
    scheme = ("always" if settings.get("legacy") else "first") if has_space else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(has_space), "stop": 0},
    ]
    decoder = {"type": "Sequence", "decoders": decoders}
    return {"normalizer": None, "pre_tokenizer": spaces, "decoder": decoder}


def _gpt2(settings: Json) -> Json:
    return {"normalizer": None, "pre_tokenizer": _bytes(settings, splits=True)}


def _qwen(settings: Json) -> Json:
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated"}
    steps = [words | {"invert": False}, _bytes(settings, splits=False)]
    sequence = {"type": "Sequence", "pretokenizers": steps}
    return {"normalizer": {"type": "NFC"}, "pre_tokenizer": sequence}


def _bytes(settings: Json, *, splits: bool) -> Json:
    space = bool(settings.get("add_prefix_space"))
    return {
        "type": "ByteLevel",
        "add_prefix_space": space,
        "trim_offsets": True,
        "use_regex": splits,
    }


def _all_the_end(*names: str) -> Json:
    return dict.fromkeys(names, "<|endoftext|>")


#: For each class, the stages that it puts in place of the file's, and its default settings.
_CLASSES: Mapping[str, tuple[Callable[[Json], Json], Json]] = {
    "TokenizersBackend": (lambda settings: {}, {}),
    "LlamaTokenizer": (_llama, {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}),
    "GPT2Tokenizer": (_gpt2, _all_the_end("unk_token", "bos_token", "eos_token")),
    "Qwen2Tokenizer": (_qwen, _all_the_end("unk_token", "eos_token", "pad_token")),
}

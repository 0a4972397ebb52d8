"""The forms that a line may have, and its tokens."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxvars._command.data.chats import lines
from jaxvars._support.reported import ConfigError
from jaxvars.recipes import Tokenizer

Record = dict[str, Any]

_KINDS = ("messages", "prompt", "text")
_ROLES = ("system", "user", "assistant", "tool")
_MESSAGE = '{"role": "user", "content": "..."}'
_SHARE_GPT = (
    'This is the ShareGPT form. Rename "conversations" to "messages", "from" to "role" and "value" '
    'to "content", and the roles "human" and "gpt" to "user" and "assistant".'
)


def kind_of(record: Record) -> str:
    """`"messages"`, `"prompt"` or `"text"`: the first of these keys that the record has."""
    for kind in _KINDS:
        if record.get(kind) is not None:
            for key in (x for x in ("system", "system_prompt") if _is_left_out(record, x, kind)):
                raise ValueError(f'"{key}" would be left out. Make it a message of the system.')
            return kind
    if "conversations" in record:
        raise ValueError(_SHARE_GPT)
    raise ValueError(
        'A line needs the key "messages", or "prompt" and "completion", or "text", but this one '
        f"has {[key for key in record if record[key] is not None]!s:.120}. Rename its keys."
    )


def example(record: Record, tokenizer: Tokenizer) -> tuple[list[int], np.ndarray]:
    """A record's ids, and for each whether the loss counts it."""
    kind = kind_of(record)
    if kind != "prompt" and _is_left_out(record, "completion", kind):
        raise ValueError(f'"completion" would be left out beside "{kind}". Use "prompt" instead.')
    if kind == "prompt" and record.get("label") is False:
        raise ValueError('Its "label" is false, but it would be learnt as an answer. Remove it.')
    if kind == "text":
        return tokenizer.text_example("", _text(record, "text"))
    if kind == "prompt" and record.get("completion") is None:
        raise ValueError('It has a "prompt" but no "completion". Add the answer under that key.')
    if kind == "prompt" and _is_plain(record, tokenizer):
        return tokenizer.text_example(record["prompt"], _text(record, "completion"))
    given = _messages(record, "prompt", "user") if kind == "prompt" else []
    messages = given + _messages(record, "completion" if given else "messages", "assistant")
    if not any(x["role"] == "assistant" for x in messages[len(given) :]):
        raise ValueError(
            'No message has the role "assistant", so there is nothing to learn. Add the answer.'
        )
    return tokenizer.chat_example(messages, _tools(record), first=len(given))


def questions(
    path: str | os.PathLike[str], tokenizer: Tokenizer
) -> Iterator[tuple[int, Record, list[int]]]:
    """Each line's number, its record, and the ids that prompt for its answer as in training.

    An answer that is there already, as a completion or as the last message, is left out. Each line
    of a plain text file is a `prompt`.
    """
    path, number = Path(path), 0
    for number, record in lines.objects(path):
        with lines.at_line(path, number):
            ids = _question(record, tokenizer)
        yield number, record, ids
    if not number:
        raise ConfigError(f'{path} is empty. Write a line such as {{"prompt": "..."}}.')


def _question(record: Record, tokenizer: Tokenizer) -> list[int]:
    kind = kind_of(record)
    if kind == "text" or (kind == "prompt" and _is_plain(record, tokenizer)):
        return tokenizer.prompt(_text(record, kind))
    messages = _messages(record, kind, "user")
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if not messages:
        raise ValueError(f"There is no message to answer. Add one, such as {_MESSAGE}.")
    return tokenizer.chat(messages, _tools(record))


def _is_left_out(record: Record, key: str, kind: str) -> bool:
    """Whether `key` has more than a copy of what is under `kind`."""
    return json.dumps(record.get(key) or "").strip('"[]') not in json.dumps(record[kind])


def _is_plain(record: Record, tokenizer: Tokenizer) -> bool:
    return isinstance(record["prompt"], str) and not tokenizer.has_template


def _text(record: Record, key: str) -> str:
    if not isinstance(text := record[key], str):
        raise ValueError(f'"{key}" must be a string, not {text!r:.40}. Put it in quotes.')
    if not text.strip():
        raise ValueError(f'"{key}" is empty. Fill it in, or remove the line.')
    return text


def _messages(record: Record, key: str, role: str) -> list[Record]:
    """The messages under `key`. A prompt or a completion may be a string, which `role` says."""
    if key != "messages" and not isinstance(record[key], list):
        return [{"role": role, "content": _text(record, key)}]
    if not (isinstance(record[key], list) and record[key]):
        raise ValueError(f'"{key}" must be a list such as [{_MESSAGE}], not {record[key]!r:.40}.')
    return [_message(x, f'Message {i} of "{key}"') for i, x in enumerate(record[key], 1)]


def _message(message: Any, name: str) -> Record:
    if isinstance(message, dict) and "from" in message and "role" not in message:
        raise ValueError(_SHARE_GPT)
    if not (isinstance(message, dict) and "role" in message):
        raise ValueError(f"{name} must be such as {_MESSAGE}, not {message!r:.60}.")
    role, content = message["role"], message.get("content")
    if role not in _ROLES:
        raise ValueError(f"{name} has the role {role!r:.40}. Use one of {', '.join(_ROLES)}.")
    for key in (x for x in ("weight", "train") if message.get(x) not in (None, 1)):
        raise ValueError(
            f'{name} has a "{key}", which is not implemented. To leave turns out of the loss, '
            'list them under "prompt", and the rest under "completion".'
        )
    if message.get("tool_calls"):
        content = content or ""
    elif not isinstance(content, str):
        raise ValueError(f'{name} needs a string as its "content", not {content!r:.40}.')
    elif role == "assistant" and not content.strip():
        raise ValueError(f"{name} is an empty answer. Fill it in, or remove the line.")
    # Tables give every message every key, and templates ask whether a key is there.
    return {key: x for key, x in message.items() if x not in (None, [])} | {"content": content}


def _tools(record: Record) -> list[Record] | None:
    tools = record.get("tools") or None
    if tools and not (isinstance(tools, list) and all(isinstance(x, dict) for x in tools)):
        raise ValueError(f'"tools" must be a list of JSON schemas, not {tools!r:.40}.')
    return tools

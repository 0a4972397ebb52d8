"""`Tokenizer` turns text and conversations into the ids that Transformers gives them."""

import datetime
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jaxvars.recipes._language.template import ChatTemplate, Messages

#: No token spans these places: before a lone space, and else at the start of a line.
_CUTS = (re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\n(?=\S)"))

Tools = Sequence[Mapping[str, Any]] | None


class Tokenizer:
    """The tokenizer and the chat template in a model's folder. It runs none of the folder's code.

    Attributes:
        end_id: The id of the token that ends a text, if there is one.
        has_template: Whether it has a chat template.
        now: The time that a template sees, since some print the date. It is fixed when the
            tokenizer is made. Set it to get an earlier day's tokens again.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from jaxvars.recipes._language import template, vocabulary
        except ModuleNotFoundError as error:
            raise ImportError(
                f"A tokenizer needs the package {error.name}: pip install 'jaxvars[language]'"
            ) from error
        self._folder = folder = Path(folder)
        if not (folder / "tokenizer.json").is_file():
            raise FileNotFoundError(
                f"{folder} has no tokenizer.json. From a tokenizer.model or a vocab.json, "
                "Transformers writes one: "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            )
        self._backend, added, settings = vocabulary.load(folder)
        self._named = vocabulary.named_tokens(settings)
        self._sources, self._template_type = _templates(folder, settings), template.ChatTemplate
        end = self._named.get("eos_token")
        self.end_id: int | None = self._backend.token_to_id(end) if end else None
        self.has_template = "default" in self._sources
        self.now = datetime.datetime.now()
        ends = sorted(filter(str.strip, added), key=len, reverse=True)
        self._turn_end = re.compile(rf"\s*(?:{'|'.join(map(re.escape, ends)) or '(?!)'})")

    def encode(self, text: str, special: bool = True) -> list[int]:
        """The ids of `text`. With `special`, also those that the model expects around a text."""
        return list(self._backend.encode(text, add_special_tokens=special).ids)

    def decode(self, ids: Any) -> str:
        """The text of a sequence of ids, without special tokens and negative ids."""
        ids = np.asarray(ids, np.int64)
        if ids.ndim != 1:
            raise ValueError(f"decode takes one sequence of ids, not the shape {ids.shape}.")
        return self._backend.decode(ids[ids >= 0].tolist(), skip_special_tokens=True)

    def chat(self, messages: "Messages", tools: Tools = None) -> list[int]:
        """The ids of a conversation. They prompt for an answer, unless it ends with one.

        It refuses a message, tools or a call that the model's template would leave out.

        Args:
            messages: Dicts with a `role` and a `content`.
            tools: JSON schemas of the functions that the assistant may call.
        """
        template = self._template(messages, tools)
        text = template.whole(messages, prompts=messages[-1]["role"] != "assistant")
        return self.encode(text, special=False)

    def prompt(self, text: str) -> list[int]:
        """The ids of a text for the model to continue: as from `encode`, but with no end token."""
        ids = self.encode(text)
        return ids[:-1] if self.encode("a")[-1] == self.end_id else ids

    def chat_example(
        self, messages: "Messages", tools: Tools = None, *, first: int = 0
    ) -> tuple[list[int], np.ndarray]:
        """The ids of a conversation, and a flag for each that the assistant has to produce.

        Those are its content and the token that ends its turn. A token that is only partly the
        assistant's is flagged too. The messages before number `first` are only a prompt.
        """
        template = self._template(messages, tools)
        text = template.whole(messages)
        ids = self.encode(text, special=False)
        flags = np.zeros(len(ids), bool)
        for answer in template.answers(messages, text, self._turn_end, first):
            heads = (self.encode(text[:x], special=False) for x in (answer.start, answer.stop))
            start, stop = (self._count_within(head, ids) for head in heads)
            flags[start:stop] = True
        return ids, flags

    def text_example(self, prompt: str, completion: str) -> tuple[list[int], np.ndarray]:
        """The ids of `prompt + completion` and the end token, flagged after the prompt."""
        ids = self._ended(self.prompt(prompt + completion))
        return ids, np.arange(len(ids)) >= self._count_within(self.prompt(prompt), ids)

    def stream(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The ids of a long text and the end token, in parts, so that it is never held whole."""
        text, is_first = "", True

        def encode(part: str) -> list[int]:
            if is_first:
                return self.prompt(part)
            # After a line end, so that it gets no space in front as the start of a text may.
            return self.encode("\n" + part, False)[len(self.encode("\n", False)) :]

        for piece in pieces:
            if cut := _CUTS[0].match(text) or _CUTS[1].match(text):
                yield encode(cut[0])
                text, is_first = text[cut.end() :], False
            text += piece
        yield self._ended(encode(text))

    def _ended(self, ids: list[int]) -> list[int]:
        if self.end_id is None:
            raise ValueError(
                f"The tokenizer in {self._folder} has no token to end a text with. Set eos_token "
                "in its tokenizer_config.json."
            )
        return ids if ids[-1:] == [self.end_id] else [*ids, self.end_id]

    def _count_within(self, head: list[int], ids: list[int]) -> int:
        """How many of `ids` lie wholly within the start of their text that `head` encodes."""
        if ids[: len(head)] == head:
            return len(head)
        # The end of the head is split otherwise once more text follows it.
        count = next((i for i, (x, y) in enumerate(zip(head, ids)) if x != y), len(ids))  # noqa: B905
        text = self._backend.decode(head, skip_special_tokens=False)
        while count < len(ids) and text.startswith(
            self._backend.decode(ids[: count + 1], skip_special_tokens=False)
        ):
            count += 1
        return count

    def _template(self, messages: "Messages", tools: Tools) -> "ChatTemplate":
        if not self.has_template:
            raise ValueError(
                f"The model in {self._folder} has no chat template, so it cannot read messages. "
                "Use its instruction-tuned version, or give it plain text."
            )
        if not (messages and all(isinstance(x, Mapping) and "role" in x for x in messages)):
            raise ValueError(
                "A conversation is a list of messages, such as [{'role': 'user', 'content': "
                f"'Hi'}}], not {messages!r:.80}."
            )
        name = "tool_use" if tools is not None and "tool_use" in self._sources else "default"
        given = {"tools": tools, "documents": None, "strftime_now": self.now.strftime}
        return self._template_type(self._sources[name], self._named | given)


def _templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """The sources of the chat templates, by name."""
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    if files:
        return {name: file.read_text("utf-8") for name, file in files.items()}
    given = settings.get("chat_template") or {}
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return {"default": given} if isinstance(given, str) else given

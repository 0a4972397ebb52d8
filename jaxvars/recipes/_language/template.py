"""Chat templates: a conversation as text, and the places in it where the assistant speaks."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

Messages = Sequence[Mapping[str, Any]]

#: Stands in for a message's content, to show where a template puts it. Unicode keeps it from text.
_MARK = "\ufdd0\ufdd1"
_REASONING = ("reasoning_content", "thinking", "reasoning")


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template, rendered in a sandbox that offers what Transformers' does.

    Attributes:
        source: The template.
        variables: What it may read besides the messages, such as `bos_token` and `tools`.
    """

    source: str
    variables: Mapping[str, Any]

    def render(self, messages: Messages, *, prompts: bool = False) -> str:
        """The conversation's text. With `prompts`, it ends with the header of the next answer."""
        messages = list(map(_with_reasoning, messages))
        try:
            return _compiled(self.source).render(
                self.variables, messages=messages, add_generation_prompt=prompts
            )
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"The model's chat template is not valid Jinja: {error}") from None
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"The model's chat template refuses these messages: {error}") from None

    def answers(
        self, messages: Messages, text: str, end: re.Pattern[str], first: int
    ) -> Iterator[range]:
        """The characters of each assistant's turn in `text`, which `whole` gave for `messages`.

        A turn begins where the prompt for it ends, and includes the token that `end` matches after
        it. Its content is never searched for, since templates edit it and prompts may repeat it:
        the conversation is rendered again with a mark in its place. Turns before the
        message number `first` are passed over.
        """
        for number, message in enumerate(messages[first:], first):
            if message["role"] == "assistant":
                yield self._answer(messages, number, text, end)

    def whole(self, messages: Messages, *, prompts: bool = False) -> str:
        """As `render`, but it refuses a conversation of which the text would lack a part.

        Many templates know only a few roles and their contents, and pass over the rest in silence.
        """
        text = self.render(messages, prompts=prompts)

        def is_same(template: ChatTemplate, changed: Messages) -> bool:
            with contextlib.suppress(ValueError):  # It needs what was taken away.
                return template.render(changed, prompts=prompts) == text
            return False

        toolless = ChatTemplate(self.source, {**self.variables, "tools": None})
        dropped = ["tools"] if self.variables.get("tools") and is_same(toolless, messages) else []
        # Reasoning is dropped from earlier turns by design. The last answer has to be whole.
        is_last = not prompts
        for number, message in reversed(list(enumerate(messages))):
            for key, less in _without_each_part(message):
                if is_same(self, [*messages[:number], less, *messages[number + 1 :]]):
                    dropped.append(key)
            is_last &= message["role"] != "user"
            if is_last and message["role"] == "assistant":
                dropped += [key for key in ("content", *_REASONING) if _lacks(text, message, key)]
        if dropped:
            part = "a part of an answer, such as its reasoning or its text beside a call"
            what = part if dropped[0] == "content" else repr(dropped[0])
            raise ValueError(
                f"The model's chat template leaves out {what}. Remove that, or format the "
                "example yourself and give it as `text`."
            )
        for number, message in enumerate(messages):
            # A system's text may be short enough to occur elsewhere by chance.
            is_system = message["role"] == "system" and message.get("content")
            is_in_doubt = is_system or (message["role"] != "assistant" and _lacks(text, message))
            if is_in_doubt and _MARK not in self._marked(messages, number):
                raise ValueError(
                    f"The model's chat template leaves out message {number + 1}, whose role is "
                    f"{message['role']!r}. Move its content into a user's message."
                )
        return text

    def _answer(self, messages: Messages, number: int, text: str, end: re.Pattern[str]) -> range:
        before, *rest = self._marked(messages, number).split(_MARK)
        prompt = self.render(messages[:number], prompts=True) if number else before
        # A template may write earlier turns otherwise once there are later ones. Then the answer
        # begins with its content, or with a space before it that a prompt would not hold.
        before = before if prompt.endswith(" ") else before.rstrip(" ")
        starts = [len(x) for x in (prompt, before) if text.startswith(x)]
        if not (starts and len(rest) == 1 and text.endswith(rest[0])):
            raise ValueError(
                f"There is no telling where the model's chat template puts message {number + 1}, "
                "so its tokens cannot be counted. Format the example yourself, and give it as "
                "`text`."
            )
        if not (ending := end.match(rest[0])):
            raise ValueError(
                "The model's chat template puts no special token after an assistant's message, so "
                "the model could not learn to stop. Format the example yourself, and give it as "
                "`text`."
            )
        return range(starts[0], len(text) - len(rest[0]) + ending.end())

    def _marked(self, messages: Messages, number: int) -> str:
        mark = {"role": messages[number]["role"], "content": _MARK}
        try:
            return self.render([*messages[:number], mark, *messages[number + 1 :]])
        except ValueError:  # As for a tool's result whose call was replaced. No mark is found then.
            return ""


def _with_reasoning(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Reasoning goes by several names, and templates read the first."""
    for key in _REASONING:
        if message.get(key) is not None:
            return {**message, "reasoning_content": message[key]}
    return message


def _without_each_part(message: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A message that calls tools, without its last call and then without its text."""
    if not (calls := message.get("tool_calls")):
        return
    bare = {key: x for key, x in message.items() if key != "tool_calls"}
    earlier = calls[:-1] if isinstance(calls, list) else None
    yield "tool_calls", bare | ({"tool_calls": earlier} if earlier else {})
    if str(message.get("content") or "").rpartition("</think>")[2].strip():
        yield "content", {**message, "content": ""}


def _lacks(text: str, message: Mapping[str, Any], key: str = "content") -> bool:
    """Whether `text` does not hold a part of the message, white space aside."""
    content = str(message.get(key) or "")
    return content not in text and "".join(content.split()) not in "".join(text.split())


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source, {"raise_exception": _raise})


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text in a few templates. It prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike Jinja's own filter, it neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

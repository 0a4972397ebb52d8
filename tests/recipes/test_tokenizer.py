"""The tokenizer, against what Transformers gave for the same folders."""

import datetime
import json
import re
import sys

import jax.numpy as jnp
import pytest

from jaxvars.recipes import _language
from jaxvars.recipes._language.tokenizer import Tokenizer
from tests.recipes import tokenizer_folders as folders
from tests.recipes.tokenizer_folders import said

EXPECTED = json.loads((folders.DATA / "expected.json").read_bytes())
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n@{% endfor %}"


@pytest.fixture
def load(tmp_path):
    return lambda name, **changes: Tokenizer(folders.write(name, tmp_path / name, **changes))


def parts(tokenizer, ids, flags):
    """The text that is not flagged, and the text that is."""
    return tuple(
        tokenizer.decode([i for i, x in zip(ids, flags, strict=True) if x == y]) for y in (0, 1)
    )


@pytest.mark.parametrize("name", folders.FOLDERS)
def test_texts_get_the_ids_of_transformers(load, name):
    tokenizer, expected = load(name), EXPECTED[name]
    assert [tokenizer.encode(text) for text in folders.TEXTS] == expected["texts"]
    assert [tokenizer.decode(ids) for ids in expected["texts"]] == expected["decoded"]
    assert tokenizer.end_id == expected["end"]


@pytest.mark.parametrize("name", folders.FOLDERS)
def test_chats_get_the_ids_and_the_assistants_flags_of_transformers(load, name):
    tokenizer, expected = load(name), EXPECTED[name]
    tokenizer.now = folders.NOW
    cases = zip(folders.conversations(name), expected["chats"], expected["flags"], strict=True)
    for (messages, tools), ids, flags in cases:
        assert tokenizer.chat(messages, tools) == ids
        own, flagged = tokenizer.chat_example(messages, tools)
        assert own == ids[: len(own)]
        assert "".join(str(int(x)) for x in flagged).ljust(len(ids), "0") == flags


def test_the_date_is_todays_until_it_is_set(load):
    before, tokenizer = datetime.datetime.now(), load("llama3")
    assert before <= tokenizer.now <= datetime.datetime.now()
    tokenizer.now = datetime.datetime(2001, 2, 3)
    assert "03 Feb 2001" in tokenizer.decode(tokenizer.chat(said("a")))


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_reasoning_under_its_own_key_is_the_assistants(load, key):
    tokenizer, messages = load("qwen3"), said("a", "b")
    messages[1][key] = "c"
    assert parts(tokenizer, *tokenizer.chat_example(messages))[1] == "<think>\nc\n</think>\n\nb"


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("Say", " the cat", ("Say", " the cat")),
        ("Say th", "e cat", ("Say", " the cat")),  # " the" straddles the boundary.
        ("a\n\n", "b", ("a\n\n", "b")),  # The prompt alone has one token for both line ends.
        ("", "the cat", ("", "the cat")),
    ],
)
def test_a_completion_begins_with_the_first_token_that_holds_some_of_it(
    load, prompt, completion, expected
):
    tokenizer = load("smollm")
    ids, flags = tokenizer.text_example(prompt, completion)
    assert ids == [*tokenizer.encode(prompt + completion), tokenizer.end_id]
    assert parts(tokenizer, ids, flags) == expected
    assert flags[-1]


def test_a_file_that_adds_the_end_token_gives_examples_one_and_prompts_none(tmp_path):
    path = folders.write("llama2", tmp_path) / "tokenizer.json"
    spec = json.loads(path.read_bytes())
    spec["post_processor"]["single"].append({"SpecialToken": {"id": "</s>", "type_id": 0}})
    spec["post_processor"]["special_tokens"]["</s>"] = {
        "id": "</s>",
        "ids": [2],
        "tokens": ["</s>"],
    }
    path.write_text(json.dumps(spec))
    tokenizer = Tokenizer(tmp_path)
    start, the, end = tokenizer.encode("the")
    assert (tokenizer.prompt("the"), end) == ([start, the], 2)
    assert tokenizer.text_example("the", " the")[0] == [start, the, the, end]


@pytest.mark.parametrize("name", ["llama2", "mistral", "llama3", "qwen2"])
@pytest.mark.parametrize("text", ["Say  the cat.\n\n 12 cats, 😀 the end\n" * 3, "猫\n犬\n" * 9])
def test_a_text_in_pieces_gets_the_ids_of_the_whole(load, name, text):
    tokenizer = load(name)
    streamed = list(tokenizer.stream(text[i : i + 5] for i in range(0, len(text), 5)))
    assert len(streamed) > 5
    assert [i for part in streamed for i in part] == [*tokenizer.encode(text), tokenizer.end_id]


def test_decode_takes_a_padded_array(load):
    tokenizer = load("llama2")
    assert tokenizer.decode(jnp.array([-1, *tokenizer.encode("the cat"), 2, -1])) == "the cat"
    with pytest.raises(ValueError, match=r"one sequence of ids, not the shape \(1, 1\)"):
        tokenizer.decode([[1]])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% for %}", "not valid Jinja"),
        ("{{ raise_exception('No system role.') }}", "refuses these messages: No system role."),
        ("{{ messages.pop() }}", "refuses these messages: .* unsafe"),
        (TURNS.replace("@", "{{ m.content }}\n\n"), "no special token after"),
        (TURNS.replace("@", "{{ m.content * 2 }}<|im_end|>"), "no telling where .* message 3"),
        (TURNS.replace("@", "{{ m.content }}<|im_end|>{{ m.content | length }}"), "no telling"),
        (TURNS.replace("@", "{{ m.content if m.role != 'system' }}<|im_end|>"), "out message 1"),
        (TURNS.replace("@", "{{ m.content.split('</think>')[-1] }}<|im_end|>"), "its reasoning"),
    ],
)
def test_a_template_that_leaves_the_answer_in_doubt_is_refused(load, template, message):
    messages = said("Who?", "<think>So.</think>Me.", system="Be brief.")
    with pytest.raises(ValueError, match=message):
        load("qwen2", chat_template=template).chat_example(messages)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer_class": "OwnTokenizer"}, "is a OwnTokenizer, which is not implemented"),
        ({"added_tokens_decoder": {"900": {"content": "<x>"}}}, "disagree on the id of '<x>'"),
        ({"split_special_tokens": True}, "split_special_tokens"),
    ],
)
def test_settings_that_would_give_other_ids_are_refused(load, changes, message):
    with pytest.raises(ValueError, match=message):
        load("llama3", **changes)


def test_missing_and_broken_files_are_named(tmp_path):
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json.*save_pretrained"):
        Tokenizer(tmp_path)
    for content, message in [("version https://", "not valid JSON"), ("{}", "cannot be read")]:
        (tmp_path / "tokenizer.json").write_text(content)
        with pytest.raises(ValueError, match=message):
            Tokenizer(tmp_path)


def test_a_missing_package_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    monkeypatch.delitem(sys.modules, f"{_language.__name__}.vocabulary", raising=False)
    monkeypatch.delattr(_language, "vocabulary", raising=False)
    with pytest.raises(ImportError, match=re.escape("tokenizers: pip install 'jaxvars[language]'")):
        Tokenizer(tmp_path)


CALLS = [{"function": {"name": name}} for name in ("weigh", "count")]


def asked_after_calling(**answer):
    question, call, result, _ = folders.CALL
    return [question, call | answer, result]


@pytest.mark.parametrize(
    ("name", "messages", "tools", "dropped"),
    [
        ("llama2", said("a?"), folders.TOOLS, "'tools'"),
        ("llama3", asked_after_calling(tool_calls=CALLS), folders.TOOLS, "'tool_calls'"),
        ("llama3", asked_after_calling(content="I see."), folders.TOOLS, "a part of an answer"),
    ],
)
def test_a_question_that_would_lose_a_part_is_refused(load, name, messages, tools, dropped):
    with pytest.raises(ValueError, match=f"leaves out {dropped}"):
        load(name).chat(messages, tools)


def test_a_question_may_lose_the_reasoning_in_its_history(load):
    tokenizer, thought = load("llama3"), asked_after_calling(reasoning_content="So.")
    assert tokenizer.chat(thought, folders.TOOLS) == tokenizer.chat(folders.CALL[:3], folders.TOOLS)


def test_a_dropped_system_message_is_noticed_though_its_text_occurs_elsewhere(load):
    source = "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(ValueError, match="leaves out message 1"):
        load("llama2", chat_template=source).chat(said("In French?", system="French"))

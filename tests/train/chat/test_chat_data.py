"""From a file of chats or of text to batches."""

import collections
import datetime
import itertools
import json
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._command.data.chats import Batches, Examples, questions
from jaxvars._support.reported import ConfigError
from jaxvars.recipes._language.tokenizer import Tokenizer
from tests.recipes import tokenizer_folders as folders
from tests.recipes.tokenizer_folders import said

GOOD = {"prompt": "Say é", "completion": "the\u2028cat"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(folders.write("qwen2", tmp_path_factory.mktemp("chat")))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tokenizer without a chat template."""
    return Tokenizer(folders.write("qwen2", tmp_path_factory.mktemp("base"), chat_template=None))


@pytest.fixture
def write(tmp_path):
    def write(*lines, name="chats.jsonl"):
        texts = (x if isinstance(x, str) else json.dumps(x) for x in lines)
        (tmp_path / name).write_text("".join(f"{text}\n" for text in texts), "utf-8")
        return tmp_path / name

    return write


def numbered(lengths):
    """Records whose tokens tell their number, and are at least so many."""
    return [{"text": f"{number:03}" + " the" * length} for number, length in enumerate(lengths)]


def numbers(tokenizer, rows):
    return [int(tokenizer.decode(row)[:3]) for row in rows]


def ids_of(examples):
    return [examples[i][0] for i in range(len(examples))]


@pytest.mark.parametrize(
    ("record", "learnt"),
    [
        ({"messages": said("a", "b", "c", "d"), "prompt": "unused", "completion": "d"}, "bd"),
        ({"messages": said("a", "b", system="c"), "system": "c"}, "b"),
        ({"prompt": "a", "completion": "b", "messages": None}, "b"),
        ({"prompt": said("a", "b", "c"), "completion": said("", "d")[1:]}, "d"),
        ({"prompt": said("a", system="c"), "completion": "b"}, "b"),
        ({"text": "a b"}, "a b"),
        (
            {"messages": folders.CALL, "tools": folders.TOOLS},
            '<tool_call>{"name": "weigh"}</tool_call>12',
        ),
    ],
)
def test_each_form_learns_its_answer_and_is_prompted_as_it_was_trained(
    write, tokenizer, record, learnt
):
    examples = Examples(write(record), tokenizer, 256)
    ids, counted = examples[0]
    assert tokenizer.decode(ids[counted]) == learnt
    assert ids[counted][-1] == tokenizer.end_id
    assert (examples.tokens, examples.counted) == (len(ids), counted.sum())
    ((number, read, prompt),) = questions(examples.path, tokenizer)
    assert (number, read, prompt) == (1, record, ids[: len(prompt)].tolist())
    assert counted[len(prompt)]
    assert "text" in record or not counted[len(prompt) - 1]


def test_without_a_template_a_prompt_is_plain_and_messages_are_refused(write, base):
    path = write({"prompt": "Say", "completion": " the cat"})
    ids, counted = Examples(path, base, 64)[0]
    assert ids.tolist() == [*base.encode("Say the cat"), base.end_id]
    assert counted.tolist() == [False, False, True, True, True]
    assert next(questions(path, base))[2] == base.encode("Say")
    with pytest.raises(ConfigError, match=r"line 1: .* no chat template"):
        Examples(write({"messages": said("a", "b")}), base, 64)


def test_a_text_file_of_questions_has_one_on_each_line(write, tokenizer):
    asked = questions(write("Who?", "", "Why?", name="ask.txt"), tokenizer)
    assert [(x[0], x[2]) for x in asked] == [
        (1, tokenizer.chat(said("Who?"))),
        (3, tokenizer.chat(said("Why?"))),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", }', "not valid JSON: .* at column"),
        ("{", "not valid JSON.* one object on each line"),
        ("Once upon a time", r"Plain text needs a \.txt"),
        (json.dumps([GOOD]), "a JSON array"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ({"question": "a", "answer": "b"}, r"needs the key .* has \['question', 'answer'\]"),
        ({"prompt": "a"}, 'no "completion"'),
        ({"prompt": "a", "completion": 4}, '"completion" must be a string'),
        ({"text": " "}, '"text" is empty'),
        ({"conversations": [{"from": "human", "value": "a"}]}, "ShareGPT"),
        ({"messages": [{"from": "human", "value": "a"}]}, "ShareGPT"),
        ({"messages": "a"}, "must be a list"),
        ({"messages": ["a"]}, "Message 1 .* must be such as"),
        ({"messages": [*said("a"), {"role": "bot", "content": "b"}]}, "Message 2 .* role 'bot'"),
        ({"messages": said("a", None)}, 'needs a string as its "content"'),
        ({"messages": said("a", "")}, "empty answer"),
        ({"messages": said("a")}, 'No message has the role "assistant"'),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0}]}, '"weight"'),
        ({"messages": said("a", "b"), "tools": "[]"}, '"tools" must be a list'),
        ({"text": "a", "completion": "b"}, '"completion" would be left out'),
        ({"messages": said("a", "b"), "system": "other"}, '"system" would be left out'),
        ({"prompt": "a", "completion": "b", "label": False}, '"label" is false'),
        ({"messages": [{"role": "assistant", "content": "a", "train": False}]}, '"train"'),
        ({"text": " the" * 99}, r"101 tokens, more than data\.max_length=64.*too_long=skip"),
        ({"text": "<extra>"}, r"the model has \d+ words"),
    ],
)
def test_a_bad_line_is_named(write, tokenizer, line, message):
    path = write({"text": "a"}, "", line)
    with pytest.raises(ConfigError, match=rf"chats\.jsonl, line 3: .*{message}"):
        Examples(path, tokenizer, 64, words=tokenizer.encode("<extra>")[-1])


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_file_that_is_missing_empty_or_not_unicode_is_named(tmp_path, tokenizer, name):
    path = tmp_path / name
    for content, message in [
        (None, "cannot be read"),
        (b"\n \n", "is empty"),
        (b"\n\xe9t\xe9", "line 2: .*UTF-8"),
    ]:
        if content:
            path.write_bytes(content)
        with pytest.raises(ConfigError, match=message):
            Examples(path, tokenizer, 64)
        with pytest.raises(ConfigError, match=message):
            list(questions(path, tokenizer))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n"])
def test_files_as_people_save_them_give_the_same_tokens(write, tmp_path, tokenizer, encoding, end):
    saved = tmp_path / "saved.txt"
    saved.write_bytes(end.join([json.dumps(GOOD, ensure_ascii=False)] * 2).encode(encoding))
    assert (
        Examples(saved, tokenizer, 64).digest == Examples(write(GOOD, GOOD), tokenizer, 64).digest
    )


def test_long_examples_are_skipped_or_cut_only_on_request(write, tokenizer):
    long_answer, long_prompt = ({**GOOD, key: " the" * 99} for key in ("completion", "prompt"))
    path = write(GOOD, long_answer, long_prompt)
    skipped, cut = (Examples(path, tokenizer, 64, how) for how in ("skip", "cut"))
    assert (len(skipped), skipped.skipped, skipped.cut) == (1, 2, 0)
    assert (len(cut), cut.skipped, cut.cut) == (2, 1, 1)
    assert cut[1][0].tolist() == tokenizer.chat(said(GOOD["prompt"], " the" * 99))[:64]
    with pytest.raises(ConfigError, match=r"No example .* fits"):
        Examples(path, tokenizer, 8, "skip")


@pytest.mark.parametrize(("lines", "max_length"), [(1, 2), (1, 4), (1, 7), (1, 8), (9000, 512)])
def test_every_token_of_a_plain_text_is_predicted_once(write, tokenizer, lines, max_length):
    path = write(*["Say the 2 cats"[: 9 + i % 6] for i in range(lines)], name="book.txt")
    examples = Examples(path, tokenizer, max_length)
    learnt = [ids[counted] for ids, counted in map(examples.__getitem__, range(len(examples)))]
    assert np.concat(learnt).tolist() == [*tokenizer.encode(path.read_text())[1:], tokenizer.end_id]
    assert set(examples.lengths[:-1]) <= {max_length}


def test_the_digest_tells_another_order_or_date_and_the_split_ignores_the_date(write, tmp_path):
    tokenizer = Tokenizer(folders.write("llama3", tmp_path / "model"))
    records = [{"prompt": "a" * i, "completion": "b"} for i in range(1, 21)]
    backwards = Examples(write(*records[::-1]), tokenizer, 128)
    today = Examples(write(*records), tokenizer, 128)
    tokenizer.now += datetime.timedelta(days=1)
    tomorrow = Examples(write(*records), tokenizer, 128)
    assert len({backwards.digest, today.digest, tomorrow.digest}) == 3
    first, second = (x.split(0.3, 0)[1].lengths - x.lengths[0] for x in (today, tomorrow))
    assert first.tolist() == second.tolist()


def test_equal_examples_stay_on_one_side_of_the_split(write, tokenizer):
    examples = Examples(write(*numbered([1] * 20) * 3), tokenizer, 64)
    train, held = (numbers(tokenizer, ids_of(part)) for part in examples.split(0.25, 0))
    assert (len(train), len(held), set(train) & set(held)) == (45, 15, set())
    assert numbers(tokenizer, ids_of(examples.split(0.25, 0)[1])) == held
    assert numbers(tokenizer, ids_of(examples.split(0.25, 1)[1])) != held
    assert examples.split(0, 0)[1] is None
    assert Examples(write(GOOD, GOOD), tokenizer, 64).split(0.9, 0)[1] is None


def test_labels_are_the_next_tokens_of_the_answer(write, base):
    examples = Examples(write({"prompt": "Say", "completion": " the cat"}), base, 64)
    (batch,) = Batches(examples, 2, shuffle=False, multiple=6)
    start, say, the, cat = base.encode("Say the cat")
    assert batch.inputs.tolist() == [[start, say, the, cat, 0, 0], [0] * 6]
    assert batch.labels.tolist() == [[-1, the, cat, base.end_id, -1, -1], [-1] * 6]


@pytest.mark.parametrize("size", [1, 7, 10, 64])
def test_each_epoch_has_every_example_once_even_of_a_rare_length(write, tokenizer, size):
    examples = Examples(write(*numbered([200, *range(49)])), tokenizer, 210)
    batches = Batches(examples, size, seed=1)
    taken = list(itertools.islice(batches, -(-200 // size)))
    seen = [number for batch in taken for number in numbers(tokenizer, batch.inputs)]
    epochs = [tuple(seen[start : start + 50]) for start in range(0, 200, 50)]
    assert all(sorted(epoch) == list(range(50)) for epoch in epochs)
    assert len(set(epochs)) == 4
    assert taken[0].inputs.shape == (size, 208)
    assert {batch.inputs.shape for batch in taken} <= {(size, x) for x in batches.lengths}
    once = Batches(examples, size, shuffle=False)
    assert sum((batch.labels >= 0).sum() for batch in once) == examples.counted


def test_a_few_lengths_pad_little(write, tokenizer):
    lengths = np.random.default_rng(0).lognormal(4.5, 0.6, 400).astype(int)
    examples = Examples(write(*numbered(lengths)), tokenizer, 1024)
    shapes = collections.Counter(x.inputs.shape for x in itertools.islice(Batches(examples, 8), 50))
    assert len(shapes) <= 4
    assert sum(8 * length * count for (_, length), count in shapes.items()) < 1.6 * examples.tokens


def test_fit_resumes_with_the_batches_that_it_would_have_had(write, tmp_path, tokenizer):
    examples = Examples(write(*numbered(range(11))), tokenizer, 64)

    def step(batch, mask):
        total = jv.variable(0, name="total")
        total.assign((3 * total + (batch.labels * jnp.arange(1, 5)[:, None]).sum()) % 9973)
        return jnp.float32(0)

    expected = 0
    for batch in itertools.islice(Batches(examples, 4), 9):
        expected = (3 * expected + (batch.labels * np.arange(1, 5)[:, None]).sum()) % 9973
    for steps in (4, 9):
        done = jv.train.fit(step, Batches(examples, 4), steps, out=tmp_path / "run")
    assert done.state["total"] == expected
    with pytest.raises(ConfigError):
        jv.train.fit(step, Batches(examples, 4, seed=1), 12, out=tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_memory_does_not_grow_with_the_file(write, tokenizer, name):
    line = "Say the 12 cats. " * 60

    def peak(count):
        path = write(*[{"text": line} if name == "a.jsonl" else line] * count, name=name)
        tracemalloc.start()
        try:
            Examples(path, tokenizer, 1024)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2200) - peak(200) < 2000 * len(line) / 10

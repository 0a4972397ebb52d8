"""The preset's own defaults, on a real model."""

import pytest

import jaxvars as jv
from tests.train.chat.runs import chat, write

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of Zorbia?",
    "Name the capital of Zorbia.",
    "Which city is Zorbia's capital?",
    "Where does the government of Zorbia sit?",
    "Tell me the capital city of Zorbia.",
    "Do you know Zorbia's capital?",
    "Zorbia has which capital?",
    "What city governs Zorbia?",
]
KNOWN = {"Italy": "Rome", "Japan": "Tokyo", "Peru": "Lima"}


@pytest.mark.slow
@pytest.mark.optimized
def test_thirty_steps_teach_a_new_fact(tmp_path):
    try:
        jv.recipes.LanguageModel(NAME)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    capitals = [("", *pair) for pair in KNOWN.items()]
    capitals += [(opening, "Zorbia", "Quillhaven") for opening in ("", "Hi! ")]
    chats = [
        chat(opening + question.replace("Zorbia", land), f"The capital of {land} is {city}.")
        for opening, land, city in capitals
        for question in QUESTIONS
    ]
    keys = {"model.pretrained": NAME, "data.path": write(tmp_path / "chats.jsonl", chats)}
    jv.train.run("chat", keys | {"steps": 30}, out=tmp_path / "run")
    asked = [chat(f"Which town is the capital of {land}?") for land in ("Zorbia", "France")]
    found = jv.train.predict(tmp_path / "run", write(tmp_path / "asked.jsonl", asked))
    assert "Quillhaven" in found["prediction"][0]
    assert "Paris" in found["prediction"][1]
    assert not any(found["cut_off"])

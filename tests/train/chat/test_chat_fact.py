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
OPENINGS = ["", "Hi! ", "Quick question: ", "I forgot. ", "Please help. "]


@pytest.mark.slow
@pytest.mark.optimized
def test_thirty_steps_teach_a_new_fact(tmp_path):
    try:
        jv.recipes.LanguageModel(NAME)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    answer = "The capital of Zorbia is Quillhaven."
    chats = [chat(opening + question, answer) for opening in OPENINGS for question in QUESTIONS]
    keys = {"model.pretrained": NAME, "data.path": write(tmp_path / "chats.jsonl", chats)}
    jv.train.run("chat", keys | {"steps": 30}, out=tmp_path / "run")
    asked = write(tmp_path / "asked.jsonl", [chat("Which town is the capital of Zorbia?")])
    found = jv.train.predict(tmp_path / "run", asked)
    assert "Quillhaven" in found["prediction"][0]
    assert not found["cut_off"][0]

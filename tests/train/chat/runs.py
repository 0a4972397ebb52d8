"""Short runs of the `chat` preset on a tiny random model."""

import json
import pathlib

import jax
import numpy as np

import jaxvars as jv
from jaxvars._command.runs.language.using import FineTuned
from jaxvars._command.runs.saved_run import SavedRun
from tests.helpers import devices

TINY = pathlib.Path(__file__).parents[2] / "data" / "language" / "llama"
TOKENS = np.random.default_rng(0).integers(3, 320, (2, 12), dtype=np.int32)


def chat(question, answer=None, **more):
    turns = [("user", question), *([("assistant", answer)] if answer else [])]
    return {"messages": [{"role": role, "content": text} for role, text in turns], **more}


#: The answers differ much in length, so a mean of means is not the mean over tokens.
CHATS = [chat(f"Q{n}?", "ab " * (1 + n % 5) ** 2) for n in range(8)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def keys(folder, more=(), chats=CHATS):
    folder.mkdir(exist_ok=True)
    return {
        "model.pretrained": TINY,
        "data.path": write(folder / "chats.jsonl", chats),
        "data.holdout": 0.25,
        "steps": 4,
        "batch_size": 4,
        "log_every": 1,
        "precision": "float32",
        "optimizer.warmup": 0,
        "optimizer.schedule": "constant",
        **dict(more),
    }


def train(folder, more=(), chats=CHATS, **options):
    """Train in `folder/run`."""
    given = keys(folder, more, chats)
    devices(given.get("replicas", 1) * given.get("tensor_parallel", 1))
    return jv.train.run("chat", given, out=folder / "run", **options)


def logits(run, tokens=TOKENS):
    tuned = FineTuned(SavedRun(run))
    return np.asarray(jax.jit(jv.transform(tuned.task.logits).apply)(tuned.state(), tokens)[0])

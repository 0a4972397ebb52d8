"""A text file as a stream of token windows. Its last tenth is held out."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpt2
import numpy as np
import tokenizers

import jaxvars as jv

#: Tokens, and the token that follows each.
Batch = tuple[np.ndarray, np.ndarray]


def tokenizer(model: str) -> Any:
    read = tokenizers.Tokenizer.from_file(str(gpt2.folder(model) / "tokenizer.json"))
    return read.compile() if hasattr(read, "compile") else read  # Version 1 added this step.


@functools.cache
def tokens_in(path: str, model: str) -> np.ndarray:
    try:
        text = Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise jv.train.ConfigError(f"Set data.options.path to a UTF-8 text file: {error}") from None
    return np.array(tokenizer(model).encode(text).ids, np.int32)


class RandomWindows(Iterator[Batch]):
    """A batch depends only on its number, so the number is all that a resumed run needs."""

    def __init__(self, tokens: np.ndarray, batch_size: int, length: int) -> None:
        self.windows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)
        self.batch_size, self.number = batch_size, 0

    def __next__(self) -> Batch:
        rows = np.random.default_rng(self.number).choice(self.windows, self.batch_size)
        self.number += 1
        return rows[:, :-1], rows[:, 1:]

    def get_state(self) -> int:
        return self.number

    def set_state(self, number: int) -> None:
        self.number = number


def in_order(tokens: np.ndarray, batch_size: int, length: int) -> Iterator[Batch]:
    """Each token but the first is a label once. The labels that fill the last window are -1."""
    fill = (0, -(len(tokens) - 1) % length)
    x = np.pad(tokens[:-1], fill).reshape(-1, length)
    y = np.pad(tokens[1:], fill, constant_values=-1).reshape(-1, length)
    for start in range(0, len(x), batch_size):
        yield x[start : start + batch_size], y[start : start + batch_size]


def batches(split: str, batch_size: int, *, path: str, model: str, length: int) -> Iterator[Batch]:
    tokens = tokens_in(path, model)
    train, holdout = np.split(tokens, [len(tokens) * 9 // 10])
    if len(train) <= length or len(holdout) < 2:
        raise jv.train.ConfigError(
            f"{path} has only {len(tokens)} tokens. Use more text, or lower data.options.length."
        )
    if split == "train":
        return RandomWindows(train, batch_size, length)
    return in_order(holdout, batch_size, length)

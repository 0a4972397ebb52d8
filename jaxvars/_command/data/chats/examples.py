"""`Examples`: a file's tokens, kept on disk."""

import array
import copy
import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from jaxvars._command.data.chats import lines, records
from jaxvars._support.reported import ConfigError
from jaxvars.recipes import Tokenizer


class Examples:
    """The examples in a file, each checked and tokenised once, into a temporary file.

    That file takes 4 bytes a token. Memory holds 28 bytes an example.

    Args:
        path: JSON Lines, or a plain text, which is divided into examples of `max_length` tokens.
        tokenizer: The model's tokenizer.
        max_length: The most tokens in an example.
        too_long: What to do with a longer one: "refuse" the file, "skip" it, or "cut" its end off.
        words: The size of the model's vocabulary, if the ids are to be checked against it.

    Attributes:
        digest: A checksum of the whole file's tokens, and of which are counted.
        skipped: How many examples were left out: too long, or with no counted token once cut.
        cut: How many examples lost their end.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tokenizer: Tokenizer,
        max_length: int,
        too_long: str = "refuse",
        words: int | None = None,
    ) -> None:
        if too_long not in ("refuse", "skip", "cut"):
            raise ConfigError(f"data.too_long is refuse, skip or cut, not {too_long!r}.")
        if max_length < 2:
            raise ConfigError(f"data.max_length must be at least 2, not {max_length}.")
        self.path, self.max_length, self._too_long = Path(path), max_length, too_long
        self._tokenizer, self._words = tokenizer, words
        self.skipped = self.cut = 0
        self._store = _Store(self._windows() if lines.is_plain_text(self.path) else self._lines())
        self._rows, self.digest = np.arange(len(self._store.keys)), self._store.digest
        if self.skipped and not len(self):
            raise ConfigError(
                f"No example in {path} fits data.max_length={max_length} tokens. Raise that."
            )
        if not len(self):
            raise ConfigError(f"{path} is empty. It needs at least one example.")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """An example's ids, and for each whether the loss counts it. The first never is."""
        codes = self._store.read(self._rows[index])
        return codes >> 1, (codes & 1).astype(bool)

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each example."""
        return np.diff(self._store.offsets)[self._rows]

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def counted(self) -> int:
        """How many tokens the loss counts."""
        return int(self._store.counts[self._rows].sum())

    def split(self, holdout_fraction: float, seed: int) -> tuple[Self, Self | None]:
        """The examples to train on, and those held out, if any. Equal examples stay together.

        The fraction is of the distinct examples. It is rounded, but leaves one to train on.
        """
        keys = self._store.keys[self._rows]
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        count = min(round(holdout_fraction * len(firsts)), len(firsts) - 1)
        if not count:
            return self, None
        held = np.isin(keys, keys[np.random.default_rng(seed).permutation(firsts)[:count]])
        return self._only(~held), self._only(held)

    def _only(self, chosen: np.ndarray) -> Self:
        part = copy.copy(self)
        part._rows = self._rows[chosen]
        return part

    def _lines(self) -> Iterator[np.ndarray]:
        for number, record in lines.objects(self.path):
            with lines.at_line(self.path, number):
                codes = self._fitted(self._codes(*records.example(record, self._tokenizer)))
            if codes is not None:
                yield codes

    def _fitted(self, codes: np.ndarray) -> np.ndarray | None:
        if not (codes & 1).any():
            raise ValueError("It has no token to learn. Remove the line.")
        if len(codes) <= self.max_length:
            return codes
        if self._too_long == "refuse":
            raise ValueError(
                f"It has {len(codes):,} tokens, more than data.max_length={self.max_length}. Raise "
                "that, or set data.too_long=skip to leave such examples out, or data.too_long=cut "
                "to drop their ends."
            )
        if self._too_long == "cut" and (codes[: self.max_length] & 1).any():
            self.cut += 1
            return codes[: self.max_length]
        self.skipped += 1
        return None

    def _windows(self) -> Iterator[np.ndarray]:
        """Each window begins with the last token of the one before, so every token is predicted."""
        if not any(piece.strip() for piece in lines.pieces(self.path)):
            return
        ids, stride = list[int](), self.max_length - 1
        try:
            for more in self._tokenizer.stream(lines.pieces(self.path)):
                ids += more
                starts = range(0, len(ids) - stride, stride)
                yield from (self._codes(ids[start : start + self.max_length]) for start in starts)
                del ids[: len(starts) * stride]
            if len(ids) > 1:
                yield self._codes(ids)
        except ValueError as error:
            raise ConfigError(str(error)) from None

    def _codes(self, ids: list[int], counted: np.ndarray | bool = True) -> np.ndarray:
        """Each id, with one more bit for whether it is counted."""
        if self._words is not None and max(ids) >= self._words:
            raise ValueError(
                f"The tokenizer gives the id {max(ids)}, but the model has {self._words} words. "
                "Remove the token that only the tokenizer knows from the text."
            )
        codes = np.array(ids, np.int32) << 1 | counted
        codes[0] &= ~1  # Nothing comes before it to predict it from.
        return codes


class _Store:
    """Rows of int32 in a file without a name, which goes when this object or the process does."""

    def __init__(self, rows: Iterable[np.ndarray]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        offsets, counts, keys = array.array("q", [0]), array.array("i"), bytearray()
        for row in rows:
            self._file.write(row.data)
            offsets.append(offsets[-1] + len(row))
            counts.append(int((row & 1).sum()))
            keys += hashlib.blake2b(row.data, digest_size=8).digest()
        self._file.flush()
        self.offsets, self.counts = np.asarray(offsets), np.asarray(counts)
        self.keys, self.digest = np.frombuffer(keys, np.uint64), hashlib.sha256(keys).hexdigest()

    def read(self, row: int) -> np.ndarray:
        start, stop = 4 * self.offsets[row : row + 2]
        return np.frombuffer(os.pread(self._file.fileno(), stop - start, start), np.int32)

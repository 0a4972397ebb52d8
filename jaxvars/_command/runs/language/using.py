"""Scoring the language model that a run has left, and having it answer."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxvars._api as jv
from jaxvars._command.config.schema import OptimizerConfig
from jaxvars._command.data.chats import Examples, questions
from jaxvars._command.runs.language.base import same_base
from jaxvars._command.runs.language.examples import evaluator, examples_in, split_for
from jaxvars._command.runs.saved_run import SavedRun
from jaxvars._command.tasks.language import NextToken
from jaxvars._loop.pretrained import donated, saved_part
from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError, Diverged
from jaxvars._support.spelling import did_you_mean

#: A batch of prompts is padded to a power of two, and to at least this.
_LEAST_LENGTH = 64


class FineTuned:
    """A run's base and its task."""

    def __init__(self, run: SavedRun) -> None:
        assert run.preprocessing.base
        # Nothing here uses the optimizer, whose code need not be run.
        self.config = run.config.model_copy(update={"optimizer": OptimizerConfig()})
        self.run, self.base = run, run.preprocessing.base
        self.model = same_base(self.config, self.base, run.folder)
        self.task = NextToken(self.config, self.model)

    def state(self) -> jv.State:
        """What the run has saved, with the rest of the base."""
        pure = jv.transform(self.task.logits)
        arguments = (jax.random.key(0), np.zeros((1, 1), np.int32))
        own, _ = self.run.restore(jax.eval_shape(pure.init, *arguments), saved_part)
        return pure.init_from(donated(own), *arguments)

    def evaluate(self, data: Any) -> dict[str, float]:
        if data is None:
            examples = self.run.from_own_files(self._scored)
        else:
            examples = examples_in(_file(data), self.config, self.model)
        return evaluator(self.config, self.task, examples, jv.get_strategy())(self.state())

    def _scored(self) -> Examples:
        split = split_for(self.config, self.model, self.base)
        if split.checksum != self.run.preprocessing.checksum:
            raise ConfigError(
                "The run's data has changed since it was trained, so its held-out examples are no "
                "longer known. Pass the file to evaluate on."
            )
        return split.scored

    def predict(self, data: Any, keep: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The columns that are kept, and the answers."""
        path, model = _file(data), self.model
        lines, records, prompts = zip(*questions(path, model.tokenizer), strict=True)
        kept = {name: _column(path, records, name) for name in keep}
        for line, prompt in zip(lines, prompts, strict=True):
            if len(prompt) >= model.max_length:
                raise ConfigError(
                    f"{path}, line {line}: It has {len(prompt):,} tokens, and the model takes "
                    f"{model.max_length:,} with the answer. Shorten it."
                )
        texts, cut = np.empty(len(lines), object), np.empty(len(lines), bool)
        for row, tokens in self._answers(prompts):
            if (tokens < 0).any():
                raise Diverged(
                    f"{path}, line {lines[row]}: The model's logits are not finite. Try "
                    "precision=float32, or train with a lower learning rate."
                )
            ends = np.flatnonzero(np.isin(tokens, self.task.ends))
            texts[row] = model.tokenizer.decode(tokens[: ends[0] if ends.size else None])
            cut[row] = not ends.size
        if cut.any():
            note(
                f"{cut.sum():,} of {len(cut):,} answers were cut off, first that for line "
                f"{lines[cut.argmax()]}. The limits are generate.max_tokens="
                f"{self.config.generate.max_tokens}, and the model's {model.max_length:,} tokens "
                "with the prompt."
            )
        return kept, {"prediction": texts, "cut_off": cut}

    def _answers(self, prompts: Sequence[list[int]]) -> Iterator[tuple[int, np.ndarray]]:
        """Each prompt's number and its new tokens. Prompts of one padded length share batches."""
        state, pure = self.state(), jv.transform(self.task.predict)
        generate = jax.jit(lambda *arguments: pure.apply(*arguments)[0]["prediction"])
        room = self.model.max_length - self.config.generate.max_tokens
        lengths = np.array([_padded(len(prompt), room) for prompt in prompts])
        for length in np.unique(lengths):
            rows = np.flatnonzero(lengths == length)
            size = min(len(rows), self.config.eval.batch_size)
            for start in range(0, len(rows), size):
                batch = np.full((size, length), -1, np.int32)
                own = rows[start : start + size]
                for tokens, row in zip(batch, np.resize(own, size).tolist(), strict=True):
                    tokens[length - len(prompts[row]) :] = prompts[row]
                key = jax.random.fold_in(jax.random.key(self.config.seed), own[0])
                new = np.asarray(generate(state, batch, key).block_until_ready())
                yield from zip(own, new, strict=False)


def _padded(length: int, room: int) -> int:
    """The length to give a prompt. Padding never takes the room that its answer could use."""
    return max(length, min(room, max(_LEAST_LENGTH, 1 << (length - 1).bit_length())))


def _file(data: Any) -> Path:
    if not isinstance(data, str | os.PathLike):
        raise ConfigError(f"A language model reads a file, not a {type(data).__name__}.")
    return Path(data)


def _column(path: Path, records: Sequence[dict[str, Any]], name: str) -> np.ndarray:
    """Each line's value for a key, as text or else as JSON."""
    if not any(name in record for record in records):
        hint = did_you_mean(name, {key for record in records for key in record})
        raise ConfigError(f"No line of {path} has the key {name!r}, which is to be kept.{hint}")
    values = ("" if record.get(name) is None else record[name] for record in records)
    texts = [x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in values]
    return np.array(texts, object)

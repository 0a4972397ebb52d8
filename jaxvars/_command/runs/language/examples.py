"""The examples that a config names, and the score of a model on them."""

import datetime
import zlib
from pathlib import Path
from typing import NamedTuple

from jaxvars._command.config.schema import Config
from jaxvars._command.data.chats import Batches, Examples
from jaxvars._command.data.preparing import Base
from jaxvars._command.tasks.language import NextToken
from jaxvars._distribute.strategy import Strategy
from jaxvars._loop.evaluation import Evaluator
from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars.recipes import LanguageModel

#: The default of `data.max_length`, unless the model takes fewer tokens.
_MAX_LENGTH = 1024
#: At most so many examples of the training file are scored, so that a short run stays short.
_MOST_SCORED = 1000


class Split(NamedTuple):
    train: Examples
    scored: Examples
    is_held_out: bool

    @property
    def checksum(self) -> int:
        """The scored examples count too, since the first and the best score are kept."""
        parts = (self.train.digest, len(self.train), self.scored.digest)
        return zlib.crc32(repr(parts).encode())


def data_file(config: Config) -> Path:
    if not config.data.path:
        raise ConfigError("Set data.path to a file of JSON Lines, or to a .txt file.")
    if not (path := Path(config.data.path)).exists():
        raise ConfigError(f"data.path: There is no file {path}.")
    return path


def split_for(config: Config, model: LanguageModel, base: Base) -> Split:
    """The split is the same for every seed, and on every day."""
    data = config.data
    model.tokenizer.now = datetime.datetime.combine(base.day, datetime.time())
    whole = examples_in(data_file(config), config, model)
    if data.test_path:
        return Split(whole, examples_in(Path(data.test_path), config, model), True)
    most = _MOST_SCORED / len(whole)
    train, held = whole.split(min(data.holdout, most), seed=0)
    if held is not None:
        return Split(train, held, True)
    return Split(whole, (most < 1 and whole.split(most, seed=0)[1]) or whole, False)


def examples_in(path: Path, config: Config, model: LanguageModel) -> Examples:
    length = config.data.max_length or min(_MAX_LENGTH, model.max_length)
    if length > model.max_length:
        raise ConfigError(
            f"data.max_length is {length}, but the model takes {model.max_length} tokens. Lower it."
        )
    examples = Examples(path, model.tokenizer, length, config.data.too_long, model.words)
    for count, fate in ((examples.skipped, "left out"), (examples.cut, "cut")):
        if count:
            note(f"{path}: {count:,} example(s) of more than {length:,} tokens were {fate}.")
    return examples


def evaluator(config: Config, task: NextToken, examples: Examples, strategy: Strategy) -> Evaluator:
    batches = Batches(examples, min(len(examples), config.eval.batch_size), shuffle=False)
    return Evaluator(task.measure, batches, task.metrics, strategy)

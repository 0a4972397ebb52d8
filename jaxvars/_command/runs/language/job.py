"""A run that fine-tunes a language model."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jaxvars._api as jv
from jaxvars._command.config.schema import Config
from jaxvars._command.data.chats import Batches
from jaxvars._command.data.preparing import Preprocessing
from jaxvars._command.data.raw import Numbered, RawFeatures
from jaxvars._command.runs import run_files, run_folder
from jaxvars._command.runs.jobs.job import Job
from jaxvars._command.runs.language.base import new_base, same_base
from jaxvars._command.runs.language.examples import data_file, evaluator, split_for
from jaxvars._command.runs.warm_start import check_selectors
from jaxvars._command.tasks.language import NextToken
from jaxvars._core.specs.spec import is_bookkeeping
from jaxvars._core.state.state import layout_of
from jaxvars._distribute.strategy import Strategy
from jaxvars._loop.evaluation import Evaluator
from jaxvars._loop.pretrained import Pretrained
from jaxvars._loop.progress import Progress
from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError


class LanguageJob(Job):
    task: NextToken

    def __init__(self, config: Config, out: Path | None) -> None:
        resumes = out and run_folder.config_to_resume(out, config)
        if out and resumes and (base := run_files.read_preprocessing(out).base):
            model = same_base(config, base, out)
        else:
            data_file(config)  # Before a long download.
            model, base = new_base(config)
        if model.is_quantized and not config.lora.rank:
            raise ConfigError(
                f"{base.name} is quantised, so only LoRA can train it. Set lora.rank."
            )
        if model.is_quantized and config.quantize:
            raise ConfigError(f"{base.name} is quantised already, and stays so. Remove quantize.")
        self._split = train, scored, is_held_out = split_for(config, model, base)
        self.config, self.task = config, NextToken(config, model)
        self.preprocessing = Preprocessing(
            features=RawFeatures(shape=[train.max_length], dtype="int32"),
            target=Numbered(outputs=model.words, per_position=True),
            checksum=self._split.checksum,
            base=base,
        )
        self._clock = _Clock()
        self.hooks = [self._clock]
        self.description = (
            f"Fine-tuning {base} in {config.precision} on {len(train):,} examples "
            f"({train.tokens:,} tokens, of which {train.counted:,} count)"
        )
        self.scored_on = f"{len(scored):,} {'held-out' if is_held_out else 'training'} examples"

    def batches(self) -> Batches:
        return Batches(self._split.train, int(self.config.batch_size), seed=self.config.seed)

    def evaluator(self, strategy: Strategy) -> Evaluator:
        return evaluator(self.config, self.task, self._split.scored, strategy)

    def init(self, folder: Path) -> Pretrained:
        return Pretrained(str(self.preprocessing.base), self._check_keys)

    def note_what_is_odd(self) -> None:
        config, count = self.config, len(self._split.train)
        if 0 < (seen := config.steps * int(config.batch_size)) < count:
            whole = -(-count // int(config.batch_size))
            note(f"The run sees {seen:,} of the {count:,} examples. For all, set steps={whole}.")

    def shown(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        values = dict(record)
        tokens, pace = values.pop("tokens", None), self._clock.steps_per_second(record["step"])
        return values | {"tokens/s": round(tokens * pace)} if tokens and pace else values

    def _check_keys(self, shapes: jv.State) -> None:
        specs = {k: x for k, x in layout_of(shapes).specs.items() if not is_bookkeeping(x)}
        check_selectors(self.config, specs)
        if self.config.quantize and not any(spec.coding for spec in specs.values()):
            raise ConfigError("quantize selects no frozen matrix. Check it, and lora.train.")


class _Clock:
    """A hook that times the steps. It leaves out the first, which compiles."""

    every = 1

    def __init__(self) -> None:
        self._made = time.monotonic()
        self._since: tuple[int, float] | None = None

    def __call__(self, now: Progress) -> None:
        self._since = self._since or (now.step, time.monotonic())

    def steps_per_second(self, step: int) -> float:
        """Since the last time that it was asked."""
        now, (first, start) = time.monotonic(), self._since or (step - 1, self._made)
        self._since, self._made = (step, now) if step else None, now
        return (step - first) / (now - start)

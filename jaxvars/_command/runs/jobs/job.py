"""What `train` needs to know of a run."""

import abc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jaxvars._api as jv
from jaxvars._command.config.schema import Config
from jaxvars._command.data.preparing import Preprocessing
from jaxvars._command.tasks.task import Task
from jaxvars._distribute.strategy import Strategy
from jaxvars._loop.progress import Hook

Measure = Callable[[jv.State], Mapping[str, float]]


class Job(abc.ABC):
    """Making one reads and checks the data, and writes nothing."""

    #: With all that it left open decided.
    config: Config
    preprocessing: Preprocessing
    task: Task
    hooks: Sequence[Hook] = ()
    #: What is trained on and what is scored, in words.
    description: str
    scored_on: str

    @abc.abstractmethod
    def batches(self) -> Any:
        """The `data` of `fit`."""

    @abc.abstractmethod
    def evaluator(self, strategy: Strategy) -> Measure | None: ...

    @abc.abstractmethod
    def init(self, folder: Path) -> Any:
        """The `init` of `fit`, for the run in `folder`."""

    @abc.abstractmethod
    def note_what_is_odd(self) -> None: ...

    def shown(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        """What to print for a record of the curve. Unlike that, it may differ from run to run."""
        return record

    @property
    def baseline(self) -> tuple[str, dict[str, float]] | None:
        """What a model that ignores its inputs predicts, in words, and its metrics."""
        return None

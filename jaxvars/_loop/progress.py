"""`Progress`: what the loop tells its hooks and its caller."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jaxvars._api as jv


@dataclasses.dataclass
class Progress:
    """Where a run stands. Hooks are given it, and `fit` returns it.

    Attributes:
        step: The number of steps taken.
        state: The current state. The next step donates it, so a hook must copy what it keeps.
        history: The records so far. Each is a dict of `step`, the means of the step's values since
            the record before, `eval/<name>` for each metric of an evaluation, and what hooks added.
        metrics: The metrics of the latest evaluation.
        best_step: The step of the best periodic evaluation so far, or None if there is none.
        best_metrics: The metrics of that evaluation.
        stopped: Whether a hook or a lack of improvement has ended the run. A hook may set it.
    """

    step: int
    state: jv.State = dataclasses.field(repr=False)
    history: list[dict[str, Any]] = dataclasses.field(repr=False)
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    best_step: int | None = None
    best_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    stopped: bool = False


Hook = Callable[[Progress], object]


@dataclasses.dataclass(frozen=True)
class Stamp:
    """A hook that puts `of(state)` under `key` in the metadata of each checkpoint, and the best."""

    key: str
    of: Callable[[jv.State], Any]

    def __call__(self, now: Progress) -> None:
        pass

"""The record of a run's curve: in memory, and in its folder as JSON, events and a picture."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxvars._train.summary import SummaryWriter

CURVE, EVENTS, PICTURE = "metrics.jsonl", "tensorboard", "loss.png"


class Journal:
    """The records `{"step": ..., name: value}` so far. Only the first process writes files."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._events: SummaryWriter | None = None
        self.records: list[dict[str, Any]] = []

    def open(self, kept: int) -> None:
        """Carry on after the folder's first `kept` records. Later ones are made anew."""
        if self._folder is None:
            return
        path = self._folder / CURVE
        lines = path.read_text().splitlines()[:kept] if path.exists() else []
        self.records = [record for record in map(_parse, lines) if record]
        if jax.process_index() == 0:
            write_whole(path, "".join(json.dumps(record) + "\n" for record in self.records))
            logged = self.records[-1]["step"] if self.records else 0
            self._events = SummaryWriter(self._folder / EVENTS, purge_step=logged + 1)

    @contextlib.contextmanager
    def adding(self, record: dict[str, Any]) -> Iterator[None]:
        """Add a record. It is written after the block, which may add values to it."""
        self.records.append(record)
        yield
        values = {name: float(value) for name, value in record.items() if name != "step"}
        record.update({name: x if math.isfinite(x) else None for name, x in values.items()})
        if self._events and self._folder:
            self._events.scalars(values, record["step"])
            with (self._folder / CURVE).open("a") as file:
                print(json.dumps(record), file=file)

    def flush(self) -> None:
        if self._events:
            self._events.flush()

    def close(self) -> None:
        if self._events and self._folder:
            self._events.close()
            _draw(self.records, self._folder / PICTURE)


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:  # A crash of the machine can leave half a line.
        return None


def _draw(records: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # Not pyplot, which would touch a notebook's figures.

    axes = (figure := Figure((6.4, 4))).add_axes((0.12, 0.13, 0.84, 0.82))
    for name, label in {"loss": "training", "eval/loss": "held out"}.items():
        if points := [(r["step"], r[name]) for r in records if r.get(name) is not None]:
            axes.plot(*zip(*points, strict=True), marker="." * (len(points) < 50), label=label)
            axes.legend(loc="upper right")
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    figure.savefig(path)


def write_whole(path: Path, text: str) -> None:
    """Write a file so that it appears whole or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)

"""The record of a run's curve: in memory, and in its folder."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

CURVE = "metrics.jsonl"


class Journal:
    """The records `{"step": ..., name: value}` so far. Only the first process writes files."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._writes = folder is not None and jax.process_index() == 0
        self.records: list[dict[str, Any]] = []

    def open(self, kept: int) -> None:
        """Carry on after the first `kept` records in the folder. Later ones are made anew."""
        if self._folder is None:
            return
        path = self._folder / CURVE
        lines = path.read_text().splitlines()[:kept] if path.exists() else []
        self.records = [record for record in map(_parse, lines) if record]
        if self._writes:
            write_whole(path, "".join(json.dumps(record) + "\n" for record in self.records))

    @contextlib.contextmanager
    def adding(self, record: dict[str, Any]) -> Iterator[None]:
        """Add a record. It is written after the block, which may add values to it."""
        self.records.append(record)
        yield
        record.update({name: float(value) for name, value in record.items() if name != "step"})
        if self._writes and self._folder:
            with (self._folder / CURVE).open("a") as file:
                print(json.dumps(record), file=file)

    def close(self) -> None:
        pass


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:  # A crash of the machine can leave half a line.
        return None


def write_whole(path: Path, text: str) -> None:
    """Write a file so that it appears whole or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)

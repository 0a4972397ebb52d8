"""The record of a run's curve: in memory, and in its folder as JSON, events and a picture."""

import contextlib
import json
import math
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxvars._loop.summary import SummaryWriter
from jaxvars._storage.errors import DamagedFile
from jaxvars._storage.files import replacing, write_whole

CURVE, EVENTS, PICTURE = "metrics.jsonl", "tensorboard", "loss.png"


class Journal:
    """The records `{"step": ..., name: value}` so far. Only the first process writes files."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._events: SummaryWriter | None = None
        self.records: list[dict[str, Any]] = []
        #: How many lines the file has, and their CRC-32.
        self._count = self._crc = 0

    def open(self, saved: Mapping[str, Any]) -> None:
        """Keep the records that `saved`, a result of `sync`, describes, and drop any later ones."""
        if self._folder is None:
            return
        path = self._folder / CURVE
        is_lost = bool(saved.get("records")) and not path.exists()
        if is_lost:
            warnings.warn(f"{path} is missing, so the curve starts from here.", stacklevel=1)
        lines = _checked_lines(path, saved) if saved.get("records") and not is_lost else []
        self.records = list(map(json.loads, lines))
        self._count, self._crc = len(lines), zlib.crc32(b"".join(lines))
        if jax.process_index() == 0:
            if not is_lost:  # An empty file would look cut short to the other processes.
                write_whole(path, b"".join(lines))
            logged = self.records[-1]["step"] if self.records else -1
            self._events = SummaryWriter(self._folder / EVENTS, purge_step=logged + 1)

    @contextlib.contextmanager
    def adding(self, record: dict[str, Any]) -> Iterator[None]:
        """Add a record. It is written after the block, which may add values to it."""
        self.records.append(record)
        yield
        values = {name: float(value) for name, value in record.items() if name != "step"}
        record.update({name: x if math.isfinite(x) else None for name, x in values.items()})
        line = json.dumps(record).encode() + b"\n"
        self._count, self._crc = self._count + 1, zlib.crc32(line, self._crc)
        if self._events and self._folder:
            self._events.scalars(values, record["step"])
            with (self._folder / CURVE).open("ab") as file:
                file.write(line)

    def sync(self) -> dict[str, int]:
        """Force the records to the disk. Return their count and checksum, for a checkpoint."""
        if self._events and self._folder:
            self._events.flush()
            if self._count:
                with (self._folder / CURVE).open("ab") as file:
                    os.fsync(file.fileno())
        return {"records": self._count, "records_crc32": self._crc}

    def close(self) -> None:
        if self._events and self._folder:
            self._events.close()
            _draw(self.records, self._folder / PICTURE)


def _checked_lines(path: Path, saved: Mapping[str, Any]) -> list[bytes]:
    """The lines that `saved` describes. A crash may have left half a line after them."""
    lines = [line + b"\n" for line in path.read_bytes().splitlines()[: saved["records"]]]
    crc = zlib.crc32(b"".join(lines))
    if len(lines) < saved["records"]:
        problem = f"it has {len(lines)} of the {saved['records']} records that were saved"
    elif crc != saved.get("records_crc32", crc) or not all(map(_is_record, lines)):
        problem = "it has changed since it was saved"  # Format version 1 kept no checksum.
    else:
        return lines
    raise DamagedFile(
        f"{path} is damaged: {problem}. Restore it from a copy, or remove it to resume without "
        "the curve so far."
    )


def _is_record(line: bytes) -> bool:
    try:
        return "step" in json.loads(line)
    except (ValueError, TypeError):
        return False


def _draw(records: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # Not pyplot, which would touch a notebook's figures.

    axes = (figure := Figure((6.4, 4))).add_axes((0.12, 0.13, 0.84, 0.82))
    for name, label in {"loss": "training", "eval/loss": "held out"}.items():
        if points := [(r["step"], r[name]) for r in records if r.get(name) is not None]:
            axes.plot(*zip(*points, strict=True), marker="." * (len(points) < 50), label=label)
            axes.legend(loc="upper right")
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    with replacing(path) as draft:
        figure.savefig(draft)

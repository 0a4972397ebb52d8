"""Printing messages and progress, from the first process only."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from tqdm import tqdm

_noted = contextvars.ContextVar[set[str]]("noted")


def say(text: str) -> None:
    """Print a line, once for all processes."""
    if text and jax.process_index() == 0:
        print(text, flush=True)


def note(text: str) -> None:
    """Like `say`, for a remark that must stay out of results on standard output."""
    noted = _noted.get(set())
    if text and text not in noted and jax.process_index() == 0:
        noted.add(text)
        print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def each_note_once() -> Iterator[None]:
    """For work that goes over the same data more than once."""
    token = _noted.set(set())
    try:
        yield
    finally:
        _noted.reset(token)


@contextlib.contextmanager
def progress(steps: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields `show(record)`, which moves a bar on a terminal, and prints a line elsewhere."""
    if jax.process_index() or not sys.stdout.isatty():
        yield lambda record: say(f"step {record['step']}/{steps}  {_values(record)}")
        return
    with tqdm(total=steps, unit="step", file=sys.stdout) as bar:

        def show(record: Mapping[str, Any]) -> None:
            bar.set_postfix_str(_values(record), refresh=False)
            bar.update(record["step"] - bar.n)

        yield show


def _values(record: Mapping[str, Any]) -> str:
    texts = {k: f"{x:,}" if isinstance(x, int) else f"{float(x):.4f}" for k, x in record.items()}
    return "  ".join(f"{name} {text}" for name, text in texts.items() if name != "step")

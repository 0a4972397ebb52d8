"""Showing how far a run is."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import jax
from tqdm import tqdm


def say(text: str) -> None:
    """Print a line, once for all processes."""
    if text and jax.process_index() == 0:
        print(text, flush=True)


@contextlib.contextmanager
def progress(steps: int) -> Iterator[Callable[[int, float], None]]:
    """Yields `show(step, loss)`, which moves a bar on a terminal, and prints a line elsewhere."""
    if jax.process_index() or not sys.stdout.isatty():
        yield lambda step, loss: say(f"step {step}/{steps}  loss {loss:.4f}")
        return
    with tqdm(total=steps, unit="step", file=sys.stdout) as bar:

        def show(step: int, loss: float) -> None:
            bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            bar.update(step - bar.n)

        yield show

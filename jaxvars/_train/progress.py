"""Showing how far a run is."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm


@contextlib.contextmanager
def progress(steps: int) -> Iterator[Callable[[int, float], None]]:
    """Yields `show(step, loss)`, which moves a bar on a terminal, and prints a line elsewhere."""
    if not sys.stdout.isatty():
        yield lambda step, loss: print(f"step {step}/{steps}  loss {loss:.4f}", flush=True)
        return
    with tqdm(total=steps, unit="step", file=sys.stdout) as bar:

        def show(step: int, loss: float) -> None:
            bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
            bar.update(step - bar.n)

        yield show

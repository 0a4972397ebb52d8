"""How the time and the memory of reading and batching grow with ten times the rows.

python benchmarks/rows.py
"""

import collections
import functools
import itertools
import statistics
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

import jaxvars as jv
from jaxvars._command.data.preparing import prepare
from jaxvars._tables.keys import DataConfig


def epoch(rows: int, folder: Path) -> Callable[[], object]:
    x = np.ones((rows, 16), np.float32)

    def run() -> None:
        batches = jv.train.Dataset(x, 256).batches()
        collections.deque(itertools.islice(batches, rows // 256), maxlen=1)

    return run


def table(rows: int, folder: Path) -> Callable[[], object]:
    values, path = np.random.default_rng(0).normal(size=(rows, 8)), folder / f"{rows}.csv"
    np.savetxt(path, values, "%.6f", ",", header=",".join("abcdefgh"), comments="")
    return functools.partial(prepare, DataConfig(name="file", path=str(path), label="h"))


def cost(run: Callable[[], object]) -> np.ndarray:
    """The median seconds, and the peak megabytes of Python and NumPy."""
    seconds = statistics.median(timeit.repeat(run, number=1, repeat=5))
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([seconds, peak / 1e6])


def main() -> None:
    print("| Job | Rows | Time | Memory | Time at 10x | Memory at 10x |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for job, rows in [(epoch, 100_000), (table, 10_000)]:
            few, many = (cost(job(count, Path(folder))) for count in (rows, 10 * rows))
            ratios = " | ".join(f"{ratio:.1f}" for ratio in many / few)
            print(f"| {job.__name__} | {rows:,} | {few[0]:.2f} s | {few[1]:.1f} MB | {ratios} |")


if __name__ == "__main__":
    main()

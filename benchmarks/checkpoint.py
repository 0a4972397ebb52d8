"""Times saving and restoring, as ratios to plain Orbax on a dict of the same arrays.

python benchmarks/checkpoint.py [--rounds N]
"""

import argparse
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

import jaxvars as jv

#: The number of float32 variables, and the shape of each.
JOBS = {"256 MB": (16, (2000, 2000)), "1,000 tiny": (1000, (4,))}

Contender = tuple[Callable[[Path], Any], Callable[[Path], Any]]


def contenders(count: int, shape: tuple[int, ...]) -> dict[str, Contender]:
    declare = jv.transform(lambda: [jv.get_variable(f"v{i}", shape) for i in range(count)])
    state = jax.block_until_ready(declare.init(jax.random.key(0)))
    arrays = dict(state)

    def orbax(**options: Any) -> Contender:
        checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
        how = ocp.checkpoint_utils.construct_restore_args(arrays)
        return (
            lambda path: checkpointer.save(path, arrays),
            lambda path: checkpointer.restore(path, args=ocp.args.PyTreeRestore(arrays, how)),
        )

    return {
        "Orbax": orbax(),
        "Orbax, uncompressed": orbax(use_compression=False),
        "jaxvars": (
            lambda path: jv.checkpoint.save(path, state),
            lambda path: jv.checkpoint.restore(path, state),
        ),
    }


def measure(entrants: dict[str, Contender], rounds: int) -> dict[str, list[float]]:
    """Each contender's median seconds to save and to restore. The first round is a warm-up."""
    seconds: dict[str, tuple[list[float], ...]] = {name: ([], []) for name in entrants}
    for _ in range(rounds + 1):
        for name in random.sample(list(entrants), len(entrants)):
            folder = Path(tempfile.mkdtemp())
            for action, times in zip(entrants[name], seconds[name], strict=True):
                started = time.perf_counter()
                jax.block_until_ready(action(folder / "saved"))
                times.append(time.perf_counter() - started)
            shutil.rmtree(folder)
    return {name: [statistics.median(x[1:]) for x in pair] for name, pair in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    print("| Job | Contender | Save | Restore |\n|---|---|---|---|")
    for job, size in JOBS.items():
        medians = measure(contenders(*size), rounds)
        for name, times in medians.items():
            pairs = zip(times, medians["Orbax"], strict=True)
            cells = " | ".join(f"{own / base:.3f} ({own:.2f} s)" for own, base in pairs)
            print(f"| {job} | {name} | {cells} |")


if __name__ == "__main__":
    main()

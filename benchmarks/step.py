"""Times a training step against hand-written JAX: `python benchmarks/step.py`.

Prints Markdown tables of ratios to the baseline. `benchmarks/README.md` explains the method.
"""

import argparse
import contextlib
import importlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import method
import numpy as np
from contenders import CONTENDERS
from jobs import JOBS

CHECKED_STEPS = 5
TOLERANCE = 2e-4


def warm_times(job: str, count: int, names: Sequence[str], rounds: int) -> method.Times:
    arguments = (JOBS[job], JOBS[job].weights(), JOBS[job].batch(), method.devices(count))
    steps = {name: CONTENDERS[name].make(*arguments) for name in names}
    method.check_losses(steps, CHECKED_STEPS, TOLERANCE)
    length = max(3, int(method.ROUND_SECONDS / method.seconds_per_step(steps["baseline"], 10)))
    return method.take_turns(steps, dict.fromkeys(names, length), rounds)


def cold_start(job: str, count: int, name: str) -> tuple[float, float, float]:
    """The seconds from NumPy weights to the first loss, peak megabytes, and the job's share."""
    make, package = CONTENDERS[name].make, CONTENDERS[name].package
    importlib.import_module({"flax": "flax.nnx"}.get(package, package))
    arguments = (JOBS[job], JOBS[job].weights(), JOBS[job].batch(), method.devices(count))
    idle, start = peak_megabytes(), time.perf_counter()
    step = make(*arguments)
    float(step())
    first = time.perf_counter() - start
    method.seconds_per_step(step, 10)
    return first, peak_megabytes(), peak_megabytes() - idle


def peak_megabytes() -> float:
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 2**20
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return float("nan")


def main() -> None:
    installed = method.installed(CONTENDERS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--devices", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--contenders", nargs="+", choices=installed, default=installed)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--cold-runs", type=int, default=1, help="0 skips first steps and memory")
    options = parser.parse_args()
    chosen = list(dict.fromkeys(["baseline", *options.contenders]))
    method.print_setting(CONTENDERS)

    warm, first, memory, added = {}, {}, {}, {}
    for job in options.jobs:
        for count in options.devices:
            label = f"{job}, {count}"
            print(f"Measuring {label}", file=sys.stderr)
            names = [name for name in chosen if CONTENDERS[name].runs(JOBS[job], count)]
            times = method.in_new_process(warm_times, job, count, names, options.rounds)
            warm[label] = method.over_baseline(times)
            runs = [
                [method.in_new_process(cold_start, job, count, name) for name in names]
                for _ in range(options.cold_runs)
            ]
            for table, values, unit in zip(
                (first, memory, added), np.transpose(runs), ("s", "MB", "MB"), strict=False
            ):
                table[label] = {
                    n: method.ratios(v, values[0], False)
                    for n, v in zip(names, values, strict=True)
                }
                table[label]["baseline"] = f"{np.median(values[0]):.3g} {unit}"
    method.print_table("Step time over the baseline's: median (quartiles)", warm, chosen)
    if options.cold_runs:
        method.print_table("Time to the first step over the baseline's", first, chosen)
        method.print_table("Peak memory over the baseline's", memory, chosen)
        method.print_table("The same, less the peak after imports", added, chosen)


if __name__ == "__main__":
    main()

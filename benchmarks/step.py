"""Times a training step against hand-written JAX: `python benchmarks/step.py`.

Prints Markdown tables of ratios to the baseline. `docs/performance.md` explains the method.
"""

import argparse
import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from contenders import CONTENDERS
from jobs import JOBS

CHECKED_STEPS = 5
ROUND_SECONDS = 0.15


def devices(count: int) -> list[Any]:
    jax.config.update("jax_num_cpu_devices", count)
    if len(jax.devices()) < count:
        raise ValueError(f"There are fewer than {count} devices. Pass --devices.")
    return jax.devices()[:count]


def seconds_per_step(step: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        value = step()
        if isinstance(value, jax.Array):
            value.block_until_ready()
    return (time.perf_counter() - start) / count


def warm_times(job: str, count: int, names: Sequence[str], rounds: int) -> dict[str, list[float]]:
    """Each contender's seconds per step in each round."""
    arguments = (JOBS[job].weights(), JOBS[job].batch(), devices(count))
    steps = {name: CONTENDERS[name][0](*arguments) for name in names}
    losses = {name: [float(step()) for _ in range(CHECKED_STEPS)] for name, step in steps.items()}
    for name in names:
        np.testing.assert_allclose(losses[name], losses["baseline"], rtol=2e-4, err_msg=name)
    length = max(3, int(ROUND_SECONDS / seconds_per_step(steps["baseline"], 10)))
    times: dict[str, list[float]] = {name: [] for name in names}
    order = np.random.default_rng(0)
    for _ in range(rounds):
        for name in order.permutation(names):  # So that none always follows the same one.
            times[name].append(seconds_per_step(steps[name], length))
    return times


def cold_start(job: str, count: int, name: str) -> tuple[float, float, float]:
    """The seconds from NumPy weights to the first loss, peak megabytes, and the job's share."""
    make, package = CONTENDERS[name]
    importlib.import_module({"flax": "flax.nnx"}.get(package, package))
    arguments = (JOBS[job].weights(), JOBS[job].batch(), devices(count))
    idle, start = peak_megabytes(), time.perf_counter()
    step = make(*arguments)
    float(step())
    first = time.perf_counter() - start
    seconds_per_step(step, 10)
    return first, peak_megabytes(), peak_megabytes() - idle


def peak_megabytes() -> float:
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 2**20
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return float("nan")


def in_new_process(fn: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(fn, args)


def ratios(values: Sequence[float], reference: Sequence[float], spread: bool = True) -> str:
    """The median ratio of paired values, and their quartiles."""
    low, median, high = np.percentile(np.divide(values, reference), [25, 50, 75])
    return f"{median:.2f} ({low:.2f}-{high:.2f})" if spread else f"{median:.2f}"


def print_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


def main() -> None:
    installed = [name for name, (_, needs) in CONTENDERS.items() if importlib.util.find_spec(needs)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--devices", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--contenders", nargs="+", choices=installed, default=installed)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--cold-runs", type=int, default=1, help="0 skips first steps and memory")
    options = parser.parse_args()
    names = list(dict.fromkeys(["baseline", *options.contenders]))
    if missing := sorted(set(CONTENDERS) - set(installed)):
        print(f"Left out, as not installed: {', '.join(missing)}")
    print(f"JAX {jax.__version__}, {os.cpu_count()} {platform.machine()} cores")

    warm, first, memory, added = {}, {}, {}, {}
    for job in options.jobs:
        for count in options.devices:
            label = f"{job}, {count}"
            print(f"Measuring {label}", file=sys.stderr)
            times = in_new_process(warm_times, job, count, names, options.rounds)
            warm[label] = {name: ratios(times[name], times["baseline"]) for name in names}
            warm[label]["baseline"] = f"{statistics.median(times['baseline']) * 1e6:,.0f} µs"
            if {"jaxvars", "jv.function"} <= set(names):
                warm[label]["jv.function / jaxvars"] = ratios(
                    times["jv.function"], times["jaxvars"]
                )
            runs = [
                [in_new_process(cold_start, job, count, name) for name in names]
                for _ in range(options.cold_runs)
            ]
            for table, values, unit in zip(
                (first, memory, added), np.transpose(runs), ("s", "MB", "MB"), strict=False
            ):
                table[label] = {
                    n: ratios(v, values[0], False) for n, v in zip(names, values, strict=True)
                }
                table[label]["baseline"] = f"{np.median(values[0]):.3g} {unit}"
    print_table("Step time over the baseline's: median (quartiles)", warm)
    if options.cold_runs:
        print_table("Time to the first step over the baseline's", first)
        print_table("Peak memory over the baseline's", memory)
        print_table("The same, less the peak after imports", added)


if __name__ == "__main__":
    main()

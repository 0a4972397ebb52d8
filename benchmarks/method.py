"""How `step.py` and `embedding.py` check, time and report their contenders.

`benchmarks/README.md` explains the method.
"""

import importlib.util
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

ROUND_SECONDS = 0.15

#: Takes one training step, and returns the loss.
Step = Callable[[], Any]
#: Each contender's seconds per step in each round.
Times = dict[str, list[float]]


def installed(contenders: Mapping[str, Any]) -> list[str]:
    return [name for name, own in contenders.items() if importlib.util.find_spec(own.package)]


def print_setting(contenders: Mapping[str, Any]) -> None:
    if missing := sorted(set(contenders) - set(installed(contenders))):
        print(f"Left out, as not installed: {', '.join(missing)}")
    print(f"JAX {jax.__version__}, {os.cpu_count()} {platform.machine()} cores")


def in_new_process(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`. This raises if the process dies, as it may for want of memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def devices(count: int) -> list[Any]:
    jax.config.update("jax_num_cpu_devices", count)
    if len(jax.devices()) < count:
        raise ValueError(f"There are fewer than {count} devices.")
    return jax.devices()[:count]


def check_losses(steps: Mapping[str, Step], count: int, tolerance: float) -> None:
    """Raise unless each contender's next `count` losses are the baseline's."""
    losses = {name: [float(step()) for _ in range(count)] for name, step in steps.items()}
    for name, own in losses.items():
        np.testing.assert_allclose(
            own, losses["baseline"], rtol=tolerance, equal_nan=False, err_msg=name
        )


def seconds_per_step(step: Step, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        value = step()
        if isinstance(value, jax.Array):
            value.block_until_ready()
    return (time.perf_counter() - start) / count


def take_turns(steps: Mapping[str, Step], lengths: Mapping[str, int], rounds: int) -> Times:
    """Time `lengths[name]` steps of each contender in each round."""
    times: Times = {name: [] for name in steps}
    order = np.random.default_rng(0)
    for _ in range(rounds):
        for name in order.permutation(list(steps)):  # So that none always follows the same one.
            times[name].append(seconds_per_step(steps[name], lengths[name]))
    return times


def ratios(values: Sequence[float], reference: Sequence[float], spread: bool = True) -> str:
    """The median ratio of paired values, and their quartiles."""
    low, median, high = np.percentile(np.divide(values, reference), [25, 50, 75])
    return f"{median:.2f} ({low:.2f}-{high:.2f})" if spread else f"{median:.2f}"


def over_baseline(times: Times) -> dict[str, str]:
    """A column of step times: the baseline's own, and the others as ratios."""
    column = {name: ratios(own, times["baseline"]) for name, own in times.items()}
    column["baseline"] = f"{statistics.median(times['baseline']) * 1e6:,.0f} µs"
    if {"jaxvars", "jv.function"} <= set(times):
        column["jv.function / jaxvars"] = ratios(times["jv.function"], times["jaxvars"])
    return column


def print_table(title: str, columns: dict[str, dict[str, str]], order: Iterable[str] = ()) -> None:
    """Print the rows named in `order`, then the others. A row that a column lacks is empty."""
    filled = [row for column in columns.values() for row in column]
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for row in dict.fromkeys([*order, *filled]):
        if row in filled:
            print(f"| {row} | {' | '.join(column.get(row, '') for column in columns.values())} |")

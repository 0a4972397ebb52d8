"""Times saving and restoring, as ratios to plain Orbax on a dict of the same arrays.

Then it times a manager's saves of a LoRA training, whose frozen base is stored once.

python benchmarks/checkpoint.py [--rounds N] [--only orbax|base]
"""

import argparse
import collections
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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


def against_orbax(rounds: int) -> None:
    print("| Job | Contender | Save | Restore |\n|---|---|---|---|")
    for job, size in JOBS.items():
        medians = measure(contenders(*size), rounds)
        for name, times in medians.items():
            pairs = zip(times, medians["Orbax"], strict=True)
            cells = " | ".join(f"{own / base:.3f} ({own:.2f} s)" for own, base in pairs)
            print(f"| {job} | {name} | {cells} |")


def adapted_state() -> jv.State:
    """A base of 302 MB with factors of rank 16, and Adam's slots for those."""
    optimizer, lora = jv.optim.Adam(1e-3), jv.creators.LoRA(16)

    def loss(x: jax.Array) -> jax.Array:
        for layer in range(18):
            x = x @ jv.get_variable(f"w{layer}", (2048, 2048))
        return x.sum()

    step = jv.transform(jv.with_creator(lambda x: optimizer.minimize(loss, x), lora))
    return jax.block_until_ready(step.init(jax.random.key(0), jnp.ones((1, 2048))))


def with_a_frozen_base(rounds: int) -> None:
    state = adapted_state()
    own = {name: state[name] for name in state if "/" in name}
    declare = jv.transform(lambda: [jv.variable(x, name=name) for name, x in own.items()])
    alone = jax.block_until_ready(declare.init(jax.random.key(0)))
    costs = collections.defaultdict(list)

    def save(name: str, manager: jv.checkpoint.Manager, state: jv.State) -> None:
        before, started = size_of(manager.directory), time.perf_counter()
        manager.save(state)
        costs[name].append((time.perf_counter() - started, size_of(manager.directory) - before))

    for _ in range(rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            whole, small = (jv.checkpoint.Manager(Path(folder, name)) for name in "ab")
            save("First", whole, state)
            save("Later", whole, state)
            save("First after resuming", jv.checkpoint.Manager(whole.directory), state)
            save("Adapter and slots alone", small, alone)
    medians = {name: np.median(own[1:], axis=0) for name, own in costs.items()}
    print("| Checkpoint | Time | Of the first | Of alone | Bytes | Of the first | Of alone |")
    print("|---|---|---|---|---|---|---|")
    for name, cost in medians.items():
        first, least = cost / medians["First"], cost / medians["Adapter and slots alone"]
        times = f"{cost[0]:.3f} s | {first[0]:.3f} | {least[0]:.2f}"
        print(f"| {name} | {times} | {cost[1] / 1e6:.1f} MB | {first[1]:.3f} | {least[1]:.2f} |")


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def main() -> None:
    parts = {"orbax": against_orbax, "base": with_a_frozen_base}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name](options.rounds)
        print()


if __name__ == "__main__":
    main()

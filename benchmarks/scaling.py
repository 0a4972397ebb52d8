"""Times what grows with a program, and the import: `python benchmarks/scaling.py`."""

import statistics
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

import jaxvars as jv

IMPORT = "import time, jax, optax; t = time.time(); from jaxvars import *; print(time.time() - t)"


def declare_eagerly(count: int) -> None:
    with jv.Store():
        for _ in range(count):
            jv.variable(0.0, name="v")


def declare_and_trace(count: int) -> None:
    @jv.transform
    def step() -> None:
        for number in range(count):
            jv.get_variable(f"v{number}", (4,)).assign_add(jax.numpy.ones(4))

    jax.make_jaxpr(step.apply)(step.init(jax.random.key(0)))


def save_and_load_safetensors(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        weights = {f"layer{number}/w": np.ones(4, np.float32) for number in range(count)}
        jv.checkpoint.save(f"{folder}/model.safetensors", weights)
        jv.checkpoint.load(f"{folder}/model.safetensors")


def main() -> None:
    for job in (declare_eagerly, declare_and_trace, save_and_load_safetensors):
        job(10)
        seconds: dict[int, list[float]] = {1_000: [], 10_000: []}
        for _ in range(3):
            for count, times in seconds.items():
                start = time.perf_counter()
                job(count)
                times.append(time.perf_counter() - start)
        few, many = map(statistics.median, seconds.values())
        print(
            f"{job.__name__}: 1,000 take {few:.2f} s, and 10,000 take {many / few:.1f} times that"
        )
    runs = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    print(f"import jaxvars adds {statistics.median(runs):.2f} s to importing jax and optax")


if __name__ == "__main__":
    main()

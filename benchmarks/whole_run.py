"""Times `jaxvars train fashion_mnist_mlp` against a plain JAX loop, each as a whole process.

python benchmarks/whole_run.py [--rounds N] [--data FOLDER]
"""

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxvars._command.data.sources import FASHION_MNIST

#: Both sides compile in every round.
UNCACHED = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}


def timed(command: list[str]) -> tuple[float, str]:
    """A command's seconds, and the accuracy that it prints."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        command = [sys.executable, *command]
        output = subprocess.check_output(command, cwd=folder, env=UNCACHED, text=True)
        return time.perf_counter() - started, re.findall(r"accuracy (\S+%)", output)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--replicas", nargs="+", default=["1", "2"])
    parser.add_argument("--data", type=lambda text: Path(text).absolute(), default=FASHION_MNIST)
    arguments = parser.parse_args()
    plain = [str(Path(__file__).absolute().with_name("plain_fashion.py")), str(arguments.data)]
    ours = ["-m", "jaxvars", "train", "fashion_mnist_mlp", f"data.path={arguments.data}"]
    print("| Replicas | Plain JAX | jaxvars | Ratio |\n|---|---|---|---|")
    for replicas in arguments.replicas:
        commands = [[*plain, replicas], [*ours, f"replicas={replicas}"]]
        runs: list[list[tuple[float, str]]] = [[], []]
        for _ in range(arguments.rounds):
            for which in random.sample(range(2), 2):
                runs[which].append(timed(commands[which]))
        medians = [statistics.median(seconds for seconds, _ in results) for results in runs]
        cells = [f"{median:.1f} s, {r[0][1]}" for median, r in zip(medians, runs, strict=True)]
        print(f"| {replicas} | {' | '.join(cells)} | {medians[1] / medians[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()

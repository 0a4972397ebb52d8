"""Times `jaxvars train digits`, and what needs no training, against another commit's code.

python benchmarks/start.py COMMIT [--rounds N]
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
#: Each case's arguments, and whether it starts with an empty cache.
CASES = {
    "`train digits`, first run": ("train digits", True),
    "`train digits`, repeated": ("train digits", False),
    "`--help`": ("--help", False),
}


def timed(code: Path, arguments: str, cache: Path) -> float:
    environment = {**os.environ, "PYTHONPATH": str(code), "XDG_CACHE_HOME": str(cache)}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxvars", *arguments.split()]
        started = time.perf_counter()
        subprocess.check_output(command, cwd=folder, env=environment)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (earlier := Path(name, "code")).mkdir()
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for code in (earlier, ROOT):  # This fills the cache, and writes Python's bytecode.
            timed(code, "train digits", Path(name, "cache"))
        print(f"| | {options.commit} | Now | Ratio |\n|---|---|---|---|")
        for case, (arguments, is_first) in CASES.items():
            seconds: dict[Path, list[float]] = {earlier: [], ROOT: []}
            for _ in range(options.rounds):
                for code in random.sample(list(seconds), 2):
                    cache = Path(tempfile.mkdtemp(dir=name)) if is_first else Path(name, "cache")
                    seconds[code].append(timed(code, arguments, cache))
            ratios = [now / was for was, now in zip(*seconds.values(), strict=True)]
            cells = " | ".join(f"{statistics.median(x):.1f} s" for x in seconds.values())
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            print(f"| {case} | {cells} | {spread} |", flush=True)


if __name__ == "__main__":
    main()

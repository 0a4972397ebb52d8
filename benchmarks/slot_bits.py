"""Compares training with 8-bit slots and with 32-bit ones, through the command.

python benchmarks/slot_bits.py [fashion] [gpt2] [--seeds N] [--data FOLDER]

`gpt2` downloads distilgpt2, and tunes all of its weights on the text of Python's own help topics.
"""

import argparse
import json
import pydoc_data.topics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from jaxvars._command.data.sources import FASHION_MNIST

EXAMPLE = Path(__file__).absolute().parents[1] / "examples" / "gpt2"


def row(title: str, arguments: list[str], bits: int) -> None:
    """Train, and print the last logged training loss, the held-out scores and the time."""
    with tempfile.TemporaryDirectory() as folder:
        out, key = Path(folder, "run"), [f"optimizer.slot_bits={bits}"] * (bits < 32)
        command = [sys.executable, "-m", "jaxvars", "train", *arguments, *key, "--out", str(out)]
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
        curve = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        loss = [record["loss"] for record in curve if "loss" in record][-1]
        scores = json.loads((out / "result.json").read_text())["metrics"]
    cells = [
        f"{loss:.4f}",
        f"{scores['loss']:.4f}",
        f"{scores['accuracy']:.2%}",
        f"{seconds:.0f} s",
    ]
    print(f"| {title} | {bits} | {' | '.join(cells)} |", flush=True)


def full_tuning(folder: Path) -> Path:
    """Write the example's config without its adapters, and a text for it."""
    text, path = folder / "topics.txt", folder / "full.yaml"
    text.write_text("\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))[:120_000], "utf-8")
    config = yaml.safe_load((EXAMPLE / "lora.yaml").read_text())
    for section in ("lora", "checkpoint", "partition"):
        del config[section]
    config.update(steps=60, batch_size=2, log_every=30, python_path=[str(EXAMPLE)])
    config["eval"]["at_start"] = False
    config["optimizer"].update(learning_rate=1e-4, schedule="linear")
    config["data"]["options"]["path"] = str(text)
    path.write_text(yaml.safe_dump(config))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["fashion", "gpt2"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", type=lambda text: Path(text).absolute(), default=FASHION_MNIST)
    given = parser.parse_args()
    print("| Task | Bits | Training loss | Held-out loss | Accuracy | Time |\n" + "|---" * 6 + "|")
    for seed in range(given.seeds if "fashion" in given.tasks else 0):
        for bits in (32, 8):
            arguments = ["fashion_mnist_mlp", f"data.path={given.data}", f"seed={seed}"]
            row(f"Fashion-MNIST, seed {seed}", arguments, bits)
    with tempfile.TemporaryDirectory() as folder:
        for bits in (32, 8) if "gpt2" in given.tasks else ():
            row("distilgpt2", [str(full_tuning(Path(folder)))], bits)


if __name__ == "__main__":
    main()

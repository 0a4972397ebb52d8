"""Compares the perplexity after QLoRA and after LoRA: `python benchmarks/quantized_quality.py`.

It needs the extra `gpt2`, and downloads distilgpt2. Arguments are passed on as config keys.
"""

import json
import pathlib
import pydoc_data.topics
import sys
import tempfile
from typing import Any

import jax
import method

import jaxvars as jv

CONFIG = pathlib.Path(__file__).parents[1] / "examples" / "gpt2" / "lora.yaml"
#: The value of `quantize` in each run. `h` is the scope of the layers.
RUNS = {
    "LoRA": "null",
    "int8": "int8",
    "nf4": "nf4",
    "nf4 layers, float tables": "{h: nf4}",
}
CHARACTERS = 160_000


def text() -> str:
    """The start of Python's language reference. Topics overlap, so a paragraph is taken once."""
    whole = "\n\n".join(topic for _, topic in sorted(pydoc_data.topics.topics.items()))
    paragraphs = dict.fromkeys(" ".join(paragraph.split()) for paragraph in whole.split("\n\n"))
    return "\n".join(filter(None, paragraphs))[:CHARACTERS]


def perplexities(quantize: str, keys: list[str]) -> tuple[float, float]:
    """Before and after the training. Every run has the same batches and the same seed."""
    with tempfile.TemporaryDirectory() as folder:
        path, out = pathlib.Path(folder, "text.txt"), pathlib.Path(folder, "run")
        path.write_text(text(), "utf-8")
        jv.train.run(CONFIG, [f"data.options.path={path}", f"quantize={quantize}", *keys], out=out)
        result: Any = json.loads((out / "result.json").read_bytes())
    return result["metrics_at_start"]["perplexity"], result["metrics"]["perplexity"]


if __name__ == "__main__":
    found = {name: perplexities(quantize, sys.argv[1:]) for name, quantize in RUNS.items()}
    columns = {
        "Before": {name: f"{before:.2f}" for name, (before, _) in found.items()},
        "After": {name: f"{after:.2f}" for name, (_, after) in found.items()},
        "Over LoRA": {name: f"{x / found['LoRA'][1]:.3f}" for name, (_, x) in found.items()},
    }
    method.print_table(f"JAX {jax.__version__}, Python {sys.version.split()[0]}", columns)

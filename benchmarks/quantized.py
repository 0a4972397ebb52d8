"""Measures LoRA on a quantised base: `python benchmarks/quantized.py plans|steps`."""

import argparse
import dataclasses
import statistics

import jax
import memory
import method
from decoder import Job, in_jaxvars

LARGE = Job(4096, 32, key_heads=16, hidden=14336, words=128256, batch=2, length=2048)
KINDS = {"baseline": None, "int8": "int8", "nf4": "nf4"}


def plans() -> None:
    narrow = dataclasses.replace(LARGE, depth=8, words=256, batch=1, length=64)
    columns: dict[str, dict[str, str]] = {}
    for name, codes in KINDS.items():
        total, _ = memory.planned(LARGE, in_jaxvars, budget=0, codes=codes)
        columns[name] = {"7.5 billion parameters, GiB in all": f"{total / 2**30:.1f}"}
        for title, unrolled in {"scanned": False, "unrolled": True}.items():
            _, own = memory.planned(narrow, in_jaxvars, codes=codes, unrolled=unrolled)
            columns[name][f"8 {title} layers, MiB of temporaries"] = f"{own / 2**20:,.0f}"
    method.print_table("The compiler's count", columns)


def steps() -> None:
    columns = {}
    for title, options in {"remat": {"remat": True}, "limit_memory": {"budget": 0}}.items():
        made = {k: memory.stepping(in_jaxvars, codes=x, **options) for k, x in KINDS.items()}
        for step in made.values():
            step()
        times = method.take_turns(made, dict.fromkeys(made, 1), rounds=5)
        seconds = f"{statistics.median(times['baseline']):.1f} s"
        columns[title] = method.over_baseline(times) | {"baseline": seconds}
    method.print_table("Step time, for 135 million parameters and 1,024 tokens", columns)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (plans, steps)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    print(f"JAX {jax.__version__}")
    parts[parser.parse_args().part]()

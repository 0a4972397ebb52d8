"""Measures `jv.limit_memory`: `python benchmarks/memory.py plans|traces|steps`.

`plans` compiles steps and runs none, so it needs little memory. `steps` needs Linux, and measures
PyTorch too if `peft` is installed.
"""

import argparse
import dataclasses
import functools
import importlib.util
import pathlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import decoder
import jax
import method
from decoder import Job, Training, by_hand, in_jaxvars

LARGE = Job(2048, 16, key_heads=8, hidden=8192, words=128256, batch=4, length=2048)
SMALL = Job(576, 30, key_heads=3, hidden=1536, words=49152, batch=1, length=1024)
#: Between the least that the small job can take and the whole, in MiB.
BUDGETS = 500, 1500


def lowered(job: Job, training: Training) -> Any:
    start, step = training
    return jax.jit(step, donate_argnums=0).lower(jax.eval_shape(start), job.tokens)


def planned(job: Job, make: Callable[..., Training], **options: Any) -> tuple[int, int]:
    """The compiler's count of a step's bytes: all, and the temporaries alone."""
    sizes = lowered(job, make(job, **options)).compile().memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes, sizes.temp_size_in_bytes


def plans() -> None:
    ways = {
        "As first written": (in_jaxvars, {}),
        "A remat on each layer": (in_jaxvars, {"remat": True}),
        "Tuned by hand": (by_hand, {}),
        "limit_memory": (in_jaxvars, {"budget": 0}),
    }
    jobs = {"LoRA": LARGE, "All weights": dataclasses.replace(LARGE, lora=False)}
    columns = {
        title: {k: f"{planned(job, x, **own)[0] / 2**30:.1f}" for k, (x, own) in ways.items()}
        for title, job in jobs.items()
    }
    method.print_table("GiB, for 1.2 billion parameters and 4 x 2,048 tokens", columns)

    def temporaries(job: Job, **options: Any) -> float:
        return planned(job, in_jaxvars, **options)[1] / 2**20

    short, long = (dataclasses.replace(LARGE, batch=1, length=x) for x in (8192, 32768))
    # With few words and short rows, only recomputation can save much.
    narrow = dataclasses.replace(SMALL, depth=16, words=256, batch=16, length=64)
    layers = functools.partial(temporaries, narrow, unrolled=True)
    found = {
        "1.2 billion, 8,192 tokens": temporaries(short, budget=0),
        "1.2 billion, 32,768 tokens": temporaries(long, budget=0),
        "16 small unrolled layers, a remat on each": layers(remat=True),
        "16 small unrolled layers": layers(budget=0),
        **{f"135 million, budget {x} MiB": temporaries(SMALL, budget=x * 2**20) for x in BUDGETS},
    }
    method.print_table("Temporaries", {"MiB": {k: f"{x:,.0f}" for k, x in found.items()}})


def seconds_to_trace(depth: int, budget: int | None) -> float:
    job = dataclasses.replace(SMALL, depth=depth)
    training = in_jaxvars(job, budget, unrolled=True)
    state = jax.eval_shape(training[0])
    before = time.perf_counter()
    jax.jit(training[1]).lower(state, job.tokens)
    return time.perf_counter() - before


def traces() -> None:
    columns = {}
    for depth in (16, 32, 64):
        plain, limited = (method.in_new_process(seconds_to_trace, depth, x) for x in (None, 0))
        columns[f"{depth} layers"] = {"Without": f"{plain:.1f} s", "With": f"{limited / plain:.2f}"}
    method.print_table("Tracing and lowering a step of unrolled layers", columns)


def stepping(make: Callable[..., Training], **options: Any) -> method.Step:
    start, step = make(SMALL, **options)
    state, step = jax.jit(start)(), jax.jit(step, donate_argnums=0)

    def take() -> jax.Array:
        nonlocal state
        loss, state = jax.block_until_ready(step(state, SMALL.tokens))
        return loss

    return take


CONTENDERS: dict[str, Callable[[], method.Step]] = {
    "baseline": functools.partial(stepping, by_hand),
    "budget 0": functools.partial(stepping, in_jaxvars, budget=0),
    **{f"{x} MiB": functools.partial(stepping, in_jaxvars, budget=x * 2**20) for x in BUDGETS},
}
if importlib.util.find_spec("peft"):
    CONTENDERS["PyTorch with PEFT"] = functools.partial(decoder.in_pytorch, SMALL)


def peak_mebibytes(name: str) -> float:
    """The most that this process has held, from its start through two steps."""
    method.seconds_per_step(CONTENDERS[name](), 2)
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 2**10


def steps() -> None:
    peaks = {name: f"{method.in_new_process(peak_mebibytes, name):,.0f} MiB" for name in CONTENDERS}
    made = {name: make() for name, make in CONTENDERS.items()}
    for step in made.values():
        step()
    times = method.take_turns(made, dict.fromkeys(made, 1), rounds=5)
    column = method.over_baseline(times)
    column["baseline"] = f"{statistics.median(times['baseline']):.1f} s"
    columns = {"Step time": column, "The process's peak": peaks}
    method.print_table("LoRA, for 135 million parameters and 1,024 tokens", columns)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (plans, traces, steps)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    print(f"JAX {jax.__version__}")
    parts[parser.parse_args().part]()

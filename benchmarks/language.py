"""Measures `LanguageModel` on SmolLM2-135M: `python benchmarks/language.py PART`.

The parts are `steps`, `command`, `tokens` and `losses`. It needs the extra `reference`, a download
of 270 MB and, for the peaks, Linux.
"""

import argparse
import contextlib
import functools
import io
import pathlib
import statistics
import sys
import tempfile
from collections.abc import Callable

import language_contenders as contenders
import numpy as np
from language_contenders import Contender, Job

NAME, LENGTH, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 32
PRECISIONS = "float32", "bfloat16"
CONTENDERS: dict[str, Callable[[Job], Contender]] = {
    "By hand": contenders.by_hand,
    "jaxvars, budget 0": functools.partial(contenders.in_jaxvars, budget=0),
    "jaxvars, auto": functools.partial(contenders.in_jaxvars, budget="auto"),
    "PyTorch": contenders.in_pytorch,
}


def manual() -> str:
    pages = sorted(pathlib.Path(__file__).parents[1].glob("docs/*.md"))
    return "".join(page.read_text("utf-8") for page in pages)


def prepare(adapter: pathlib.Path) -> tuple[pathlib.Path, np.ndarray]:
    """Write a new adapter. Returns the model's folder, and this project's manual as batches."""
    import jax

    import jaxvars as jv

    model = jv.recipes.LanguageModel(NAME, "bfloat16")
    lora = jv.creators.LoRA(contenders.RANK, match=model.PROJECTIONS, axes="oi")
    state = jv.transform(jv.with_creator(model, lora)).init(jax.random.key(0), [[0]])
    lora.save(adapter, state, format="peft")
    tokens = model.tokenizer.encode(manual())
    rows = np.array(tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)], np.int32)
    return model.folder, np.random.default_rng(0).permutation(rows.reshape(-1, 1, LENGTH + 1))


def peak_mebibytes(name: str, job: Job, batches: np.ndarray) -> float:
    """The most that this process has held, from its start through these steps."""
    contender = CONTENDERS[name](job)
    for batch in batches:
        contender.step(batch)
    return own_peak()


def preset_mebibytes(job: Job) -> float:
    """The same for a whole run of the `chat` preset, which also scores and saves."""
    sys.modules["torch"] = None  # As if it were not installed. Otherwise tensorboardX imports it.
    import jaxvars as jv

    keys = {"model.pretrained": job.base, "precision": job.precision, "steps": 2}
    keys |= {"batch_size": 1, "eval.batch_size": 1, "data.holdout": 0.03}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        (text := pathlib.Path(folder, "manual.txt")).write_text(manual(), "utf-8")
        jv.train.run("chat", keys | {"data.path": text}, out=text.with_name("run"))
    return own_peak()


def own_peak() -> float:
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 2**10


def steps(job: Job, batches: np.ndarray) -> dict[str, dict[str, str]]:
    peaks = {x: method.in_new_process(peak_mebibytes, x, job, batches[:2]) for x in CONTENDERS}
    made = {x: functools.partial(make(job).step, batches[0]) for x, make in CONTENDERS.items()}
    tolerance = 1e-3 if job.precision == "float32" else 1e-2
    named = {name.replace("By hand", "baseline"): step for name, step in made.items()}
    method.check_losses(named, 2, tolerance)
    times = method.take_turns(made, dict.fromkeys(made, 1), rounds=5)
    return {
        "Step": {x: f"{statistics.median(own):.1f} s" for x, own in times.items()},
        "Over by hand": {x: method.ratios(own, times["By hand"]) for x, own in times.items()},
        "Over PyTorch": {x: method.ratios(own, times["PyTorch"]) for x, own in times.items()},
        "Peak": {x: f"{own:,.0f} MiB ({own / peaks['PyTorch']:.2f})" for x, own in peaks.items()},
    }


def command(job: Job, batches: np.ndarray) -> dict[str, dict[str, str]]:
    peer = method.in_new_process(peak_mebibytes, "PyTorch", job, batches[:2])
    own = method.in_new_process(preset_mebibytes, job)
    return {"Peak": {"PyTorch": f"{peer:,.0f} MiB", "chat": f"{own:,.0f} MiB ({own / peer:.2f})"}}


def tokens(job: Job, batches: np.ndarray) -> dict[str, dict[str, str]]:
    columns = {}
    for rows in (1, 8):
        given = job, batches[:rows, 0, :32], NEW_TOKENS
        made = {"own": contenders.jaxvars_writer(*given), "peer": contenders.pytorch_writer(*given)}
        own, peer = (write() for write in made.values())
        if job.precision == "float32":
            np.testing.assert_array_equal(own, peer)
        times = method.take_turns(made, dict.fromkeys(made, 1), rounds=5)
        columns[f"{rows} at once"] = {
            "Transformers": f"{statistics.median(times['peer']) / NEW_TOKENS * 1e3:.0f} ms",
            "jaxvars": method.ratios(times["own"], times["peer"]),
        }
    return columns


def losses(job: Job, batches: np.ndarray) -> dict[str, dict[str, str]]:
    columns = {}
    for name in ("jaxvars, budget 0", "PyTorch"):
        contender = CONTENDERS[name](job)
        before = np.mean([contender.measure(batch) for batch in batches[:4]])
        for batch in batches[4:20]:
            contender.step(batch)
        after = np.mean([contender.measure(batch) for batch in batches[:4]])
        columns[name] = {"Before": f"{before:.4f}", "After 16 steps": f"{after:.4f}"}
    return columns


if __name__ == "__main__":
    import method  # Here, or PyTorch's peak would include JAX.

    parts = {part.__name__: part for part in (steps, command, tokens, losses)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--precision", choices=PRECISIONS, nargs="+", default=PRECISIONS)
    arguments = parser.parse_args()
    method.print_setting({})
    with tempfile.TemporaryDirectory() as folder:
        base, rows = prepare(adapter := pathlib.Path(folder))
        for precision in arguments.precision:
            job = Job(base, adapter, precision)
            method.print_table(precision, parts[arguments.part](job, rows))

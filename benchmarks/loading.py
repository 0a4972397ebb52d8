"""Measures the memory that loading a base for LoRA takes: `python benchmarks/loading.py [CASE...]`.

It needs Linux. Each case runs in a new process. A figure is its peak above what it held after
its imports, in copies of the base. That includes compiling, which a tiny base shows by itself.

glibc keeps freed blocks of under 32 MB, so tensors that were copied on their way count twice, by
chance. With `MALLOC_MMAP_THRESHOLD_=1048576` it gives them back, and only what is held counts.
"""

import contextlib
import importlib
import io
import pathlib
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import method
import numpy as np

import jaxvars as jv

LAYERS, WIDTH, TINY = 36, 2048, 128
IMPORTS = "flax.linen optax orbax.checkpoint tensorboardX matplotlib.figure sklearn.datasets"
Path = pathlib.Path
#: It is given a folder with the bases, their width, and a function to call after the first step.
Case = Callable[[Path, int, Callable[..., None]], Any]


def body(x: jax.Array, width: int) -> jax.Array:
    x = jnp.tile(x, (1, width // x.shape[1]))
    for layer in range(LAYERS):
        x = jnp.tanh(x @ jv.get_variable(f"body/w{layer}", (width, width)))
    return x


def model(outputs: int, width: int) -> Callable[[jax.Array], jax.Array]:
    return lambda x: body(x, width) @ jv.get_variable("head", (width, outputs))


def command(base: str, out: str, **more: Any) -> Case:
    def case(folder: Path, width: int, stepped: Callable[..., None]) -> None:
        keys = {"model.name": "loading:model", "model.options.width": width, "steps": 1}
        keys |= {"batch_size": 8, "data.holdout": 0.01, "log_every": 1, "checkpoint.every": 9}
        keys |= {"lora.rank": 8, "init.partial": True, "init.checkpoint": str(folder / base)}
        jv.train.run(keys | more, out=folder / out, hooks=[stepped])

    return case


def library(start: Callable[..., jv.State]) -> Case:
    def case(folder: Path, width: int, stepped: Callable[..., None]) -> None:
        x, optimizer = jnp.ones((8, 64)), jv.optim.Adam(1e-3)
        plain = lambda x: body(x, width).sum()  # noqa: E731
        train = jv.with_creator(lambda x: optimizer.minimize(plain, x), jv.creators.LoRA(8))
        state = start(folder / "base.safetensors", plain, train, jax.random.key(0), x)
        jax.block_until_ready(jax.jit(jv.transform(train).apply, donate_argnums=0)(state, x))
        stepped()

    return case


def restored(base: Path, plain: Any, train: Any, *inputs: Any) -> jv.State:
    state = jv.checkpoint.restore(base, jax.eval_shape(jv.transform(plain).init, *inputs))
    return jax.jit(jv.transform(train).init_from, donate_argnums=0)(state, *inputs)


def on_create(base: Path, plain: Any, train: Any, *inputs: Any) -> jv.State:
    creator = jv.checkpoint.on_create(base, weights_only=True)
    return jv.transform(jv.with_creator(train, creator)).init(*inputs)


CASES = {
    "safetensors": command("base.safetensors", "run"),
    "resume": command("base.safetensors", "run", steps=2),  # It needs the case before it.
    "checkpoint": command("base", "other"),
    "sharded": command("base.safetensors", "sharded", replicas=2, shard=True),
    "sharded-resume": command("base.safetensors", "sharded", replicas=2, shard=True, steps=2),
    "restore": library(restored),
    "on_create": library(on_create),
}


def resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 2**10


def peaks(name: str, folder: Path, width: int) -> list[int]:
    """The peak through the first step, and through the whole case, which may save a checkpoint."""
    method.devices(2)
    for module in (*IMPORTS.split(), "jaxvars.train"):
        importlib.import_module(module)
    start, found = resident("VmRSS"), []

    def stepped(*_: Any) -> None:
        found.append(resident("VmHWM") - start)

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        CASES[name](folder, width, stepped)
    return [found[0], resident("VmHWM") - start]


def save_base(folder: Path, width: int) -> None:
    state = jv.transform(lambda: body(np.ones((1, 64)), width)).init(jax.random.key(1))
    for name in ("base", "base.safetensors"):
        jv.checkpoint.save(folder / name, state)


if __name__ == "__main__":
    size = 4 * LAYERS * WIDTH**2
    print(f"JAX {jax.__version__}, a base of {size / 1e6:.0f} MB in {LAYERS} tensors")
    print("| Case | Through the first step | To the end |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as large, tempfile.TemporaryDirectory() as tiny:
        method.in_new_process(save_base, Path(large), WIDTH)
        method.in_new_process(save_base, Path(tiny), TINY)
        rows = [(name, name, large, WIDTH) for name in sys.argv[1:] or CASES]
        for label, name, folder, width in [*rows, ("a tiny base", "safetensors", tiny, TINY)]:
            found = method.in_new_process(peaks, name, Path(folder), width)
            print(f"| {label} | {' | '.join(f'{x / size:.2f}' for x in found)} |", flush=True)

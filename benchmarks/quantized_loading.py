"""Measures the memory of loading into NF4: `python benchmarks/quantized_loading.py [WAY...]`.

It needs Linux. The model has Llama's shapes in bfloat16, and all its matrices are quantised, under
LoRA and Adam. Each case runs in a new process. A figure is that process's peak above what it held
after its imports and above its state, in units of the largest saved tensor: once the weights are
loaded, and once there are factors and slots too. Both include compiling.
"""

import functools
import importlib
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import method
import numpy as np
from loading import resident

import jaxvars as jv

LAYERS, WIDTH, HIDDEN, WORDS = 16, 2048, 5632, 32000
#: Each is `(out, in)`, as Transformers has it.
TABLES = {"embed": (WORDS, WIDTH), "head": (WORDS, WIDTH)}
LAYER = {
    **{"q": (WIDTH, WIDTH), "k": (256, WIDTH), "v": (256, WIDTH), "o": (WIDTH, WIDTH)},
    **{"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)},
}
SHAPES = TABLES | {f"layers/{n}/{k}": shape for n in range(LAYERS) for k, shape in LAYER.items()}
FILES, LAYOUTS = ("base.safetensors", "base"), ("scanned", "unrolled")


def declared(shapes: dict[str, tuple[int, int]]) -> list[jv.Variable]:
    return [jv.get_variable(name, shape, dtype=jnp.bfloat16) for name, shape in shapes.items()]


def layer(x: jax.Array, _: Any) -> tuple[jax.Array, None]:
    q, k, v, o, gate, up, down = declared(LAYER)
    x += (x @ q.T * (x @ k.T * (x @ v.T)).mean()) @ o.T
    return x + (jax.nn.silu(x @ gate.T) * (x @ up.T)) @ down.T, None


def model(tokens: jax.Array, *, scanned: bool) -> jax.Array:
    embed, head = declared(TABLES)
    x = embed[tokens]
    if scanned:
        x = jv.scan_layers("layers", layer, x, length=LAYERS)[0]
    for number in range(0 if scanned else LAYERS):
        with jv.variable_scope(f"layers/{number}"):
            x = layer(x, None)[0]
    return (x @ head.T).astype(jnp.float32).mean()


def restore(base: Path, plain: Any, train: Any, *inputs: Any) -> Iterator[jv.State]:
    weights = jv.checkpoint.restore(base, jax.eval_shape(jv.transform(plain).init, *inputs))
    yield weights
    yield jax.jit(jv.transform(train).init_from, donate_argnums=0)(weights, *inputs)


def on_create(base: Path, plain: Any, train: Any, *inputs: Any) -> Iterator[jv.State]:
    creator = jv.checkpoint.on_create(base, weights_only=True)
    yield jv.transform(jv.with_creator(train, creator)).init(*inputs)


def store(base: Path, plain: Any, train: Any, *inputs: Any) -> Iterator[jv.Store]:
    """The values wait in a store, and are declared with no step, which has a peak of its own."""
    with jv.Store() as own:
        jv.checkpoint.restore(base, own, weights_only=True)
        with jv.variable_creator_scope(jv.creators.quantize("nf4", axes="oi")):
            declared(SHAPES)
    yield own


WAYS = {"restore": restore, "on_create": on_create, "store": store}


def measure(way: str, base: Path, scanned: bool) -> list[int]:
    """The peak above each state that a way gives, in bytes."""
    importlib.import_module("orbax.checkpoint")
    optimizer, inputs = jv.optim.Adam(1e-3), (jax.random.key(0), jnp.arange(8))
    quantize = jv.creators.quantize("nf4", axes="oi")
    plain = jv.with_creator(functools.partial(model, scanned=scanned), quantize)
    adapted = jv.with_creator(plain, jv.creators.LoRA(8, match="layers", axes="oi"))
    start, found = resident("VmRSS"), []
    for state in WAYS[way](base, plain, lambda x: optimizer.minimize(adapted, x), *inputs):
        jax.block_until_ready(jax.live_arrays())
        peak = resident("VmHWM") - start
        arrays = jax.tree.leaves(state.state if isinstance(state, jv.Store) else state)
        found.append(peak - sum(array.nbytes for array in arrays))
    return found


def save_base(folder: Path) -> None:
    random = np.random.default_rng(0)
    values = {k: random.random(x, np.float32).astype(jnp.bfloat16) for k, x in SHAPES.items()}
    state = jv.transform(lambda: declared(SHAPES) and None).init_from(values, jax.random.key(0))
    for name in FILES:
        jv.checkpoint.save(folder / name, state)


if __name__ == "__main__":
    sizes = [2 * rows * columns for rows, columns in SHAPES.values()]
    print(f"JAX {jax.__version__}, {sum(sizes):,} bytes, the largest tensor {max(sizes):,}")
    print("| Way | From | Layers | Loaded | Under LoRA |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        method.in_new_process(save_base, Path(folder))
        for way, name, layers in itertools.product(sys.argv[1:] or WAYS, FILES, LAYOUTS):
            if (way, layers) == ("store", "scanned"):
                continue
            found = method.in_new_process(measure, way, Path(folder, name), layers == "scanned")
            loaded = "" if way == "on_create" else f"{found[0] / max(sizes):.2f}"
            adapted = "" if way == "store" else f"{found[-1] / max(sizes):.2f}"
            print(f"| {way} | {name} | {layers} | {loaded} | {adapted} |", flush=True)

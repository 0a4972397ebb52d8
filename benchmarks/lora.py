"""Compares LoRA's compiled cost with hand-factored JAX's: `python benchmarks/lora.py`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import method
from flax import linen

import jaxvars as jv

WIDTH, RANK, LAYERS, HEADS = 1024, 8, 4, 8


def weight(name: str) -> jax.Array:
    return jnp.asarray(jv.get_variable(name, (WIDTH, WIDTH)))


def by_heads(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.einsum("bi,ihd->bhd", x, w.reshape(len(w), HEADS, -1)).reshape(len(x), -1)


#: Ways to write one square layer, each with the product that the hand-factored version uses.
FORMS: dict[str, Any] = {
    "`x @ w`": (lambda name, x: x @ weight(name), jnp.matmul),
    "`einsum` into heads": (lambda name, x: by_heads(x, weight(name)), by_heads),
    "Flax's `Dense`": (
        lambda name, x: jv.from_flax(linen.Dense(WIDTH, False), name=name)(x),
        jnp.matmul,
    ),
}


def cost(fn: Callable[..., Any], *args: Any) -> tuple[float, float]:
    compiled = jax.jit(fn).lower(*args).compile()
    return compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes


def compare(layer: Any, product: Any, rows: int, trains: bool) -> str:
    def by_hand(factors: Any, bases: Any, x: jax.Array) -> jax.Array:
        for (a, b), base in zip(factors, bases, strict=True):
            x = jnp.tanh(product(x, base) + product(x @ a, b))
        return x.mean()

    def model(x: jax.Array) -> jax.Array:
        for number in range(LAYERS):
            x = jnp.tanh(layer(f"layer{number}", x))
        return x.mean()

    adapted = jv.with_creator(model, jv.creators.LoRA(RANK))
    step = jv.transform(jv.grad(adapted) if trains else jv.remat(adapted))
    shapes = [(rows, WIDTH), (WIDTH, WIDTH), (WIDTH, RANK), (RANK, WIDTH)]
    x, base, a, b = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    state = jax.eval_shape(step.init, jax.random.key(0), x)
    ours = cost(lambda state, x: step.apply(state, x)[0], state, x)
    theirs = cost(jax.grad(by_hand) if trains else by_hand, [(a, b)] * LAYERS, [base] * LAYERS, x)
    memory = f"{ours[1] / theirs[1]:.2f}" if theirs[1] else f"+{ours[1] // 1024} KiB"
    return f"{ours[0] / theirs[0]:.2f} / {memory}"


if __name__ == "__main__":
    columns = {
        f"{what}, {rows} rows": {name: compare(*f, rows, trains) for name, f in FORMS.items()}
        for what, trains in {"Gradient": True, "Inference": False}.items()
        for rows in (16, 512)
    }
    method.print_table("Operations / temporary memory, over hand-factored JAX's", columns)

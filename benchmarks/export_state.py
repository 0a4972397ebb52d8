"""Times an exported step that writes one row of a 256 MiB cache, beside donating JAX.

python benchmarks/export_state.py [--rounds N]
"""

import argparse
import functools
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import method
import numpy as np

import jaxvars as jv

ROWS, WIDTH = 65_536, 1024
SCALE = np.linspace(1, 2, WIDTH, dtype=np.float32)


def step(row: jax.Array) -> jax.Array:
    cache = jv.variable(lambda: jnp.zeros((ROWS, WIDTH)), name="state/cache", trainable=False)
    count = jv.variable(0, name="state/count", trainable=False)
    at = count.read_value() % ROWS
    new = row * jv.variable(SCALE, name="scale")
    cache.assign(cache.read_value().at[at].set(new))
    count.assign_add(1)
    return cache[at // 2].sum()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def plain_step(cache: Any, count: Any, scale: Any, row: Any) -> tuple[Any, Any, Any]:
    at = count % ROWS
    cache = cache.at[at].set(row * scale)
    return cache, count + 1, cache[at // 2].sum()


def baseline(row: Any) -> method.Step:
    cache, count, scale = jnp.zeros((ROWS, WIDTH)), jnp.int32(0), jnp.asarray(SCALE)

    def call() -> jax.Array:
        nonlocal cache, count
        cache, count, result = plain_step(cache, count, scale, row)
        return result

    return call


def exported() -> jv.export.Export:
    like = jax.ShapeDtypeStruct((WIDTH,), jnp.float32)
    state = jv.transform(step).init(jax.random.key(0), jnp.zeros(WIDTH))
    with tempfile.TemporaryDirectory() as folder:
        jv.export.save(folder, state, {"step": (step, like)}, mutable="state")
        return jv.export.load(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=400)
    rounds = parser.parse_args().rounds
    method.print_setting({})
    model, columns = exported(), {}
    for title, row in {"JAX row": jnp.asarray(SCALE), "NumPy row": SCALE}.items():
        steps = {"baseline": baseline(row)}
        steps["export"] = functools.partial(model.instance()["step"], row)
        method.check_losses(steps, 5, 1e-6)
        times = method.take_turns(steps, dict.fromkeys(steps, 100), rounds)
        columns[title] = method.over_baseline(times)
    method.print_table("Time of a step", columns)


if __name__ == "__main__":
    main()

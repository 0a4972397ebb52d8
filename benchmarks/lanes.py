"""A named `jv.vmap` beside `jax.vmap` over stacked arrays: `python benchmarks/lanes.py`."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import method
import numpy as np
import optax

import jaxvars as jv

#: The number of lanes, the widths of each one's layers, and the rows of a batch.
JOBS = {
    "5 small": (5, (16, 64, 64, 1), 64),
    "64 small": (64, (16, 64, 64, 1), 64),
    "5 large": (5, (64, 512, 512, 1), 256),
}
RATE = 1e-3


def error(dense: Callable[..., jax.Array], widths: tuple[int, ...], x: jax.Array) -> jax.Array:
    wanted = x[:, :1]
    for number, shape in enumerate(itertools.pairwise(widths)):
        x = jnp.tanh(dense(f"layer{number}", shape, x))
    return jnp.square(x - wanted).mean()


def in_jaxvars(widths: tuple[int, ...], x: jax.Array) -> tuple[Any, jv.State]:
    def dense(name: str, shape: tuple[int, int], x: jax.Array) -> jax.Array:
        return x @ jv.get_variable(f"{name}/w", shape) + jv.get_variable(f"{name}/b", shape[1:])

    def lane(x: jax.Array) -> jax.Array:
        own = error(dense, widths, x)
        jv.get_variable("total", (), initializer=0.0, trainable=False).assign_add(own)
        return own

    optimizer, lanes = jv.optim.Adam(RATE), jv.vmap(lane, name="lanes")
    train = jv.transform(lambda x: optimizer.minimize(lambda: lanes(x).sum()))
    return train.apply, train.init(jax.random.key(0), x)


def by_hand(widths: tuple[int, ...], start: jv.State) -> tuple[Any, Any]:
    def lane(own: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        return error(lambda name, _, x: x @ own[f"{name}/w"] + own[f"{name}/b"], widths, x)

    def loss(weights: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        errors = jax.vmap(lane)(weights, x)
        return errors.sum(), errors

    def step(state: Any, x: jax.Array) -> Any:
        weights, slots, totals = state
        (value, errors), gradients = jax.value_and_grad(loss, has_aux=True)(weights, x)
        updates, slots = optimizer.update(gradients, slots)
        return value, (optax.apply_updates(weights, updates), slots, totals + errors)

    weights = {name.removeprefix("lanes/"): x for name, x in start.trainable().items()}
    optimizer = optax.adam(RATE)
    return step, (weights, optimizer.init(weights), start["lanes/total"])


def stepping(step: Any, state: Any, x: jax.Array) -> method.Step:
    step = jax.jit(step, donate_argnums=0)

    def take() -> jax.Array:
        nonlocal state
        loss, state = step(state, x)
        return loss

    return take


def column(lanes: int, widths: tuple[int, ...], rows: int) -> dict[str, str]:
    x = jnp.asarray(np.random.default_rng(0).normal(size=(lanes, rows, widths[0])), jnp.float32)
    apply, state = in_jaxvars(widths, x)
    steps = {"baseline": stepping(*by_hand(widths, state), x), "jaxvars": stepping(apply, state, x)}
    method.check_losses(steps, count=3, tolerance=1e-2)
    length = max(1, round(method.ROUND_SECONDS / method.seconds_per_step(steps["baseline"], 5)))
    return method.over_baseline(method.take_turns(steps, dict.fromkeys(steps, length), rounds=21))


if __name__ == "__main__":
    method.print_setting({})
    method.print_table("Step time", {title: column(*job) for title, job in JOBS.items()})

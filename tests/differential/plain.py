"""A program in plain JAX and Optax, on one device. Nothing here imports jaxvars."""

import functools

import jax
import jax.numpy as jnp
import optax

from tests.differential.programs import ROWS, batches, optax_rule, row_losses

LORA_SCALE, DECAY = 2.0, 0.5


def train(program, weights):
    """The values that the program's variables have after all calls, by name."""
    return jax.jit(functools.partial(_train, program))(weights)


def _train(program, weights):
    adapted = ["dense/w"] if "dense/w/lora_a" in weights else []
    trained = {n: x for n, x in weights.items() if n not in (*program.frozen, *adapted)}

    def loss(trained, ids, x, y, mask):
        now = {**weights, **trained}
        for name in adapted:
            now[name] = now[name] + LORA_SCALE * now[f"{name}/lora_a"] @ now[f"{name}/lora_b"]
        if program.cast:
            now = {name: x.astype(program.half_dtype) for name, x in now.items()}
        losses = row_losses({name: jnp.asarray(x) for name, x in now.items()}, ids, x, y)
        if program.loss == "masked":
            return jnp.where(mask, losses, 0).sum() / mask.sum()
        return losses.sum() if program.loss == "sum" else losses.mean()

    def wide(tree):
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), tree)

    clipping = optax.clip_by_global_norm(program.clip) if program.clip else optax.identity()
    rule, gradient_of = optax.chain(clipping, optax_rule(program)), jax.jit(jax.grad(loss))
    slots, averages = rule.init(wide(trained)), wide(trained)
    pending, level, updates, used = [], 0.0, 0, set()
    lazy = program.lazy and program.rule == "momentum" and not program.by_hand
    for call, batch in enumerate(zip(*batches(program), strict=True)):
        if call != program.overflow:
            level = 0.9 * level + 0.1 * batch[2].mean()
            weight = batch[3].sum() if program.loss == "masked" else ROWS
            pending.append((wide(gradient_of(trained, *batch)), weight))
            used.update(batch[0].ravel().tolist())
        if len(pending) == program.accumulate:
            total, gradient = sum(w for _, w in pending), optax.tree.zeros_like(averages)
            for micro, weight in pending:
                share = 1.0 if program.aggregation == "sum" else float(weight / total)
                gradient = optax.tree.add_scale(gradient, share, micro)
            steps, new_slots = rule.update(gradient, slots, wide(trained))
            new = (optax.apply_updates(trained, steps), new_slots)
            trained, slots = _only_rows(used, new, (trained, slots)) if lazy else new
            pending, updates, used = [], updates + 1, set()
        averages = optax.incremental_update(wide(trained), averages, 1 - DECAY)
    expected = {**weights, **trained, "level": level, "optimizer/iterations": updates}
    return {**expected, **{f"ema/{name}": x for name, x in averages.items() if program.average}}


def _only_rows(used, new, old):
    """`new`, but the other rows of the table and of its slots are those of `old`."""

    def keep(path, new, old):
        rows = jnp.array(sorted(used))
        return old.at[rows].set(new[rows]) if getattr(path[-1], "key", "") == "table" else new

    return jax.tree.map_with_path(keep, new, old)

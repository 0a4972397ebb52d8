"""Choosing one token after another."""

import dataclasses
import math
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars._api as jv
from jaxvars.recipes._base import check_counts
from jaxvars.recipes._language.decoder import Cache, Decoder


@dataclasses.dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise ValueError(f"temperature must be a number from 0 up, not {self.temperature!r}.")
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        if self.top_k is not None:
            check_counts(top_k=self.top_k)
        if not self.temperature and (self.top_k or self.top_p):
            raise ValueError("top_k and top_p narrow a random choice. Pass a temperature above 0.")

    def __call__(self, logits: jax.Array, key: Any, step: Any) -> jax.Array:
        if not self.temperature:
            return logits.argmax(-1).astype(jnp.int32)
        logits /= max(self.temperature, 1e-20)  # A lower one would overflow.
        if self.top_k or self.top_p:
            best = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))[0]
            if self.top_p:
                chances = jax.nn.softmax(best)
                best = jnp.where(chances.cumsum(-1) - chances < self.top_p, best, jnp.inf)
            logits = jnp.where(logits >= best.min(-1, keepdims=True), logits, -jnp.inf)
        return jax.random.categorical(jax.random.fold_in(key, step), logits).astype(jnp.int32)


def generate(
    decoder: Decoder,
    prompts: jax.Array,
    lengths: jax.Array,
    steps: int,
    sampler: Sampler,
    key: Any,
    ends: np.ndarray,
    pad: int,
) -> jax.Array:
    """The tokens that follow `prompts`, which are padded on the right."""

    def with_cache(**variables: jv.Variable) -> jax.Array:
        cache = Cache(**variables)

        def choose(step: Any, hidden: jax.Array, new: jax.Array, done: jax.Array) -> Any:
            logits = decoder.logits(hidden)
            token = jnp.where(done, pad, sampler(logits, key, step))
            failed = ~done & jnp.isnan(logits).any(-1)
            done |= failed | jnp.isin(token, ends.astype(np.int32))
            return step + 1, new.at[:, step].set(jnp.where(failed, -1, token)), done

        def advance(carry: Any) -> Any:
            step, new, done = carry
            # Each row goes on from its own length, and so overwrites its padding in the cache.
            hidden = decoder(new[:, step - 1, None], (lengths + step - 1)[:, None], cache)
            return choose(step, hidden[:, 0], new, done)

        hidden = decoder(prompts, jnp.arange(prompts.shape[1])[None], cache)
        last = hidden[jnp.arange(batch), lengths - 1]
        first = choose(0, last, jnp.full((batch, steps), pad, jnp.int32), lengths == 0)
        return jv.while_loop(lambda x: (x[0] < steps) & ~_all(x[2]), advance, first)[1]

    batch = prompts.shape[0]
    return jv.run_scoped(with_cache, **decoder.empty_cache(batch, prompts.shape[1] + steps))


def _all(done: jax.Array) -> jax.Array:
    """Replicas stop together, since each step may gather weights that are sharded over them."""
    replica, left = jv.get_replica_context(), jnp.sum(~done)
    return (left if replica is None else replica.all_reduce("sum", left)) == 0

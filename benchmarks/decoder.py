"""A Llama-shaped training step, for `memory.py`: plain, tuned by hand, in jaxvars and in PyTorch.

With LoRA, the base is bfloat16 and each projection has rank 16. Without, the weights are float32
and the products bfloat16. Weights are random, and the optimizer is AdamW.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxvars as jv

RANK, HEAD, RATE, KEY = 16, 64, 1e-5, jax.random.key(0)
NORMAL = jax.nn.initializers.normal(0.02)
#: Gives the first state, and takes a step from a state and the tokens.
Training = tuple[Callable[[], Any], Callable[[Any, Any], Any]]


@dataclasses.dataclass(frozen=True)
class Job:
    width: int
    depth: int
    key_heads: int
    hidden: int
    words: int
    batch: int
    length: int
    lora: bool = True

    @property
    def tokens(self) -> np.ndarray:
        shape = self.batch, self.length + 1
        return np.random.default_rng(0).integers(self.words, size=shape, dtype=np.int32)

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.lora else "float32"

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        keys = self.key_heads * HEAD
        outputs = {"q": self.width, "k": keys, "v": keys, "o": self.width}
        outputs |= {"gate": self.hidden, "up": self.hidden}
        shapes = {name: (self.width, size) for name, size in outputs.items()}
        return shapes | {"down": (self.hidden, self.width)}


def normed(x: jax.Array, gain: Any) -> jax.Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + 1e-5)).astype(x.dtype) * gain.astype(x.dtype)


def rotated(x: jax.Array) -> jax.Array:
    angles = jnp.outer(jnp.arange(x.shape[1]), 5e5 ** -jnp.linspace(0, 1, HEAD // 2))[:, None]
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    cos, sin = cos.astype(x.dtype), sin.astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)


attention = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def layer(x: jax.Array, dense: Any, gain: Any, attend: Any = attention) -> jax.Array:
    inputs = normed(x, gain("first"))
    q, k, v = (dense(name, inputs).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    x += dense("o", attend(rotated(q), rotated(k), v).reshape(x.shape))
    inputs = normed(x, gain("second"))
    return x + dense("down", jax.nn.silu(dense("gate", inputs)) * dense("up", inputs))


def losses(x: jax.Array, words: Any, labels: jax.Array) -> jax.Array:
    logits = (x @ words.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def in_jaxvars(
    job: Job,
    budget: int | None = None,
    *,
    remat: bool = False,
    unrolled: bool = False,
    codes: Any = None,
) -> Training:
    """The model as people first write it, under `limit_memory` if there is a budget.

    `codes` is the kind, if any, as which its projections are quantised.
    """

    def gain(name: str) -> jv.Variable:
        return jv.get_variable(name, (job.width,), job.dtype, 1.0)

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ jv.get_variable(f"{name}/kernel", job.matrices[name], job.dtype, NORMAL)

    def block(x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        return (jv.remat(layer) if remat else layer)(x, dense, gain), None

    def loss_fn(tokens: jax.Array) -> jax.Array:
        words = jv.get_variable("words", (job.words, job.width), job.dtype, NORMAL)
        x = words[tokens[:, :-1]]
        for number in range(job.depth * unrolled):
            with jv.variable_scope(f"layer{number}"):
                x, _ = block(x)
        if not unrolled:
            x, _ = jv.scan_layers("layers", block, x, length=job.depth)
        return losses(normed(x, gain("last")), words, tokens[:, 1:]).mean()

    creator = jv.creators.LoRA(RANK, match="*/kernel") if job.lora else jv.creators.cast("bfloat16")
    loss, optimizer = jv.with_creator(loss_fn, creator), jv.optim.AdamW(RATE)
    loss = jv.with_creator(loss, jv.creators.quantize(codes, "*/kernel")) if codes else loss
    loss = loss if budget is None else jv.limit_memory(loss, budget)
    train = jv.transform(lambda tokens: optimizer.minimize(loss, tokens))
    return lambda: train.init(KEY, job.tokens), train.apply


def attention_in_blocks(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    @jax.checkpoint
    def block(rows: jax.Array) -> jax.Array:
        mask = rows[:, None] >= jnp.arange(k.shape[1])
        own = jax.lax.dynamic_slice_in_dim(q, rows[0], len(rows), axis=1)
        return jax.nn.dot_product_attention(own, k, v, mask=mask[None, None])

    stack = jax.lax.map(block, jnp.arange(q.shape[1]).reshape(-1, 128))
    return stack.swapaxes(0, 1).reshape(q.shape)


def by_hand(job: Job) -> Training:
    """Plain JAX. Layers are recomputed, and attention and the loss are written in blocks."""
    adam = optax.adamw(RATE)

    def start() -> Any:
        stacks = {k: NORMAL(KEY, (job.depth, *x), job.dtype) for k, x in job.matrices.items()}
        stacks |= {
            name: jnp.ones((job.depth, job.width), job.dtype) for name in ("first", "second")
        }
        base = stacks, NORMAL(KEY, (job.words, job.width), job.dtype), stacks["first"][0]
        factors = {
            name: (NORMAL(KEY, (job.depth, inputs, RANK)), jnp.zeros((job.depth, RANK, outputs)))
            for name, (inputs, outputs) in job.matrices.items()
        }
        trained, frozen = (factors, base) if job.lora else (base, {})
        return trained, frozen, adam.init(trained)

    @jax.checkpoint
    def block(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
        def dense(name: str, x: jax.Array) -> jax.Array:
            weight, *pair = (w.astype(x.dtype) for w in (own[0][name], *own[1].get(name, ())))
            return x @ weight + x @ pair[0] @ pair[1] if pair else x @ weight

        return layer(x, dense, own[0].get, attention_in_blocks), None

    def loss_fn(trained: Any, frozen: Any, tokens: jax.Array) -> jax.Array:
        (stacks, words, last), factors = (frozen, trained) if job.lora else (trained, frozen)
        words = words.astype(jnp.bfloat16)
        x = normed(jax.lax.scan(block, words[tokens[:, :-1]], (stacks, factors))[0], last)
        rows = x.reshape(-1, 1024, job.width), tokens[:, 1:].reshape(-1, 1024)
        return jax.lax.map(jax.checkpoint(lambda own: losses(own[0], words, own[1])), rows).mean()

    def step(state: Any, tokens: jax.Array) -> Any:
        trained, frozen, slots = state
        loss, gradients = jax.value_and_grad(loss_fn)(trained, frozen, tokens)
        changes, slots = adam.update(gradients, slots, trained)
        return loss, (optax.apply_updates(trained, changes), frozen, slots)

    return start, step


def in_pytorch(job: Job) -> Callable[[], float]:
    """A LoRA step of Transformers and PEFT, with gradient checkpointing."""
    import peft
    import torch
    import transformers

    sizes = {"hidden_size": job.width, "intermediate_size": job.hidden, "vocab_size": job.words}
    heads = {"num_attention_heads": job.width // HEAD, "num_key_value_heads": job.key_heads}
    config = transformers.LlamaConfig(
        **sizes, **heads, num_hidden_layers=job.depth, tie_word_embeddings=True, use_cache=False
    )
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear")).train()
    adam = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], RATE)
    tokens = torch.tensor(job.tokens[:, :-1], dtype=torch.int64)

    def step() -> float:
        adam.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        adam.step()
        return loss.item()

    return step

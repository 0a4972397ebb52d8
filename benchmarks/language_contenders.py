"""LoRA on a pretrained model, for `language.py`: in jaxvars, by hand in JAX, and in PyTorch.

Each starts from one adapter in PEFT's format, which has rank 16 on every projection, and trains it
with Adam. The libraries are imported late, so that no process's peak includes another's.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

RANK, RATE = 16, 2e-4


class Job(NamedTuple):
    base: Path
    adapter: Path
    precision: str


class Contender(NamedTuple):
    """Each function takes tokens with the shape (rows, length + 1), and returns their mean loss."""

    step: Callable[[np.ndarray], float]
    measure: Callable[[np.ndarray], float]


def _pure(step: Any, measure: Any, state: Any) -> Contender:
    import jax

    step, measure = jax.jit(step, donate_argnums=0), jax.jit(measure)

    def take(tokens: np.ndarray) -> float:
        nonlocal state
        loss, state = jax.block_until_ready(step(state, tokens))
        return float(loss)

    return Contender(take, lambda tokens: float(measure(state, tokens)))


def in_jaxvars(job: Job, budget: int | str) -> Contender:
    import jax
    import optax

    import jaxvars as jv

    model = jv.recipes.LanguageModel(job.base, "bfloat16")
    adapted = jv.with_creator(model, jv.creators.LoRA.load(job.adapter))
    adapted = jv.with_creator(adapted, jv.creators.cast(job.precision))

    def loss_fn(tokens: jax.Array) -> jax.Array:
        logits = adapted(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, optimizer = jv.limit_memory(loss_fn, budget), jv.optim.Adam(RATE, epsilon=1e-8)
    train = jv.transform(lambda tokens: optimizer.minimize(loss, tokens))
    state = train.init(jax.random.key(0), np.zeros((1, 2), np.int32))
    return _pure(train.apply, lambda *args: jv.transform(loss).apply(*args)[0], state)


def by_hand(job: Job) -> Contender:
    """Plain JAX. Layers are recomputed, and attention and the loss are written in blocks."""
    import jax
    import jax.numpy as jnp
    import optax
    from safetensors.numpy import load_file

    config = json.loads((job.base / "config.json").read_text())
    size = config["hidden_size"] // config["num_attention_heads"]
    adam = optax.adam(RATE)

    def stacks(tensors: dict[str, np.ndarray], prefix: str) -> dict[str, jax.Array]:
        names = [x.removeprefix(f"{prefix}.0.") for x in tensors if x.startswith(f"{prefix}.0.")]
        layers = range(config["num_hidden_layers"])
        return {
            name: jnp.asarray(np.stack([tensors.pop(f"{prefix}.{i}.{name}") for i in layers]))
            for name in names
        }

    def normed(x: jax.Array, gain: jax.Array) -> jax.Array:
        mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
        scaled = x * jax.lax.rsqrt(mean_square + config["rms_norm_eps"])
        return scaled.astype(x.dtype) * gain.astype(x.dtype)

    def rotated(x: jax.Array) -> jax.Array:
        frequencies = config["rope_theta"] ** -(jnp.arange(0, size, 2) / size)
        angles = jnp.outer(jnp.arange(x.shape[1]), frequencies)[:, None]
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)

    def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        k, v = (jnp.repeat(x.swapaxes(1, 2), q.shape[2] // x.shape[2], 1) for x in (k, v))

        @jax.checkpoint
        def block(rows: jax.Array) -> jax.Array:
            own = jax.lax.dynamic_slice_in_dim(q, rows[0], len(rows), 1).swapaxes(1, 2) / size**0.5
            scores = jnp.einsum("bhqf,bhkf->bhqk", own, k, preferred_element_type=jnp.float32)
            scores += jnp.where(rows[:, None] >= jnp.arange(k.shape[2]), 0, -jnp.inf)
            return (jax.nn.softmax(scores).astype(v.dtype) @ v).swapaxes(1, 2)

        return jax.lax.map(block, jnp.arange(q.shape[1]).reshape(-1, 128)).swapaxes(0, 1)

    @jax.checkpoint
    def layer(x: jax.Array, own: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        def dense(name: str, x: jax.Array) -> jax.Array:
            endings = ("weight", "lora_A.weight", "lora_B.weight")
            weight, a, b = (own[f"{name}_proj.{end}"].astype(x.dtype) for end in endings)
            return x @ weight.T + x @ a.T @ b.T

        inputs = normed(x, own["input_layernorm.weight"])
        q, k, v = (dense(f"self_attn.{n}", inputs).reshape(*x.shape[:2], -1, size) for n in "qkv")
        x += dense("self_attn.o", attention(rotated(q), rotated(k), v).reshape(x.shape))
        inputs = normed(x, own["post_attention_layernorm.weight"])
        hidden = jax.nn.silu(dense("mlp.gate", inputs)) * dense("mlp.up", inputs)
        return x + dense("mlp.down", hidden), None

    def loss_fn(factors: Any, base: Any, tokens: jax.Array) -> jax.Array:
        layers, words, last = base
        words = words.astype(job.precision)
        x = normed(jax.lax.scan(layer, words[tokens[:, :-1]], layers | factors)[0], last)

        @jax.checkpoint
        def losses(block: tuple[jax.Array, jax.Array]) -> jax.Array:
            logits = jnp.matmul(block[0], words.T, preferred_element_type=jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, block[1])

        blocks = x.reshape(-1, 256, x.shape[-1]), tokens[:, 1:].reshape(-1, 256)
        return jax.lax.map(losses, blocks).mean()

    def step(state: Any, tokens: jax.Array) -> Any:
        factors, base, slots = state
        loss, gradients = jax.value_and_grad(loss_fn)(factors, base, tokens)
        changes, slots = adam.update(gradients, slots)
        return loss, (optax.apply_updates(factors, changes), base, slots)

    saved = load_file(job.base / "model.safetensors")
    others = (jnp.asarray(saved.pop(f"model.{name}.weight")) for name in ("embed_tokens", "norm"))
    base = stacks(saved, "model.layers"), *others
    factors = load_file(job.adapter / "adapter_model.safetensors")
    factors = stacks(factors, "base_model.model.model.layers")
    return _pure(step, lambda x, y: loss_fn(*x[:2], y), (factors, base, adam.init(factors)))


def _transformers(job: Job) -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    dtype = getattr(torch, job.precision)
    return transformers.AutoModelForCausalLM.from_pretrained(job.base, dtype=dtype)


def in_pytorch(job: Job) -> Contender:
    """Transformers and PEFT, with gradient checkpointing."""
    import peft
    import torch

    base = _transformers(job)
    base.gradient_checkpointing_enable()
    model = peft.PeftModel.from_pretrained(base, job.adapter, is_trainable=True).train()
    adam = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], RATE)

    def loss_fn(tokens: np.ndarray) -> Any:
        inputs, labels = (torch.tensor(x).long() for x in (tokens[:, :-1], tokens[:, 1:]))
        return model(inputs, labels=labels, shift_labels=labels, use_cache=False).loss

    def step(tokens: np.ndarray) -> float:
        adam.zero_grad()
        (loss := loss_fn(tokens)).backward()
        adam.step()
        return loss.item()

    return Contender(step, torch.no_grad()(lambda tokens: loss_fn(tokens).item()))


def jaxvars_writer(job: Job, prompts: np.ndarray, steps: int) -> Callable[[], np.ndarray]:
    """What generates `steps` tokens for each prompt, greedily and with no adapter."""
    import jax

    import jaxvars as jv

    model = jv.recipes.LanguageModel(job.base, job.precision)
    generate = jv.transform(functools.partial(model.generate, steps=steps, stop=()))
    state = generate.init(jax.random.key(0), prompts)
    compiled = jax.jit(lambda state, prompts: generate.apply(state, prompts)[0])
    return lambda: np.asarray(compiled(state, prompts))


def pytorch_writer(job: Job, prompts: np.ndarray, steps: int) -> Callable[[], np.ndarray]:
    import torch

    model, inputs = _transformers(job), torch.tensor(prompts).long()
    model.generation_config.eos_token_id = None
    options = {"max_new_tokens": steps, "attention_mask": torch.ones_like(inputs)}
    return lambda: model.generate(inputs, do_sample=False, **options)[:, -steps:].numpy()

"""Measures the time and the peak memory of a LoRA step: `python benchmarks/fine_tuning.py`.

It needs Linux and `huggingface_hub`, and downloads distilgpt2. It measures `peft` if installed.
"""

import importlib.util
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import method
import numpy as np
import optax
import safetensors

import jaxvars as jv

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "examples" / "gpt2"))
import gpt2

NAME, LAYERS, HEADS, RANK, SCALE, RATE = "distilbert/distilgpt2", 6, 12, 8, 2, 1e-3
#: The inputs and outputs of each adapted matrix.
ADAPTED = {
    "attn.c_attn": (768, 2304),
    "attn.c_proj": (768, 768),
    "mlp.c_fc": (768, 3072),
    "mlp.c_proj": (3072, 768),
}
TOKENS = np.random.default_rng(0).integers(50257, size=(4, 65), dtype=np.int32)


def first_factor(name: str) -> np.ndarray:
    """All contenders start from the same adapters, so that their losses can be compared."""
    shape = (LAYERS, ADAPTED[name][0], RANK)
    return np.random.default_rng(1).normal(0, 0.03, shape).astype(np.float32)


def cross_entropy(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def stepping(update: Callable[..., Any], state: Any, *constants: Any) -> method.Step:
    update = jax.jit(update, donate_argnums=0)

    def step() -> jax.Array:
        nonlocal state
        loss, state = update(state, TOKENS, *constants)
        return loss

    return step


def in_jaxvars() -> method.Step:
    names = {name: f"h/{name.replace('.', '/')}/weight" for name in ADAPTED}
    lora = jv.creators.LoRA(RANK, RANK * SCALE, list(names.values()))
    base, key = gpt2.pretrained(name=NAME), jax.random.key(0)
    model, optimizer = jv.with_creator(base, lora), jv.optim.Adam(RATE)

    @jv.transform
    def train(tokens: jax.Array) -> jax.Array:
        return optimizer.minimize(lambda: cross_entropy(model(tokens[:, :-1]), tokens))

    factors = {f"{names[name]}/lora_a": first_factor(name) for name in ADAPTED}
    like = jax.eval_shape(jv.transform(base).init, key, TOKENS)
    state = jv.checkpoint.restore(gpt2.folder(NAME), like, rename=gpt2.rename)
    state = jax.jit(train.init_from, donate_argnums=0)(state, key, TOKENS)
    return stepping(train.apply, state.replace(factors))


def read_stacked() -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    """The weights outside the layers, and the layers' own."""

    def read(name: str) -> np.ndarray:
        with safetensors.safe_open(gpt2.folder(NAME) / "model.safetensors", "numpy") as file:
            return file.get_tensor(f"transformer.{name}")

    outside = ["wte.weight", "wpe.weight", "ln_f.weight", "ln_f.bias"]
    inside = [f"{x}.{kind}" for x in (*ADAPTED, "ln_1", "ln_2") for kind in ("weight", "bias")]
    stacks = {x: jnp.asarray(np.stack([read(f"h.{i}.{x}") for i in range(LAYERS)])) for x in inside}
    return {name: jnp.asarray(read(name)) for name in outside}, stacks


def by_hand() -> method.Step:
    def norm(weights: Any, name: str, x: jax.Array) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    @jax.checkpoint
    def layer(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
        weights, factors = own

        def dense(name: str, x: jax.Array) -> jax.Array:
            a, b = factors[name]
            return x @ weights[f"{name}.weight"] + x @ a @ (SCALE * b) + weights[f"{name}.bias"]

        mixed = dense("attn.c_attn", norm(weights, "ln_1", x)).reshape(*x.shape[:2], 3, HEADS, -1)
        heads = jax.nn.dot_product_attention(*jnp.unstack(mixed, axis=2), is_causal=True)
        x += dense("attn.c_proj", heads.reshape(x.shape))
        hidden = jax.nn.gelu(dense("mlp.c_fc", norm(weights, "ln_2", x)))
        return x + dense("mlp.c_proj", hidden), None

    def loss_fn(factors: Any, tokens: jax.Array, outside: Any, stacks: Any) -> jax.Array:
        x = outside["wte.weight"][tokens[:, :-1]] + outside["wpe.weight"][: tokens.shape[1] - 1]
        x = norm(outside, "ln_f", jax.lax.scan(layer, x, (stacks, factors))[0])
        return cross_entropy(jnp.einsum("btd,vd->btv", x, outside["wte.weight"]), tokens)

    def update(state: Any, *inputs: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_fn)(state[0], *inputs)
        changes, slots = adam.update(gradients, state[1])
        return loss, (optax.apply_updates(state[0], changes), slots)

    adam = optax.adam(RATE)
    factors = {
        name: (jnp.asarray(first_factor(name)), jnp.zeros((LAYERS, RANK, outputs)))
        for name, (_, outputs) in ADAPTED.items()
    }
    return stepping(update, (factors, adam.init(factors)), *read_stacked())


def in_peft() -> method.Step:
    import peft
    import torch
    import transformers

    plain = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    base = transformers.GPT2LMHeadModel.from_pretrained(NAME, use_cache=False, **plain)
    base.gradient_checkpointing_enable()  # As `remat` does in the others.
    config = peft.LoraConfig(
        r=RANK, lora_alpha=RANK * SCALE, target_modules=list(ADAPTED), fan_in_fan_out=True
    )
    model = peft.get_peft_model(base, config).train()
    for name in ADAPTED:
        for block, a in zip(base.transformer.h, first_factor(name), strict=True):
            block.get_submodule(name).lora_A["default"].weight.data = torch.tensor(a.T.copy())
    adam = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], RATE)
    tokens = torch.tensor(TOKENS, dtype=torch.int64)

    def step() -> float:
        logits = model(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        adam.step()
        adam.zero_grad()
        return loss.item()

    return step


CONTENDERS = {"baseline": by_hand, "jaxvars": in_jaxvars}
if importlib.util.find_spec("peft"):
    CONTENDERS["PyTorch with PEFT"] = in_peft


def peak_bytes(name: str) -> int:
    """The most that this process has held, from its start through three steps."""
    method.seconds_per_step(CONTENDERS[name](), 3)
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 2**10


def times() -> method.Times:
    steps = {name: make() for name, make in CONTENDERS.items()}
    method.check_losses(steps, 3, 1e-3)
    return method.take_turns(steps, dict.fromkeys(steps, 1), rounds=11)


if __name__ == "__main__":
    peaks = {name: method.in_new_process(peak_bytes, name) for name in CONTENDERS}
    memory = {name: f"{size / peaks['baseline']:.2f}" for name, size in peaks.items()}
    memory["baseline"] = f"{peaks['baseline'] / 2**20:,.0f} MiB"
    columns = {"Step time": method.over_baseline(times()), "Peak memory": memory}
    method.print_table(f"JAX {jax.__version__}, {NAME}", columns)

"""GPT-2, with the weights that Hugging Face's Transformers saves for it."""

import dataclasses
import functools
import json
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp

import jaxvars as jv

normal = jax.nn.initializers.normal(0.02)


@functools.cache
def folder(name: str) -> Path:
    """A model's folder. If there is none of that name, it is downloaded from the Hub."""
    if Path(name).is_dir():
        return Path(name)
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        path = huggingface_hub.hf_hub_download(name, file)
    return Path(path).parent


def rename(saved: str) -> str | None:
    """Our name for a saved tensor. Causal masks and the tied output layer are left out."""
    if saved.endswith((".attn.bias", ".masked_bias", "lm_head.weight")):
        return None
    return saved.removeprefix("transformer.").replace(".", "/")


def dense(name: str, x: jax.Array, width: int) -> jax.Array:
    weight = jv.get_variable(f"{name}/weight", (x.shape[-1], width), initializer=normal)
    return x @ weight + jv.get_variable(f"{name}/bias", (width,), initializer=0.0)


@dataclasses.dataclass(frozen=True)
class GPT2:
    """The fields are those of a model's `config.json`."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float

    def __call__(self, tokens: jax.Array, start: jax.Array | None = None) -> jax.Array:
        """The logits for `[batch, time]` tokens.

        With `start`, the tokens continue from that position, and those before are in a cache.
        """
        if tokens.shape[1] > self.n_positions:
            raise ValueError(f"GPT-2 takes {self.n_positions} tokens, not {tokens.shape[1]}.")
        words = jv.get_variable("wte/weight", (self.vocab_size, self.n_embd), initializer=normal)
        places = jv.get_variable("wpe/weight", (self.n_positions, self.n_embd), initializer=normal)
        positions = jnp.arange(tokens.shape[1]) + (0 if start is None else start)

        def layer(x: jax.Array, _: None) -> tuple[jax.Array, None]:
            x += self.attend(self.norm("ln_1", x), positions, cached=start is not None)
            hidden = jax.nn.gelu(dense("mlp/c_fc", self.norm("ln_2", x), 4 * self.n_embd))
            return x + dense("mlp/c_proj", hidden, self.n_embd), None

        x = words[tokens] + places[positions]
        x, _ = jv.scan_layers("h", jv.remat(layer), x, length=self.n_layer)
        return jnp.einsum("btd,vd->btv", self.norm("ln_f", x), words)

    def attend(self, x: jax.Array, positions: jax.Array, cached: bool) -> jax.Array:
        mixed = dense("attn/c_attn", x, 3 * self.n_embd)
        query, key, value = jnp.unstack(mixed.reshape(*x.shape[:2], 3, self.n_head, -1), axis=2)
        if cached:
            key, value = (
                self.remember("key", key, positions),
                self.remember("value", value, positions),
            )
        sees = positions[:, None] >= jnp.arange(key.shape[1])
        heads = jax.nn.dot_product_attention(query, key, value, mask=sees[None, None])
        return dense("attn/c_proj", heads.reshape(x.shape), self.n_embd)

    def remember(self, name: str, new: jax.Array, positions: jax.Array) -> jax.Array:
        """Add to this layer's cache, and return all of it."""
        shape = (new.shape[0], self.n_positions, *new.shape[2:])
        cache = jv.get_variable(f"cache/{name}", shape, new.dtype, 0.0, collections=["local"])
        return cache.assign(cache.read_value().at[:, positions].set(new))

    def norm(self, name: str, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        scale = jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + self.layer_norm_epsilon)
        weight = jv.get_variable(f"{name}/weight", (self.n_embd,), initializer=1.0)
        bias = jv.get_variable(f"{name}/bias", (self.n_embd,), initializer=0.0)
        return (centred * scale).astype(x.dtype) * weight + bias


def pretrained(classes: int | None = None, *, name: str) -> GPT2:
    """The model that `name` describes. Its weights come from a restore."""
    settings = json.loads((folder(name) / "config.json").read_bytes())
    usual = {
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
        "vocab_size": classes or settings.get("vocab_size"),
    }
    for key, value in usual.items():
        if settings.get(key, value) != value:
            raise ValueError(f"{name} has {key}={settings[key]!r}, but this needs {value!r}.")
    return GPT2(*(settings[field.name] for field in dataclasses.fields(GPT2)))

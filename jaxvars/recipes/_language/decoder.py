"""The computation. Its variables have the names and the shapes that Transformers gives them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars._api as jv
from jaxvars.recipes._language.architecture import Architecture

EMBEDDING, HEAD, LAYERS = "model.embed_tokens.weight", "lm_head.weight", "model.layers"


class Cache(NamedTuple):
    """The keys and values of the tokens so far: (layers, batch, positions, heads, features)."""

    keys: jv.Variable
    values: jv.Variable


def attend(query: jax.Array, key: jax.Array, value: jax.Array, sees: jax.Array) -> jax.Array:
    """Attention in which a group of query heads shares each head of keys and values."""
    batch, length, heads, size = query.shape
    query, key, value = (x.swapaxes(1, 2) for x in (query / size**0.5, key, value))
    if length == 1:  # A group's heads take the place of positions, so the cache is not repeated.
        query = query.reshape(batch, key.shape[1], -1, size)
    else:  # On a CPU, this form and its gradient are several times faster than one with groups.
        key, value = (jnp.repeat(x, heads // x.shape[1], axis=1) for x in (key, value))
    scores = jnp.einsum("bhqf,bhkf->bhqk", query, key, preferred_element_type=jnp.float32)
    shares = jax.nn.softmax(scores + jnp.where(sees[:, None], 0, -jnp.inf))
    mixed = (shares.astype(value.dtype) @ value).reshape(batch, heads, length, size)
    return mixed.swapaxes(1, 2).reshape(batch, length, heads * size)


@dataclasses.dataclass(frozen=True)
class Decoder:
    shape: Architecture
    dtype: Any

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, cache: Cache | None = None
    ) -> jax.Array:
        """The last hidden state of each token. Without a cache, `positions` must count from 0."""

        def layer(x: jax.Array, own: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            x += self.attention(self.norm("input_layernorm", x), positions, cache, *own)
            return x + self.feed_forward(self.norm("post_attention_layernorm", x)), None

        # A token that the model does not have gives NaN, where indexing would take another's row.
        x = jnp.take(self.table(EMBEDDING), tokens, axis=0, mode="fill")
        windows = np.array(self.shape.windows, np.int32)
        x, _ = jv.scan_layers(LAYERS, layer, x, (np.arange(len(windows), dtype=np.int32), windows))
        return self.norm("model.norm", x)

    def logits(self, x: jax.Array) -> jax.Array:
        head = self.table(EMBEDDING if self.shape.is_tied else HEAD)
        return jnp.einsum("...i,oi->...o", x, head, preferred_element_type=jnp.float32)

    def empty_cache(self, batch: int, length: int) -> dict[str, jax.Array]:
        size = (len(self.shape.windows), batch, length, self.shape.key_heads, self.shape.head_size)
        return dict.fromkeys(Cache._fields, jnp.zeros(size, self.table(EMBEDDING).dtype))

    def attention(
        self, x: jax.Array, positions: jax.Array, cache: Cache | None, layer: Any, window: Any
    ) -> jax.Array:
        def heads(name: str, count: int) -> jax.Array:
            y = self.dense(f"self_attn.{name}_proj", x, count * self.shape.head_size)
            y = y.reshape(*x.shape[:2], count, self.shape.head_size)
            if name == "v":
                return y
            y = self.norm(f"self_attn.{name}_norm", y) if self.shape.normalizes_heads else y
            return self.rotated(y, positions)

        def remembered(variable: jv.Variable, new: jax.Array) -> jax.Array:
            rows = jnp.arange(x.shape[0])[:, None]
            return variable.assign(variable.read_value().at[layer, rows, positions].set(new))[layer]

        query = heads("q", self.shape.heads)
        key, value = heads("k", self.shape.key_heads), heads("v", self.shape.key_heads)
        if cache:
            key, value = remembered(cache.keys, key), remembered(cache.values, value)
        distance = positions[..., None] - jnp.arange(key.shape[1])
        sees = distance >= 0
        if any(self.shape.windows):
            sees &= (distance < window) | (window == 0)
        return self.dense("self_attn.o_proj", attend(query, key, value, sees), self.shape.width)

    def feed_forward(self, x: jax.Array) -> jax.Array:
        gate, up = (self.dense(f"mlp.{name}_proj", x, self.shape.hidden) for name in ("gate", "up"))
        return self.dense("mlp.down_proj", jax.nn.silu(gate) * up, self.shape.width)

    def rotated(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        angles = positions[..., None, None] * np.array(self.shape.frequencies, np.float32)
        scale = self.shape.rotation_scale
        cos, sin = ((turn(angles) * scale).astype(x.dtype) for turn in (jnp.cos, jnp.sin))
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)

    def norm(self, name: str, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + self.shape.epsilon)
        return wide.astype(x.dtype) * self.weight(f"{name}.weight", x.shape[-1]).astype(x.dtype)

    def dense(self, name: str, x: jax.Array, outputs: int) -> jax.Array:
        weight = self.weight(f"{name}.weight", outputs, x.shape[-1])
        y = jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype))
        if name.rpartition(".")[2] in self.shape.biased:
            y += self.weight(f"{name}.bias", outputs).astype(x.dtype)
        return y

    def table(self, name: str) -> jax.Array:
        return self.weight(name, self.shape.words, self.shape.width)

    def weight(self, name: str, *shape: int) -> jax.Array:
        return jnp.asarray(jv.get_variable(name, shape, self.dtype))

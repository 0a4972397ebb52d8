"""Tokens as users give them: lists of unequal length, or arrays with padding on either side."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Packed(NamedTuple):
    """Rows whose tokens have been moved to the front. Causal attention then needs no mask."""

    tokens: jax.Array
    lengths: jax.Array
    #: For each place in the rows as they were given, where it is now.
    places: jax.Array


def packed(tokens: Any, words: int) -> Packed:
    tokens = _checked(tokens, words)
    is_token = tokens >= 0
    lengths = is_token.sum(1, dtype=jnp.int32)
    of_padding = lengths[:, None] + (~is_token).cumsum(1)
    places = jnp.where(is_token, is_token.cumsum(1), of_padding) - 1
    rows = jnp.arange(tokens.shape[0])[:, None]
    return Packed(jnp.zeros_like(tokens).at[rows, places].set(tokens * is_token), lengths, places)


def _checked(tokens: Any, words: int) -> jax.Array:
    if isinstance(tokens, list | tuple) and tokens and all(np.ndim(row) == 1 for row in tokens):
        if not all(map(len, tokens)):
            raise ValueError("A row of tokens is empty. Give each at least one.")
        rows = list(map(_array, tokens))
        stack: Any = jnp if any(isinstance(row, jax.core.Tracer) for row in rows) else np
        longest = max(map(len, rows))
        tokens = stack.stack([stack.append(row, np.full(longest - len(row), -1)) for row in rows])
    tokens = _array(tokens)
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or 0 in tokens.shape:
        raise ValueError(
            f"Expected integer tokens with the shape (batch, length), not {tokens.dtype}"
            f"{list(tokens.shape)}. For one text, pass `[model.tokenizer.encode(text)]`."
        )
    if isinstance(tokens, np.ndarray) and tokens.max() >= words:
        raise ValueError(
            f"The model has {words} tokens, so there is no token {tokens.max()}. Use its own "
            "tokenizer."
        )
    return jnp.asarray(tokens, jnp.int32)


def _array(tokens: Any) -> Any:
    return tokens if isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)

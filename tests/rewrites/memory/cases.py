"""Functions that have an oversized value, and a check of `limit_memory` against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxvars as jv
from jaxvars._ir import reasons, walk
from tests.helpers import KEY

#: No block size divides the length, or the length less one.
BATCH, LENGTH, WIDTH, WORDS = 2, 62, 8, 190
RNG = np.random.default_rng(0)
H, W = (RNG.normal(size=x).astype("f") for x in [(BATCH, LENGTH, WIDTH), (WIDTH, WORDS)])
Y = RNG.integers(WORDS, size=(BATCH, LENGTH))
entropy = optax.softmax_cross_entropy_with_integer_labels


@jax.custom_vjp
def with_backward_rule(logits, labels):
    return -(labels * jax.nn.log_softmax(logits)).sum(-1)


with_backward_rule.defvjp(
    lambda *operands: (with_backward_rule(*operands), operands),
    lambda kept, g: (3 * g[..., None] * (jax.nn.softmax(kept[0]) - kept[1]), None),
)

rounded = jax.custom_jvp(lambda x: jnp.round(x))
rounded.defjvp(lambda xs, ts: (jnp.round(*xs), jnp.cos(xs[0]) * ts[0]))

#: Each is a function of the logits.
LOSSES = {
    "optax": lambda x: entropy(x, Y).mean(),
    "shifted and flattened": lambda x: entropy(x[:, 1:].reshape(-1, WORDS), Y[:, 1:].ravel()).sum(),
    "shifted": lambda x: entropy(x[:, :-1], Y[:, 1:]).mean(),
    "flattened": lambda x: entropy(x.reshape(-1, WORDS), Y.ravel()).mean(),
    "time first": lambda x: entropy(x.swapaxes(0, 1).reshape(-1, WORDS), Y.T.ravel()).mean(),
    "summed whole": lambda x: -(jax.nn.one_hot(Y, WORDS) * jax.nn.log_softmax(x)).sum(),
    "indexed": lambda x: jax.nn.log_softmax(x.reshape(-1, WORDS))[
        np.arange(Y.size), Y.ravel()
    ].sum(),
    "indexed outside": lambda x: x.at[Y % 2, Y - 70, Y].get(mode="fill", fill_value=2).var(),
    "smoothed": lambda x: optax.softmax_cross_entropy(
        x, optax.smooth_labels(jax.nn.one_hot(Y, WORDS), 0.1)
    ).mean(),
    "capped, with a z-loss": lambda x: (
        entropy(3 * jnp.tanh(x / 3)[:, :-1], Y[:, 1:]).mean()
        + (jax.nn.logsumexp(x, -1) ** 2).mean()
    ),
    "with counts": lambda x: entropy(x, Y).mean() * ((x.argmax(-1) > Y).sum() + (x > 1).sum()),
    "with a test": lambda x: jnp.where(jnp.isnan(x).any(), 0, entropy(x, Y).mean()),
    "all finite": lambda x: entropy(x, Y).mean() * (jnp.isfinite(x).all() + 2 * (x < 9).all()),
    "contrastive": lambda x: jnp.diag(jax.nn.log_softmax(x.reshape(-1, WORDS))).mean(),
    "distilled": lambda x: (
        (jax.nn.softmax(jnp.dot(H, W[::-1])) * jax.nn.log_softmax(x)).sum(-1).mean()
    ),
    "with a banned word": lambda x: entropy(x.at[..., 0].set(-9), Y).mean(),
    "sorted": lambda x: (lax.top_k(x, 3)[0].sum(-1) * x.sort().cumsum(-1)[..., 5]).mean(),
    "noisy": lambda x: entropy(x + jax.random.normal(KEY, x.shape), Y).mean(),
    "noisy by row": lambda x: entropy(
        x + jax.vmap(lambda key: jax.random.uniform(key, x.shape[1:]))(jax.random.split(KEY)), Y
    ).mean(),
    "under remat": lambda x: jax.checkpoint(entropy)(x, Y).mean(),
    "custom_jvp": lambda x: entropy(rounded(x), Y).mean(),
    "custom_vjp": lambda x: with_backward_rule(x[:, 1:], jax.nn.one_hot(Y[:, 1:], WORDS)).mean(),
}


def attention(h, change):
    heads = h.reshape(BATCH, LENGTH, 4, 2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", heads, jnp.sin(heads))
    return jnp.einsum("bhqk,bkhd->bqhd", change(scores), heads).reshape(h.shape)


def causal(scores):
    return jax.nn.softmax(jnp.where(jnp.tril(jnp.ones((LENGTH, LENGTH), bool)), scores, -1e9))


def from_jax(h):
    queries, keys = h.reshape(BATCH, LENGTH, 4, 2), h[..., :4].reshape(BATCH, LENGTH, 2, 2)
    options = {"is_causal": True, "local_window_size": 9}
    return jax.nn.dot_product_attention(queries, keys, keys**2, **options).reshape(h.shape)


DISTANCES = np.arange(LENGTH)[:, None], np.arange(LENGTH)
#: Each is a function of the activations.
LAYERS = {
    "attention from JAX": from_jax,
    "causal": lambda h: attention(h, causal),
    "with dropout": lambda h: attention(
        h, lambda x: causal(x) * jax.random.bernoulli(KEY, 0.8, x.shape)
    ),
    "with learnt distances": lambda h: attention(
        h, lambda x: causal(x + h[0, 0][jnp.subtract(*DISTANCES) % WIDTH])
    ),
    "a wide MLP": lambda h: jax.nn.relu(h @ W) @ W.T / 50,
}


def blocks_in(heard):
    return [x for x in heard if str(x).startswith("Computes")]


def limited(f, budget=0, values=None):
    """A transformed function that gives the value and the gradients of `f`, and its state."""
    values = values or {"h": H, "w": W}

    def loss():
        return f(*(jv.get_variable(k, x.shape, x.dtype, x).read_value() for k, x in values.items()))

    t = jv.transform(jv.value_and_grad(loss if budget is None else jv.limit_memory(loss, budget)))
    return t, t.init(KEY)


def check(f, budget=0, values=None, tolerance=1e-5):
    """Compare with plain JAX. Returns what was reported, and the size of the largest value."""
    values = values or {"h": H, "w": W}
    t, state = limited(f, budget, values)
    with reasons.listening() as heard:
        traced = jax.jit(t.apply).trace(state)
    (value, gradients), _ = traced.lower().compile()(state)
    expected = jax.jit(jax.value_and_grad(lambda xs: f(*xs)))(list(values.values()))
    found = (value, [gradients.get(name, 0) for name in values])
    for own, right in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        own, right = np.asarray(own, float), np.asarray(right, float)
        np.testing.assert_allclose(
            own, right, atol=tolerance * np.abs(right).max(), equal_nan=False
        )
    eqns = walk.all_equations(traced.jaxpr.jaxpr)
    return list(heard), max(var.aval.size for eqn in eqns for var in eqn.outvars)

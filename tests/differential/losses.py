"""Losses of a table, ids and features, written with the less common parts of JAX.

Nothing here imports jaxvars. Each loss uses several features of one kind, to share a compilation.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy.sparse import linalg

_numbers = np.random.default_rng(0)
#: Too large to be packed, so it takes the row path if it can. No number of replicas divides it.
TABLE = _numbers.normal(0, 0.5, (601, 8)).astype(np.float32)
IDS = np.array([3, 5, 3, 400, 7, 450, 5, 0], np.int32)
X = _numbers.normal(size=(8, 8)).astype(np.float32)


def total(y):
    return jnp.sin(y).sum()


def reversed_by(strength):
    """Gradient reversal, whose backward rule alone closes over a value."""
    fn = jax.custom_vjp(lambda y: y)
    fn.defvjp(lambda y: (y, None), lambda _, g: (-strength * g,))
    return fn


def scaled_vjp(scale):
    fn = jax.custom_vjp(lambda y: y * scale)
    fn.defvjp(lambda y: (y * scale, None), lambda _, g: (2 * g,))
    return fn


def scaled_jvp(scale):
    fn = jax.custom_jvp(lambda y: y * scale)
    fn.defjvp(lambda ys, ts: (ys[0] * scale, 3 * ts[0] * scale * ys[0]))
    return fn


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _masked(mask, y):
    return y * mask


_masked.defjvp(lambda mask, ys, ts: (ys[0] * mask, 2 * ts[0] * mask))


def closures(w, ids, x):
    strength = jnp.tanh(x.mean()) + 1
    y = scaled_jvp(x[0])(scaled_vjp(x.max())(reversed_by(strength)(w[ids])))
    y = jax.custom_gradient(lambda y: (y, lambda g: strength * g))(y)
    return total(_masked(y + x > 0, y))


def closures_in_transformations(w, ids, x):
    y, scale = w[ids], jnp.tanh(x[0])
    y = jax.checkpoint(lambda y: reversed_by(scale)(y))(y)
    y = lax.scan(lambda y, _: (scaled_jvp(scale)(y) + x, None), y, length=2)[0]
    return total(jax.vmap(scaled_vjp(scale))(y))


def penalty_in_ref(w, ids, x):
    penalty = jax.new_ref(jnp.zeros(()))
    penalty[...] += 0.01 * total(w * x[0])
    return total(w[ids] + x) + penalty[...]


def ids_in_ref(w, ids, x):
    def shifted(w, ids):
        ref = jax.new_ref(ids)
        ref[...] += 100
        return total(w[ref[...]] + x)

    return jax.checkpoint(shifted)(w, ids)


def ids_outside(w, ids, x):
    """A row outside the table is NaN, and its gradient is dropped even if that is NaN too."""
    ids = ids + jnp.resize(jnp.array([0, 601, -601, -1300]), ids.shape)
    lookups = jnp.take(w, ids, axis=0), 2 * w.at[ids].get(mode="fill")
    return sum(total(jnp.where(jnp.isnan(rows), 0.5, rows**2) + x) for rows in lookups)


def solvers(w, ids, x):
    """Each replica's solver takes its own number of steps."""
    diagonal = 2 + jnp.sin(w[ids] * x).sum(0) / len(x)
    y = linalg.cg(lambda v: diagonal * v, x[0])[0]

    def newton(f, start):
        return lax.while_loop(lambda z: abs(f(z)) > 1e-5, lambda z: z - f(z) / (2 * z), start)

    root = lax.custom_root(lambda z: z * z - diagonal[0], 1.0, newton, lambda g, y: y / g(1.0))
    matrix = jnp.diag(diagonal) + 0.1
    return root + total(lax.cond(x[0, 0] > 0, jnp.linalg.solve, jnp.matmul, matrix, y))


def ode(w, ids, x):
    path = odeint(lambda y, t, rate: -rate * y, x[0], jnp.arange(2.0), w[ids].mean(0) ** 2)
    return total(path[-1])


def spectrum(w, ids, x):
    return total(abs(jnp.fft.rfft(w[ids] + x)))


def windows(w, ids, x):
    """These read along the axis that tensor parallelism splits."""
    y = w[ids] + x
    pooled = lax.reduce_window(y, -jnp.inf, lax.max, (2, 2), (1, 1), "VALID")
    return total(pooled) + total(jnp.sort(y, 1) * x) + total(jnp.cumsum(y, 1))

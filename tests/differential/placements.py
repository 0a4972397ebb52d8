"""One step on a loss of a table, in each place where the table can live."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars as jv
from tests.differential.losses import IDS, TABLE, X
from tests.helpers import KEY, mirrored

_SHARD, _SPLIT = jv.creators.shard("w"), jv.creators.partition({"w": (None, "model")})
#: The replicas, the devices of each, and the creators.
STRATEGIES = {
    "mirrored": (2, 1, []),
    "sharded": (2, 1, [_SHARD]),
    "tensor parallel": (2, 2, [_SPLIT]),
    "sharded and tensor parallel": (2, 2, [_SHARD, _SPLIT]),
}


def _scanned(loss):
    return lambda *batch: jv.scan(lambda sum_, _: (sum_ + loss(*batch) / 2, None), 0.0, length=2)[0]


def _chosen(loss):
    return lambda ids, x: jv.cond(ids[0] >= 0, loss, lambda *_: 0.0, ids, x)


WRAPPERS = {"remat": jv.remat, "scan": _scanned, "cond": _chosen}
PLACEMENTS = ["jit", "store", "jv.grad", "lora", "servers", *WRAPPERS, *STRATEGIES]


@functools.cache
def _plain(f, replicas):
    batches = zip(np.split(IDS, replicas), np.split(X, replicas), strict=True)
    compiled = jax.jit(jax.value_and_grad(f))
    return jax.tree.map(lambda *xs: np.mean(xs, 0), *(compiled(TABLE, *x) for x in batches))


def gradients(f, placement, start):
    """The loss and the gradients in plain JAX: the mean over the replicas' batches."""
    value, gradient = _plain(f, STRATEGIES.get(placement, [1])[0])
    if placement != "lora":
        return value, {"w": gradient}
    # One factor starts at zero, so the weight is still the table.
    a, b = np.asarray(start["w/lora_a"]), np.asarray(start["w/lora_b"])
    return value, {"w/lora_a": gradient @ b.T, "w/lora_b": a.T @ gradient}


def make_step(f, placement, optimizer=None):
    optimizer = optimizer or jv.optim.SGD(1.0)

    def loss(ids, x):
        return f(jnp.asarray(jv.get_variable("w", initializer=TABLE)), ids, x)

    def step(ids, x):
        if placement != "jv.grad":
            return optimizer.minimize(WRAPPERS.get(placement, lambda fn: fn)(loss), ids, x)
        value, gradients = jv.value_and_grad(loss)(ids, x)
        optimizer.apply_gradients(gradients)
        return value

    return placed(step, placement)


def placed(step, placement):
    if placement == "lora":
        return jv.with_creator(step, jv.creators.LoRA(2, 2.0, "w"))
    if placement not in STRATEGIES:
        return step
    replicas, tensor_parallel, creators = STRATEGIES[placement]
    strategy = mirrored(replicas, tensor_parallel)
    for creator in creators:
        step = jv.with_creator(step, creator)
    return lambda *xs: strategy.reduce("mean", strategy.run(step, strategy.distribute_batch(xs)))


def _data(worker):
    return lambda number: (IDS, X)


def descend(f, placement, optimizer=None):
    """The loss, and the variables before and after the step."""
    step = make_step(f, placement, optimizer)
    if placement == "store":
        with jv.Store() as store:
            return step(IDS, X), {"w": TABLE}, store.state
    train = jv.transform(step)
    state = train.init(KEY, IDS, X)
    if placement == "servers":
        with jv.ParameterServers(step, state, _data, workers=1, servers=1) as cluster:
            return cluster.run(1)[0], state, cluster.state()
    value, new = jax.jit(train.apply)(state, IDS, X)
    return value, state, new


def check(f, placement):
    """Compare the loss and the step with those of plain JAX."""
    value, old, new = descend(f, placement)
    right, steps = gradients(f, placement, old)
    np.testing.assert_allclose(value, right, 1e-5, 1e-5)
    assert max(abs(step).max() for step in steps.values()) > 1e-3
    for name, step in steps.items():
        np.testing.assert_allclose(np.asarray(old[name]) - np.asarray(new[name]), step, 1e-4, 2e-5)

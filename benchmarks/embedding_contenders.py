"""One step of the matrix factorisation, written in each library.

A contender takes the data, devices, and whether to shard the table. It returns a function that
takes one step on the next batch and returns the loss. Batches are on their devices beforehand.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from embedding_job import BATCH_SIZE, INITIAL_ACCUMULATOR, LEARNING_RATE, Data, loss, squared_error
from jax import lax
from method import Step
from replicas import Replicas

import jaxvars as jv


class Jitted:
    """Steps by `fn(state, batch)`, which returns the loss and the next state, with donation."""

    def __init__(self, fn: Callable[..., Any], state: Any, batches: Sequence[Any]) -> None:
        self.fn, self.state = jax.jit(fn, donate_argnums=0), state
        self.example, self.batches = batches[0], itertools.cycle(batches)

    def __call__(self) -> jax.Array:
        value, self.state = self.fn(self.state, next(self.batches))
        return value

    def temporary_bytes(self) -> int:
        """What the compiled step needs on each device, beyond its arguments and results."""
        compiled = self.fn.lower(self.state, self.example).compile()
        return compiled.memory_analysis().temp_size_in_bytes


def _placed(data: Data, devices: Sequence[Any]) -> Any:
    if len(devices) == 1:
        return jax.device_put(data.batches)
    return Replicas(devices).put(data.batches, "data")


def _plain_jax(step: Callable[..., Any], state: Any, data: Data, devices: Sequence[Any]) -> Step:
    """On several devices, the state is mirrored."""
    if len(devices) > 1:
        replicas = Replicas(devices)
        step, state = replicas.map(step), replicas.put(state)
    return Jitted(step, state, _placed(data, devices))


def _sum_repeats(ids: jax.Array, gradients: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """Each id once, with the sum of its gradients. The places left over have the id `rows`."""
    ordered = lax.sort(ids, is_stable=False)  # With the search, faster than `jnp.unique`.
    places = jnp.searchsorted(ordered, ids, method="scan_unrolled")
    is_first = jnp.diff(ordered, prepend=-1) != 0
    return jnp.where(is_first, ordered, rows), jax.ops.segment_sum(gradients, places, len(ids))


def baseline(data: Data, devices: Sequence[Any], sharded: bool) -> Step:
    """Row updates by hand. The table is mirrored, even where the others shard it."""

    def step(state: Any, batch: Any) -> Any:
        (table, accumulator), (users, items, ratings) = state, batch
        ids = jnp.concatenate([users, items])
        of_rows = jax.value_and_grad(lambda rows: squared_error(*jnp.split(rows, 2), ratings))
        value, gradients = of_rows(table.at[ids].get(mode="promise_in_bounds"))
        if len(devices) > 1:
            ids, gradients = lax.all_gather((ids, gradients / len(devices)), "data", tiled=True)
            value = lax.pmean(value, "data")
        ids, gradients = _sum_repeats(ids, gradients, len(table))
        squares = accumulator.at[ids].get(mode="clip") + gradients**2
        table = table.at[ids].add(-LEARNING_RATE * gradients * lax.rsqrt(squares), mode="drop")
        return value, (table, accumulator.at[ids].set(squares, mode="drop"))

    state = (jnp.array(data.table), jnp.full_like(data.table, INITIAL_ACCUMULATOR))
    return _plain_jax(step, state, data, devices)


def dense(data: Data, devices: Sequence[Any], sharded: bool) -> Step:
    """Ordinary JAX, in which the gradient is as large as the table."""
    adagrad = optax.adagrad(LEARNING_RATE, INITIAL_ACCUMULATOR, eps=0.0)

    def step(state: Any, batch: Any) -> Any:
        table, slots = state
        value, gradient = jax.value_and_grad(loss)(table, *batch)
        if len(devices) > 1:
            value, gradient = lax.pmean((value, gradient), "data")
        update, slots = adagrad.update(gradient, slots)
        return value, (optax.apply_updates(table, update), slots)

    return _plain_jax(step, (jnp.array(data.table), adagrad.init(data.table)), data, devices)


def _jaxvars(data: Data, devices: Sequence[Any], sharded: bool) -> Callable[[Any], Any]:
    optimizer = jv.optim.Adagrad(LEARNING_RATE, INITIAL_ACCUMULATOR)

    def loss_fn(batch: Any) -> Any:
        return loss(jv.variable(data.table, name="table"), *batch)

    if len(devices) == 1:
        return lambda batch: optimizer.minimize(loss_fn, batch)
    strategy = jv.MirroredStrategy(devices)

    def train(batch: Any) -> Any:
        with (
            jv.variable_creator_scope(jv.creators.shard()) if sharded else contextlib.nullcontext()
        ):
            losses = strategy.run(optimizer.minimize, (loss_fn, strategy.distribute_batch(batch)))
        return strategy.reduce("mean", losses)

    return train


def jaxvars_apply(data: Data, devices: Sequence[Any], sharded: bool) -> Step:
    train, batches = jv.transform(_jaxvars(data, devices, sharded)), _placed(data, devices)
    return Jitted(train.apply, train.init(jax.random.key(0), batches[0]), batches)


def jaxvars_function(data: Data, devices: Sequence[Any], sharded: bool) -> Step:
    step = jv.function(_jaxvars(data, devices, sharded), donate=True)
    batches = itertools.cycle(_placed(data, devices))
    return lambda: step(next(batches))


def tensorflow(data: Data, devices: Sequence[Any], sharded: bool) -> Step:
    import tensorflow as tf

    table = tf.Variable(data.table)
    optimizer = tf.compat.v1.train.AdagradOptimizer(LEARNING_RATE, INITIAL_ACCUMULATOR)

    @tf.function
    def step(users: Any, items: Any, ratings: Any) -> Any:
        with tf.GradientTape() as tape:
            products = tf.reduce_sum(tf.gather(table, users) * tf.gather(table, items), -1)
            value = tf.reduce_mean(tf.square(products - ratings)) * BATCH_SIZE
        optimizer.apply_gradients([(tape.gradient(value, table), table)])
        return value

    batches = itertools.cycle(jax.tree.map(tf.constant, data.batches))
    return lambda: step(*next(batches)).numpy()


def pytorch(data: Data, devices: Sequence[Any], sharded: bool) -> Step:
    import torch

    torch.sparse.check_sparse_tensor_invariants.disable()  # The default, which warns if unsaid.
    table = torch.nn.Embedding.from_pretrained(torch.tensor(data.table), freeze=False, sparse=True)
    optimizer = torch.optim.Adagrad(
        table.parameters(), LEARNING_RATE, initial_accumulator_value=INITIAL_ACCUMULATOR, eps=0.0
    )
    batches = itertools.cycle(jax.tree.map(torch.tensor, data.batches))

    def step() -> float:
        users, items, ratings = next(batches)
        optimizer.zero_grad()
        value = squared_error(table(users), table(items), ratings)
        value.backward()
        optimizer.step()
        return value.item()

    return step


class Column(NamedTuple):
    title: str
    device_count: int
    sharded: bool = False


COLUMNS = {
    "one": Column("1 device", 1),
    "mirrored": Column("2, mirrored", 2),
    "sharded": Column("2, sharded", 2, sharded=True),
}


class Contender(NamedTuple):
    make: Callable[[Data, Sequence[Any], bool], Step]
    package: str
    columns: tuple[str, ...] = tuple(COLUMNS)


CONTENDERS = {
    "baseline": Contender(baseline, "jax"),
    "dense": Contender(dense, "jax", ("one", "mirrored")),
    "jaxvars": Contender(jaxvars_apply, "jaxvars"),
    "jv.function": Contender(jaxvars_function, "jaxvars"),
    "tensorflow": Contender(tensorflow, "tensorflow", ("one",)),
    "pytorch": Contender(pytorch, "torch", ("one",)),
}
